"""The commands that run the gateway and manage its keys."""

import contextlib
import json
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from llmclient import Budget, ConfigurationError, Limits
from llmclient.cli import terminal
from llmclient.cli.options import Config, Json, Providers

if TYPE_CHECKING:
    from llmclient.gateway.keys import KeyFile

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

    known = read_key_setup(config).routes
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
    terminal.notice(f"llmclient: added the key {record.id} for {tenant}. It cannot be shown again.")


@keys.command("list")
def list_keys(config: Config = None, as_json: Json = False) -> None:
    """List the keys, by id."""
    with _key_file(config) as file:
        records = file.records()
    if as_json:
        return terminal.write(json.dumps(msgspec.to_builtins(records), ensure_ascii=False) + "\n")
    rows = []
    for record in records:
        limits = msgspec.structs.asdict(record.limits) if record.limits else {}
        caps = [f"{name}={cap}" for name, cap in limits.items() if isinstance(cap, int)]
        spending = ""
        if budget := record.budget:
            amounts = {f"${budget.usd}": budget.usd, f"{budget.tokens} tokens": budget.tokens}
            spending = f"{', '.join(text for text, it in amounts.items() if it is not None)} a {budget.per}"
        made = datetime.fromtimestamp(record.created, UTC).date()
        rows.append(
            [record.id, record.tenant, made, ", ".join(record.routes or ["all"]), spending, " ".join(caps)]
        )
    terminal.table(["id", "tenant", "created", "routes", "budget", "limits"], rows)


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
