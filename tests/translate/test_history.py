"""Histories that one provider made and the next must accept."""

import copy
import json

import pytest

from llmclient import (
    Anthropic,
    ChatMessage,
    Gemini,
    InvalidRequestError,
    LlmClient,
    OpenAIChat,
    OpenAIResponses,
    ToolCall,
    ToolResult,
    UnsupportedError,
    dump_messages,
    load_messages,
    provider,
)
from tests.formats.reading import read
from tests.support.calls import ask, codes
from tests.support.canned import canned
from tests.support.checkers import problems
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES, named
from tests.support.scripted import Call, Think, preview, results, says, tide, turns, user

PLACEHOLDER = "skip_thought_signature_validator"


def step(*ids, name="tide"):
    return [
        ChatMessage("assistant", [ToolCall(id, name, {"port": "Oban"}) for id in ids]),
        *(ChatMessage("tool", ToolResult(id, f"result of {id}")) for id in ids),
    ]


async def after_one_step(adapter, stream=False, **options):
    response = await ask(LlmClient(adapter), stream=stream, **options)
    return load_messages(dump_messages([user("Hi"), response.message, results(response)]))


def test_odd_ids_stay_distinct_and_paired_on_anthropic():
    history = [user("Hi"), *step("fn.tide:0", "fn:tide.0")]
    before = copy.deepcopy(history)
    sent = preview(Anthropic, history)
    _, calls, answers = (turn["content"] for turn in turns(sent.body))
    assert problems("anthropic", sent.body) == []
    assert [(block["tool_use_id"], block["content"]) for block in answers] == [
        (calls[0]["id"], "result of fn.tide:0"),
        (calls[1]["id"], "result of fn:tide.0"),
    ]
    assert (history, codes(sent)) == (before, ["call_id_rewritten"] * 2)


def test_an_id_that_a_server_reuses_is_sent_once(wire):
    sent = preview(wire.adapter, [user("Hi"), *step("call_0"), *step("call_0")])
    assert json.dumps(sent.body).count('"call_0"') == 2  # One call and its result.


async def test_a_signature_stays_on_its_part_through_storage(serve, stream):
    gemini = GEMINI.provider(serve(says(GEMINI, "Looking.", Call("a", signature="c2lnLTE="), Call("b"))))
    parts = turns(preview(gemini, await after_one_step(gemini, stream)).body)[1]["parts"]
    assert [part.get("thoughtSignature") for part in parts] == [None, "c2lnLTE=", None]


async def test_the_same_model_on_another_endpoint_is_not_sent_the_signature(serve):
    first = serve(says(GEMINI, Call("a", signature="c2lnLTE=")), GEMINI.failure(503))
    second = serve(GEMINI.answer("Soon."))
    chain = [GEMINI.provider(first), GEMINI.provider(second)]
    response = await LlmClient(chain).generate(await after_one_step(chain))
    assert b"c2lnLTE=" in first.requests[1].body
    assert turns(second.requests[0].json)[1]["parts"][0]["thoughtSignature"] == PLACEHOLDER
    assert codes(response) == ["signature_dropped", "signature_added"]


def test_the_first_foreign_call_of_each_step_gets_googles_placeholder():
    history = [user("Hi"), *step("a", "b"), *step("c")]
    steps = [turn["parts"] for turn in turns(preview(Gemini, history).body) if turn["role"] == "model"]
    assert [[part.get("thoughtSignature") for part in parts] for parts in steps] == [
        [PLACEHOLDER, None],
        [PLACEHOLDER],
    ]
    compatible = OpenAIChat(
        "gemini-3.8-flash", base_url="https://generativelanguage.googleapis.com/v1beta/openai"
    )
    first, second = turns(preview(compatible, history).body)[1]["tool_calls"]
    assert first["extra_content"] == {"google": {"thought_signature": PLACEHOLDER}}
    assert "extra_content" not in second


