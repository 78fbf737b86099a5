"""OpenAI's Chat Completions, as callers speak it."""

import time
from typing import Any

from llmclient import codec
from llmclient.core import openai_shape
from llmclient.core.citations import Citation
from llmclient.core.messages import ChatMessage, Media
from llmclient.core.response import Response, TokenLogprob, Usage
from llmclient.gateway import seals
from llmclient.gateway.dialects.base import Copier, Dialect, Writer, encode, frame, new_id
from llmclient.gateway.dialects.reading import Reading
from llmclient.gateway.refusals import Refusal

_DONE = b"data: [DONE]\n\n"
_SAME_NAMES = (
    "temperature top_p top_k frequency_penalty presence_penalty seed stop logprobs top_logprobs "
    "parallel_tool_calls"
).split()
# With these left out, the answer would be of another kind than was asked for.
_ESSENTIAL = ("functions", "function_call", "audio", "grammar")


def read_effort(reading: Reading, effort: Any) -> None:
    reading.option("reasoning", "off" if effort == "none" else effort, is_hint=True)


def read_choice(reading: Reading) -> None:
    """`tool_choice`, in either of OpenAI's formats."""
    choice = reading.take("tool_choice", str, dict)
    if type(choice) is dict and choice.get("type", "function") != "function":
        reading.cannot_translate(f"a tool_choice of type {choice.get('type')!r:.40}")
    else:
        reading.option("tool_choice", "required" if choice == "any" else choice)


def read_format(reading: Reading, kind: Any, spec: Any) -> None:
    """The format of the answer, in either of OpenAI's formats."""
    if kind == "json_object":
        reading.output({"type": "object"})
    elif kind == "json_schema" and type(spec) is dict:
        reading.output(spec.get("schema"), spec.get("name"))
    elif kind not in (None, "text"):
        reading.cannot_translate(f"an output format of type {kind!r:.40}")


def write_logprob(token: TokenLogprob, is_top: bool = False) -> dict[str, Any]:
    top = {} if is_top else {"top_logprobs": [write_logprob(other, True) for other in token.top]}
    return {"token": token.token, "logprob": token.logprob, "bytes": token.bytes, **top}


def write_citation(citation: Citation, offset: int = 0) -> dict[str, Any]:
    """The fields of a `url_citation`. A document with no URL is named by its place in the prompt."""
    url = citation.url or f"document:{citation.file_id or citation.document or 0}"
    start, end = (max(0, (at or 0) - offset) for at in (citation.start, citation.end))
    return {"url": url, "title": citation.title or "", "start_index": start, "end_index": end}


def _search_tool(reading: Reading) -> list[dict[str, Any]]:
    """`web_search_options`, as the tool that it stands for."""
    if (wanted := reading.take("web_search_options", dict)) is None:
        return []
    reading.lose_rest(wanted, "web_search_options.", "user_location")
    place = wanted.get("user_location")
    return [
        {"type": "web_search", "user_location": place.get("approximate") if type(place) is dict else None}
    ]


def _read_tool(reading: Reading, spec: dict[str, Any]) -> Any:
    if spec.get("type") not in (None, "function"):
        return reading.provider_tool(spec)
    function = spec.get("function")
    if type(function) is dict and "cache_control" in spec:
        function = {**function, "cache_control": spec["cache_control"]}
    return reading.function(function, "parameters")


def _read_message(item: dict[str, Any]) -> list[ChatMessage]:
    if item.get("role") == "assistant" and type(images := item.get("images")) is list:
        said = item.get("content") or []
        item = {**item, "images": None, "content": [*(said if type(said) is list else [said]), *images]}
    elif item.get("role") == "assistant" and item.get("content") is None:
        item = {**item, "content": ""}
    return [openai_shape.read_message(item)]


def _unseal(item: dict[str, Any]) -> list[str]:
    """Take the gateway's seals out of a message, and return them."""
    found = []
    if "tool_call_id" in item:
        item["tool_call_id"] = seals.split_id(item["tool_call_id"])[0]
    if type(details := item.get("reasoning_details")) is list:
        found = [d["data"] for d in details if type(d) is dict and seals.is_seal(d.get("data"))]
    for call in calls if type(calls := item.get("tool_calls")) is list else ():
        if type(call) is dict and "id" in call:
            call["id"], seal = seals.split_id(call["id"])
            found += [seal] if seal else []
    for key in ("reasoning_details", "reasoning_content", "reasoning") if found else ():
        item.pop(key, None)
    return found


def _write_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.input_tokens or 0,
        "completion_tokens": usage.output_tokens or 0,
        "total_tokens": usage.total_tokens or 0,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens or 0},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
    }


