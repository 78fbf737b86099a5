"""What a function, a `Tool` or a dict becomes."""

import dataclasses
import enum
import functools
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from llmclient import (
    Anthropic,
    InvalidRequestError,
    Ollama,
    OpenAIChat,
    OpenAIResponses,
    Tool,
    UnsupportedError,
)
from tests.support.calls import codes
from tests.support.scripted import preview, tide

TEXT = {"type": "string"}


def declared(tool, adapter=OpenAIChat):
    return preview(adapter, tools=[tool]).body["tools"][0]["function"]


def properties(tool):
    return declared(tool)["parameters"]["properties"]


@pytest.mark.parametrize(
    "arguments",
    [
        "Args:\n    port: The harbour.\n\nReturns:\n    A time.",
        "Parameters\n----------\nport : str\n    The harbour.",
        ":param port: The harbour.\n:returns: A time.",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_docstring_styles(arguments):
    async def high_tide(port: str, days: int = 1, *more, **rest) -> str: ...

    high_tide.__doc__ = f"Look up a tide.\n\nIn local time.\n\n{arguments}"
    assert declared(high_tide) == {
        "name": "high_tide",
        "description": "Look up a tide.\n\nIn local time.",
        "parameters": {
            "type": "object",
            "properties": {
                "port": {**TEXT, "description": "The harbour."},
                "days": {"type": "integer", "default": 1},
            },
            "required": ["port"],
        },
    }


class Harbour:
    def depth(self, berth: "str"): ...

    @classmethod
    def find(cls, berth: str): ...

    def __call__(self, berth: "Annotated[str, 'a note']"): ...


def test_methods_and_callable_objects_hide_self():
    assert list(properties(Harbour.depth)) == ["self", "berth"]
    for tool, name in [(Harbour().depth, "depth"), (Harbour.find, "find"), (Harbour(), "Harbour")]:
        assert (declared(tool)["name"], properties(tool)) == (name, {"berth": TEXT})


def test_what_a_partial_binds_is_hidden_and_needs_no_schema():
    def query(db: "Database", text: str, token: "Secret") -> "Rows": ...  # noqa: F821

    assert properties(functools.partial(query, object(), token="hunter2")) == {"text": TEXT}


def test_a_decorated_function_keeps_its_signature():
    @functools.wraps(tide)
    def logged(*args, **options): ...

    assert declared(logged) == declared(functools.cache(tide)) == declared(tide)


class Unit(enum.Enum):
    METRES = "m"


class Boat(BaseModel):
    draught: float = Field(gt=0, description="In metres.")
    crew: list[str] = Field(default_factory=list)


class Folder(BaseModel):
    name: str
    subfolders: list["Folder"]


def test_types_bounds_and_reserved_names():
    def moor(
        boat: "Boat",
        unit: Unit,
        schema: Literal["a", "b"],
        _hint: Annotated[int, Field(ge=1)],
        note: str | None = Field(None, description="Free text."),
    ): ...

    schema = declared(moor)["parameters"]
    assert schema["required"] == ["boat", "unit", "schema", "_hint"]
    assert schema["properties"]["_hint"] == {"type": "integer", "minimum": 1}
    assert schema["properties"]["note"]["description"] == "Free text."
    assert schema["$defs"].keys() == {"Boat", "Unit"}
    assert declared(moor, Ollama)["parameters"]["properties"]["unit"]["enum"] == ["m"]


def test_a_model_or_a_dataclass_is_a_tool_of_its_fields():
    @dataclasses.dataclass
    class Berth:
        """Book a berth."""

        nights: list[int] = dataclasses.field(default_factory=list)

    assert "description" not in declared(Boat)
    assert properties(Boat) == {
        "draught": {"type": "number", "exclusiveMinimum": 0, "description": "In metres."},
        "crew": {"type": "array", "items": TEXT},
    }
    assert (declared(Berth)["description"], list(properties(Berth))) == ("Book a berth.", ["nights"])
    assert list(properties(Folder)) == ["name", "subfolders"]


@pytest.mark.parametrize("tool", [Folder, Tool("walk", "", {"properties": {"next": {"$ref": "#"}}})])
def test_a_recursive_tool_keeps_its_references_or_is_refused_before_sending(tool):
    assert "$ref" in str(declared(tool))
    error = preview(Ollama, tools=[tool]).error
    assert isinstance(error, UnsupportedError)
    assert "recursive" in str(error)


def test_every_spelling_of_a_tool_is_sent_alike(wire):
    schema = {"type": "object", "properties": {"port": TEXT}, "required": ["port"]}
    spec = {"name": "tide", "description": "Look up the next high tide.", "parameters": schema}
    spellings = [Tool(**spec), {"type": "function", "function": spec}, {"type": "function", **spec}, spec]
    for tool in spellings:
        assert preview(wire.adapter, tools=[tool]).body == preview(wire.adapter, tools=[tide]).body


def test_strict_is_passed_on_or_noted():
    tool = {"type": "function", "function": {"name": "ring", "strict": True}}
    assert declared(tool)["strict"] is True
    assert [t["strict"] for t in preview(OpenAIResponses, tools=[tool, tide]).body["tools"]] == [True, False]
    assert codes(preview(Anthropic, tools=[tool])) == ["setting_dropped"]
    assert "strict" not in declared(tool, Ollama)


def unknown_type(harbour: Harbour): ...


@pytest.mark.parametrize(
    ("tools", "why"),
    [
        (tide, "must be a list"),
        ([tide, tide], "two tools named 'tide'"),
        ([lambda: None], "'<lambda>' must be"),
        ([unknown_type], "schema for the tool 'unknown_type'"),
        ([{"type": "computer"}], "ProviderTool"),
        ([{"name": "a", "parameters": {"type": "string"}}], "object's JSON schema"),
        ([{"name": "a", "parameters": {"default": object()}}], "not JSON"),
    ],
)
def test_bad_tools_are_named(wire, tools, why):
    with pytest.raises(InvalidRequestError, match=why):
        preview(wire.adapter, tools=tools)