async def test_thinking_goes_back_unchanged_to_its_issuer_alone(serve, stream):
    other = ANTHROPIC.provider(
        serve(says(ANTHROPIC, Think("Hm.", "sig"), Think("", "hidden"), "Looking.", Call("a")))
    )
    history = await after_one_step(other, stream)
    answer = [
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Oban"}},
    ]
    assert turns(preview(Anthropic, history).body)[1]["content"] == answer
    assert turns(preview(other, history).body)[1]["content"] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
        {"type": "redacted_thinking", "data": "hidden"},
        *answer,
    ]


def test_gemini_gets_all_results_in_one_turn_in_call_order():
    calls = ChatMessage("assistant", [ToolCall("a", "tide", {}), ToolCall("b", "wind", {})])
    answers = [{"role": "tool", "tool_call_id": id, "content": id * 2} for id in "ba"]
    [last] = turns(preview(Gemini, [user("Hi"), calls, *answers]).body)[2:]
    assert [part["functionResponse"] for part in last["parts"]] == [
        {"id": "a", "name": "tide", "response": {"output": "aa"}},
        {"id": "b", "name": "wind", "response": {"output": "bb"}},
    ]


@pytest.mark.parametrize(
    "history",
    [
        [user("Hi"), step("lost")[0]],
        [user("Hi"), step("lost")[0], user("Well?")],
        [user("Hi"), *step("a", "lost")[:2], ChatMessage("assistant", "Done."), user("Thanks")],
        [user("Hi"), step("lost")[1]],
        [user("Hi"), *step("lost"), step("lost")[1]],
    ],
    ids=["last", "then the user", "one of two", "no call", "answered twice"],
)
async def test_an_unpaired_call_or_result_is_refused_before_sending(serve, wire, history):
    server = serve(wire.answer("Never."))
    with pytest.raises(InvalidRequestError, match="'lost'"):
        await LlmClient([wire.provider(server), wire.provider(server, "backup")]).generate(history)
    assert server.connections == 0


def test_broken_calls_and_blank_text_do_not_spoil_a_history(wire):
    said = ChatMessage("assistant", ["\n", ToolCall("a", "functions.tide", None, '{"port": "Ob')])
    history = [user("Hi"), ChatMessage("assistant", ""), user("Well?"), said, step("a")[1]]
    sent = preview(wire.adapter, history)
    assert problems(wire.adapter.format, sent.body) == []
    assert {"empty_dropped", "arguments_wrapped", "tool_name_rewritten"} <= set(codes(sent))


def test_no_text_stands_between_a_call_and_its_result():
    said = ChatMessage(
        "assistant", ["First. ", ToolCall("a", "tide", {}), "Second.", ToolCall("b", "tide", {})]
    )
    sent = preview(OpenAIResponses("deepseek-v4-pro"), [user("Hi"), said, *step("a", "b")[1:]])
    assert problems("openai-responses", sent.body) == []
    assert (turns(sent.body)[1]["content"], codes(sent)) == ("First. Second.", ["text_moved"])


async def test_reasoning_that_the_token_limit_left_last_is_not_replayed(serve, stream):
    adapter = RESPONSES.provider(serve(says(RESPONSES, Think("", "one"), "So", Think("", "two"), cut=True)))
    response = await ask(LlmClient(adapter), stream=stream)
    sent = preview(adapter, [user("Hi"), response.message, user("Go on.")])
    assert [item.get("encrypted_content") for item in turns(sent.body)] == [None, "one", None, None]


@pytest.mark.parametrize("wire", [CHAT, RESPONSES, GEMINI, OLLAMA], ids=repr)
async def test_other_formats_replay_their_own_reasoning(serve, wire, stream):
    adapter = wire.provider(serve(says(wire, Think("Spring tide?", "c2ln"), Call("a"))))
    sent = json.dumps(preview(adapter, await after_one_step(adapter, stream), system="Changed.").body)
    assert "Spring tide?" in sent
    assert ("c2ln" in sent) == (wire is not OLLAMA)