class ChatWriter(Writer):
    def start(self) -> None:
        self._head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": self.model}
        self._images: list[dict[str, Any]] = []
        self._delta({"role": "assistant", "content": ""})

    def text(self, piece: str) -> None:
        self._delta({"content": piece})

    def reasoning(self, piece: str) -> None:
        self._delta({"reasoning_content": piece})

    def media(self, media: Media) -> None:
        self._images.append({"index": len(self._images), **openai_shape.write_part(media)})

    def finish(self, response: Response[Any]) -> dict[str, Any]:
        calls = [openai_shape.write_call(call) for call in response.tool_calls]
        seal = self.sealer.seal(response.message.parts)
        more: dict[str, Any] = {"images": self._images} if self._images else {}
        if response.citations:
            cited = map(write_citation, response.citations)
            more["annotations"] = [{"type": "url_citation", "url_citation": it} for it in cited]
        if calls:
            calls[0]["id"] += seal  # Frameworks drop a field that they do not know, and keep an id.
        elif seal:
            more["reasoning_details"] = [{"index": 0, "type": "reasoning.encrypted", "data": seal}]
        if more:
            self._delta(more)
        for index, call in enumerate(calls):
            self._delta({"tool_calls": [{"index": index, **call}]})
        reason = "stop" if response.finish_reason == "other" else response.finish_reason
        logprobs = response.logprobs and {
            "content": list(map(write_logprob, response.logprobs)),
            "refusal": None,
        }
        ending = {"index": 0, "finish_reason": reason, "logprobs": logprobs}
        usage = _write_usage(response.usage)
        self._chunk([{**ending, "delta": {}}])
        if self.reading.wants_usage:
            self._chunk([], usage=usage)
        self.frames.append(_DONE)
        message = {"role": "assistant", "content": response.content or (None if calls else ""), **more}
        if calls:
            message["tool_calls"] = calls
        if response.reasoning:
            message["reasoning_content"] = response.reasoning
        choice = {**ending, "message": {**message, "refusal": None}}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": usage}

    def error(self, refusal: Refusal) -> None:
        self.frames.append(CHAT.error_frame(refusal))

    def _delta(self, delta: dict[str, Any]) -> None:
        self._chunk([{"index": 0, "delta": delta, "finish_reason": None}])

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> None:
        if self.reading.stream:
            chunk = {**self._head, "object": "chat.completion.chunk", "choices": choices, **more}
            self.frames.append(frame(encode(chunk)))


def _mend(message: Any) -> None:
    """Rewrite in OpenAI's own way what its SDKs misread in a message or a delta of another server."""
    if type(message) is not dict:
        return
    if type(chunks := message.get("content")) is list:  # Mistral's, with its reasoning.
        message["content"] = _joined(chunks)
        if thought := "".join([_joined(chunk.get("thinking")) for chunk in chunks]):
            message["reasoning_content"] = thought
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        if type(arguments := function.get("arguments")) is dict:
            function["arguments"] = codec.to_text(arguments)
        elif arguments == "null" and function.get("name"):
            function["arguments"] = "{}"


def _joined(chunks: Any) -> str:
    return chunks if type(chunks) is str else "".join([chunk.get("text") or "" for chunk in chunks or ()])


class ChatCopier(Copier):
    _calls = 0

    def copy(self, name: str, data: bytes) -> None:
        chunk = codec.decode(data, codec.OBJECT) if name in ("", "message") else None
        if chunk is None:
            return self.frames.append(frame(data, name))
        # The client always asks for the usage. A caller that did not may expect a choice in every chunk.
        if not (choices := chunk.get("choices") or []) and not self.reading.wants_usage:
            return
        for choice in choices:
            _mend(delta := choice.setdefault("delta", {}))
            choice.setdefault("index", 0)
            for call in (delta and delta.get("tool_calls")) or ():
                self._calls += bool(call.get("id"))
                call.setdefault("index", max(0, self._calls - 1))
        chunk["object"], chunk["choices"] = "chat.completion.chunk", choices
        self.frames.append(frame(encode(chunk)))

    def end(self, response: Response[Any]) -> None:
        self.frames.append(_DONE)


class Chat(Dialect):
    format = "openai-chat"
    headers = ("openai-beta", "anthropic-beta")
    writer, copier = ChatWriter, ChatCopier

    def read(self, reading: Reading) -> None:
        for index, item in enumerate(reading.take_objects("messages", is_required=True)):
            found = _unseal(item) if len(item) > 2 or "content" not in item else ()
            reading.add(reading.read(f"messages[{index}]", item, _read_message), found)
        reading.limit("max_completion_tokens", "max_tokens")
        # The client decides whether the provider streams, and always needs the usage.
        streaming = reading.take("stream_options", dict) or {}
        reading.remove("stream_options")
        reading.wants_usage = bool(streaming.pop("include_usage", False))
        if streaming and reading.stream:
            reading.body["stream_options"] = streaming
        reading.copy_options(*_SAME_NAMES)
        reading.option("service_tier", reading.take("service_tier"), is_hint=True)
        read_effort(reading, reading.take("reasoning_effort"))
        reading.tools([*reading.take_objects("tools"), *_search_tool(reading)], _read_tool)
        read_choice(reading)
        if wanted := reading.take("response_format", dict):
            read_format(reading, wanted.get("type"), wanted.get("json_schema"))
        if reading.unknown.get("n", 1) == 1:
            reading.take("n")
        for name in _ESSENTIAL:
            if name in reading.unknown:
                reading.cannot_translate(f"`{name}`")

    def copy_reply(self, raw: dict[str, Any]) -> dict[str, Any] | None:
        for choice in raw.get("choices") or ():
            _mend(choice.get("message"))
        return raw if "choices" in raw else None


CHAT = Chat()
