"""Random conversations, made through the client on any endpoint, stored, and continued on any other."""

import base64
import itertools
import json
import random
import re

import pytest

from llmclient import (
    ChatMessage,
    Document,
    LlmClient,
    Media,
    Text,
    ToolResult,
    WebSearch,
    dump_messages,
    load_messages,
    provider,
)
from tests.support.calls import ask
from tests.support.canned import CannedEngine, CannedReply
from tests.support.checkers import problems
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES
from tests.support.scripted import PNG, Call, Cited, Search, Think, tide, turns, wind, write

ENDPOINTS = {
    "anthropic": (ANTHROPIC, "anthropic:claude-sonnet-5-6", {}),
    "anthropic-budget": (ANTHROPIC, "anthropic:claude-haiku-4-5", {}),
    "anthropic-native": (ANTHROPIC, "anthropic:claude-opus-5-6", {"late_system": "native"}),
    "responses": (RESPONSES, "openai:gpt-6.2-sol", {}),
    "chat": (CHAT, "openai-chat:gpt-5.2", {}),
    "mistral": (CHAT, "mistral:mistral-large-latest", {}),
    "deepseek": (CHAT, "deepseek:deepseek-v4-pro", {}),
    "gemini": (GEMINI, "gemini:gemini-3.8-flash", {}),
    "ollama": (OLLAMA, "ollama:qwen3:4b", {}),
    "bedrock-claude": (
        BEDROCK,
        "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
        {"region": "us-east-1"},
    ),
    "bedrock-nova": (BEDROCK, "bedrock:global.amazon.nova-2-lite-v1:0", {"region": "us-east-1"}),
    "bedrock-llama": (BEDROCK, "bedrock:us.meta.llama4-scout-17b-instruct-v1:0", {"region": "us-east-1"}),
}
SEARCHING = ("anthropic", "anthropic-budget", "anthropic-native", "responses", "gemini", "bedrock-nova")
ODD_IDS = ["", "0", "call_0", "fn.tide:0", "fn:tide.0", "né 雪", "chatcmpl-tool-" + "f" * 60, "aB3dE6gH9"]