@pytest.mark.parametrize(
    ("options", "opening", "kept"),
    [
        ({}, "Hi", True),
        ({"cache": True, "max_tokens": 50}, "Hi", True),
        ({"system": "Other."}, "Hi", False),
        ({"tools": []}, "Hi", False),
        ({}, "Edited", False),
    ],
)
async def test_anthropics_thinking_holds_only_under_its_prefix(serve, options, opening, kept):
    adapter = ANTHROPIC.provider(serve(says(ANTHROPIC, Think("Hm.", "sig"), Call("a"))))
    usual = {"system": "Be brief.", "tools": [tide]}
    _, *rest = await after_one_step(adapter, **usual)
    sent = preview(adapter, [user(opening), *rest], **usual | options)
    assert [block["type"] for block in turns(sent.body)[1]["content"]] == ["thinking"] * kept + ["tool_use"]
    assert codes(sent) == ([] if kept else ["reasoning_dropped"])


async def test_a_refused_signature_is_left_out_for_that_call_only(serve):
    refusal = ANTHROPIC.failure(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    server = serve(says(ANTHROPIC, Think("Hm.", "c2ln"), Call("a")), refusal, ANTHROPIC.answer("Soon."))
    history = await after_one_step(ANTHROPIC.provider(server))
    client = LlmClient(ANTHROPIC.provider(server))
    assert codes(await client.generate(history)) == ["reasoning_dropped"]
    await client.generate(history)
    assert [b"c2ln" in request.body for request in server.requests[1:]] == [True, False, True]


def test_a_provider_without_tools_is_passed_over_for_a_history_with_calls():
    assert isinstance(preview(provider("local:some/model"), [user("Hi"), *step("a")]).error, UnsupportedError)


def test_a_name_that_openai_refuses_moves_into_the_text():
    history = [
        ChatMessage("user", "Hi", "Ann"),
        ChatMessage("assistant", "Yes?"),
        ChatMessage("user", "Hi", "Bo Li"),
    ]
    first, _, last = turns(preview(OpenAIChat, history).body)
    assert (first["name"], last) == ("Ann", {"role": "user", "content": "Bo Li: Hi"})


def test_arguments_that_are_not_json_are_a_clear_error(wire):
    said = ChatMessage("assistant", ToolCall("a", "tide", {"port": object()}))
    with pytest.raises(InvalidRequestError, match="not JSON"):
        preview(wire.adapter, [user("Hi"), said, step("a")[1]])


NOVEL = {"type": "hologram", "scene": "A harbour."}


def with_novel_block(wire):
    body = wire.whole("Look.")
    if wire is CHAT:
        body["choices"][0]["message"]["content"] = [NOVEL, {"type": "text", "text": "Look."}]
    elif wire is GEMINI:
        body["candidates"][0]["content"]["parts"].insert(0, {"hologram": NOVEL})
    elif wire is BEDROCK:
        body["output"]["message"]["content"].insert(0, {"hologram": NOVEL})
    else:
        body["content" if wire is ANTHROPIC else "output"].insert(0, NOVEL)
    return body


@pytest.mark.parametrize("wire", [ANTHROPIC, CHAT, RESPONSES, GEMINI, BEDROCK], ids=repr)
async def test_an_unknown_block_goes_back_to_its_issuer_and_nowhere_else(wire):
    response = await read(wire, with_novel_block(wire))
    history = load_messages(dump_messages([user("Hi"), response.message, user("And?")]))
    back, elsewhere = (
        preview(canned(wire.adapter, []), history),
        preview(wire.adapter("m", base_url="http://other.invalid"), history),
    )
    assert response.content == "Look."
    assert (str(NOVEL) in str(back.body), back.notes) == (True, ())
    assert ("hologram" in str(elsewhere.body), codes(elsewhere)) == (False, ["reasoning_dropped"])


async def test_an_unknown_block_is_whole_from_a_stream_and_may_be_all_of_a_turn():
    frames = [
        named("content_block_start", index=0, content_block={**NOVEL, "scene": ""}),
        *(
            named("content_block_delta", index=0, delta={"type": "scene_delta", "scene": s})
            for s in ("A har", "bour.")
        ),
        *ANTHROPIC.closing(""),
    ]
    response = await read(ANTHROPIC, frames)
    assert turns(preview(canned(ANTHROPIC.adapter, []), [user("Hi"), response.message]).body)[1][
        "content"
    ] == [NOVEL]
