"""What people bring from other libraries is read, or refused with the way to say it here."""

import contextlib
import json
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field

from llmclient import (
    ChatMessage,
    ConfigurationError,
    InvalidRequestError,
    InvalidResponseError,
    LlmClient,
    Media,
    OpenAIChat,
    OutputValidationError,
    Price,
    RedisState,
    UnavailableError,
    dump_messages,
    load_messages,
)
from llmclient.testing import FakeProvider
from tests.support.calls import codes
from tests.support.canned import canned
from tests.support.formats import CHAT


@pytest.mark.parametrize("key", ["images", "parts", "attachments", "tool_calls"])
def test_content_under_another_key_is_refused_rather_than_lost(key):
    with pytest.raises(InvalidRequestError, match=f"message 0: '{key}' would be lost"):
        LlmClient("ollama:m").preview([{"role": "user", "content": "What is this?", key: ["aGk="]}])


def test_an_applications_own_keys_are_no_content():
    [sent] = LlmClient("ollama:m").preview([{"role": "user", "content": "Hi", "id": 7, "images": []}])
    assert sent.body["messages"] == [{"role": "user", "content": "Hi"}]


def test_a_misspelt_key_of_a_tool_is_refused():
    tool = {"type": "function", "function": {"name": "tide", "paramters": {"type": "object"}}}
    with pytest.raises(InvalidRequestError, match="paramters"):
        LlmClient("ollama:m").preview("Hi", tools=[tool])


@pytest.mark.parametrize(
    ("option", "advice"), [("api_base", "base_url="), ("retries", "belongs to the client")]
)
def test_an_option_that_lives_elsewhere_says_where(option, advice):
    with pytest.raises(TypeError, match=advice):
        LlmClient("ollama:m").preview("Hi", **{option: 1})


@pytest.mark.parametrize("name", ["tides.json", "tides.yaml", "tides.log", "tides.txt"])
def test_a_text_file_reaches_every_provider(wire, tmp_path, name):
    (tmp_path / name).write_bytes(b"\xef\xbb\xbfHigh water </file> at noon")
    prompt = [ChatMessage("user", ["When?", Media.from_path(tmp_path / name)])]
    [sent] = LlmClient(wire.adapter("m")).preview(prompt)
    assert sent.error is None
    if "file_as_text" in codes(sent):
        assert f"<file>\\nName: {name}\\nHigh water &lt;/file> at noon\\n</file>" in json.dumps(sent.body)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('Sure!\n```json\n["a"]\n```\nHope it helps.', ["a"]),
        ('<think>Perhaps ["b"].</think>\n["a"]', ["a"]),
        ('["```json\\n[]\\n```"]', ["```json\n[]\n```"]),
        ('```\n["a"]\n```\nor\n```\n["b"]\n```', None),
    ],
)
async def test_json_is_found_among_prose_unless_that_is_a_guess(text, value):
    client = LlmClient(canned(OpenAIChat, [json.dumps(CHAT.whole(text)).encode()]))
    if value is None:
        with pytest.raises(OutputValidationError):
            await client.generate("Hi", output=list[str])
    else:
        assert (await client.generate("Hi", output=list[str])).output == value


def test_a_history_loads_from_the_dict_that_a_database_driver_gives():
    history = [ChatMessage("user", ["Hi", Media.from_bytes(b"pixels", "image/png")])]
    assert load_messages(json.loads(dump_messages(history))) == history


async def test_a_redirect_points_at_base_url():
    with pytest.raises(InvalidResponseError, match=r"redirect.*base_url"):
        await LlmClient(canned(OpenAIChat, [], 308)).generate("Hi")


def test_defaults_for_a_name_that_is_not_in_the_chain_get_a_note():
    client = LlmClient(
        OpenAIChat("m", base_url="http://proxy.invalid"), defaults={"extra_body": {"openai": {"n": 1}}}
    )
    assert codes(client.preview("Hi")[0]) == ["unknown_provider"]
    assert codes(client.preview("Hi", providers="ollama:m")[0]) == []


@pytest.mark.parametrize(("chain", "named"), [({"ollama:m"}, "set"), (OpenAIChat, "the class OpenAIChat")])
def test_a_chain_of_the_wrong_type_says_what_it_is(chain, named):
    with pytest.raises(ConfigurationError, match=f"not {named}"):
        LlmClient(chain)


