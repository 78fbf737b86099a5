"""An answer with reasoning, text and calls is the same message whole or streamed, in every format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmclient import ProviderError
from tests.formats.reading import calls, read
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES, named, sse


def cut(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def anthropic(thought, text, wanted, size):
    blocks = [{"type": "thinking", "thinking": thought, "signature": "c2ln"}] * bool(thought)
    blocks += [{"type": "text", "text": text}]
    blocks += [{"type": "tool_use", "id": f"k{i}", "name": n, "input": a} for i, (n, a) in enumerate(wanted)]
    frames = ANTHROPIC.opening()[:1]
    for index, block in enumerate(blocks):
        empty = {key: type(block[key])() for key in block.keys() - {"type", "id", "name"}}
        values = {key: block.get(key, "") for key in ("thinking", "signature", "text")}
        values["partial_json"] = json.dumps(block["input"]) if block.get("input") else ""
        frames.append(named("content_block_start", index=index, content_block=block | empty))
        for key, value in values.items():
            frames += [named("content_block_delta", index=index, delta={key: p}) for p in cut(value, size)]
        frames.append(named("content_block_stop", index=index))
    return {**ANTHROPIC.whole(""), "content": blocks}, frames + ANTHROPIC.closing("")[1:]


def chat(thought, text, wanted, size):
    whole, made = CHAT.whole(text), []
    deltas = [{"reasoning_content": p} for p in cut(thought, size)] + [
        {"content": p} for p in cut(text, size)
    ]
    for index, (name, arguments) in enumerate(wanted):
        made.append({"id": f"k{index}", "function": {"name": name, "arguments": json.dumps(arguments)}})
        deltas.append({"tool_calls": [{"index": index, "id": f"k{index}", "function": {"name": name}}]})
        for piece in cut(json.dumps(arguments), size):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    whole["choices"][0]["message"] |= {"reasoning_content": thought, "tool_calls": made}
    return whole, [*map(CHAT.chunk, deltas), *CHAT.closing(text)]


def responses(thought, text, wanted, size):
    whole = RESPONSES.whole(text)
    reasoning = {"type": "reasoning", "id": "r1", "summary": [{"text": thought}], "encrypted_content": "c2ln"}
    whole["output"] = [reasoning, *whole["output"]] + [
        {"type": "function_call", "call_id": f"k{i}", "name": name, "arguments": json.dumps(arguments)}
        for i, (name, arguments) in enumerate(wanted)
    ]
    deltas = {
        0: [named("response.reasoning_summary_text.delta", delta=p) for p in cut(thought, size)],
        1: map(RESPONSES.delta, cut(text, size)),
    }
    frames = RESPONSES.opening()
    for index, item in enumerate(whole["output"]):
        frames += [*deltas.get(index, ()), named("response.output_item.done", item=item)]
    return whole, [*frames, named("response.completed", response=whole)]


def gemini(thought, text, wanted, size):
    def parts(size):
        said = [{"text": p, "thought": True} for p in cut(thought, size)] + [
            {"text": p} for p in cut(text, size)
        ]
        return said + [
            {"functionCall": {"name": n, "args": a}, "thoughtSignature": "c2ln"} for n, a in wanted
        ]

    whole = GEMINI.whole("")
    whole["candidates"][0]["content"]["parts"] = parts(1000)
    frames = [sse({"candidates": [{"content": {"parts": [part]}}]}) for part in parts(size)]
    return whole, frames + GEMINI.closing("")


def ollama(thought, text, wanted, size):
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in wanted]
    whole = OLLAMA.whole(text)
    whole["message"] |= {"thinking": thought, "tool_calls": made}
    messages = [{"thinking": p} for p in cut(thought, size)] + [{"content": p} for p in cut(text, size)]
    messages += [{"tool_calls": [call]} for call in made]
    return whole, [OLLAMA.line({"message": message}) for message in messages] + OLLAMA.closing("")


BUILDERS = {ANTHROPIC: anthropic, CHAT: chat, RESPONSES: responses, GEMINI: gemini, OLLAMA: ollama}
TEXT = st.text(st.sampled_from('ab {}"\\\né🌊'), max_size=12)
CALL = st.tuples(
    st.sampled_from(["tide", "wind"]), st.dictionaries(TEXT, TEXT | st.integers(0, 9), max_size=2)
)


@pytest.mark.parametrize("wire", BUILDERS, ids=repr)
@given(thought=TEXT, text=TEXT, wanted=st.lists(CALL, max_size=3), size=st.integers(1, 9))
async def test_whole_and_streamed_add_up_to_the_same(wire, thought, text, wanted, size):
    whole, streamed = [await read(wire, reply) for reply in BUILDERS[wire](thought, text, wanted, size)]
    assert (whole.reasoning, whole.content, calls(whole)) == (thought, text, wanted)
    assert whole.finish_reason == ("tool_calls" if wanted else "stop")
    assert len({call.id for call in whole.tool_calls}) == len(wanted)
    for field in ("message", "finish_reason", "raw_finish_reason", "usage", "model"):
        assert getattr(whole, field) == getattr(streamed, field)


def mutations(value, odd):
    """Copies of a JSON value with one member replaced."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for member in (odd, *mutations(value[key], odd)):
            changed = value.copy()
            changed[key] = member
            yield changed


@pytest.mark.parametrize("odd", [None, 5, "\ud83d", [5], {"a": 5}], ids=ascii)
async def test_a_field_of_the_wrong_type_gives_an_answer_or_a_typed_error(wire, odd):
    whole, _ = BUILDERS[wire]("Hm.", "Yes.", [("tide", {"port": "Oban"})], 9)
    for body in mutations(whole, odd):
        try:
            response = await read(wire, body)
        except ProviderError as error:
            said = str(error)
        else:
            said = "".join([response.content, response.reasoning, *(c.name for c in response.tool_calls)])
        assert "\ud83d" not in said
