"""Short ways to make calls and to wait in tests."""

import time

import anyio


async def ask(client, prompt="Hi", stream=False, **options):
    """The response, through `generate` or by reading a stream whose events must add up to it."""
    if not stream:
        return await client.generate(prompt, **options)
    async with client.generate_stream(prompt, **options) as events:
        seen = [event async for event in events]
    kinds = [event.type for event in seen]
    assert kinds.count("done") == 1
    response = seen[-1].response
    assert response is events.response
    kept = seen[len(kinds) - kinds[::-1].index("restart") :] if "restart" in kinds else seen
    text = "".join(event.text for event in kept if event.type == "text")
    if "reasoning_streamed" in codes(response):  # Text that was given out has turned out to be reasoning.
        assert len(text) > len(response.content)
    else:
        assert text == response.content
    assert tuple(event.call for event in kept if event.type == "tool_call") == response.tool_calls
    if "reasoning_streamed" not in codes(response):
        assert [event.citation for event in kept if event.type == "citation"] == response.citations
    return response


async def until(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"
        await anyio.sleep(0.005)


def codes(result):
    """The note codes of a response or a preview."""
    return [note.code for note in result.notes]
