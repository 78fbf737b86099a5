"""The tenants, and the tools that act on their data."""

import asyncio
from dataclasses import dataclass, field

from llmclient import Budget, Limits, Tenant, ToolContext, ToolError


@dataclass
class Shop:
    id: str
    name: str
    stock: dict[str, int]

    @property
    def tenant(self) -> Tenant:
        return Tenant(
            self.id,
            system=f"You are the assistant of {self.name}, which sells: {', '.join(self.stock)}.",
            limits=Limits(concurrency=8),
            budget=Budget(tokens=1_000_000, per="day"),
        )

    def find(self, name: str) -> str:
        """The product of that name, in any letter case, singular or plural."""
        for product in self.stock:
            if product.removesuffix("s") == name.strip().lower().removesuffix("s"):
                return product
        raise ToolError(f"We do not sell that. We sell: {', '.join(self.stock)}.")


@dataclass
class Customer:
    shop: Shop
    # The ids of the calls that placed an order. The history cannot tell: a tool that is cancelled, because
    # the browser left, may have done its work already.
    orders: set[str] = field(default_factory=set)


def open_shops() -> dict[str, Shop]:
    shops = [
        Shop("tea", "Harbour Tea", {"sencha": 12, "oolong": 4}),
        Shop("cycles", "Northside Cycles", {"helmets": 7, "pumps": 3}),
    ]
    return {shop.id: shop for shop in shops}


# The shop comes from the request, through `deps`. The model cannot name another.
async def check_stock(product: str, context: ToolContext[Customer]) -> str:
    """Say how much of a product is left."""
    await asyncio.sleep(0.6)  # Stands for a query of the warehouse.
    shop = context.deps.shop
    return f"We have {shop.stock[shop.find(product)]} in stock."


async def place_order(product: str, quantity: int, context: ToolContext[Customer]) -> str:
    """Order a product for the customer."""
    shop = context.deps.shop
    product = shop.find(product)
    if not 0 < quantity <= shop.stock[product]:
        raise ToolError(f"The quantity must be 1 or more, and we have {shop.stock[product]}.")
    # In a database, these two writes would be one transaction.
    shop.stock[product] -= quantity
    context.deps.orders.add(context.call_id)
    return f"Your order is placed, which leaves {shop.stock[product]} in stock."
