"""Short ways to script a model, to get a reply, and to read what the Chat format was sent."""

import functools
import inspect

import anyio
import pytest

from llmclient import ChatMessage, ToolResult
from tests.support.formats import CHAT, FORMATS
from tests.support.scripted import Call, says

TOO_LONG = CHAT.failure(400, "This model's maximum context length is 4096 tokens.")
CHECKERS = dict(
    zip(FORMATS, ["anthropic", "openai-chat", "openai-responses", "gemini", "ollama"], strict=True)
)


def entry(wire, turn):
    """A turn is text, a `Call`, a list of them, or any entry of a server's script."""
    if isinstance(turn, str | Call):
        turn = [turn]
    return says(wire, *turn) if isinstance(turn, list) else turn


def tide(port: str) -> str:
    """Look up the next high tide.

    Args:
        port: The harbour's name.
    """
    return f"06:10 at {port}"


class Ledger:
    """A tool with an effect."""

    def __init__(self):
        self.booked = []

    def book(self, port: str) -> str:
        self.booked.append(port)
        return "Booked."


async def reply_to(assistant, prompt="Hi", stream=False, **options):
    if not stream:
        return await assistant.reply(prompt, **options)
    async with assistant.reply_stream(prompt, **options) as events:
        seen = [event async for event in events]
    assert [event.type for event in seen].count("done") == 1
    assert seen[-1].response is events.response
    return events.response


def conversation(turns):
    """Numbered turns, starting with the user's."""
    return [ChatMessage("assistant" if n % 2 else "user", f"Turn {n}.") for n in range(turns)]


def results(messages):
    return [part for message in messages for part in message.parts if isinstance(part, ToolResult)]


def sent(server, index=-1):
    return [(turn["role"], turn["content"]) for turn in server.requests[index].json["messages"]]


def system_sent(server, index=-1):
    role, text = sent(server, index)[0]
    return text if role == "system" else None


def offered(server):
    return [item["function"]["name"] for item in server.requests[-1].json.get("tools", ())]


def write_skill(root, name, text):
    (root / name).mkdir(parents=True, exist_ok=True)
    (root / name / "SKILL.md").write_bytes(text if isinstance(text, bytes) else text.encode())


def on_both_loops(test):
    """Runs an async test on asyncio and on trio."""

    @functools.wraps(test)
    def run(backend, **fixtures):
        anyio.run(functools.partial(test, **fixtures), backend=backend)

    names = ["backend", *inspect.signature(test).parameters]
    run.__signature__ = inspect.Signature(
        [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names]
    )
    return pytest.mark.parametrize("backend", ["asyncio", "trio"])(run)
