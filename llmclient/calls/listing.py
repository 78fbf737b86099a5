"""Listing a provider's models, page by page."""

from msgspec.structs import replace

from llmclient import codec
from llmclient.calls.lookup import Errand, LookupCall, passed_over, request_for
from llmclient.core.response import ModelInfo
from llmclient.errors import InvalidResponseError, ProviderError
from llmclient.providers.base import Translation
from llmclient.providers.decoder import malformed
from llmclient.providers.draft import Draft
from llmclient.providers.lookups.listing import Page, lister_of
from llmclient.targets.target import Target

_MOST_PAGES = 1000
_MOST_MODELS = 100_000


class _PageCall(LookupCall[Page]):
    operation = "list_models"
    billed = False

    def __init__(self, errand: Errand, cursors: list[str], models: int) -> None:
        super().__init__(errand)
        self._cursors = cursors  # Of every page after the first, up to this one.
        self._models = models  # On the pages before.

    def translate(self, target: Target, allowance: float = 0) -> Translation:
        if (format := lister_of(target.provider)) is None:
            raise passed_over("it cannot list its models")
        return request_for(target, format.path(self._cursors[-1] if self._cursors else None))

    def read(self, target: Target, data: bytes, draft: Draft) -> Page:
        format = lister_of(target.provider)
        assert format is not None
        page = format.read(codec.decode(data, codec.ANY))
        if (cursor := page.cursor) is None:
            return page
        if not (isinstance(cursor, str) and cursor.isprintable()):
            raise malformed("the reply's cursor is not text")
        if cursor in self._cursors or len(self._cursors) + 1 >= _MOST_PAGES or self._models > _MOST_MODELS:
            raise InvalidResponseError("its list of models does not end", code="endless", retryable=False)
        return page


async def list_models(errand: Errand, targets: list[Target]) -> list[ModelInfo]:
    while True:
        await errand.run(first := _PageCall(errand, [], 0), targets)
        target = first.answered_by
        try:
            return await _read_on(errand, target, first.found)
        except ProviderError:
            # A cursor means nothing to another provider, so the next one starts from its own first page.
            if not (targets := targets[targets.index(target) + 1 :]):
                raise


async def _read_on(errand: Errand, target: Target, page: Page) -> list[ModelInfo]:
    models: dict[str, ModelInfo] = {}
    cursors: list[str] = []
    while True:
        models.update({model.id: replace(model, provider=target.name) for model in page.models})
        if page.cursor is None:
            return list(models.values())
        cursors.append(page.cursor)
        await errand.run(call := _PageCall(errand, cursors, len(models)), [target])
        page = call.found
