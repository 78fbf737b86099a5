"""Keeping long texts from an embedding provider that would cut them and say nothing."""

from collections.abc import Mapping

import anyio

from llmclient.calls.counting import TextCount
from llmclient.calls.listing import list_models
from llmclient.calls.lookup import Errand
from llmclient.core.messages import text_bytes
from llmclient.errors import ContextLengthError, LlmError, ProviderError
from llmclient.providers.lookups.embedding import Embedder
from llmclient.targets.target import Target

_AT_ONCE = 8
_MARKERS = 2  # Tokens that a tokenizer may put round a text.


async def check_lengths(errand: Errand, formats: Mapping[Target, Embedder], texts: list[str]) -> list[Target]:
    """Raise if a text is too long, before any is paid for. Give the targets for which nobody could tell."""
    cutting = {target: format for target, format in formats.items() if format.cuts_after}
    if not cutting:
        return []
    targets = list(cutting)
    window = min(format.cuts_after or 0 for format in cutting.values())
    # No token is shorter than a byte, so most texts need no count.
    doubtful = [index for index, text in enumerate(texts) if text_bytes(text) + _MARKERS > window]
    try:
        counts = await _count(errand, targets, {texts[index] for index in doubtful})
        if max(counts.values(), default=0) > window and cutting[targets[0]].may_take_more:
            model = targets[0].provider.model.removeprefix("models/")
            listed = await list_models(errand, targets)
            window = next((info.max_input_tokens for info in listed if info.id == model), None) or window
    except ProviderError as error:
        if len(cutting) < len(formats):
            return targets
        error.attempts = tuple(errand.attempts)
        error.add_note(
            f"Texts of about {window} bytes or more are counted first: this provider cuts long ones."
        )
        raise
    for index in doubtful:
        if (count := counts[texts[index]]) > window:
            message = f"text {index} has {count} tokens, and the model would cut it at {window}"
            too_long = ContextLengthError(message, provider=targets[0].name, code="would_truncate")
            too_long.attempts = tuple(errand.attempts)
            raise too_long
    return []


async def _count(errand: Errand, targets: list[Target], waiting: set[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    failures: list[LlmError] = []

    async def work() -> None:
        while waiting:
            call = TextCount(errand, text := waiting.pop())
            try:
                await errand.run(call, targets)
            except LlmError as error:
                failures.append(error)
                return group.cancel_scope.cancel()
            counts[text] = call.found

    async with anyio.create_task_group() as group:
        for _ in range(min(_AT_ONCE, len(waiting))):
            group.start_soon(work)
    if failures:
        raise failures[0]
    return counts
