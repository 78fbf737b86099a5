"""Embedding any number of texts, a batch at a time, with one model."""

import math
import re
from array import array
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from typing import Any, cast

import anyio
from msgspec.structs import replace

from llmclient import errors
from llmclient.calls.chat import TEMPLATE_TOKENS, TURN_TOKENS
from llmclient.calls.lookup import CountText, EmbedOptions, Lookup, list_models, options_of
from llmclient.calls.options import CallKind
from llmclient.chain.call import CallContext
from llmclient.chain.operation import Estimate, PreparedRequest
from llmclient.chain.run import Run
from llmclient.core.messages import text_bytes
from llmclient.core.response import NO_USAGE, Embeddings, Usage
from llmclient.core.settings import BOOLEAN, COUNT, Option
from llmclient.errors import ContextLengthError, LlmError, ProviderError
from llmclient.extras import needs_extra
from llmclient.providers.decoder import malformed
from llmclient.providers.lookups.embedding import Embedder, embedder_of
from llmclient.providers.report import ReplyReport, check_prompt_was_read
from llmclient.targets.target import Target
from llmclient.tenants.access import Access

EMBED = CallKind(
    "embed",
    Embeddings,
    options_of(EmbedOptions, dimensions=Option(COUNT), array=Option(BOOLEAN)),
    takes_texts=True,
)
_TOO_MANY = re.compile(r"batch|too many (inputs|tokens)|per.request|array length|at most \d+ (items|inputs)")


class EmbeddingJob:
    """What the batches of one call share."""

    def __init__(self, call: CallContext) -> None:
        self.call = call
        self.dimensions = self.width = call.options.get("dimensions")
        able = {target: made for target in call.chain.targets if (made := embedder_of(target.provider))}
        # In the order as written, so that neither a pool nor an outage changes the vector space.
        self.leader = next(iter(able), call.chain.targets[0])
        model = self.leader.provider.model
        self.formats = {target: made for target, made in able.items() if target.provider.model == model}
        self.reasons_to_skip = dict.fromkeys(
            able, f"its model is not {model}, and vectors of two models do not mix"
        )
        # The strictest limits, so that any batch can fall back.
        self.most_texts = min((made.most_texts for made in self.formats.values()), default=1)
        self.most_bytes = min((made.most_bytes for made in self.formats.values()), default=1)
        tenant = call.tenant
        for limits in (tenant and tenant.limits, *(target.provider.limits for target in self.formats)):
            if limits and limits.tokens_per_minute:
                self.most_bytes = min(self.most_bytes, 4 * limits.tokens_per_minute)

    def batch(self, texts: list[str], start: int) -> list[str]:
        """A text that is over the size by itself goes alone."""
        batch, size = texts[start : start + self.most_texts], 0
        for count, text in enumerate(batch):
            if (size := size + text_bytes(text)) > self.most_bytes:
                return batch[: count or 1]
        return batch

    def learn(self, error: errors.ProviderError, count: int) -> bool:
        """Many servers copy a format and not its limits. Say whether another request may do better."""
        for cause in error.errors if isinstance(error, errors.AllProvidersFailedError) else (error,):
            refused = type(cause) is errors.BadRequestError
            text = f"{cause.code} {cause.message}".lower() if refused else ""
            if any([made.amend(text) for t, made in self.formats.items() if t.name == cause.provider]):
                return True
            if count > 1 and (cause.status == 413 or cause.code == "too_large" or _TOO_MANY.search(text)):
                self.most_texts = (count + 1) // 2
                return True
        return False


class _Embed(Lookup[Embeddings]):
    """One batch of texts."""

    name = "embed"

    def __init__(self, job: EmbeddingJob, texts: list[str]) -> None:
        super().__init__(job.call)
        self._job = job
        self._texts = texts

    def why_not(self, target: Target) -> str | None:
        return (
            None if target in self._job.formats else self._job.reasons_to_skip.get(target, "it cannot embed")
        )

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        embedder = self._job.formats[access.target]
        body = embedder.body(self._texts, self._job.dimensions, access.extra_body)
        return PreparedRequest.json(access.target.provider.address(embedder.path()), body, [])

    def estimate(self, access: Access, request: PreparedRequest) -> Estimate:
        return Estimate(sum(map(text_bytes, self._texts)), TEMPLATE_TOKENS + TURN_TOKENS * len(self._texts))

    def read(self, target: Target, request: PreparedRequest, body: bytes, report: ReplyReport) -> Embeddings:
        vectors, tokens, report.model = self._job.formats[target].read(body)
        if tokens is not None:
            report.usage = Usage(tokens, 0)
        if len(vectors) != len(self._texts):
            raise malformed(f"the reply has {len(vectors)} vectors for {len(self._texts)} texts")
        width, wanted = len(vectors[0]), self._job.width
        if not width or any([len(vector) != width for vector in vectors]):
            raise malformed("the reply's vectors are empty or differ in length")
        if wanted is not None and width != wanted:
            whose = "that `dimensions` asks for" if self._job.dimensions else "of the earlier batches"
            message = f"its vectors have {width} numbers, not the {wanted} {whose}"
            raise errors.InvalidResponseError(message, code=errors.BAD_ANSWER, retryable=False)
        if target.quirks["may_cut_prompt"]:
            check_prompt_was_read(
                self._texts, len(request.body), report.usage, is_one_prompt=len(vectors) == 1
            )
        model = report.model or target.provider.model
        # The rows stay as they were read until `as_asked` gives them their final form.
        return Embeddings(cast(Any, vectors), target.name, model, report.usage, (), tuple(request.notes))


