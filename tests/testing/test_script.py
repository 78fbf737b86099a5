"""Each kind of entry in a fake's script."""

import dataclasses
import itertools

import pytest
from pydantic import BaseModel, Field

import llmclient
from llmclient import (
    AllProvidersFailedError,
    ChatMessage,
    ConfigurationError,
    CustomEvent,
    LlmClient,
    Media,
    ProviderTimeoutError,
    RateLimitError,
    Reasoning,
    StreamInterruptedError,
    Text,
    ToolCall,
    UnavailableError,
    Usage,
)
from llmclient.testing import FakeProvider, Finish, ScriptExhausted
from tests.support.calls import ask

CALL = ToolCall("c1", "tide", {"port": "Oban"})
IMAGE = Media("image/png", b"\x89PNG\r\n\x1a\n")
ERRORS = "Provider Authentication Billing RateLimit Unavailable ProviderTimeout BadRequest ContextLength"
ERRORS += " ModelNotFound InvalidResponse RejectedResponse"


class Review(BaseModel):
    stars: int = Field(ge=1, le=5, alias="Stars")


@dataclasses.dataclass
class Point:
    x: int


def client_of(script, **options):
    return LlmClient(FakeProvider(script), **{"retries": 0, **options})


async def texts(stream):
    return [text async for text in stream.iter_text()]


async def test_entries_answer_in_order(stream):
    client = client_of(["One.", "Two."])
    first, second = await ask(client, stream=stream), await ask(client, stream=stream)
    assert (first.content, second.content) == ("One.", "Two.")
    assert (first.provider, first.model, first.finish_reason, first.notes) == (
        "fake",
        "fake-model",
        "stop",
        (),
    )


@pytest.mark.parametrize(
    "text", ["", " ", "  a\r\n\n b ", "né 雪 🌊\u2028x", '{"a": 1}', "data: [DONE]", "<p>"]
)
async def test_text_comes_back_as_it_was(text, stream):
    assert (await ask(client_of([text]), stream=stream)).content == text


async def test_a_string_streams_by_word_and_a_list_as_given():
    client = client_of(["One two three", ["One tw", "o three"]])
    assert await texts(client.generate_stream("Hi")) == ["One ", "two ", "three"]
    assert await texts(client.generate_stream("Hi")) == ["One tw", "o three"]


@pytest.mark.parametrize("spell", [list, tuple, lambda parts: ChatMessage("assistant", parts)])
async def test_parts_come_back_as_a_message(spell, stream):
    parts = [Reasoning("Hm."), Text("Look:"), IMAGE, CALL, ToolCall("c2", "wind", {})]
    response = await ask(client_of([spell(parts)]), stream=stream)
    assert (response.message, response.finish_reason) == (ChatMessage("assistant", parts), "tool_calls")


async def test_tool_calls(stream):
    broken, unnamed = ToolCall("c2", "tide", None, '{"port":'), ToolCall("", "tide", {})
    client = client_of([CALL, broken, [unnamed, unnamed]])
    assert (await ask(client, stream=stream)).tool_calls == (CALL,)
    assert (await ask(client, stream=stream)).tool_calls == (broken,)
    assert len({call.id for call in (await ask(client, stream=stream)).tool_calls} - {""}) == 2


@pytest.mark.parametrize(
    ("entry", "output", "expected"),
    [
        (Review(Stars=4), Review, Review(Stars=4)),
        ({"Stars": 4}, Review, Review(Stars=4)),
        ([0, {"Stars": 4}], Review, Review(Stars=4)),
        ([{"Stars": 4}], Review, Review(Stars=4)),
        (Point(1), Point, Point(1)),
        ([Point(1)], list[Point], [Point(1)]),
        ([Point(1), {"x": 2}], list[Point] | None, [Point(1), Point(2)]),
        ([], list[Point], []),
        ("[1, 2]", list[int], [1, 2]),
        ({"a": 1}, {"type": "object"}, {"a": 1}),
    ],
)
async def test_typed_output(entry, output, expected, stream):
    assert (await ask(client_of([entry]), stream=stream, output=output)).output == expected


async def test_invalid_output_is_asked_for_again():
    fake = FakeProvider([{"Stars": 9}, {"Stars": 5}])
    assert (await LlmClient(fake).generate("Hi", output=Review)).output.stars == 5
    assert "not valid" in fake.requests[1].text


@pytest.mark.parametrize("kind", [getattr(llmclient, f"{name}Error") for name in ERRORS.split()])
@pytest.mark.parametrize("instance", [False, True])
async def test_an_error_keeps_its_type(kind, instance, stream):
    with pytest.raises(kind) as caught:
        await ask(client_of([kind("boom") if instance else kind]), stream=stream)
    assert (type(caught.value), caught.value.provider) == (kind, "fake")


async def test_one_error_can_serve_two_fakes():
    error = RateLimitError("Slow down.", status=429, code="busy", retry_after=90)
    with pytest.raises(AllProvidersFailedError) as caught:
        await LlmClient([FakeProvider(error, name="a"), FakeProvider(error, name="b")]).generate("Hi")
    facts = [(e.provider, e.message, e.status, e.code, e.retry_after) for e in caught.value.errors]
    assert facts == [(name, "Slow down.", 429, "busy", 90) for name in "ab"]
    assert error.provider is None


