"""The official SDKs as callers of the gateway, one class for each of its formats."""

# ruff: noqa: RUF012

import json
from typing import NamedTuple

import anthropic
import httpx2
import openai

from llmclient import GatewayTransport
from tests.support.formats import ANTHROPIC, CHAT, RESPONSES

KEY = "operator-key-0123456789"
PORT_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


class Answer(NamedTuple):
    text: str
    calls: list  # Each is an id, a name and the arguments.
    turn: list  # What a program appends to its history.
    whole: object


def _arguments(text):
    try:
        return json.loads(text or "{}")
    except ValueError:
        return None


class Caller:
    """`target` is a client, which is reached in process, or a server's URL."""

    history_key = "messages"

    def __init__(self, target, key=KEY, **options):
        in_process = not isinstance(target, str)
        transport = GatewayTransport(target, **options) if in_process else None
        http = httpx2.AsyncClient(transport=transport, trust_env=False, verify=False)
        url = "http://127.0.0.1:9" if in_process else target
        self.sdk = self.kind(api_key=key, base_url=url + self.wire.suffix, http_client=http, max_retries=0)

    @classmethod
    def body(cls, prompt="Hi", **fields):
        history = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return {"model": "default", **cls.required, cls.history_key: history, **fields}

    async def ask(self, prompt="Hi", stream=False, **fields):
        return await self._ask(self.body(prompt, **fields), stream)


class ChatCaller(Caller):
    kind, wire, path, required = openai.AsyncOpenAI, CHAT, "/v1/chat/completions", {}
    tool = {"type": "function", "function": {"name": "tide", "parameters": PORT_SCHEMA}}

    async def _ask(self, body, stream):
        if stream:
            async with self.sdk.chat.completions.stream(**body) as events:
                async for _ in events:
                    pass
                whole = events.current_completion_snapshot
        else:
            whole = await self.sdk.chat.completions.create(**body)
        message = whole.choices[0].message
        calls = [(c.id, c.function.name, _arguments(c.function.arguments)) for c in message.tool_calls or ()]
        return Answer(message.content or "", calls, [message], whole)

    @staticmethod
    def results(answer):
        return [{"role": "tool", "tool_call_id": id, "content": "06:10"} for id, _, _ in answer.calls]

    @staticmethod
    def typed(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}}


class ResponsesCaller(Caller):
    kind, wire, path, required = openai.AsyncOpenAI, RESPONSES, "/v1/responses", {}
    history_key = "input"
    tool = {"type": "function", "name": "tide", "parameters": PORT_SCHEMA}

    async def _ask(self, body, stream):
        if stream:
            async with self.sdk.responses.stream(**body) as events:
                whole = [event async for event in events][-1].response
        else:
            whole = await self.sdk.responses.create(**body)
        calls = [
            (c.call_id, c.name, _arguments(c.arguments)) for c in whole.output if c.type == "function_call"
        ]
        return Answer(whole.output_text, calls, list(whole.output), whole)

    @staticmethod
    def results(answer):
        return [
            {"type": "function_call_output", "call_id": id, "output": "06:10"} for id, _, _ in answer.calls
        ]

    @staticmethod
    def typed(schema):
        return {"text": {"format": {"type": "json_schema", "name": "out", "schema": schema}}}


class MessagesCaller(Caller):
    kind, wire, path, required = anthropic.AsyncAnthropic, ANTHROPIC, "/v1/messages", {"max_tokens": 2000}
    tool = {"name": "tide", "input_schema": PORT_SCHEMA}

    async def _ask(self, body, stream):
        if stream:
            async with self.sdk.messages.stream(**body) as events:
                whole = await events.get_final_message()
        else:
            whole = await self.sdk.messages.create(**body)
        text = "".join(block.text for block in whole.content if block.type == "text")
        calls = [(block.id, block.name, block.input) for block in whole.content if block.type == "tool_use"]
        return Answer(text, calls, [{"role": "assistant", "content": whole.content}], whole)

    @staticmethod
    def results(answer):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": "06:10"} for id, _, _ in answer.calls]
        return [{"role": "user", "content": blocks}]

    @staticmethod
    def typed(schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


CALLERS = ChatCaller, ResponsesCaller, MessagesCaller
SDK_ERRORS = (openai.APIError, anthropic.APIError)


async def post(client, path, body, headers=None, **options):
    """One request in process, with no SDK. `body` is bytes or JSON values."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    async with httpx2.AsyncClient(transport=GatewayTransport(client, **options), trust_env=False) as http:
        return await http.post(f"http://127.0.0.1:9{path}", content=content, headers=headers)


def notes(reply):
    return json.loads(reply.headers.get("x-llmclient-notes", "[]"))


def cited_urls(whole):
    """From an SDK's whole reply, in any of the formats."""
    if hasattr(whole, "choices"):
        return [
            it["url_citation"]["url"] for it in whole.choices[0].message.model_dump()["annotations"] or ()
        ]
    if hasattr(whole, "output"):
        parts = [part for item in whole.output if item.type == "message" for part in item.content]
        return [it.url for part in parts for it in part.annotations]
    cited = [it for block in whole.content if block.type == "text" for it in block.citations or ()]
    return [it.url for it in cited if it.type == "web_search_result_location"]