@pytest.mark.parametrize(
    "number",
    [
        "NaN",
        '"nan"',
        r'"\nnan"',
        r'"\u004eaN"',
        "-Infinity",
        '"inf"',
        '"infinity"',
        "1e999",
        "1E+999",
        '"1e1_000"',
        "9" * 400,
        "9" * 400 + ".5",
        "9" * 250 + "e99",
    ],
    ids=lambda number: number[-12:],
)
async def test_output_holds_only_finite_numbers(number):
    client = LlmClient(FakeProvider(f'{{"totals": [1, {number}]}}'))
    with pytest.raises(OutputValidationError, match=r"totals\.1: .*finite"):
        await client.generate("Hi", output=dict[str, list[float]])


class Payment(BaseModel, strict=True):
    amount: Decimal = Field(validation_alias="sum")
    tips: set[Decimal] | None
    pair: tuple[float, Decimal | int]
    others: "dict[str, Payment]"
    rate: float | str
    anything: Any


@pytest.mark.parametrize(
    "number", ["1.234567890123456789", "-12345678901234567.89", "9007199254740993.0", "1e-400", "19.90"]
)
async def test_a_decimal_keeps_all_its_digits_and_the_same_number_elsewhere_is_a_float(number):
    inner = '{"sum": N, "tips": [N], "pair": [N, N], "others": {}, "rate": N, "anything": [N, "N"]}'
    text = inner.replace("{}", f'{{"a": {inner}}}').replace("N", number)
    outer = (await LlmClient(FakeProvider(text)).generate("Hi", output=Payment)).output
    for payment in (outer, outer.others["a"]):
        exact = [payment.amount, *payment.tips, payment.pair[1]]
        assert [value.as_tuple() for value in exact] == [Decimal(number).as_tuple()] * 3
        assert [payment.pair[0], payment.rate, *payment.anything] == [*[float(number)] * 3, number]


@pytest.mark.parametrize("number", ["1.0000000000000000001", "1e-99999999999999999999", "NaN"])
async def test_a_decimal_is_judged_before_any_rounding(number):
    client = LlmClient(FakeProvider(f'{{"share": {number}}}'))
    with pytest.raises(OutputValidationError, match="share"):
        await client.generate("Hi", output=dict[str, Annotated[Decimal, Field(le=1)]])


@pytest.mark.parametrize(
    ("number", "valid"), [("19.99", True), ("9" * 400, True), ("19.995", False)], ids=["price", "huge", "not"]
)
async def test_a_multiple_is_judged_by_the_numbers_as_written(number, valid):
    client = LlmClient(FakeProvider(f"[{number}]"), defaults={"output_retries": 0})
    with contextlib.nullcontext() if valid else pytest.raises(OutputValidationError, match="multiple"):
        response = await client.generate("Hi", output={"type": "array", "items": {"multipleOf": 0.01}})
        assert response.output == [json.loads(number)]


async def test_partial_values_hold_no_nan():
    client = LlmClient(FakeProvider([['["a", ', "NaN]"]]), defaults={"output_retries": 0})
    values = []
    with pytest.raises(OutputValidationError):
        async for event in client.generate_stream("Hi", output=list[str | float]):
            values += [event.value] if event.type == "partial" else []
    assert values == [["a"]]


async def test_a_price_may_name_the_model_behind_a_deployment():
    deployment = canned(OpenAIChat, [json.dumps(CHAT.whole("Hi")).encode()], model="prod-7")
    response = await LlmClient(deployment, prices={"served-model": Price(1, 2)}).generate("Hi")
    assert response.cost == Decimal("0.000025")


async def test_overrides_that_overlap_leave_nothing_behind():
    client = LlmClient(FakeProvider("real"))
    first, second = client.override(FakeProvider("first")), client.override(FakeProvider("second"))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert (await client.generate("Hi")).content == "second"
    assert (await client.generate("Hi")).content == "real"


async def test_an_absurd_wait_holds_a_provider_for_a_day():
    client = LlmClient(canned(OpenAIChat, [b"{}"], 503, {"retry-after": "31536000"}))
    with pytest.raises(UnavailableError):
        await client.generate("Hi")
    assert client.health()[0].wait == pytest.approx(86_400, abs=60)


@pytest.mark.parametrize("vendor", ["anthropic", "foundry", "vertex"])
async def test_a_price_may_be_borrowed_from_any_vendor_or_cloud(vendor):
    client = LlmClient(FakeProvider("Yes."), prices={"fake": f"{vendor}:claude-sonnet-5-6"})
    assert (await client.generate("Hi")).cost > 0


def test_a_redis_url_cannot_override_the_timeouts():
    with pytest.raises(ConfigurationError, match="pass timeout="):
        RedisState("redis://cache.invalid?socket_timeout=2")
