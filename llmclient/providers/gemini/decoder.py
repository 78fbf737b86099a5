"""Replies in Gemini's generateContent format."""

from typing import Any

import msgspec

from llmclient.core import codec
from llmclient.core.errors import InvalidRequestError
from llmclient.core.media import Media
from llmclient.core.messages import Reasoning, Text
from llmclient.core.response import FinishReason, Usage, add_counts
from llmclient.providers.decoder import Decoder, reader
from llmclient.providers.failures import classify, read_finish

_BLOCKED = "SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR ESCALATION PUP_LIMITED_DISABLED"
FINISH_REASONS: dict[str, FinishReason] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(_BLOCKED.split(), "content_filter"),
}
OF_NEXT_MEDIA = "of_next_media"


class _Content(msgspec.Struct, gc=False):
    parts: list[dict[str, Any]] | None = None


class _Candidate(msgspec.Struct, rename="camel", gc=False):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None


class _Feedback(msgspec.Struct, rename="camel", gc=False):
    block_reason: str | None = None


class _Usage(msgspec.Struct, rename="camel", gc=False):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _Frame(msgspec.Struct, rename="camel", gc=False):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _Usage | None = None
    model_version: str | None = None
    response_id: str | None = None
    error: Any = None


_FRAME = reader(_Frame)
_BODY: msgspec.json.Decoder[_Frame | list[_Frame]] = reader(_Frame | list[_Frame])


class GeminiDecoder(Decoder):
    """The stream has no closing event: it ends with a finish reason, perhaps more usage, and then nothing."""

    _finish: tuple[FinishReason, str] | None = None
    _usage: _Usage | None = None

    def on_event(self, name: bytes, data: bytes) -> None:
        if name in (b"", b"message", b"error"):
            self._on_frame(codec.decode(data, _FRAME))

    def on_body(self, data: bytes) -> None:
        body = codec.decode(data, _BODY)
        for frame in body if isinstance(body, list) else [body]:
            self._on_frame(frame)
        if self._finish is None and not isinstance(body, list) and not self.draft.is_empty:
            self.draft.finish("other", None)

    def on_end(self) -> None:
        if self._finish is not None:
            self.draft.finish(*self._finish)

    def _on_frame(self, frame: _Frame) -> None:
        draft = self.draft
        if frame.error:
            raise classify({"error": frame.error})
        draft.model = frame.model_version or draft.model
        draft.request_id = draft.response_id = frame.response_id or draft.response_id
        if (usage := frame.usage_metadata) is not None and usage != self._usage:
            self._count(usage)
        if frame.prompt_feedback and (blocked := frame.prompt_feedback.block_reason):
            self._finish = ("content_filter", blocked)
        for candidate in frame.candidates or ():
            if candidate.index:
                continue
            raw = candidate.finish_reason
            if raw and raw != "FINISH_REASON_UNSPECIFIED":  # First, so that a botched call is not given out.
                blocked_image: FinishReason | None = "content_filter" if "IMAGE_" in raw else None
                self._finish = (FINISH_REASONS.get(raw, blocked_image) or read_finish(raw), raw)
            self._on_parts((candidate.content and candidate.content.parts) or [])

    def _count(self, usage: _Usage) -> None:
        self._usage = usage
        sent, made = usage.prompt_token_count, usage.candidates_token_count
        thoughts = usage.thoughts_token_count
        if sent is None and made is None and thoughts is None:
            return
        if usage.tool_use_prompt_token_count:
            sent = add_counts(sent, usage.tool_use_prompt_token_count)
        self.draft.usage = Usage(
            sent, (made or 0) + (thoughts or 0), usage.cached_content_token_count, None, thoughts
        )

    def _on_parts(self, parts: list[dict[str, Any]]) -> None:
        """A frame's first text goes on with the last frame's. Within a frame, a signed part stands alone."""
        draft = self.draft
        own = None
        for position, part in enumerate(parts):
            signed_before, signature = own, part.get("thoughtSignature")
            own = {"thoughtSignature": signature} if signature else None
            if "text" in part:
                if position and (signed_before or (own and part["text"])):
                    draft.split()
                thought = part.get("thought")
                (draft.reasoning if thought else draft.text)(part["text"])
                if own:
                    draft.sign(Reasoning if thought else Text, own)
            elif call := part.get("functionCall"):
                draft.call(call.get("id"), call.get("name"), call.get("args"), own)
            elif (inline := part.get("inlineData")) and not part.get("thought"):
                if own:  # Media goes to any provider, so its signature is kept in a part before it.
                    draft.opaque({OF_NEXT_MEDIA: own})
                try:
                    draft.media(Media(inline["mimeType"], msgspec.convert(inline["data"], bytes)))
                except InvalidRequestError as error:
                    raise ValueError(str(error)) from None
            elif part.keys() == {"thoughtSignature"} and own:
                draft.sign(Text, own)
            elif part:
                draft.opaque(part)
