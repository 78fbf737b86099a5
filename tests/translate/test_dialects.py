"""What each provider is sent for an output's schema."""

import datetime
import json
from typing import Annotated, Any, Literal, NotRequired

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model
from typing_extensions import TypedDict

from llmclient import LlmClient, OutputValidationError, provider
from tests.support.calls import codes
from tests.support.checkers import problems
from tests.support.checkers.common import broken_references
from tests.support.formats import ANTHROPIC
from tests.support.scripted import preview, tide

CLAUDE, GPT, GEMINI = "anthropic:claude-sonnet-4-6", "openai:gpt-6.2-sol", "gemini:gemini-3.8-flash"
FIELDS = {
    CLAUDE: "output_config.format.schema",
    GPT: "text.format.schema",
    "openai-chat:gpt-5.2": "response_format.json_schema.schema",
    GEMINI: "generationConfig.responseJsonSchema",
    "ollama:qwen3:4b": "format",
}


class Folder(BaseModel):
    name: str
    subfolders: list["Folder"]


class Review(BaseModel):
    stars: int = Field(ge=1, le=5)


class Shop(BaseModel):
    stock: dict[str, int]


class Cat(BaseModel):
    kind: Literal["cat"]
    born: datetime.date | None = None


class Dog(BaseModel):
    kind: Literal["dog"]
    review: Review = Field(description="By its owner.")


class Awkward(BaseModel):
    """Fields named like keywords."""

    title: str = Field(min_length=2, pattern="^[A-Z]")
    properties: list[int] = Field(min_length=2)
    default: Literal[1, "one"] = 1


class Contact(TypedDict):
    name: str
    phone: NotRequired[str]


def an_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TREE = {"name": "a", "subfolders": [{"name": "b", "subfolders": []}]}
WORD = {"type": "string"}
OUTPUTS = {
    "recursion": (Folder, TREE),
    "recursion in a list": (list[Folder], [TREE]),
    "bounds": (Review, {"stars": 5}),
    "free-form": (Shop, {"stock": {"figs": 2}}),
    "any": (list[Any], [1, {"a": None}]),
    "tuple": (tuple[int, str], [1, "a"]),
    "union": (Cat | Dog, {"kind": "cat", "born": None}),
    "tagged union": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        {"kind": "dog", "review": {"stars": 1}},
    ),
    "keywords": (Awkward, {"title": "Ab", "properties": [1, 2], "default": "one"}),
    "optional": (Contact, {"name": "Ann"}),
    "many unions": (
        create_model("Wide", **{f"f{n}": (int | None, ...) for n in range(17)}),
        {f"f{n}": n for n in range(17)},
    ),
    "no listed keys": (an_object(extra={"type": "object", "properties": {}}), {"extra": {"a": 1}}),
    "unlisted but required": ({**an_object(a=WORD), "required": ["a", "b"]}, {"a": "", "b": 1}),
    "bare enum": (an_object(size={"enum": ["S", "M"]}, version={"const": 2}), {"size": "S", "version": 2}),
    "old definitions": ({**an_object(a={"$ref": "#/definitions/A"}), "definitions": {"A": WORD}}, {"a": "x"}),
    "root reference": ({"type": "array", "items": {"anyOf": [WORD, {"$ref": "#"}]}}, ["a", ["b"]]),
    "path reference": (
        {"type": "array", "items": an_object(a=WORD, b={"$ref": "#/items/properties/a"})},
        [{"a": "", "b": ""}],
    ),
    "object union": ({"type": "object", "anyOf": [an_object(a=WORD), an_object(b=WORD)]}, {"b": "x"}),
}


def native_schema(spec, body):
    for key in FIELDS[spec].split("."):
        body = body.get(key, {})
    return body


@pytest.mark.parametrize("spec", FIELDS)
@pytest.mark.parametrize(("output", "example"), OUTPUTS.values(), ids=OUTPUTS)
def test_what_is_sent_is_legal_and_admits_a_valid_answer(spec, output, example):
    adapter = provider(spec)
    sent = preview(adapter, output=output)
    assert problems(adapter.format, sent.body, adapter.model) == []
    schema = native_schema(spec, sent.body)
    if not schema:
        assert "schema_in_prompt" in codes(sent)
        text = sent.body.get("system") or sent.body["systemInstruction"]["parts"][0]["text"]
        schema = json.loads(text.partition("\n")[2])
    assert list(broken_references(schema)) == []
    jsonschema.validate({"value": example} if "schema_wrapped" in codes(sent) else example, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid("Some prose.")


@pytest.mark.parametrize("spec", FIELDS)
def test_a_plain_schema_uses_the_native_mode(spec):
    assert native_schema(spec, preview(provider(spec), output=Dog).body)["required"] == ["kind", "review"]


def test_recursion_is_native_where_it_is_accepted():
    assert preview(provider(GPT), output=Folder).body["text"]["format"]["strict"] is True
    assert "$defs" in native_schema(GEMINI, preview(provider(GEMINI), output=Folder).body)
    [note] = preview(provider(CLAUDE), output=Folder).notes
    assert (note.code, "recursive" in note.message) == ("schema_in_prompt", True)


@pytest.mark.parametrize(("output", "path"), [(Shop, "$.stock"), (Contact, "$.phone")])
def test_openai_is_not_strict_where_that_would_change_the_meaning(output, path):
    sent = preview(provider(GPT), output=output)
    assert sent.body["text"]["format"]["strict"] is False
    assert [(note.code, path in note.message) for note in sent.notes] == [("schema_not_strict", True)]


def test_a_default_does_not_cost_strictness():
    sent = preview(provider(GPT), output=Cat)
    assert (sent.body["text"]["format"]["strict"], codes(sent)) == (True, ["schema_rewritten"])


async def test_bounds_are_left_off_anthropics_wire_but_checked(serve):
    server = serve(ANTHROPIC.answer('{"stars": 9}'))
    async with LlmClient(ANTHROPIC.provider(server, "claude-sonnet-5-6")) as client:
        with pytest.raises(OutputValidationError, match="stars") as raised:
            await client.generate("Hi", output=Review)
    stars = native_schema(CLAUDE, server.requests[0].json)["properties"]["stars"]
    assert stars == {"type": "integer", "description": "(at most 5; at least 1)"}
    assert codes(raised.value.response) == ["schema_rewritten"]


@pytest.mark.parametrize(
    ("spec", "options", "mode"),
    [
        ("deepseek:deepseek-v4-pro", {}, "json_object"),
        ("vllm:any", {}, "json_schema"),
        ("vllm:any", {"tools": [tide]}, None),
        ("ollama:qwen3:4b", {"tools": [tide]}, None),
        ("gemini:gemini-2.5-flash", {"tools": [tide]}, None),
        (GEMINI, {"tools": [tide], "tool_choice": "required"}, None),
    ],
)
def test_where_the_mode_falls_short_the_schema_is_in_the_prompt(spec, options, mode):
    sent = preview(provider(spec), output=Review, system="Be brief.", **options)
    preamble = str(sent.body.get("systemInstruction") or sent.body["messages"][0])
    assert "Be brief." in preamble
    assert '"stars"' in preamble
    assert codes(sent) == ["schema_in_prompt"]
    assert sent.body.get("response_format", {}).get("type") == mode
    assert not sent.body.keys() & {"format", "generationConfig"}
