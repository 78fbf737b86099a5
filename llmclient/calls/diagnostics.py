"""Looking at a chain: what each provider would be sent, whether it works, and what the breaker knows."""

import os
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import msgspec
from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.calls.chat import Chat
from llmclient.calls.options import CallKind
from llmclient.chain.call import CallContext
from llmclient.chain.run import Run, scope_for
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Check, Note, Preview
from llmclient.core.secrets import (
    MASK,
    mask_body,
    mask_headers,
    mask_url,
    scrub,
)
from llmclient.errors import AuthenticationError, InvalidRequestError, LlmError, ProviderError
from llmclient.targets.target import Target
from llmclient.tenants.access import Access

OperationName: TypeAlias = Literal["generate", "embed", "rerank", "count_tokens", "list_models"]

CHECK = CallKind("check", list)
_SHORTEST_KEY = 12  # A placeholder such as "ollama" or "lm-studio" is also an ordinary part of a request.


def preview(chat: Chat, target: Target, notes: tuple[Note, ...]) -> Preview:
    provider = target.provider
    try:
        access = chat.call.access(target)
        known = _known_secrets(access)
        chat.hide_secrets(known)
        # `extra_body` is masked before it joins the body, so that the prompt and tools are shown as they are.
        request = chat.prepare(replace(access, extra_body=mask_body(access.extra_body, known)))
    except ProviderError as error:
        error.provider = target.name
        return Preview(target.name, provider.base_url, {}, {}, notes, error)
    is_keyed = access.key or provider.api_key or (provider.endpoint.trusted and provider.vendor.hosted)
    headers = mask_headers(access.headers(MASK if is_keyed else None, chat.settings(target)), known)
    url, body = scrub(mask_url(request.url), known), codec.OBJECT.decode(request.body)
    return Preview(target.name, url, headers, body, (*notes, *request.notes))


def _known_secrets(access: Access) -> list[str]:
    """A secret from one place may have been copied to another, where its name gives nothing away."""
    provider = access.target.provider
    found = [
        access.key,
        provider.api_key,
        *(os.environ.get(variable) for variable in provider.vendor.key_variables),
        *access.secrets(),
    ]
    return [text.strip() for text in found if isinstance(text, str) and len(text.strip()) >= _SHORTEST_KEY]


class _TinyChat(Chat):
    def settings(self, target: Target) -> Mapping[str, Any]:
        """The least that every provider takes. No default prompt or tool goes along."""
        return {"max_tokens": 16}


async def check_all(whole: CallContext, messages: list[ChatMessage]) -> list[Check]:
    import anyio

    rows: dict[Target, Check] = {}
    services, chain = whole.services, whole.chain
    options = {**whole.options, "tenant": whole.tenant, "metadata": whole.metadata}

    async def check(target: Target) -> None:
        call = CallContext(replace(services, retries=0), chain, options, {}, whole.id)
        began, error = time.perf_counter(), None
        try:
            await Run(_TinyChat(call, messages), [target]).complete()
        except LlmError as failure:
            error = failure
        elapsed = (time.perf_counter() - began) * 1000
        rows[target] = Check(target.name, target.provider.model, error is None, elapsed, error)

    # Now, or the first row's latency would include the engine's import.
    await (services.guarded_engines if chain.untrusted else services.engines).open(runtime.current())
    async with anyio.create_task_group() as group:
        for target in chain.targets:
            group.start_soon(check, target)
    return [rows[target] for target in chain.targets]


class Health(msgspec.Struct, frozen=True):
    """`state` is `healthy`, `resting`, `probing` (its rest is over) or `held` (it asked us to wait).

    `failures` counts those in a row, and `wait` is the seconds left of a rest or a hold.
    """

    provider: str
    model: str
    state: Literal["healthy", "resting", "probing", "held"]
    failures: int
    wait: float
    in_flight: int


def health_of(call: CallContext, target: Target, operation: OperationName) -> Health:
    if operation not in (names := get_args(OperationName)):
        raise InvalidRequestError(f"operation must be {' or '.join(map(repr, names))}, not {operation!r}")
    try:
        scope = call.access(target).scope
    except AuthenticationError:  # The tenant has no key for it, so only the endpoint's health applies.
        scope = replace(target.scope, credential="")
    now = call.services.gate.state.standing(scope_for(scope, operation))
    return Health(
        target.name, target.provider.model, now.state, now.failures, now.wait, len(target.in_flight)
    )