async def embed(
    call: CallContext,
    texts: list[str],
    places: Sequence[int] | None = None,
    on_batch: Callable[[list[str], Embeddings], Awaitable[None]] | None = None,
) -> Embeddings:
    """`places` gives each text's index for errors, if these are only some of the caller's texts."""
    job, places = EmbeddingJob(call), places or range(len(texts))
    if not texts:
        return Embeddings([], job.leader.name, job.leader.provider.model, Usage(0, 0), ())
    for target in await _check_lengths(call, job.formats, texts, places):
        del job.formats[target]
        job.reasons_to_skip[target] = "it cuts long texts, and these could not be counted"
    vectors: list[list[float]] = []
    answers: list[Embeddings] = []
    while batch := job.batch(texts, len(vectors)):
        try:
            answers.append(await Run(_Embed(job, batch)).complete())
        except errors.ProviderError as error:
            if job.learn(error, len(batch)):
                continue
            if len(batch) < len(texts):  # A provider counts from the start of the batch.
                first, last = places[len(vectors)], places[len(vectors) + len(batch) - 1]
                error.add_note(f"The batch was texts {first} to {last}.")
            raise
        if on_batch is not None:
            await on_batch(batch, answers[-1])
        vectors += answers[-1].vectors
        job.width = len(vectors[0])
    counts = [answer.usage for answer in answers]
    usage = NO_USAGE if NO_USAGE in counts else sum(counts, NO_USAGE)  # A part would pass for the whole.
    notes = tuple(dict.fromkeys(note for answer in answers for note in answer.notes))
    return Embeddings(vectors, answers[-1].provider, answers[-1].model, usage, tuple(call.attempts), notes)


def as_asked(call: CallContext, result: Embeddings) -> Embeddings:
    """The result with its vectors as lists of floats or, with `array=True`, as one array."""
    rows: list[Any] = result.vectors
    if not call.options.get("array"):
        return replace(result, vectors=[row.tolist() if isinstance(row, array) else row for row in rows])
    numpy = import_numpy()
    matrix = numpy.empty((len(rows), len(rows[0]) if rows else 0), numpy.float32)
    for index, row in enumerate(rows):
        matrix[index] = row
    return replace(result, vectors=matrix)


def import_numpy() -> Any:
    with needs_extra("numpy", "embed(array=True)"):
        import numpy
    return numpy


def read_texts(given: object, what: str = "text") -> list[str]:
    if not isinstance(given, Iterable) or isinstance(given, bytes | bytearray | Set | Mapping):
        raise errors.InvalidRequestError(f"{what}s must be a string or a list, not {type(given).__name__}")
    texts = [given] if isinstance(given, str) else list(given)
    for index, text in enumerate(texts):
        if type(text) is not str:
            if not isinstance(text, str):
                raise errors.InvalidRequestError(
                    f"{what} {index} must be a string, not {type(text).__name__}"
                )
            texts[index] = str.__str__(text)  # The encoder takes no subclass, such as numpy's.
        if not text:
            raise errors.InvalidRequestError(f"{what} {index} is empty")
    return texts


_AT_ONCE = 8
_MARKERS = 2  # Tokens that a tokenizer may put round a text.


async def _check_lengths(
    call: CallContext, formats: Mapping[Target, Embedder], texts: list[str], places: Sequence[int]
) -> list[Target]:
    """For providers that cut long texts and say nothing: raise if one is too long, before any is paid for.

    Returns the providers for which nobody could tell.
    """
    cutting = {target: format for target, format in formats.items() if format.cuts_after}
    if not cutting:
        return []
    targets = list(cutting)
    window = min(format.cuts_after or 0 for format in cutting.values())
    # No token is shorter than a byte, so most texts need no count.
    doubtful = [index for index, text in enumerate(texts) if text_bytes(text) + _MARKERS > window]
    try:
        counts = await _count(call, targets, {texts[index] for index in doubtful})
        if max(counts.values(), default=0) > window and cutting[targets[0]].may_take_more:
            model = targets[0].provider.model.removeprefix("models/")
            listed = await list_models(call, targets)
            window = next((info.max_input_tokens for info in listed if info.id == model), None) or window
    except ProviderError as error:
        if len(cutting) < len(formats):
            return targets
        error.attempts = tuple(call.attempts)
        error.add_note(
            f"Texts of about {window} bytes or more are counted first: this provider cuts long ones."
        )
        raise
    for index in doubtful:
        if (count := counts[texts[index]]) > window:
            message = f"text {places[index]} has {count} tokens, and the model would cut it at {window}"
            too_long = ContextLengthError(message, provider=targets[0].name, code="would_truncate")
            too_long.attempts = tuple(call.attempts)
            raise too_long
    return []


async def _count(call: CallContext, targets: list[Target], waiting: set[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    failures: list[LlmError] = []

    async def work() -> None:
        while waiting:
            text = waiting.pop()
            try:
                counts[text] = await Run(CountText(call, text), targets).complete()
            except LlmError as error:
                failures.append(error)
                return group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for _ in range(min(_AT_ONCE, len(waiting))):
            group.start_soon(work)
    if failures:
        raise failures[0]
    return counts
