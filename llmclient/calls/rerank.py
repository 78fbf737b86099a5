"""Ranking documents by how well they answer a query."""

import math
from typing import Any

import msgspec

from llmclient import codec
from llmclient.calls.chat import TEMPLATE_TOKENS
from llmclient.calls.embedding import read_texts
from llmclient.calls.lookup import Lookup, RerankOptions, options_of
from llmclient.calls.options import CallKind
from llmclient.chain.call import CallContext
from llmclient.chain.operation import Estimate, PreparedRequest
from llmclient.chain.run import Run
from llmclient.core.messages import text_bytes
from llmclient.core.prices import dollars
from llmclient.core.response import RankedDocument, Reranking, Usage
from llmclient.core.settings import COUNT, Option, merge
from llmclient.errors import BAD_ANSWER, InvalidRequestError
from llmclient.providers.decoder import malformed, reader
from llmclient.providers.report import ReplyReport
from llmclient.targets.target import Target
from llmclient.tenants.access import Access

RERANK = CallKind("rerank", Reranking, options_of(RerankOptions, top_n=Option(COUNT)), takes_texts=True)
_VENDORS = ("cohere", "voyage", "openrouter", "vllm", "llamacpp")
_COHERE_CUTS_AT = 4096  # Tokens of a document, unless it is given a higher figure.


class _Result(msgspec.Struct):
    index: int
    relevance_score: float


class _Usage(msgspec.Struct):
    total_tokens: int | None = None
    cost: Any = None


class _Billed(msgspec.Struct):
    input_tokens: int | None = None


class _Meta(msgspec.Struct):
    billed_units: _Billed = msgspec.field(default_factory=_Billed)


class _Reply(msgspec.Struct):
    results: list[_Result] | None = None
    data: list[_Result] | None = None  # Voyage's name for them.
    model: str | None = None
    usage: _Usage | None = None
    meta: _Meta | None = None


_READER = reader(_Reply)


class _Rerank(Lookup[Reranking]):
    """All the documents go in one request, since the scores of two models cannot be compared."""

    name = "rerank"

    def __init__(self, call: CallContext, query: str, documents: list[str]) -> None:
        super().__init__(call)
        self._query, self._documents = query, documents
        self._wanted = min(call.options.get("top_n", len(documents)), len(documents))

    def why_not(self, target: Target) -> str | None:
        provider = target.provider
        # A server that was named only by its URL may be any of these, so it is asked.
        may = provider.vendor.name in _VENDORS or (
            provider.format == "openai-chat" and not provider.is_vendors
        )
        return None if may and "rerank" not in provider.quirks["lacks"] else "it cannot rerank"

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        provider = access.target.provider
        body: dict[str, Any] = {"model": provider.model, "query": self._query, "documents": self._documents}
        # Left to themselves, these two cut a long document and say nothing.
        if provider.vendor.name == "voyage":
            body |= {"top_k": self._wanted, "truncation": False}
        else:
            body["top_n"] = self._wanted
        if (
            provider.vendor.name == "cohere"
            and (longest := max(map(text_bytes, self._documents))) > _COHERE_CUTS_AT
        ):
            body["max_tokens_per_doc"] = longest
        return PreparedRequest.json(provider.address("/rerank"), merge(body, access.extra_body), [])

    def estimate(self, access: Access, request: PreparedRequest) -> Estimate:
        count = len(self._documents)  # The model reads the query once for each.
        size = count * text_bytes(self._query) + sum(map(text_bytes, self._documents))
        return Estimate(size, count * TEMPLATE_TOKENS)

    def read(self, target: Target, request: PreparedRequest, body: bytes, report: ReplyReport) -> Reranking:
        reply = codec.decode(body, _READER)
        usage, billed = reply.usage or _Usage(), (reply.meta or _Meta()).billed_units
        if (tokens := usage.total_tokens or billed.input_tokens) is not None:
            report.usage = Usage(tokens, 0)
        report.model, report.cost = reply.model, dollars(usage.cost)
        results = reply.results or reply.data or []
        indexes = {result.index for result in results}
        if len(indexes) < max(len(results), self._wanted) or not indexes <= set(range(len(self._documents))):
            raise malformed(f"the reply does not rank {self._wanted} different documents of those sent")
        if not all([math.isfinite(result.relevance_score) for result in results]):
            raise malformed("the reply has a score that is NaN or infinite", BAD_ANSWER)
        best = sorted(results, key=lambda result: (-result.relevance_score, result.index))[: self._wanted]
        ranked = [RankedDocument(one.index, one.relevance_score, self._documents[one.index]) for one in best]
        model = reply.model or target.provider.model
        return Reranking(ranked, target.name, model, report.usage, (), tuple(request.notes))


def read_query_and_documents(query: object, documents: object) -> list[str]:
    if not isinstance(query, str) or not query.strip():
        raise InvalidRequestError("the query must be a string that is not empty")
    if isinstance(documents, str):
        raise InvalidRequestError("documents must be a list of strings, not one string")
    return [query, *read_texts(documents, "document")]


async def rerank(call: CallContext, texts: list[str]) -> Reranking:
    """`texts` is the query and then the documents, as hooks see them."""
    query, *documents = read_query_and_documents(texts[0] if texts else None, texts[1:])
    if not documents:
        first = call.chain.targets[0]
        return Reranking([], first.name, first.provider.model, Usage(0, 0), ())
    result = await Run(_Rerank(call, query, documents)).complete()
    return msgspec.structs.replace(result, attempts=tuple(call.attempts))