async def test_text_and_then_an_error_is_a_break():
    seen = []
    with pytest.raises(StreamInterruptedError) as caught:
        async for event in client_of([["Half a ", UnavailableError("boom")]]).generate_stream("Hi"):
            seen.append(event.text)
    assert (seen, caught.value.partial.content) == (["Half a "], "Half a ")
    assert type(caught.value.__cause__) is UnavailableError


@pytest.mark.parametrize(("policy", "content"), [("restart", "loaf."), ("continue", "Half a loaf.")])
async def test_a_break_is_recovered_from(policy, content, stream):
    client = LlmClient([FakeProvider([["Half a ", UnavailableError]]), FakeProvider(["loaf."])])
    response = await ask(client, stream=stream, on_interrupt=policy)
    assert response.content == (content if stream else "loaf.")


async def test_a_delay_comes_before_the_next_entry(stream):
    client = client_of([0.01, "Late.", 600, "Next.", [600, "Never."], "Last."])
    assert (await ask(client, stream=stream)).content == "Late."
    for following in ("Next.", "Last."):
        with pytest.raises(ProviderTimeoutError):
            await ask(client, stream=stream, timeout=0.2)
        assert (await ask(client, stream=stream)).content == following


async def test_a_delay_after_text_is_a_stall():
    with pytest.raises(StreamInterruptedError, match="no more content"):
        await ask(client_of([["Half", 600]]), stream=True, timeout=llmclient.Timeouts(idle=0.01))


async def test_functions_see_the_request(stream):
    async def later(request):
        return [request.system, CALL]

    def refuse(request):
        raise RateLimitError(request.text)

    client = client_of([lambda request: request.text.upper(), later, refuse])
    assert (await ask(client, stream=stream)).content == "HI"
    assert (await ask(client, stream=stream, system="Rules.")).message.parts == (Text("Rules."), CALL)
    with pytest.raises(RateLimitError, match="Hi"):
        await ask(client, stream=stream)


async def test_a_functions_own_failure_is_no_outage(stream):
    with pytest.raises(ZeroDivisionError):
        await ask(LlmClient([FakeProvider([lambda _: 1 / 0]), FakeProvider("Backup.")]), stream=stream)


async def test_usage_finish_and_a_gateways_event():
    event = CustomEvent("shop.note", {"n": 1})
    client = client_of([["Cut", event, Usage(7, 3, 2), Finish("length")], "x" * 40, "x" * 40])
    *events, done = [event async for event in client.generate_stream("Hi")]
    assert (events[1], done.response.usage, done.response.finish_reason) == (event, Usage(7, 3, 2), "length")
    assert (await client.generate("y" * 20, system="z" * 8)).usage == Usage(7, 10)
    assert (await client.generate("Hi", max_tokens=4)).usage == Usage(1, 4)


@pytest.mark.parametrize("script", ["Same.", lambda _: "Same.", itertools.repeat("Same.")])
async def test_a_script_without_an_end(script):
    client = client_of(script)
    assert [(await client.generate("Hi")).content for _ in range(3)] == ["Same."] * 3


@pytest.mark.parametrize("options", [{}, {"hedge_after": 600}])
async def test_a_script_that_runs_out_is_no_outage(stream, options):
    fake, backup = FakeProvider([], name="main"), FakeProvider("Backup.")
    with pytest.raises(AssertionError, match="'main' has no entry for request 1, which ends with 'Hi'"):
        await ask(LlmClient([fake, backup]), stream=stream, **options)
    assert backup.requests == []
    with pytest.raises(ScriptExhausted):
        fake.assert_done()


async def test_running_out_shows_where_errors_are_collected():
    fake = FakeProvider([])
    [result] = [result async for result in LlmClient(fake).generate_many(["Hi"])]
    assert type(result.error) is ScriptExhausted
    with pytest.raises(ScriptExhausted, match="request 1"):
        fake.assert_done()


async def test_entries_left_over():
    fake = FakeProvider(["One.", "Two."])
    await LlmClient(fake).generate("Hi")
    with pytest.raises(AssertionError, match="last 1 of its entries"):
        fake.assert_done()
    await LlmClient(fake).generate("Hi")
    fake.assert_done()


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (None, "None is not text"),
        (b"Hi", "is not text"),
        (True, "is not text"),
        (-1, "is not text"),
        (Review, "is not text"),
        (ConnectionError("x"), "such as UnavailableError"),
        (ChatMessage("user", "Hi"), "an assistant message"),
        ({"a": object()}, "is not JSON"),
        (ToolCall("c", "t", {"a": object()}), "is not JSON"),
        ([UnavailableError, "More."], "must be last"),
        (["Half", StreamInterruptedError], "script its cause"),
        (AllProvidersFailedError, "script its cause"),
    ],
)
def test_a_wrong_entry_is_refused_at_once(entry, words):
    with pytest.raises(ConfigurationError, match=f"script entry 1: .*{words}"):
        FakeProvider(["Fine.", entry])


def test_a_wrong_finish_reason():
    with pytest.raises(ConfigurationError, match="'max_tokens'"):
        Finish("max_tokens")
