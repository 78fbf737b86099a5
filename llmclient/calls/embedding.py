"""Embedding any number of texts, a batch at a time, with one model."""

import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

from llmclient import errors
from llmclient.calls.lookup import Errand, LookupCall, passed_over, request_for
from llmclient.calls.windows import check_lengths
from llmclient.core.messages import text_bytes
from llmclient.core.policies import is_count
from llmclient.core.response import NO_USAGE, Embeddings, Response, Usage
from llmclient.providers.base import Translation
from llmclient.providers.decoder import malformed
from llmclient.providers.draft import Draft
from llmclient.providers.lookups.embedding import Embedder, embedder_of
from llmclient.targets.target import Target
from llmclient.tenants.access import Access

_TOO_MANY = re.compile(r"batch|too many (inputs|tokens)|per.request|array length|at most \d+ (items|inputs)")


class _Job:
    """What the batches of one call share."""

    def __init__(self, errand: Errand, dimensions: int | None) -> None:
        self.errand = errand
        self.dimensions = self.width = dimensions
        able = {target: made for target in errand.roster.targets if (made := embedder_of(target.provider))}
        # In the order as written, so that neither a pool nor an outage changes the vector space.
        self.leader = next(iter(able), errand.roster.targets[0])
        model = self.leader.provider.model
        self.formats = {target: made for target, made in able.items() if target.provider.model == model}
        self.excuses = dict.fromkeys(able, f"its model is not {model}, and vectors of two models do not mix")
        # The strictest limits, so that any batch can fall back.
        self.most_texts = min((made.most_texts for made in self.formats.values()), default=1)
        self.most_bytes = min((made.most_bytes for made in self.formats.values()), default=1)
        tenant = errand.options.get("tenant") or errand.defaults.get("tenant")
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


class _EmbedCall(LookupCall[list[list[float]]]):
    operation = "embeddings"

    def __init__(self, job: _Job, texts: list[str]) -> None:
        super().__init__(job.errand)
        self._job = job
        self._texts = texts

    async def check_setup(self, targets: list[Target]) -> None:
        await super().check_setup([target for target in targets if target in self._job.formats])

    def access(self, target: Target) -> Access:
        self._format(target)  # This reason comes before a tenant's lack of a key.
        return super().access(target)

    def translate(self, target: Target, allowance: float = 0) -> Translation:
        format = self._format(target)
        body = format.body(self._texts, self._job.dimensions, self.extra_body(target))
        return request_for(target, format.path(), body, self._texts)

    def read(self, target: Target, data: bytes, draft: Draft) -> list[list[float]]:
        vectors, tokens, draft.model = self._format(target).read(data)
        if tokens is not None:
            draft.usage = Usage(tokens, 0)
        if len(vectors) != len(self._texts):
            raise malformed(f"the reply has {len(vectors)} vectors for {len(self._texts)} texts")
        width, wanted = len(vectors[0]), self._job.width
        if not width or any([len(vector) != width for vector in vectors]):
            raise malformed("the reply's vectors are empty or differ in length")
        if wanted is not None and width != wanted:
            whose = "that `dimensions` asks for" if self._job.dimensions else "of the earlier batches"
            message = f"its vectors have {width} numbers, not the {wanted} {whose}"
            raise errors.InvalidResponseError(message, code=errors.BAD_ANSWER, retryable=False)
        return vectors

    def _format(self, target: Target) -> Embedder:
        if target not in self._job.formats:
            raise passed_over(self._job.excuses.get(target, "it cannot embed"))
        return self._job.formats[target]


async def embed(errand: Errand, given: object, dimensions: int | None) -> Embeddings:
    texts = _read_texts(given)
    if dimensions is not None and not is_count(dimensions):
        raise errors.InvalidRequestError(f"dimensions must be a whole number, 1 or more, not {dimensions!r}")
    job = _Job(errand, dimensions)
    if not texts:
        return Embeddings([], job.leader.name, job.leader.provider.model, Usage(0, 0), ())
    for target in await check_lengths(errand, job.formats, texts):
        del job.formats[target]
        job.excuses[target] = "it cuts long texts, and these could not be counted"
    vectors: list[list[float]] = []
    answers: list[Response[Any]] = []
    while batch := job.batch(texts, len(vectors)):
        try:
            answers.append(await errand.run(call := _EmbedCall(job, batch)))
        except errors.ProviderError as error:
            if job.learn(error, len(batch)):
                continue
            if len(batch) < len(texts):  # A provider counts from the start of the batch.
                error.add_note(f"The batch was texts {len(vectors)} to {len(vectors) + len(batch) - 1}.")
            raise
        vectors += call.found
        job.width = len(vectors[0])
    counts = [answer.usage for answer in answers]
    usage = NO_USAGE if NO_USAGE in counts else sum(counts, NO_USAGE)  # A part would pass for the whole.
    notes = tuple(dict.fromkeys(note for answer in answers for note in answer.notes))
    return Embeddings(vectors, answers[-1].provider, answers[-1].model, usage, tuple(errand.attempts), notes)


def _read_texts(given: object) -> list[str]:
    if not isinstance(given, Iterable) or isinstance(given, bytes | bytearray | Set | Mapping):
        raise errors.InvalidRequestError(f"texts must be a string or a list, not {type(given).__name__}")
    texts = [given] if isinstance(given, str) else list(given)
    for index, text in enumerate(texts):
        if type(text) is not str:
            if not isinstance(text, str):
                raise errors.InvalidRequestError(f"text {index} must be a string, not {type(text).__name__}")
            texts[index] = str.__str__(text)  # The encoder takes no subclass, such as numpy's.
        if not text:
            raise errors.InvalidRequestError(f"text {index} is empty")
    return texts
