"""What tokens cost: the user's own prices, or those that the genai-prices package bundles."""

import functools
import operator
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Context, Decimal, InvalidOperation, localcontext
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from llmclient.errors import ConfigurationError

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

    from llmclient.core.response import Usage

Amount: TypeAlias = Decimal | float | str
# For a million tokens of input, output, cache reads, cache writes, reasoning and one-hour cache writes,
# and for a thousand requests, web searches and file searches.
_Rates: TypeAlias = tuple[Any, ...]
_MILLION = 1_000_000
# For a thousand web searches with no listed fee. Most vendors ask this, and they are never free.
_USUAL_SEARCH_FEE = Decimal(10)
EXACT = Context(prec=28)  # The application's own context may round to cents.


def read_amount(value: object, name: str) -> Decimal:
    if (amount := dollars(value)) is None:
        raise ConfigurationError(f"{name} must be an amount of dollars, 0 or more, not {value!r}")
    return amount


def dollars(value: object) -> Decimal | None:
    """None unless the value is an amount that can be owed."""
    try:
        amount = Decimal(str(value))  # Through text, so that 0.1 is exactly a tenth.
    except InvalidOperation:
        return None
    return amount if amount.is_finite() and amount >= 0 and abs(amount.adjusted()) < 100 else None


class Price(msgspec.Struct, frozen=True):
    """US dollars for a million tokens. A cache rate that is left out is the input rate.

    `web_search` is for a thousand searches. Left out, it is the listed fee.
    """

    input: Amount
    output: Amount = 0
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    web_search: Amount | None = None

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if name == "web_search" and value is None:
                continue
            amount = read_amount(self.input if value is None else value, f"Price.{name}")
            msgspec.structs.force_setattr(self, name, amount)


Prices: TypeAlias = Mapping[str, Price | Mapping[str, Amount] | str]
"""By "provider:model", model or provider name. A "vendor:model" string borrows that model's listed price."""


