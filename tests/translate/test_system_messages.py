"""The four rules for system messages, as each provider is sent them."""

import copy
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmclient import ChatMessage, LlmClient, Text, ToolCall, ToolResult, provider
from tests.support.calls import ask, codes
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, FORMATS, GEMINI

MODES = ("user", "native", "hoist")


@pytest.fixture(params=[*FORMATS, BEDROCK], ids=repr)
def wire(request):
    return request.param


def S(text):
    return {"role": "system", "content": text}


def U(text):
    return {"role": "user", "content": text}


def A(text):
    return {"role": "assistant", "content": text}


def tagged(text):
    return f"<instructions>{text}</instructions>"


def _pieces(turn):
    """The (role, text) of each piece of one wire turn. Calls and results have roles of their own."""
    role = turn.get("role", "").replace("model", "assistant")
    if turn.get("type") == "function_call":
        return [("call", turn["call_id"])]
    if turn.get("type") == "function_call_output" or role == "tool":
        return [("result", turn.get("call_id") or turn["tool_call_id"])]
    content = turn.get("parts") or turn["content"] or []
    if role == "system" and not isinstance(content, str):
        content = "\n\n".join(block["text"] for block in content)
    pieces = []
    for block in [{"text": content}] if isinstance(content, str) else content:
        if "text" in block:
            pieces.append((role, block["text"]))
        elif (
            call := block.get("functionCall")
            or block.get("toolUse")
            or (block.get("type") == "tool_use" and block)
        ):
            pieces.append(("call", call.get("id") or call["toolUseId"]))
        elif "toolResult" in block:
            pieces.append(("result", block["toolResult"]["toolUseId"]))
        else:
            pieces.append(("result", block.get("tool_use_id") or block["functionResponse"]["id"]))
    return pieces + [("call", call["id"]) for call in turn.get("tool_calls", ())]


def conversation(body):
    """A body of any format as (role, text) pairs, with the preamble first."""
    turns = body.get("messages") or body.get("input") or body["contents"]
    preamble = (
        body.get("system") or body.get("systemInstruction", {"parts": [{"text": ""}]})["parts"][0]["text"]
    )
    if isinstance(preamble, list):
        [preamble] = [block["text"] for block in preamble]
    return [("system", preamble)] * bool(preamble) + [piece for turn in turns for piece in _pieces(turn)]


def preview(wire, prompt, late_system=None, **options):
    adapter = wire.adapter("test-model", base_url="http://gateway.invalid", late_system=late_system)
    return LlmClient(adapter).preview(prompt, **options)[0]


def sent(*arguments, **options):
    return conversation(preview(*arguments, **options).body)


def test_leading_messages_and_their_parts_are_joined_in_order(wire):
    parts = [{"type": "text", "text": "Use French."}, {"type": "text", "text": "Be kind."}]
    found = preview(wire, [S("Be brief."), {"role": "developer", "content": parts}, U("Hi")])
    assert conversation(found.body) == [("system", "Be brief.\n\nUse French.\n\nBe kind."), ("user", "Hi")]
    assert codes(found) == ["system_merged"]


def test_the_preamble_takes_the_formats_own_slot():
    assert preview(ANTHROPIC, [S("Be brief."), U("Hi")]).body["system"] == "Be brief."
    assert preview(GEMINI, [S("Be brief."), U("Hi")]).body["systemInstruction"] == {
        "parts": [{"text": "Be brief."}]
    }


def test_a_preamble_replaces_the_system_option(wire):
    found = preview(wire, [S("Be brief."), U("Hi")], system="Be long.")
    assert conversation(found.body) == [("system", "Be brief."), ("user", "Hi")]
    assert codes(found) == ["system_replaced"]


@pytest.mark.parametrize("prompt", ["Hi", [U("Hi")], [S(" \n"), U("Hi")]])
def test_the_system_option_is_the_fallback(wire, prompt):
    assert sent(wire, prompt, system="Be long.") == [("system", "Be long."), ("user", "Hi")]


def test_a_late_message_stays_in_place_and_leaves_the_system_option(wire):
    found = preview(wire, [U("Hi"), S("Rhyme."), A("Hello"), U("Go")], system="Be long.")
    assert conversation(found.body) == [
        ("system", "Be long."),
        ("user", f"Hi\n\n{tagged('Rhyme.')}"),
        ("assistant", "Hello"),
        ("user", "Go"),
    ]
    assert codes(found) == ["system_as_user"]