class Conversation:
    """Plays the user, and the model at each endpoint. All that is said is a unique word, such as `w12w`."""

    def __init__(self, seed, with_media):
        self.chance = random.Random(seed)
        self.with_media = with_media
        self.history = []
        self.said = []  # What every later request must hold.
        self.issued = {}  # Each signature and thought, with its endpoint and the request that it answered.
        self.open_search = None  # Anthropic's, whose result comes in its next response.
        self._numbers = itertools.count()

    def word(self):
        self.said.append(f"w{next(self._numbers)}w")
        return self.said[-1]

    def image(self):
        data = PNG + b"%04d" % next(self._numbers)
        self.said.append(base64.b64encode(data).decode())
        return Media.from_bytes(data, "image/png")

    def maybe(self, odds=0.3):
        return self.chance.random() < odds

    def content(self):
        if self.maybe(0.5):
            return self.word()
        parts = [Text(self.word(), cache=self.maybe()), *[Text(" ")] * self.maybe()]
        parts += [Document(self.word(), self.word()) for _ in range(self.maybe())]
        return parts + [self.image() for _ in range(self.with_media and self.chance.randrange(3))]

    def maybe_system(self):
        while self.maybe(0.2):
            self.history.append(ChatMessage("system", [Text(self.word(), cache=self.maybe())]))

    def user_turn(self):
        self.maybe_system()
        for _ in range(1 + self.maybe(0.15)):
            self.history.append(
                ChatMessage("user", self.content(), self.chance.choice([None, None, "Ann Lee"]))
            )
        self.maybe_system()

    def tool_turns(self, calls):
        for call in self.chance.sample(calls, len(calls)):
            content = self.chance.choice([self.content, lambda: {"found": self.word()}, str])()
            self.history.append(ChatMessage("tool", ToolResult(call.id, content, is_error=self.maybe())))
            self.maybe_system()
        if self.maybe(0.2):
            self.user_turn()

    def secret(self, kind, name, body):
        secret = f"{kind}{next(self._numbers)}s"
        self.issued[secret] = (name, body)
        return secret

    def answer(self, name, body):
        wire = ENDPOINTS[name][0]

        def think():
            return Think(
                self.secret("thought", name, body) * self.maybe(0.8), self.secret("signature", name, body)
            )

        parts, opened, self.open_search = [], self.open_search, None
        if opened and f'"id": "{opened.id}"' in json.dumps(body):
            parts.append(opened._replace(title=self.word(), half="result"))
        parts += [think()] * self.maybe(0.7)
        if self.maybe(0.1):  # The token limit cut it while it was thinking.
            return write(wire, [*parts, *([self.word(), think()] if self.maybe(0.5) else [])], cut=True)
        calls = self.chance.choice([0, 1, 3])
        if name in SEARCHING and self.maybe(0.5):
            id = f"id{next(self._numbers):07}"
            parts.append(Search(id, self.word(), self.word(), self.secret("signature", name, body)))
        if wire is ANTHROPIC and self.maybe():
            opened = Search(f"id{next(self._numbers):07}", self.word(), half="call")
            self.open_search = opened
            parts.append(opened)
            if not calls:  # It pauses.
                return write(wire, parts)
        said = (lambda: Cited(self.word())) if self.maybe() else self.word
        parts += [said()] if not calls or self.maybe() else ["\n\n"] * self.maybe()
        for index in range(calls):
            # The vendors with rules for ids keep to them. The others repeat ids, or give none.
            odd = name in ("deepseek", "gemini", "ollama")
            id = self.chance.choice(ODD_IDS) if odd else f"id{next(self._numbers):07}"
            signature = None if index else self.secret("signature", name, body)
            parts.append(Call(id, self.chance.choice(["tide", "wind"]), {"port": self.word()}, signature))
        return write(wire, parts + ([self.word()] if calls and self.maybe(0.2) else []))

    def check(self, name, adapter, body):
        assert problems(adapter.format, body, adapter.model) == []
        sent = json.dumps(body)
        assert [word for word in self.said if sent.count(word) != 1] == []
        for secret in re.findall(r"(?:thought|signature)\d+s", sent):
            issuer, earlier = self.issued[secret]
            assert issuer == name
            # A search's results are not bound, and the rest of a paused turn joins that turn.
            if adapter.format == "anthropic" and f'"encrypted_content": "{secret}"' not in sent:
                before = bound_prefix(earlier)[: -1 if turns(earlier)[-1]["role"] == "assistant" else None]
                assert bound_prefix(body)[: len(before)] == before

    async def go_on(self, name, steps):
        _, spec, options = ENDPOINTS[name]
        adapter = provider(spec, api_key="test-key-0001", **options)

        def reply(request):
            body = json.loads(request.body)
            self.check(name, adapter, body)
            whole, frames = self.answer(name, body)
            return CannedReply(frames if stream else [json.dumps(whole).encode()])

        adapter.engine = CannedEngine(reply)
        async with LlmClient(adapter, retries=0, engine="httpx") as client:
            for _ in range(steps):
                stream = self.maybe(0.5)
                response = await ask(
                    client,
                    self.history,
                    stream,
                    tools=[tide, wind, *[WebSearch()] * (name in SEARCHING)],
                    reasoning="low",
                    cache=True,
                    max_tokens=8000,
                )
                self.history.append(response.message)
                if response.tool_calls:
                    self.tool_turns(response.tool_calls)
                else:
                    self.user_turn()
                stored = load_messages(dump_messages(self.history))
                assert stored == self.history
                self.history = stored


def bound_prefix(body):
    """What Anthropic binds a thinking block to. Cache marks are no part of it."""

    def unmarked(node):
        return {key: value for key, value in node.items() if key != "cache_control"}

    return json.loads(json.dumps([body.get("system"), body["tools"], *turns(body)]), object_hook=unmarked)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(ENDPOINTS, repeat=2)))
async def test_a_conversation_moves_to_another_endpoint_and_back(first, second, exhaustive):
    for seed in range(6 if exhaustive else 1):
        conversation = Conversation(f"{first} {second} {seed}", with_media="deepseek" not in (first, second))
        conversation.user_turn()
        for name, steps in [(first, 3), (second, 2), (first, 1)]:
            await conversation.go_on(name, steps)
