"""The options of a call. `core.settings` says how an option is declared."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

from llmclient.chain.recovery import OnInterrupt
from llmclient.core.output import read_output
from llmclient.core.plain import FrozenDict
from llmclient.core.policies import is_count
from llmclient.core.response import Response
from llmclient.core.settings import BOOLEAN, SECONDS, Option, Settings, declared, must_be, one_of
from llmclient.core.verbatim import Verbatim
from llmclient.files import ID_RULE, is_id
from llmclient.targets.pool import Providers
from llmclient.tenants.tenant import SESSION_RULE, Tenant, is_session

_FUNCTION = must_be("a function", callable)


def _read_delay(value: Any) -> Any:
    return 0 if value == 0 else SECONDS(value)


def _read_metadata(value: Any) -> FrozenDict:
    if not isinstance(value, Mapping) or not all([isinstance(key, str) for key in value]):
        raise ValueError("must be a dict whose keys are strings")
    return FrozenDict(value)


def _read_model(value: Any) -> str | dict[str, str]:
    texts = [*value, *value.values()] if isinstance(value, Mapping) else [value]
    if not all(isinstance(text, str) and text.strip() and text.strip().isprintable() for text in texts):
        raise ValueError("must be a model's id, or ids by provider name, as in {'openai': 'gpt-4.1'}")
    return value.strip() if isinstance(value, str) else {name: id.strip() for name, id in value.items()}


class Options(Settings, total=False):
    """The keywords of `generate`, `generate_stream` and `preview`, and the client's `defaults`."""

    providers: Annotated[
        Providers | None,
        Option(
            lambda value: value,  # It is checked as the chain is made.
            "[Members of the chain](calling.md#choosing-for-one-call) by name, or another chain",
            per_call=True,
        ),
    ]
    model: Annotated[
        str | Mapping[str, str] | None,
        Option(
            _read_model,
            "[Another model](calling.md#choosing-for-one-call), or one for each provider name",
            per_call=True,
        ),
    ]
    total_timeout: Annotated[
        float | None, Option(SECONDS, "Seconds for [the whole call](failures.md#timeouts)")
    ]
    on_interrupt: Annotated[
        OnInterrupt | None,
        Option(one_of(*get_args(OnInterrupt)), "What follows [a broken stream](failures.md#interruptions)"),
    ]
    accept: Annotated[
        Callable[[Response[Any]], bool | Awaitable[bool]] | None,
        Option(_FUNCTION, "Your own [test of an answer](failures.md#accepting-answers)"),
    ]
    hedge_after: Annotated[
        float | None,
        Option(_read_delay, "Seconds before the next provider is [asked too](failures.md#hedging)"),
    ]
    output_retries: Annotated[
        int | None,
        Option(
            must_be("a whole number, 0 or more", lambda value: is_count(value, 0)),
            "How often a provider is asked to correct [typed output](typed-output.md)",
        ),
    ]
    tenant: Annotated[
        Tenant | None,
        Option(
            must_be("a Tenant", lambda value: isinstance(value, Tenant)), "[Whose call](tenants.md) it is"
        ),
    ]
    metadata: Annotated[
        Mapping[str, Any] | None,
        Option(_read_metadata, "Your own labels, for [hooks](hooks.md) and attempts. They are never sent"),
    ]
    response_cache: Annotated[
        bool | Literal["refresh"] | None,
        Option(
            must_be("True, False or 'refresh'", lambda value: isinstance(value, bool) or value == "refresh"),
            '`False` skips the [response cache](response-cache.md), and `"refresh"` replaces its answer',
        ),
    ]
    upload: Annotated[
        bool | None,
        Option(
            BOOLEAN, "Media too large for a request may be [uploaded](history.md#large-files) to the provider"
        ),
    ]
    keep_frames: Annotated[bool | None, Option(BOOLEAN, "A stream keeps its frames, for `response.raw`")]
    verbatim: Annotated[
        Verbatim | None,
        Option(
            must_be("a Verbatim", lambda value: isinstance(value, Verbatim)),
            "Set by the [gateway](gateway.md): the request as it came, for a provider of its format",
            per_call=True,
        ),
    ]
    gateway_skill: Annotated[
        str | None,
        Option(must_be(ID_RULE, is_id), "The skill for an [agent gateway](tenants.md#the-hermes-gateway)"),
    ]
    session: Annotated[
        str | None,
        Option(must_be(SESSION_RULE, is_session), "The session at an agent gateway", per_call=True),
    ]


OPTIONS = {
    **declared(Options),
    # It is a keyword of its own in each signature, so that the response has its type.
    "output": Option(read_output, "The type or schema of [typed output](typed-output.md)"),
}


class CallKind(NamedTuple):
    """What the dispatcher and the hooks need to know of one of the client's methods."""

    name: str  # A hook sees it as `call.operation`.
    result: type
    options: Mapping[str, Option] = OPTIONS
    takes_texts: bool = False  # And not messages.
    billed: bool = True


GENERATE = CallKind("generate", Response)
