"""Each body that we send fits the official SDK's own request type, with no field that it lacks."""

import collections.abc
import functools
import json
import types
import typing

import pytest
import typing_extensions
from anthropic.types import message_create_params
from google.genai import types as google
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from pydantic import BaseModel

from llmclient import ChatMessage, LlmClient, Media, Text, ToolResult, provider
from tests.support.calls import ask
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES
from tests.support.scripted import PDF, PNG, WAV, Call, Think, says, tide, user

_hints = functools.cache(lambda shape: typing_extensions.get_type_hints(shape, include_extras=True))
_WRAPPERS = (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired)


def misfits(value, shape, at="body"):
    """Pydantic would let unknown keys through, and not look inside an `Iterable`."""
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if origin in _WRAPPERS:
        return misfits(value, arguments[0], at)
    if origin in (typing.Union, types.UnionType):
        return min((misfits(value, one, at) for one in arguments), key=len)
    if typing_extensions.is_typeddict(shape) and isinstance(value, dict):
        fields = _hints(shape)
        needed = [name for name, kind in fields.items() if typing.get_origin(kind) is _WRAPPERS[1]]
        found = [f"{at}.{name} is missing" for name in needed if name not in value]
        for name, item in value.items():
            found += misfits(item, fields[name], f"{at}.{name}") if name in fields else [f"{at}.{name}?"]
        return found
    if origin is typing.Literal:
        fits = value in arguments
    elif arguments and origin not in (dict, collections.abc.Mapping) and isinstance(value, list):
        return [
            one for place, item in enumerate(value) for one in misfits(item, arguments[0], f"{at}[{place}]")
        ]
    elif shape is float:
        fits = isinstance(value, int | float)
    else:
        fits = (origin or shape) in (type(value), object, typing.Any)
    return [] if fits else [f"{at} is {value!r:.60}"]


def typed(shape):
    return lambda body: misfits({"stream": True, **body}, shape)


def gemini(body):
    class Body(BaseModel, extra="forbid"):
        contents: list[google.Content]
        systemInstruction: google.Content
        tools: list[google.Tool] = []
        toolConfig: google.ToolConfig | None = None
        generationConfig: google.GenerateContentConfig | None = None

    Body.model_validate_json(json.dumps(body))
    return []


class Tide(BaseModel):
    time: str
    metres: float | None = None


IMAGE = Media.from_bytes(PNG, "image/png")
FILES = [IMAGE, Media.from_bytes(PDF, "application/pdf"), Media.from_url("https://example.com/a.png")]
SOUND, NOTES = Media.from_bytes(WAV, "audio/wav"), Media.from_bytes(b"Notes", "text/plain")
OPTIONS = [
    {"max_tokens": 5000, "temperature": 0.5, "stop": ["END"], "seed": 1, "cache": True},
    {"tools": [tide], "tool_choice": "tide", "parallel_tool_calls": False, "top_p": 0.5},
    {"tools": [tide], "tool_choice": "required", "reasoning": "off"},
    {"tools": [tide], "tool_choice": "none", "reasoning": "high", "output": Tide},
]
# The SDK's types are those of the later API version, which has no sampling settings.
SAMPLING = ["body.temperature?", "body.top_p?"]


@pytest.mark.parametrize(
    ("wire", "check", "models", "more"),
    [
        (
            ANTHROPIC,
            typed(message_create_params.MessageCreateParamsStreaming),
            "m claude-haiku-4-5 claude-sonnet-5-5",
            [],
        ),
        (CHAT, typed(completion_create_params.CompletionCreateParamsStreaming), "m gpt-5.5", [SOUND]),
        (RESPONSES, typed(response_create_params.ResponseCreateParamsStreaming), "m gpt-6.2-sol", [SOUND]),
        (GEMINI, gemini, "m gemini-2.5-flash gemini-4-neon", [SOUND]),
    ],
    ids=["Anthropic", "Chat", "Responses", "Gemini"],
)
async def test_a_body_with_every_feature_fits(serve, stream, wire, check, models, more):
    thought = [] if wire is CHAT else [Think("Hm.", "c2ln")]  # OpenAI's Chat has no reasoning to send back.
    server = serve(says(wire, *thought, "Looking.", Call("c1"), Call("c2")))
    for model in models.split():
        async with LlmClient(wire.provider(server, model, late_system="native")) as client:
            history = [
                ChatMessage("system", [Text("Be brief.", cache=True)]),
                user("Hi", *FILES, NOTES, *more),
            ]
            history.append((await ask(client, history, stream, tools=[tide])).message)
            results = [ToolResult("c1", ["06:10", IMAGE]), ToolResult("c2", "No.", is_error=True)]
            history += [ChatMessage("tool", results), user("And?"), ChatMessage("system", "In French.")]
            for options in OPTIONS:
                [sent] = client.preview(history, **options)
                assert sent.error is None
                allowed = SAMPLING if wire is ANTHROPIC else []
                assert [one for one in check(sent.body) if one not in allowed] == []


def test_the_check_finds_unknown_missing_and_wrong_fields():
    [sent] = LlmClient(provider("anthropic:m")).preview("Hi")
    body = {"model": 1, "messages": [{**sent.body["messages"][0], "name": "Ann"}]}
    found = typed(message_create_params.MessageCreateParamsStreaming)(body)
    assert found == ["body.max_tokens is missing", "body.model is 1", "body.messages[0].name?"]
