"""Reasoning and commentary stay out of `content` and `output`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmclient import LlmClient, provider
from tests.formats.reading import failure, read
from tests.support.calls import ask, codes
from tests.support.canned import canned
from tests.support.converse import BEDROCK
from tests.support.formats import CHAT, FORMATS, OLLAMA, RESPONSES, named
from tests.support.scripted import Think, preview, user, write


async def answer(wire, model, pieces, stream=True, **options):
    # Ollama's own format parts the reasoning, so it holds no text unless it is told to.
    quirks = {"starts_thinking": True} if (wire, model) == (OLLAMA, "QwQ-32B") else {}
    async with LlmClient(canned(wire.adapter, wire.frames(*pieces), model=model, quirks=quirks)) as client:
        return await ask(client, stream=stream, **options)


@pytest.mark.parametrize("wire", [*FORMATS, BEDROCK], ids=repr)
@pytest.mark.parametrize(
    ("model", "text", "reasoning", "content"),
    [
        ("m", "\n<think>\n1 < 2 </th</think>\n\nNo </think> here.", "1 < 2 </th", "No </think> here."),
        ("m", "<think>\n\n</think>\n\nYes.", "", "Yes."),
        ("m", "<think></think>\n\n    indented", "", "    indented"),
        ("m", "See:\n```\n</think>\n```", "", "See:\n```\n</think>\n```"),
        ("m", " <thin ice>", "", " <thin ice>"),
        ("m", "Use <think>a</think>\ntags.", "", "Use <think>a</think>\ntags."),
        ("QwQ-32B", "So, yes.</think>Yes.", "So, yes.", "Yes."),
        ("QwQ-32B", "Only <an> answer <", "", "Only <an> answer <"),
        ("claude-haiku-4-5", "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
@settings(max_examples=8)
@given(size=st.integers(1, 40), stream=st.booleans())
async def test_tags_are_parted_however_the_text_is_split(wire, model, text, reasoning, content, size, stream):
    response = await answer(wire, model, [text[at : at + size] for at in range(0, len(text), size)], stream)
    assert (response.reasoning, response.content, codes(response)) == (reasoning, content, [])


async def test_novas_tag_is_its_own(stream):
    response = await answer(BEDROCK, "amazon.nova-pro-v1:0", ["<thinking>Hm.</thinking> Yes."], stream)
    assert (response.reasoning, response.content) == ("Hm.", "Yes.")


async def test_an_unknown_models_closing_tag_parts_the_response(wire, stream):
    response = await answer(wire, "m", ["So 4.\n</think>", "\n\n4"], stream, output=int)
    assert (response.reasoning, response.content, response.output) == ("So 4.\n", "4", 4)
    assert ("reasoning_streamed" if stream else "reasoning_parted") in codes(response)


async def test_a_reply_that_stops_before_its_answer_is_no_answer(wire):
    assert (await failure(wire, wire.frames("<think>So"))).code == "bad_answer"
    only = {"status": "completed", "output": [message("Let me look.", "commentary")]}
    assert (await failure(RESPONSES, only)).code == "bad_answer"


async def test_a_closing_tag_that_the_prompt_is_about_stays():
    response = await answer(CHAT, "m", ["It ends with </think>\nas shown."], prompt="What closes <think>?")
    assert response.content == "It ends with </think>\nas shown."


async def test_a_server_that_parts_the_reasoning_itself_is_not_held_up():
    _, frames = write(CHAT, [Think("Hm.", ""), "One ", "two."])
    async with LlmClient(canned(CHAT.adapter, frames, model="deepseek-r1")) as client:
        assert len([text async for text in client.generate_stream("Hi").iter_text()]) > 1


async def test_a_stop_sequence_in_the_reasoning_does_not_end_the_answer():
    response = await answer(RESPONSES, "m", ["<think>a. b</think>c. d"], stop=".")
    assert (response.reasoning, response.content) == ("a. b", "c")


async def test_a_partial_value_follows_reasoning_and_is_never_infinite():
    chunks = CHAT.frames("<think>Big.</think>", "[1.5,", " 1e99", "9", "]")
    async with LlmClient(canned(CHAT.adapter, chunks)) as client:
        values = []
        with pytest.raises(Exception, match="not valid output"):
            async for event in client.generate_stream("Hi", output=list[float]):
                values += event.value if event.type == "partial" else []
    assert values[0] == 1.5
    assert float("inf") not in values


def message(text, phase):
    return {"type": "message", "role": "assistant", "phase": phase, "content": [{"text": text}]}


@pytest.mark.parametrize("how", ["whole", "announced", "unannounced"])
async def test_commentary_is_reasoning_and_goes_back_as_commentary(how):
    items = [message("Let me look.", "commentary"), message("12", "final_answer")]
    reply = whole = {"status": "completed", "output": items}
    if how != "whole":
        reply = []
        for index, item in enumerate(items):
            reply += [named("response.output_item.added", output_index=index, item=item)] * (
                how == "announced"
            )
            reply += [
                named("response.output_text.delta", output_index=index, delta=item["content"][0]["text"]),
                named("response.output_item.done", output_index=index, item=item),
            ]
        reply.append(named("response.completed", response=whole))
    response = await read(RESPONSES, reply, output=int)
    assert (response.reasoning, response.content, response.output) == ("Let me look.", "12", 12)
    sent = preview(canned(RESPONSES.adapter, []), [user("Hi"), response.message, user("And?")]).body["input"]
    assert [(item["content"], item["phase"]) for item in sent[1:3]] == [
        ("Let me look.", "commentary"),
        ("12", "final_answer"),
    ]


@pytest.mark.parametrize(
    ("spec", "asked"),
    [("groq:qwen/qwen3.8-27b", "parsed"), ("cerebras:qwen-3-32b", "parsed"), ("groq:llama-3.3-70b", None)],
)
def test_a_vendor_with_a_switch_is_asked_to_part_them(spec, asked):
    assert preview(provider(spec)).body.get("reasoning_format") == asked
