"""Running tools."""

import contextvars
import threading

import anyio
import pytest
from pydantic import BaseModel

from llmclient import Media, OutputValidationError, ToolError, ToolResult, tool
from tests.assistant.scripts import Ledger, on_both_loops, reply_to, results, tide
from tests.support.calls import codes
from tests.support.formats import ANTHROPIC, CHAT
from tests.support.scripted import PNG, Call, says

REQUEST = contextvars.ContextVar("request")


@on_both_loops
async def test_a_loop_runs_until_the_model_answers(scripted, wire, stream):
    script = [["Looking.", Call("a")], Call("b", "tide", {"port": "Wick"}), "Both at 06:10."]
    assistant, server = scripted(*script, wire=wire, tools=[tide])
    reply = await reply_to(assistant, "Hi", stream)
    assert (reply.content, reply.finish_reason) == ("Both at 06:10.", "stop")
    assert [turn.role for turn in reply.messages] == ["assistant", "tool", "assistant", "tool", "assistant"]
    assert results(reply.messages) == [ToolResult("a", "06:10 at Oban"), ToolResult("b", "06:10 at Wick")]
    assert b"06:10 at Oban" in server.requests[2].body


@on_both_loops
async def test_the_calls_of_a_turn_run_at_once_with_their_context(scripted):
    everyone, arrived = threading.Barrier(51, timeout=30), anyio.Event()

    def plain() -> str:
        everyone.wait()
        return REQUEST.get()

    async def first() -> str:
        await arrived.wait()
        return REQUEST.get()

    async def last() -> str:
        await anyio.to_thread.run_sync(everyone.wait)
        arrived.set()
        return REQUEST.get()

    names = ["first", *["plain"] * 50, "last"]
    assistant, _ = scripted(
        [Call(f"c{n}", name, {}) for n, name in enumerate(names)], "Yes.", tools=[plain, first, last]
    )
    REQUEST.set("r-1")
    assert results((await assistant.reply("Hi")).messages) == [ToolResult(f"c{n}", "r-1") for n in range(52)]


@on_both_loops
async def test_each_call_has_a_timeout(scripted):
    release = threading.Event()

    def blocks():
        release.wait(30)

    async def sleeps():
        await anyio.sleep_forever()

    @tool(timeout=30)
    async def patient():
        await anyio.sleep(0.1)
        return "Done."

    made = [Call(name, name, {}) for name in ("blocks", "sleeps", "patient")]
    assistant, _ = scripted(made, "Yes.", tools=[blocks, sleeps, patient], tool_timeout=0.02)
    reply = await assistant.reply("Hi")
    release.set()
    late = "The tool timed out after 0.02 s. It may still have taken effect."
    assert [result.text for result in results(reply.messages)] == [late, late, "Done."]


@pytest.mark.parametrize(
    "error",
    [KeyError("hunter2"), TimeoutError("hunter2"), SystemExit("hunter2"), StopIteration("hunter2")],
    ids=repr,
)
@on_both_loops
async def test_an_exception_is_logged_and_kept_from_the_model(scripted, caplog, error):
    def plain():
        raise error

    async def awaited():
        raise error

    assistant, server = scripted(
        [Call("a", "plain", {}), Call("b", "awaited", {})], "Yes.", tools=[plain, awaited]
    )
    reply = await assistant.reply("Hi")
    assert results(reply.messages) == [
        ToolResult(id, "The tool failed with an internal error.", True) for id in "ab"
    ]
    assert b"hunter2" not in server.requests[1].body
    assert [bool(record.exc_info) for record in caplog.records if record.name == "llmclient"] == [True, True]
    assert "hunter2" in caplog.text


async def test_a_tool_error_tells_the_model_more(scripted, caplog):
    def moor(port: str):
        raise ToolError(f"{port} is full.")

    assistant, _ = scripted(Call("a", "moor"), "Yes.", tools=[moor])
    assert results((await assistant.reply("Hi")).messages) == [ToolResult("a", "Oban is full.", True)]
    assert not caplog.records


class Tide(BaseModel):
    at: str


@pytest.fixture
def reply_after(scripted):
    """The reply in which a tool returned this value."""

    def run(value, **options):
        assistant, _ = scripted(
            Call("a", "get", {}), "Yes.", wire=ANTHROPIC, tools=[tool(lambda: value, name="get")]
        )
        return assistant.reply("Hi", **options)

    return run