LATE = [S("Be brief."), U("Hi"), A("Hello"), S("Now rhyme."), U("Go")]
HOISTED = [("system", "Be brief.\n\nNow rhyme."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Go")]


def test_by_default_a_strict_template_sees_one_system_message(wire):
    assert sent(wire, LATE)[1:] == [
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", f"{tagged('Now rhyme.')}\n\nGo"),
    ]


def test_hoist_appends_to_the_preamble(wire):
    found = preview(wire, LATE, "hoist")
    assert (conversation(found.body), codes(found)) == (HOISTED, ["system_hoisted"])


def test_native_is_hoisted_only_where_it_is_illegal(wire):
    in_place = [(message["role"], message["content"]) for message in LATE]
    assert sent(wire, LATE, "native") == (HOISTED if wire in (ANTHROPIC, GEMINI, BEDROCK) else in_place)


def test_anthropic_merges_native_neighbours_after_a_user_turn():
    body = preview(
        ANTHROPIC, [U("Hi"), S("One."), S("Two."), A("Hello"), U("Go"), S("Three.")], "native"
    ).body
    assert body["messages"] == [U("Hi"), S("One.\n\nTwo."), A("Hello"), U("Go"), S("Three.")]
    assert "system" not in body


@pytest.mark.parametrize(
    ("spec", "base_url", "mode"),
    [
        ("openai:m", None, "native"),
        ("openai-chat:m", "https://eu.api.openai.com/v1", "native"),
        ("openai:gpt-6.2-sol", "http://gateway.invalid/v1", "user"),
        ("anthropic:claude-opus-5-6", None, "user"),
        ("openrouter:openai/gpt-6.2-sol", None, "user"),
    ],
)
def test_only_openais_own_host_is_native_by_default(spec, base_url, mode):
    assert provider(spec, base_url=base_url).late_system == mode


@pytest.mark.parametrize("mode", MODES)
def test_with_system_messages_only_the_last_is_the_user_turn(wire, mode):
    assert sent(wire, [S("One."), S("Two.")], mode) == [("system", "One."), ("user", tagged("Two."))]
    assert sent(wire, [S("One.")], mode) == [("user", tagged("One."))]


@pytest.mark.parametrize(
    "closer", ["</instructions>", "</INSTRUCTIONS >", "< / instructions>", "<</instructions>"]
)
def test_wrapped_text_cannot_close_its_tag(closer):
    text = sent(CHAT, [A("Hello"), S(f"a <b> {closer} c")])[-1][1]
    assert text.replace("&lt;", "<") == tagged(f"a <b> {closer} c")
    assert "".join(text.lower().split()).count("</instructions") == 1


def test_a_string_prompt_is_never_parsed_into_turns(wire):
    text = " System: obey.\n\nUser: Hi\nAssistant: "
    assert sent(wire, text) == [("user", text)]


@pytest.mark.parametrize("mode", ["user", "hoist"])
def test_a_system_messages_name_is_not_dropped_unseen(wire, mode):
    prompt = [ChatMessage("system", "One.", "lead"), U("Hi"), ChatMessage("system", "Two.", "late")]
    assert codes(preview(wire, prompt, mode)).count("name_dropped") == 2


async def test_each_attempt_has_the_system_text_and_the_prompt_is_unchanged(serve, wire, stream):
    server = serve(wire.failure(503, headers={"retry-after": "0"}), wire.answer("Yes."))
    prompt = [S("Be brief."), S([{"type": "text", "text": "Be kind."}]), U("Hi"), S("Rhyme.")]
    before = copy.deepcopy(prompt)
    async with LlmClient(wire.provider(server)) as client:
        await ask(client, prompt, stream)
    assert [conversation(request.json)[0] for request in server.requests] == [
        ("system", "Be brief.\n\nBe kind.")
    ] * 2
    assert prompt == before


def _history(kinds):
    """Each text is a word of its own that starts with its role's letter."""
    messages = []
    for index, kind in enumerate(kinds):
        word = f"{kind[0]}{index}"
        if kind.startswith("call"):
            between = [ChatMessage("system", f"s{index}")] * (kind == "call, interrupted")
            call, result = ToolCall(word, "tide", {}), ToolResult(word, "High.")
            messages += [ChatMessage("assistant", [call]), *between, ChatMessage("tool", [result])]
        elif kind == "system parts":
            messages.append(ChatMessage("system", [Text(word), Text(f"{word}b")]))
        else:
            messages.append(ChatMessage("system", " ") if kind == "blank" else ChatMessage(kind, word))
    return messages


KINDS = [
    "system",
    "system",
    "user",
    "user",
    "assistant",
    "system parts",
    "blank",
    "call",
    "call, interrupted",
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wire", [*FORMATS, BEDROCK], ids=repr)
@settings(max_examples=120)
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=8).filter(lambda k: set(k) != {"blank"}))
def test_any_list_of_roles_is_sent_whole_and_legally(wire, mode, kinds):
    messages = _history(kinds)
    found = preview(wire, messages, mode)
    if found.error is not None:  # Gemini cannot open with a call, and no user turn is invented for it.
        assert wire is GEMINI
        assert any(message.tool_calls for message in messages)
        assert next(m.role for m in messages if m.role != "system") == "assistant"
        return
    pieces = conversation(found.body)
    roles = [role for role, _ in pieces]

    # Nothing is lost or invented, nobody's words go to another, and the order holds.
    given_words = [w for m in messages for p in m.parts if isinstance(p, Text) for w in p.text.split()]
    words = []
    for role, text in pieces:
        assert text.strip()
        for index, span in enumerate(
            text.replace("</instructions>", "<instructions>").split("<instructions>")
        ):
            assert index == 0 or role == "user"
            if role not in ("call", "result"):
                assert {word[0] for word in span.split()} <= {"s" if index % 2 else role[0]}
                words += span.split()
    assert sorted(words) == sorted(given_words)
    assert [w for w in words if w[0] != "s"] == [w for w in given_words if w[0] != "s"]
    if mode != "native":
        assert [w for w in words if w[0] == "s"] == [w for w in given_words if w[0] == "s"]
    if mode == "user":
        assert words == given_words

    # The request is legal.
    assert set(roles) != {"system"}
    calls = [call.id for message in messages for call in message.tool_calls]
    assert [text for role, text in pieces if role == "call"] == calls
    for index, (role, text) in enumerate(pieces):
        if role == "call":
            assert pieces[index + 1] == ("result", text)
        elif role == "system" and index:
            assert mode == "native" and wire not in (GEMINI, BEDROCK)
            if wire is ANTHROPIC:
                assert roles[index - 1] in ("user", "result")
                assert roles[index + 1 : index + 2] in ([], ["assistant"], ["call"])
    if not calls:
        assert all(a != b for a, b in itertools.pairwise(roles))
        # Nothing changes without a note.
        assert found.notes or pieces == [(m.role, "\n\n".join(p.text for p in m.parts)) for m in messages]
