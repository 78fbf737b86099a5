"""Failures that come under status 200, and prompts that the server cut."""

import json

import pytest

from llmclient import (
    AuthenticationError,
    BillingError,
    Budget,
    ContextLengthError,
    InvalidResponseError,
    LlmClient,
    MemoryState,
    ProviderError,
    Tenant,
    UnavailableError,
)
from tests.formats.reading import failure, read
from tests.support.calls import ask
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, FORMATS, GEMINI, OLLAMA, RESPONSES, sse
from tests.support.scripted import Think, says
from tests.support.server import json_reply

ENDINGS = {ANTHROPIC: b"end_turn", CHAT: b"stop", GEMINI: b"STOP", OLLAMA: b"stop"}


def ending_with(wire, word, stream, text="The tide tur"):
    """An answer whose finish reason is this word."""
    if wire is BEDROCK:
        whole, frames = wire.write([{"text": text}], word)
        return frames if stream else whole
    if wire is RESPONSES:
        whole = wire.whole(text) | {"status": "incomplete", "incomplete_details": {"reason": word}}
        return (
            [wire.delta(text), sse({"type": "response.incomplete", "response": whole})] if stream else whole
        )

    def reworded(data):
        return data.replace(b'"%s"' % ENDINGS[wire], b'"%s"' % word.encode())

    if stream:
        return list(map(reworded, wire.frames(text)))
    return json.loads(reworded(json.dumps(wire.whole(text)).encode()))


@pytest.mark.parametrize("wire", [wire for wire in FORMATS if wire is not OLLAMA], ids=repr)
@pytest.mark.parametrize(
    "line",
    [
        b'error: {"message": "The GPU fell over."}\n\n',
        b"error:The GPU fell over.\r\n",
        b'{"error": {"message": "The GPU fell over."}}\n',
        b"event: error\ndata: The GPU fell over.\n\n",
        b'event: error\ndata: {"detail": "The GPU fell over."}\n\n',
    ],
)
async def test_a_failure_in_a_stream_is_not_hidden_by_a_normal_ending(wire, line):
    error = await failure(wire, [*wire.opening(), wire.delta("Half"), line, *wire.closing("Half")])
    assert error.partial.content == "Half"
    assert error.__cause__.message == "The GPU fell over."


@pytest.mark.parametrize("wire", [*FORMATS, BEDROCK], ids=repr)
@pytest.mark.parametrize(
    ("word", "kind"),
    [
        ("upstream_error", UnavailableError),
        ("ABORTED", UnavailableError),
        ("engine_timeout", UnavailableError),
        ("MALFORMED_OUTPUT", InvalidResponseError),
        ("TOO_MANY_TOOL_CALLS", InvalidResponseError),
    ],
)
async def test_a_finish_reason_that_names_a_failure_is_one(wire, stream, word, kind):
    error = await failure(wire, ending_with(wire, word, stream))
    assert type(error.attempts[0].error) is kind
    assert word in error.message


@pytest.mark.parametrize("wire", [*FORMATS, BEDROCK], ids=repr)
@pytest.mark.parametrize(
    ("word", "reason"), [("sensitive", "content_filter"), ("max_new_tokens", "length"), ("paused", "other")]
)
async def test_other_unknown_finish_reasons_go_by_their_words(wire, stream, word, reason):
    response = await read(wire, ending_with(wire, word, stream))
    assert (response.finish_reason, response.raw_finish_reason) == (reason, word)


async def test_an_unknown_ending_with_nothing_before_it_is_no_answer(wire, stream):
    assert (await failure(wire, ending_with(wire, "whatever", stream, text=""))).code == "no_answer"


async def test_a_gateways_stop_does_not_hide_the_upstreams_failure():
    body = CHAT.whole("")
    body["choices"][0]["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"
    assert (await failure(CHAT, body)).code == "bad_answer"


REASONS = [
    ({"base_resp": {"status_code": 1004, "status_msg": "login fail"}}, AuthenticationError, "login fail"),
    ({"success": False, "code": 500, "msg": "no route"}, UnavailableError, "no route"),
    ({"message": "Out of credits."}, BillingError, "Out of credits."),
    ({"detail": "The model is warming up."}, UnavailableError, "The model is warming up."),
]


@pytest.mark.parametrize("wire", [*FORMATS, BEDROCK], ids=repr)
@pytest.mark.parametrize(("body", "kind", "message"), REASONS)
async def test_a_reason_under_status_200_is_the_error(wire, body, kind, message):
    error = await failure(wire, body)
    assert (type(error), error.message) == (kind, message)


@pytest.mark.parametrize(("body", "kind", "message"), REASONS)
@pytest.mark.parametrize("call", ["embed", "count_tokens"])
async def test_and_so_for_the_other_calls(serve, call, body, kind, message):
    async with LlmClient(RESPONSES.provider(serve(json_reply(body))), retries=0) as client:
        with pytest.raises(kind, match=message):
            await getattr(client, call)("Hi")


@pytest.mark.parametrize("field", ["base_resp", "error"])
async def test_a_status_of_zero_is_success(field):
    body = CHAT.whole("Yes.") | {field: {"status_code": 0, "status_msg": ""}}
    assert (await read(CHAT, body)).content == "Yes."


async def test_thinking_that_spends_a_budgets_limit_is_a_failure(serve, wire, stream):
    server = serve(says(wire, Think("On the one hand", "sig"), cut=True))
    tenant = Tenant("acme", budget=Budget(tokens=10**6))
    async with LlmClient(wire.provider(server), state=MemoryState()) as client:
        with pytest.raises(ProviderError, match="set a higher max_tokens"):
            await ask(client, stream=stream, tenant=tenant)
        assert (len(server.requests), client.health()[0].failures) == (1, 0)
        chosen = await ask(client, stream=stream, tenant=tenant, max_tokens=50)
    assert (chosen.content, chosen.finish_reason) == ("", "length")


async def test_thinking_that_spends_the_default_limit_moves_on(serve):
    first, backup = serve(says(ANTHROPIC, Think("Hm", "sig"), cut=True)), serve(CHAT.answer("Yes."))
    async with LlmClient([ANTHROPIC.provider(first), CHAT.provider(backup)]) as client:
        assert (await client.generate("Hi")).content == "Yes."
    async with LlmClient(ANTHROPIC.provider(first, extra_body={"max_tokens": 20})) as client:
        assert (await client.generate("Hi")).finish_reason == "length"


def counted(tokens, **more):
    return CHAT.whole("Yes.") | {"usage": {"prompt_tokens": tokens, "completion_tokens": 1}, **more}


@pytest.mark.parametrize("prompt", ["word " * 3000, "潮汐很高" * 3000, "1234567," * 1500])
@pytest.mark.parametrize(
    "reply", [counted(2048), counted(1000), counted(1900, system_fingerprint="fp_ollama")]
)
async def test_usage_that_shows_a_cut_prompt_is_an_error(reply, prompt):
    error = await failure(CHAT, reply, prompt=prompt)
    assert (type(error), error.code) == (ContextLengthError, "prompt_truncated")


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [("word " * 3000, 3000), ("word " * 3000, 1900), (" " * 9000 + "-" * 9000, 256), ("a " * 900, 11)],
)
async def test_a_count_that_may_be_right_or_a_guess_is_no_error(prompt, tokens):
    assert (await read(CHAT, counted(tokens), prompt=prompt)).content == "Yes."
