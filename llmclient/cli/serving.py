"""The commands that run the gateway and manage its keys."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from llmclient import Budget, BudgetExceededError, ConfigurationError, Limits, MemoryState, Tenant
from llmclient.cli import terminal
from llmclient.cli.options import Config, Json, Providers

if TYPE_CHECKING:
    from llmclient.calls.spending import Spend
    from llmclient.gateway.keys import KeyFile, KeyRecord
    from llmclient.state.interface import State

keys = typer.Typer(help="Manage the keys that tenants use at the gateway. A change applies at once.")


class Period(StrEnum):
    day = "day"
    month = "month"


def serve(
    provider: Providers = None,
    config: Config = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 4000,
    workers: Annotated[int, typer.Option(metavar="N", min=1, help="Processes.")] = 1,
    grace: Annotated[
        int, typer.Option(metavar="SECONDS", min=0, help="How long a shutdown waits for open calls.")
    ] = 600,
) -> None:
    """Serve the chain in OpenAI's and Anthropic's formats."""
    from llmclient.gateway import server

    server.serve(config, ",".join(provider) if provider else None, host, port, workers, grace)


def _key_file(config: str | None) -> "contextlib.closing[KeyFile]":
    from llmclient.config import read_key_setup
    from llmclient.gateway.keys import KeyFile

    return contextlib.closing(KeyFile(read_key_setup(config).path))


@keys.command()
def add(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="Keys of one tenant share its spending.")],
    config: Config = None,
    route: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A model that it may use. The default is all.")
    ] = None,
    usd: Annotated[str | None, typer.Option(metavar="N", help="A budget in dollars.")] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", min=0, help="A budget in tokens.")] = None,
    per: Annotated[Period | None, typer.Option(metavar="PERIOD", help="day (the default) or month.")] = None,
    concurrency: Annotated[int | None, typer.Option(metavar="N", min=1, help="Calls at once.")] = None,
    requests_per_minute: Annotated[int | None, typer.Option(metavar="N", min=1)] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(metavar="N", min=1)] = None,
) -> None:
    """Make a key for a tenant, and print it. It cannot be shown again."""
    from llmclient.config import read_key_setup
    from llmclient.core.settings import suggestion

    path, known = read_key_setup(config)
    routes = route and [name.strip() for names in route for name in names.split(",")]
    for name in routes or ():
        if name not in known:
            raise ConfigurationError(f"there is no route {name!r}{suggestion(name, known)}")
    has_budget = usd is not None or tokens is not None
    if per is not None and not has_budget:
        raise ConfigurationError("--per needs a budget: give --usd or --tokens")
    budget = Budget(usd=usd, tokens=tokens, per=(per or Period.day).value) if has_budget else None
    limits = None
    if concurrency or requests_per_minute or tokens_per_minute:
        limits = Limits(
            concurrency=concurrency,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            when_full="next",
        )
    with _key_file(config) as file:
        key, record = file.add(tenant, routes or None, limits, budget)
    terminal.write(f"{key}\n")
    terms = f"a budget of {_amounts(budget.usd, budget.tokens)} a {budget.per}" if budget else "no budget"
    terminal.notice(
        f"llmclient: added the key {record.id} for {tenant}, with {terms}, to {path}. "
        "It cannot be shown again."
    )


def _amounts(usd: object, tokens: int | None) -> str:
    dollars = [] if usd is None else [f"${Decimal(str(usd)):f}"]
    return ", ".join(dollars if tokens is None else [*dollars, f"{tokens} tokens"])


def _state(config: str | None) -> "State":
    """The gateway's state. Its providers, hooks and cache are not needed, so they are not loaded."""
    from llmclient.config import read_environment, read_file
    from llmclient.config.gateway import own_file
    from llmclient.state.sqlite import SqliteState

    unused: dict[str, object] = {"providers": [], "hooks": [], "response_cache": None}
    keywords = read_file(config, **unused) if config else read_environment(**unused)
    state: State = keywords.get("state") or SqliteState(own_file(config, "state"))
    return state


async def _read_spending(config: str | None, records: list["KeyRecord"]) -> dict[str, "Spend"]:
    """By key id, for the keys that have a budget. If it cannot be read, a notice says why."""
    from llmclient.calls.spending import read_spend

    tenants = {it.id: Tenant(it.tenant, budget=it.budget) for it in records if it.budget}
    if not tenants:
        return {}
    try:
        async with contextlib.aclosing(_state(config)) as state:
            if isinstance(state, MemoryState):
                raise ConfigurationError("with state = 'memory', only the gateway's own process has it")
            return {id: await read_spend(state, tenant) for id, tenant in tenants.items()}
    except (BudgetExceededError, ConfigurationError) as error:
        terminal.notice(f"llmclient: spending is not shown: {error}")
        return {}


@keys.command("list")
def list_keys(config: Config = None, as_json: Json = False) -> None:
    """List the keys, with what each one's tenant has spent in this period of its budget."""
    with _key_file(config) as file:
        records = file.records()
    spending = asyncio.run(_read_spending(config, records))
    if as_json:
        listed = [{**msgspec.to_builtins(it), "spend": spending.get(it.id)} for it in records]
        return terminal.write(json.dumps(msgspec.to_builtins(listed), ensure_ascii=False) + "\n")
    headings = ["id", "tenant", "created", "routes", "budget", "spent", "limits"]
    rows: list[Sequence[object]] = []
    for record in records:
        limits = msgspec.structs.asdict(record.limits) if record.limits else {}
        caps = [f"{name}={cap}" for name, cap in limits.items() if isinstance(cap, int)]
        allowed = spent = ""
        if budget := record.budget:
            allowed = f"{_amounts(budget.usd, budget.tokens)} a {budget.per}"
            spend = spending.get(record.id)
            spent = _amounts(spend.usd, spend.tokens) if spend else "unknown"
        made = datetime.fromtimestamp(record.created, UTC).date()
        routes = ", ".join(record.routes or ["all"])
        rows.append([record.id, record.tenant, made, routes, allowed, spent, " ".join(caps)])
    # A table in a pipe has no headings, and two columns of amounts need them.
    terminal.table(headings, [headings, *rows] if rows and not sys.stdout.isatty() else rows)


@keys.command()
def revoke(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `keys list` shows it, or the key itself.")],
    config: Config = None,
) -> None:
    """Revoke a key. Its calls that are open run to their end."""
    with _key_file(config) as file:
        record = file.find(id.strip())
        if not file.revoke(record.id if record else id.strip()):
            # It is not quoted, since it may be a key.
            raise ConfigurationError("there is no key with this id: see `llmclient keys list`")
