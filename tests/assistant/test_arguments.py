"""Arguments are checked before a tool runs."""

import datetime
import functools
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from llmclient import ChatMessage, ConfigurationError, Tenant, Tool, ToolCall, ToolContext
from tests.assistant.scripts import results, tide
from tests.support.scripted import Call


class Crate(BaseModel):
    kilos: float = Field(gt=0, description="Its weight.")


def ship(
    port: str,
    crates: list[Crate],
    /,
    day: datetime.date = datetime.date(2030, 1, 2),
    *,
    deck: int = Field(2, le=3),
):
    """Ship crates.

    Args:
        port: The harbour's name.
    """
    return repr((port, crates, day, deck))


SCHEMA = {
    "properties": {
        "port": {"type": "string", "description": "The harbour's name."},
        "days": {"default": [1]},
    },
    "required": ["port"],
}
FORECAST = Tool("forecast", "", SCHEMA, function=lambda port, days: [port, days])


@pytest.fixture
def result_of(scripted):
    async def call(tool, arguments, **options):
        name = getattr(tool, "name", None) or getattr(tool, "func", tool).__name__
        assistant, _ = scripted(Call("a", name, arguments), "Yes.", tools=[tool])
        [result] = results((await assistant.reply("Hi", **options)).messages)
        return result

    return call


async def test_arguments_become_their_types_and_defaults_are_filled_in(result_of):
    result = await result_of(ship, {"port": "Oban", "crates": [{"kilos": "2"}]})
    assert result.text == "('Oban', [Crate(kilos=2.0)], datetime.date(2030, 1, 2), 2)"
    assert (await result_of(FORECAST, {"port": "Oban"})).text == '["Oban",[1]]'


@pytest.mark.parametrize(
    ("tool", "arguments", "line"),
    [
        (ship, {"crates": []}, "port: Field required (The harbour's name.)"),
        (ship, {"port": 3, "crates": []}, "port: Input should be a valid string (The harbour's name.)"),
        (
            ship,
            {"port": "", "crates": [{"kilos": 0}]},
            "crates.0.kilos: Input should be greater than 0 (Its weight.)",
        ),
        (ship, {"port": "", "crates": [], "deck": 4}, "deck: Input should be less than or equal to 3"),
        (ship, {"port": "", "crates": [], "dek": 1}, "dek: No such argument"),
        (FORECAST, {}, "port: 'port' is a required property (The harbour's name.)"),
        (FORECAST, {"port": 3}, "port: 3 is not of type 'string' (The harbour's name.)"),
        (FORECAST, {"port": "", "dais": 2}, "dais: No such argument"),
    ],
)
async def test_a_wrong_field_is_named_with_its_description(result_of, tool, arguments, line):
    result = await result_of(tool, arguments)
    assert (result.is_error, result.text) == (True, f"The arguments are not valid:\n- {line}")


async def test_broken_json_is_never_run(scripted):
    assistant, _ = scripted("Yes.", tools=[tide])
    history = [
        ChatMessage("user", "Hi"),
        ChatMessage("assistant", [ToolCall("a", "tide", None, '{"port": "Ob')]),
    ]
    [result] = results((await assistant.reply(history, decisions={"a": True})).messages)
    assert result.is_error
    assert "JSON" in result.text


async def test_an_unknown_tool_is_an_error_result(scripted):
    assistant, _ = scripted(Call("a", "tides"), "Yes.", tools=[tide])
    [result] = results((await assistant.reply("Hi")).messages)
    assert (result.is_error, result.text) == (True, "There is no tool 'tides'; did you mean 'tide'?")


async def test_a_validator_that_crashes_is_a_generic_error(result_of, caplog):
    def moor(port: Annotated[str, AfterValidator(lambda port: {}["secret"])]):
        return "Moored."

    assert (await result_of(moor, {"port": "Oban"})).text == "The tool failed with an internal error."
    assert "KeyError: 'secret'" in caplog.text


async def test_the_context_is_filled_in_and_is_not_the_models_to_see_or_set(scripted):
    def whose(port: str, context: ToolContext[dict], **more) -> list:
        return [context.tenant.id, context.deps, context.call_id, more]

    assistant, server = scripted(
        Call("a", "whose", {"port": "", "context": "x", "n": 1}), "Yes.", tools=[whose]
    )
    reply = await assistant.reply("Hi", tenant=Tenant("acme"), deps={"db": 1})
    assert results(reply.messages)[0].text == '["acme",{"db":1},"a",{"n":1}]'
    assert b"context" not in server.requests[0].body


async def test_the_model_cannot_replace_a_partials_bound_argument(result_of):
    def search(account: str, **filters):
        return account

    bound = functools.partial(search, account="mine")
    for tool in (bound, Tool("search", function=bound)):
        assert (await result_of(tool, {"colour": "red"})).text == "mine"
        assert (await result_of(tool, {"account": "yours"})).text.endswith("account: No such argument")


async def test_a_tool_cannot_change_the_history_or_its_defaults(scripted):
    def typed(days: list, **more):
        days.append(9)
        more["ports"].clear()

    def untyped(port, days):
        days.append(9)
        return days

    made = [Call("a", "typed", {"days": [1], "ports": ["Oban"]}), Call("b", "untyped"), Call("c", "untyped")]
    assistant, _ = scripted(made, "Yes.", tools=[typed, Tool("untyped", "", SCHEMA, function=untyped)])
    reply = await assistant.reply("Hi")
    assert reply.messages[0].tool_calls[0].arguments == {"days": [1], "ports": ["Oban"]}
    assert [result.text for result in results(reply.messages)] == ["null", "[1,9]", "[1,9]"]


def test_a_broken_schema_is_found_when_the_assistant_is_made(scripted):
    with pytest.raises(ConfigurationError, match="schema of tool 'form' is not a valid JSON schema"):
        scripted("Yes.", tools=[Tool("form", "", {"properties": {"age": {"type": "whole"}}})])