@pytest.mark.parametrize(
    ("value", "result"),
    [
        (Tide(at="06:10"), ToolResult("a", '{"at":"06:10"}')),
        ("", ToolResult("a", "")),
        ("x" * 8000, ToolResult("a", "x" * 8000)),
        (ToolResult("other", "No.", True), ToolResult("a", "No.", True)),
        (object(), ToolResult("a", "The tool failed with an internal error.", True)),
    ],
    ids=range(5),
)
async def test_what_a_tool_returns_becomes_its_result(reply_after, value, result):
    assert results((await reply_after(value)).messages) == [result]


@pytest.mark.parametrize("text", ["x" * 8001, *("x" * n + "🌊" * 3000 for n in range(4))], ids=len)
async def test_a_long_result_is_cut_between_characters_and_says_so(reply_after, text):
    reply = await reply_after(text)
    [result] = results(reply.messages)
    kept, notice = result.text.split("\n")
    assert 7997 <= len(result.text.encode()) <= 8000
    assert text.startswith(kept)
    assert ("cut" in notice, codes(reply)) == (True, ["result_cut"])


async def test_the_cap_covers_all_text_parts_and_leaves_media(reply_after):
    image = Media.from_bytes(PNG, "image/png")
    reply = await reply_after(["a" * 80, "b" * 80, "c" * 80, image], max_result_bytes=150)
    first, second, media = results(reply.messages)[0].parts
    assert (first.text, len(second.text), media) == ("a" * 80, 70, image)


async def test_max_steps_ends_with_a_history_that_can_go_on(scripted, stream):
    assistant, server = scripted(Call("a"), Call("b"), "Yes.", tools=[tide], max_steps=2)
    reply = await reply_to(assistant, "Hi", stream)
    assert (reply.finish_reason, len(server.requests), len(results(reply.messages))) == ("max_steps", 2, 2)
    assert (await assistant.reply([{"role": "user", "content": "Hi"}, *reply.messages])).content == "Yes."


async def test_a_model_that_repeats_one_failing_call_is_stopped(scripted, stream):
    script = [Call("a", "tide", {"x": 1, "y": 2}), Call("b"), Call("c", "tide", {"y": 2, "x": 1})]
    assistant, server = scripted(*script, tools=[tide])
    reply = await reply_to(assistant, "Hi", stream)
    assert (reply.finish_reason, len(server.requests)) == ("max_steps", 4)
    assert "repeated_failure" in codes(reply)


async def test_other_failures_do_not_stop_it(scripted):
    outcomes = iter([False, False, True, False, False])

    def flaky():
        if not next(outcomes):
            raise ToolError("Try again.")

    in_one_turn = [Call(id, "tide", {}) for id in "abc"]
    different = [Call(f"d{n}", "tide", {"port": n}) for n in range(3)]
    with_a_success = [Call(f"f{n}", "flaky", {}) for n in range(5)]
    assistant, _ = scripted(in_one_turn, *different, *with_a_success, "Yes.", tools=[tide, flaky])
    assert (await assistant.reply("Hi")).content == "Yes."


async def test_a_call_beside_a_refusal_does_not_run(scripted):
    def refusal(request):
        reply = says(CHAT, Call("a", "book"))(request)
        reply.body = reply.body.replace(
            b'"finish_reason": "tool_calls"', b'"finish_reason": "content_filter"'
        )
        return reply

    ledger = Ledger()
    assistant, _ = scripted(refusal, tools=[ledger.book])
    reply = await assistant.reply("Hi")
    assert (reply.finish_reason, ledger.booked) == ("content_filter", [])
    assert results(reply.messages) == [ToolResult("a", "The call did not run.", True)]


async def test_output_types_the_final_answer(scripted, wire, stream):
    assistant, _ = scripted(Call("a"), '{"at": "06:10"}', wire=wire, tools=[tide])
    assert (await reply_to(assistant, "Hi", stream, output=Tide)).output == Tide(at="06:10")


async def test_invalid_output_is_asked_for_again_without_running_a_tool_again(scripted):
    ledger = Ledger()
    assistant, server = scripted(Call("a", "book"), "{}", '{"at": "06:10"}', tools=[ledger.book])
    reply = await assistant.reply("Hi", output=Tide)
    assert (reply.output.at, len(reply.messages), ledger.booked) == ("06:10", 3, ["Oban"])

    server.script(says(CHAT, Call("a", "book")), says(CHAT, "{}"))
    with pytest.raises(OutputValidationError) as caught:
        await assistant.reply("Hi", output=Tide)
    assert results(caught.value.messages) == [ToolResult("a", "Booked.")]
