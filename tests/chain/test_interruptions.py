"""`on_interrupt`: what follows when a stream fails after its first content."""

import pytest

from llmclient import AllProvidersFailedError, InvalidResponseError, LlmClient, StreamInterruptedError
from tests.chain.virtual import asked, breaks, chain, fails, outcome, says, scripted, story, virtual
from tests.support import scripted as turns
from tests.support.calls import ask, codes
from tests.support.canned import canned
from tests.support.formats import ANTHROPIC, CHAT, named

CUT = breaks("The kettle ")


async def events(client, **options):
    async with client.generate_stream("Tea?", **options) as stream:
        return [getattr(event, "text", f"<{event.type}>") async for event in stream], stream.response


@virtual
async def test_by_default_an_interruption_raises_with_the_text_so_far():
    a, b = scripted("a", CUT), scripted("b", says("Unasked."))
    error = await outcome(chain(a, b), stream=True)
    assert (type(error), type(error.__cause__)) == (StreamInterruptedError, InvalidResponseError)
    assert (error.partial.content, error.partial.finish_reason) == ("The kettle ", "other")
    assert (story(error.attempts), asked(a, b)) == (["a failed"], [1, 0])


@pytest.mark.parametrize("mode", ["raise", "restart", "continue"])
@virtual
async def test_before_content_fallback_is_invisible(mode):
    seen, _ = await events(chain(scripted("a", breaks()), scripted("b", says("Tea."))), on_interrupt=mode)
    assert seen == ["Tea.", "<done>"]


@virtual
async def test_restart_starts_afresh_on_the_next_provider():
    providers = [
        scripted("a", CUT),
        scripted("b", fails(503)),
        scripted("c", breaks("Te")),
        scripted("d", says("Tea.")),
    ]
    seen, response = await events(chain(*providers), on_interrupt="restart")
    assert seen == ["The kettle ", "<restart>", "Te", "<restart>", "Tea.", "<done>"]
    assert (response.content, response.provider, len(response.attempts)) == ("Tea.", "d", 4)
    assert providers[3].engine.messages == providers[0].engine.messages


@pytest.mark.parametrize(("mode", "text"), [("restart", "The kettle "), ("continue", "The kettle " * 3)])
@virtual
async def test_recovery_is_bounded_by_the_retries(mode, text):
    a = scripted("a", CUT)
    error = await outcome(chain(a), stream=True, on_interrupt=mode)
    assert (type(error), error.partial.content, asked(a)) == (StreamInterruptedError, text, [3])


@pytest.mark.parametrize("mode", ["restart", "continue"])
@virtual
async def test_when_nobody_takes_over_the_text_so_far_is_kept(mode):
    client = chain(scripted("a", CUT), scripted("b", fails(401)), retries=0)
    error = await outcome(client, stream=True, on_interrupt=mode)
    assert (type(error), type(error.__cause__)) == (StreamInterruptedError, AllProvidersFailedError)
    assert (error.partial.content, story(error.attempts)) == ("The kettle ", ["a failed", "b failed"])


@virtual
async def test_iter_text_raises_where_the_stream_would_restart():
    client = chain(scripted("a", CUT), scripted("b", says("Tea.")), defaults={"on_interrupt": "restart"})
    seen = []
    with pytest.raises(StreamInterruptedError):
        async for text in client.generate_stream("Tea?").iter_text():
            seen.append(text)
    assert seen == ["The kettle "]


@virtual
async def test_continue_gives_each_next_provider_all_the_text_so_far():
    a, b, c = scripted("a", CUT), scripted("b", breaks("has ")), scripted("c", says("boiled."))
    seen, response = await events(chain(a, b, c), on_interrupt="continue")
    assert seen == ["The kettle ", "has ", "boiled.", "<done>"]
    assert (response.content, response.provider) == ("The kettle has boiled.", "c")
    assert "continued" in codes(response)
    question, said, go_on = c.engine.messages[0]
    assert (question["content"], said) == ("Tea?", {"role": "assistant", "content": "The kettle has "})
    assert go_on["role"] == "user"
    assert go_on["content"].startswith("<instructions>")


@pytest.mark.parametrize("said", ["", "Tea "])
@pytest.mark.parametrize("wire", [CHAT, ANTHROPIC], ids=["chat", "anthropic"])
async def test_continue_keeps_the_reasoning_that_was_given(serve, wire, said):
    first = serve(CHAT.stream([CHAT.chunk({"reasoning": "Hm. "}), CHAT.delta(said)], end="close"))
    second = serve(turns.says(wire, turns.Think("Yes. ", "signed"), "is ready."))
    async with LlmClient([CHAT.provider(first), wire.provider(second)]) as client:
        thought = ""
        async for event in (stream := client.generate_stream("Tea?", on_interrupt="continue")):
            thought += event.text if event.type == "reasoning" else ""
            assert stream.partial.reasoning == thought
        response = stream.response
        assert (response.reasoning, response.content) == ("Hm. Yes. ", said + "is ready.")
        # A signature goes back only if it was issued for this very prompt, and unsigned reasoning never.
        history = [turns.user("Tea?"), response.message, turns.user("Good.")]
        sent = str(client.preview(history)[1].body)
        assert ("signed" in sent, "Hm." in sent) == (not said, False)


@virtual
async def test_continue_drops_a_half_made_tool_call_that_the_caller_never_saw():
    call = {"index": 0, "id": "k1", "function": {"name": "boil", "arguments": '{"lit'}}
    a, b = scripted("a", breaks("Tea ", CHAT.chunk({"tool_calls": [call]}))), scripted("b", says("is ready."))
    response = await ask(chain(a, b), stream=True, on_interrupt="continue")
    assert (response.content, response.tool_calls) == ("Tea is ready.", ())


@virtual
async def test_continue_raises_once_the_caller_has_a_tool_call():
    block = {"type": "tool_use", "id": "k1", "name": "boil", "input": {"litres": 1}}
    frames = [
        named("content_block_start", index=1, content_block=block),
        named("content_block_stop", index=1),
    ]
    a, b = canned(ANTHROPIC.adapter, [*ANTHROPIC.opening(), *frames]), scripted("b", says("Unasked."))
    error = await outcome(chain(a, b), stream=True, on_interrupt="continue")
    assert (type(error), len(error.partial.tool_calls), asked(b)) == (StreamInterruptedError, 1, [0])


@virtual
async def test_continue_raises_rather_than_lose_an_image():
    made = {"content": "Here.", "images": [{"image_url": {"url": "data:image/png;base64,AAAA"}}]}
    a, b = canned(CHAT.adapter, [CHAT.chunk(made)]), scripted("b", says("Unasked."))
    error = await outcome(chain(a, b), stream=True, on_interrupt="continue")
    assert (error.partial.message.parts[1].data, asked(b)) == (b"\0\0\0", [0])


@virtual
async def test_continue_raises_for_typed_output():
    client = chain(scripted("a", breaks('{"cups": ')), scripted("b", says("2}")))
    error = await outcome(client, stream=True, on_interrupt="continue", output=dict[str, int])
    assert type(error) is StreamInterruptedError


@pytest.mark.parametrize("mode", ["raise", "restart", "continue"])
@virtual
async def test_a_plain_call_is_never_interrupted(mode):
    response = await ask(chain(scripted("a", CUT), scripted("b", says("Tea."))), on_interrupt=mode)
    assert response.content == "Tea."
