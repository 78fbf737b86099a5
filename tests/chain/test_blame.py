"""An error is blamed on its cause, and an agent gateway runs once."""

import pytest

from llmclient import (
    BadRequestError,
    BillingError,
    ContextLengthError,
    InvalidRequestError,
    LlmClient,
    LlmError,
    RateLimitError,
    provider,
)
from tests.support.calls import ask
from tests.support.formats import CHAT, RESPONSES
from tests.support.lookups import look_up
from tests.support.server import Reply, json_reply


def error(status, message, code=None):
    return json_reply({"error": {"message": message, "code": code}}, status)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (
            error(413, "Request too large for model `m` on TPM: Limit 6000, Requested 9000."),
            ContextLengthError,
        ),
        (error(403, "No.", "content_policy_violation"), BadRequestError),
        (error(403, "Your prompt was flagged by our checks."), BadRequestError),
        (error(200, "No.", "invalid_base64_image"), BadRequestError),
        (error(500, "No.", "image_parse_error"), BadRequestError),
    ],
)
async def test_one_prompts_fault_is_not_retried_and_rests_nobody(serve, wire, reply, kind):
    server = serve(reply)
    async with LlmClient(wire.provider(server)) as client:
        with pytest.raises(kind):
            await client.generate("Hi", max_tokens=5000)
        assert (len(server.requests), client.health()[0].failures) == (1, 0)


@pytest.mark.parametrize(
    "reply",
    [error(400, "Try again.", "json_validate_failed"), error(500, "error parsing tool call: raw='{'")],
)
async def test_a_botched_answer_is_retried_and_rests_nobody(serve, reply):
    failures = []
    client = LlmClient(
        CHAT.provider(serve(reply, CHAT.answer("Yes."))),
        on_attempt=lambda attempt: failures.append(client.health()[0].failures),
    )
    async with client:
        assert (await client.generate("Hi")).content == "Yes."
    assert failures == [0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "Billing hard limit has been reached"),
        error(403, "Key limit exceeded (total limit)."),
        error(412, "Account is suspended: you reached the monthly spending limit."),
        error(429, "Suspended.", "exceeded_current_quota_error"),
        error(429, "Top up.", "1113"),
        error(400, "Access denied, please make sure your account is in good standing."),
        error(403, "Model access is denied due to INVALID_PAYMENT_INSTRUMENT"),
        error(429, "you have reached your weekly usage limit"),
    ],
)
async def test_an_empty_account_in_each_vendors_words(serve, reply):
    server = serve(reply)
    async with LlmClient(CHAT.provider(server)) as client:
        with pytest.raises(BillingError):
            await client.generate("Hi")
    assert len(server.requests) == 1


@pytest.mark.parametrize("words", ["Insufficient funds", "invalid API key", "model not found"])
async def test_words_that_a_refusal_quotes_from_the_prompt_rest_nobody(serve, words):
    async with LlmClient(CHAT.provider(serve(error(400, f"Cannot parse: why {words}?")))) as client:
        with pytest.raises(BadRequestError):
            await client.generate(f"why {words}?")
        assert client.health()[0].failures == 0


async def test_a_rate_limit_that_mentions_billing_is_a_rate_limit(serve):
    reply = error(429, "You exceeded your current quota, please check your plan and billing details.")
    async with LlmClient(CHAT.provider(serve(reply)), retries=0) as client:
        with pytest.raises(RateLimitError):
            await client.generate("Hi")


@pytest.mark.parametrize("broken", ["generate", "embed", "count_tokens", "list_models"])
async def test_each_kind_of_call_has_its_own_health(serve, broken):
    operations = ["generate", "embed", "count_tokens", "list_models"]
    server = serve(error(503, "Down."))
    async with LlmClient(RESPONSES.provider(server), retries=0) as client:
        for _ in range(3):
            with pytest.raises(LlmError):
                await getattr(client, broken)(*["Hi"] * (broken != "list_models"))
        server.script(lambda request: look_up(request) or RESPONSES.answer("Yes.")(request))
        await (client.embed("Hi") if broken == "generate" else client.generate("Hi"))
        assert [name for name in operations if client.health(operation=name)[0].state == "resting"] == [
            broken
        ]
        with pytest.raises(InvalidRequestError, match="'embed'"):
            client.health(operation="embeddings")


def gateway(server, name):
    return provider("hermes:agent", base_url=server.url, name=name)


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (error(500, "It fell over."), {}),
        (Reply(status=None, end="reset"), {}),
        (Reply(end="hang"), {"timeout": 0.1}),
        (CHAT.answer("Not JSON."), {"output": int, "on_interrupt": "restart"}),
        (CHAT.answer("No.", delay=0.1), {"hedge_after": 0.01, "accept": lambda response: False}),
    ],
)
async def test_a_delivered_request_goes_to_no_gateway_again(serve, stream, reply, options):
    first, second = serve(CHAT.answer("Warm."), reply), serve(CHAT.answer("1"))
    async with LlmClient([gateway(first, "a"), gateway(second, "b")]) as client:
        await client.generate("Hi")  # So that the next request has a connection to reuse.
        with pytest.raises(LlmError):
            await ask(client, stream=stream, **options)
    assert (len(first.requests), len(second.requests)) == (2, 0)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_request_that_a_gateway_turned_away_may_go_to_another(serve, status):
    chain = [gateway(serve(error(status, "Busy.")), "a"), gateway(serve(CHAT.answer("Yes.")), "b")]
    async with LlmClient(chain) as client:
        assert (await client.generate("Hi")).provider == "b"


async def test_an_ordinary_model_still_backs_up_a_gateway(serve):
    chain = [gateway(serve(error(500, "Down.")), "a"), CHAT.provider(serve(CHAT.answer("Yes.")))]
    async with LlmClient(chain) as client:
        assert (await client.generate("Hi")).content == "Yes."