class PriceSource(msgspec.Struct, frozen=True):
    """Where one provider's price is found. With neither a vendor nor a price of its own, it is unknown."""

    vendor: str | None  # As genai-prices names it.
    model: str
    own: Price | None = None
    fixed: bool = False  # The user named the model to price it as.
    by_served_model: tuple[tuple[str, Price], ...] = ()  # For a deployment, whose reply names the model.
    batch_share: Decimal | None = None  # For a vendor's batch: its share of the price, if none is listed.

    def is_given(self, served_model: str | None) -> bool:
        """Whether the user has said what this model costs."""
        return self.own is not None or self.fixed or served_model in dict(self.by_served_model)

    def cost(
        self,
        usage: "Usage",
        served_model: str | None,
        at: float,
        hour_writes: int = 0,
        tier: str | None = None,
    ) -> Decimal | None:
        if usage.input_tokens is None:
            return None
        read, written = max(0, usage.cache_read_tokens or 0), max(0, usage.cache_write_tokens or 0)
        fresh, made = max(0, usage.input_tokens - read - written), max(0, usage.output_tokens or 0)
        thought = min(made, max(0, usage.reasoning_tokens or 0))
        searches, lookups = max(0, usage.web_searches or 0), max(0, usage.file_searches or 0)
        own = self.own or dict(self.by_served_model).get(served_model or "")
        rates: _Rates | None = None
        share = self.batch_share
        if self.vendor is not None and (own is None or lookups or (searches and own.web_search is None)):
            # The model that answered comes first: an alias or a deployment name can stand for anything.
            for model in (self.model,) if self.fixed or not served_model else (served_model, self.model):
                listed = functools.partial(_listed_rates, self.vendor, model, at, fresh + read + written)
                if (rates := listed(tier if share is None else None)) is not None:
                    if share is not None and own is None and (in_batch := listed("batch")) != rates:
                        rates, share = in_batch, None
                    break
        if own is not None:
            *tokens, own_fee = msgspec.structs.astuple(own)
            fee, lookup_fee = rates[-2:] if rates else (_USUAL_SEARCH_FEE, 0)
            rates = (*tokens, own.output, own.cache_write, 0, fee if own_fee is None else own_fee, lookup_fee)
        if rates is None:
            return None
        for_hour = min(written, max(0, hour_writes))
        counts = (fresh, made - thought, read, written - for_hour, thought, for_hour, _MILLION // 1000)
        with localcontext(EXACT):
            cost: Decimal = sum(map(operator.mul, rates, counts), Decimal(0)) * (share or 1) / _MILLION
            if searches or lookups:  # A batch has no discount on these.
                cost += Decimal(rates[-2] * searches + rates[-1] * lookups) / 1000
            return cost


def _listed_rates(vendor: str, model: str, at: float, prompt_tokens: int, tier: str | None) -> _Rates | None:
    """The package's own `calc_price` takes about as much CPU as a whole call, so only its data is used."""
    from genai_prices.data_snapshot import get_snapshot

    entry = _find(vendor, model, get_snapshot().timestamp)
    if entry is None:
        return None
    terms = {"processing" if tier == "batch" else "service_tier": tier} if tier else None
    listed = vars(entry.get_prices(datetime.fromtimestamp(at, UTC), terms))
    if listed.get("input_mtok") is None and any(listed.values()):
        return None  # It is sold by the page or the hour. One with no prices at all is free.

    def rate(name: str, otherwise: Any = 0) -> Any:
        price = listed.get(name)
        if price is None or isinstance(price, Decimal):
            return otherwise if price is None else price
        # A long prompt moves the whole request to a higher tier.
        return next((tier.price for tier in reversed(price.tiers) if prompt_tokens > tier.start), price.base)

    fresh, made = rate("input_mtok"), rate("output_mtok")
    cache = rate("cache_read_mtok", fresh), rate("cache_write_mtok", fresh)
    special = rate("output_reasoning_mtok", made), rate("cache_write_1h_mtok", cache[1])
    per_request = rate("requests_kcount")  # A model that is sold so has its searches in that price.
    fees = (
        rate("web_searches_kcount", 0 if per_request else _USUAL_SEARCH_FEE),
        rate("storage_searches_kcount"),
    )
    return fresh, made, *cache, *special, per_request, *fees


@functools.lru_cache(maxsize=1024)
def _find(vendor: str, model: str, edition: datetime) -> "ModelInfo | None":
    """A miss takes up to a millisecond. `edition` changes if the application updates the table."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, vendor, None)[1]
    except LookupError:
        return None


class Bill(msgspec.Struct, frozen=True):
    """What is needed to price an attempt later, if anyone asks."""

    price_source: PriceSource
    served_model: str | None
    at: float
    reported: Decimal | None = None  # What the reply said that it cost.
    hour_writes: int = 0
    estimate: Any = None  # A `Usage` to price in place of the reported one, for an attempt that ended early.
    service_tier: str | None = None

    def cost(self, usage: "Usage") -> Decimal | None:
        if self.reported is not None and not self.price_source.is_given(self.served_model):
            return self.reported
        return self.price_source.cost(
            self.estimate or usage, self.served_model, self.at, self.hour_writes, self.service_tier
        )

    def __repr__(self) -> str:
        return "Bill(...)"


def read_prices(prices: object) -> dict[str, Price | str]:
    if not isinstance(prices, Mapping):
        raise ConfigurationError("prices must map a model or a provider's name to a Price")
    read: dict[str, Price | str] = {}
    for key, price in prices.items():
        if not isinstance(key, str):
            raise ConfigurationError(f"a key of prices is a model or a provider's name, not {key!r:.60}")
        try:
            read[key] = (
                price
                if isinstance(price, Price) or (isinstance(price, str) and ":" in price)
                else Price(**price)
            )
        except TypeError:
            raise ConfigurationError(
                f"prices[{key!r}] must be a Price, a dict of input, output, cache_read, cache_write and "
                "web_search, or a 'vendor:model' to price it as"
            ) from None
    return read
