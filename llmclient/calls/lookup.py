"""Calls whose reply is one JSON body: what they share, counting tokens, and listing models."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, TypeVar

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.calls.options import OPTIONS, CallKind
from llmclient.chain.call import CallContext
from llmclient.chain.exchange import Exchange
from llmclient.chain.operation import Operation, PreparedRequest
from llmclient.chain.run import Run
from llmclient.core.messages import ChatMessage
from llmclient.core.policies import Timeouts
from llmclient.core.response import ModelInfo, Usage
from llmclient.core.settings import Option, merge
from llmclient.errors import InvalidResponseError, ProviderError
from llmclient.providers import verbatim
from llmclient.providers.base import translate
from llmclient.providers.decoder import BodyDecoder, malformed, read_json
from llmclient.providers.lookups.counting import counter_of
from llmclient.providers.lookups.listing import Page, lister_of
from llmclient.providers.report import ReplyReport
from llmclient.targets.pool import Providers
from llmclient.targets.target import Target
from llmclient.tenants.access import Access
from llmclient.tenants.tenant import Tenant

T = TypeVar("T")

_MOST_PAGES = 1000
_MOST_MODELS = 100_000


class ListOptions(TypedDict, total=False):
    """The keywords of `list_models`."""

    providers: Providers | None
    timeout: float | Timeouts | None
    total_timeout: float | None
    tenant: Tenant | None
    headers: Mapping[str, Mapping[str, str]] | None
    metadata: Mapping[str, Any] | None


class RerankOptions(ListOptions, total=False):
    """The keywords of `rerank`."""

    model: str | Mapping[str, str] | None
    extra_body: Mapping[str, Mapping[str, Any]] | None


class EmbedOptions(RerankOptions, total=False):
    """The keywords of `embed`."""

    response_cache: bool | Literal["refresh"] | None


def options_of(keywords: type, **own: Option) -> dict[str, Option]:
    """The options that a TypedDict names, and those that only one call has."""
    return {name: OPTIONS[name] for name in keywords.__annotations__} | own


COUNT_TOKENS = CallKind("count_tokens", int, billed=False)
LIST_MODELS = CallKind("list_models", list, options_of(ListOptions), billed=False)


class Lookup(Operation[T]):
    """An operation whose reply is one JSON body. Override `prepare` and `read`."""

    def read(self, target: Target, request: PreparedRequest, body: bytes, report: ReplyReport) -> T:
        """The result. Any error that a body of the wrong shape causes here becomes a `ProviderError`."""
        raise NotImplementedError

    def decoder(self, target: Target, request: PreparedRequest) -> BodyDecoder[T]:
        def read(body: bytes, report: ReplyReport) -> T:
            result = read_json(body, lambda json: self.read(target, request, json, report))
            if not self.billed:
                report.usage = Usage(0, 0)
            return result

        return BodyDecoder(read)

    async def finish(self, exchange: Exchange) -> T:
        assert isinstance(exchange.decoder, BodyDecoder)
        result: T = exchange.decoder.value
        return result


class CountTokens(Lookup[int]):
    """Counts a prompt as `generate` would send it."""

    name = "count_tokens"
    billed = False

    def __init__(self, call: CallContext, messages: list[ChatMessage]) -> None:
        super().__init__(call)
        self._messages = messages

    def why_not(self, target: Target) -> str | None:
        return None if counter_of(target.provider) else "it cannot count tokens"

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        provider = access.target.provider
        counter = counter_of(provider)
        assert counter is not None
        # The counter keeps only the fields that it knows, so the call's own `extra_body` is added after it.
        body = merge(counter.body(self._chat_body(access)), self._extra_body(access))
        prepared = PreparedRequest.json(provider.address(counter.path), body, [], counter.field)
        if (received := self.call.options.get("verbatim")) and received.format == provider.format:
            prepared.headers = received.headers
        return prepared

    def read(self, target: Target, request: PreparedRequest, body: bytes, report: ReplyReport) -> int:
        count = msgspec.convert(codec.decode(body, codec.OBJECT)[request.context], int, strict=False)
        if count < 0:
            raise malformed("the reply's count is negative")
        return count

    def _chat_body(self, access: Access) -> dict[str, Any]:
        target, tenant = access.target, access.tenant
        # Of the defaults, only `system` is a part of the prompt.
        settings = {
            "system": target.defaults.get("system"),
            **self.call.options,
            "identity": tenant and tenant.system,
        }
        asked = target.provider, target.quirks, self._messages, settings, target.extra_body, False, False
        if "verbatim" in settings:
            return verbatim.translate_received(*asked, self.call.given)[1]
        return translate(*asked)[1]

    def _extra_body(self, access: Access) -> Mapping[str, Any]:
        return access.call_body or {}


class CountText(CountTokens):
    """Counts one text with nothing added to it."""

    def __init__(self, call: CallContext, text: str) -> None:
        super().__init__(call, [ChatMessage("user", text)])

    def _chat_body(self, access: Access) -> dict[str, Any]:
        return translate(access.target.provider, access.target.quirks, self._messages, {}, {})[1]

    def _extra_body(self, access: Access) -> Mapping[str, Any]:
        return {}


class _ListPage(Lookup[tuple[Target, Page]]):
    """One page of models, and the provider that gave it."""

    name = "list_models"
    billed = False

    def __init__(self, call: CallContext, cursors: list[str], models: int) -> None:
        super().__init__(call)
        self._cursors = cursors  # Of every page after the first, up to this one.
        self._models = models  # On the pages before.

    def why_not(self, target: Target) -> str | None:
        return None if lister_of(target.provider) else "it cannot list its models"

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        provider = access.target.provider
        lister = lister_of(provider)
        assert lister is not None
        url = provider.address(lister.path(self._cursors[-1] if self._cursors else None))
        return PreparedRequest("GET", url, context=lister)

    def read(
        self, target: Target, request: PreparedRequest, body: bytes, report: ReplyReport
    ) -> tuple[Target, Page]:
        page: Page = request.context.read(codec.decode(body, codec.ANY))
        if (cursor := page.cursor) is not None:
            if not (isinstance(cursor, str) and cursor.isprintable()):
                raise malformed("the reply's cursor is not text")
            if (
                cursor in self._cursors
                or len(self._cursors) + 1 >= _MOST_PAGES
                or self._models > _MOST_MODELS
            ):
                raise InvalidResponseError("its list of models does not end", code="endless", retryable=False)
        return target, page


async def list_models(call: CallContext, targets: list[Target]) -> list[ModelInfo]:
    while True:
        target, page = await Run(_ListPage(call, [], 0), targets).complete()
        try:
            return await _read_on(call, target, page)
        except ProviderError:
            # A cursor means nothing to another provider, so the next one starts from its own first page.
            if not (targets := targets[targets.index(target) + 1 :]):
                raise


async def _read_on(call: CallContext, target: Target, page: Page) -> list[ModelInfo]:
    models: dict[str, ModelInfo] = {}
    cursors: list[str] = []
    while True:
        models.update({model.id: replace(model, provider=target.name) for model in page.models})
        if page.cursor is None:
            return list(models.values())
        cursors.append(page.cursor)
        _, page = await Run(_ListPage(call, cursors, len(models)), [target]).complete()
