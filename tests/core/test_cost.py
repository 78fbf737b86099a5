"""Usage and cost."""

import decimal
import pickle
import subprocess
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from llmclient import ConfigurationError, LlmClient, Price, ProviderError, Usage, provider
from llmclient.core.prices import PriceSource
from llmclient.providers.vendors import VENDORS
from tests.support.calls import ask
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES, named, sse
from tests.support.lookups import look_up
from tests.support.server import json_reply

RATES = Price(input=2, output=10, cache_read=0.2, cache_write=2.5)
USUAL = Decimal("0.000092")  # The 11 and 7 tokens of the formats' answers, at those rates.
LISTED = "claude-sonnet-5-6"


def listed_price(model=LISTED, vendor="anthropic", **counts):
    usage = genai_prices.Usage(**counts or {"input_tokens": 11, "output_tokens": 7})
    return genai_prices.calc_price(usage, model, provider_id=vendor).total_price


def hosted(server, spec=f"anthropic:{LISTED}"):
    return provider(spec, base_url=server.url, api_key="test-key-0001")


async def answer(chain, stream=False, prices=None, **options):
    async with LlmClient(chain, prices=prices, retries=0) as client:
        return await ask(client, stream=stream, **options)


async def test_each_of_anthropics_tokens_is_priced_once(serve, stream):
    usage = {"input_tokens": 10, "cache_creation_input_tokens": 1000, "cache_read_input_tokens": 2000}
    whole = {**ANTHROPIC.whole("Hi"), "usage": {**usage, "output_tokens": 100}}
    frames = [
        named("message_start", message={"model": "m", "content": [], "usage": {**usage, "output_tokens": 1}}),
        *ANTHROPIC.frames("Hi")[1:-2],
        named("message_delta", delta={"stop_reason": "end_turn"}, usage=whole["usage"]),
        named("message_stop"),
    ]
    server = serve(ANTHROPIC.stream(frames) if stream else json_reply(whole))
    response = await answer(hosted(server), stream, {LISTED: RATES})
    assert (response.usage, response.cost) == (Usage(3010, 100, 2000, 1000), Decimal("0.00392"))
    counts = {"cache_read_tokens": 2000, "cache_write_tokens": 1000}
    expected = listed_price(input_tokens=3010, output_tokens=100, **counts)
    assert (await answer(hosted(server), stream)).cost == expected


CACHED = {"cached_tokens": 2000}
REPORTS = {  # 3,000 in, of which 2,000 were cached, and 100 out, of which 60 were reasoning.
    CHAT: {
        "usage": {
            "prompt_tokens": 3000,
            "prompt_tokens_details": CACHED,
            "completion_tokens": 100,
            "completion_tokens_details": {"reasoning_tokens": 60},
        }
    },
    RESPONSES: {
        "usage": {
            "input_tokens": 3000,
            "input_tokens_details": CACHED,
            "output_tokens": 100,
            "output_tokens_details": {"reasoning_tokens": 60},
        }
    },
    GEMINI: {
        "usageMetadata": {
            "promptTokenCount": 3000,
            "cachedContentTokenCount": 2000,
            "candidatesTokenCount": 40,
            "thoughtsTokenCount": 60,
        }
    },
}


@pytest.mark.parametrize("wire", REPORTS, ids=repr)
async def test_cached_and_reasoning_tokens_are_priced_once(serve, wire):
    server = serve(json_reply({**wire.whole("Hi"), **REPORTS[wire]}))
    assert (await answer(wire.provider(server), prices={"test-model": RATES})).cost == Decimal("0.0034")


def running_totals(wire):
    for made in (1, 5, 9):
        if wire is GEMINI:
            counts = {"promptTokenCount": 40, "candidatesTokenCount": made}
            whole = {**GEMINI.whole("a"), "usageMetadata": counts}
            whole["candidates"][0]["finishReason"] = "STOP" if made == 9 else None
            yield sse(whole)
        elif wire is CHAT:
            choice = {"delta": {"content": "a"}, "finish_reason": "stop" if made == 9 else None}
            yield sse({"choices": [choice], "usage": {"prompt_tokens": 40, "completion_tokens": made}})
        else:
            yield from ANTHROPIC.frames("a")[:3] if made == 1 else ()
            delta = {"stop_reason": "end_turn" if made == 9 else None}
            yield named("message_delta", delta=delta, usage={"input_tokens": 40, "output_tokens": made})
    yield {CHAT: b"data: [DONE]\n\n", ANTHROPIC: named("message_stop"), GEMINI: b""}[wire]


@pytest.mark.parametrize("wire", [ANTHROPIC, CHAT, GEMINI], ids=repr)
async def test_running_totals_are_not_added_up(serve, wire):
    server = serve(wire.stream(list(running_totals(wire))))
    response = await answer(wire.provider(server), True, {"test-model": RATES})
    assert (response.usage, response.cost) == (Usage(40, 9), Decimal("0.00017"))


async def test_an_unlisted_model_has_usage_and_no_cost(serve, stream):
    response = await answer(hosted(serve(ANTHROPIC.answer("Hi")), "anthropic:garage-7b"), stream)
    assert (response.usage.total_tokens, response.cost, response.attempts[0].cost) == (18, None, None)


@pytest.mark.parametrize("usage", [None, {"completion_tokens": 7}])
async def test_unreported_input_is_not_free(serve, usage):
    server = serve(json_reply({**CHAT.whole("Hi"), "usage": usage}))
    assert (await answer(CHAT.provider(server), prices={"test-model": RATES})).cost is None


async def test_ones_own_server_is_priced_only_when_one_says_so(serve, wire):
    adapter = wire.provider(serve(wire.answer("Hi")), LISTED)
    assert (await answer(adapter)).cost is None
    assert (await answer(adapter, prices={LISTED: f"anthropic:{LISTED}"})).cost == listed_price() > 0
    assert (await answer(adapter, prices={LISTED: Price(0)})).cost == 0


@pytest.mark.parametrize("vendor", ["vllm", "llamacpp", "lmstudio"])
async def test_self_hosted_vendors_have_no_prices(serve, vendor):
    assert (await answer(hosted(serve(CHAT.answer("Hi")), f"{vendor}:gpt-6.2-sol"))).cost is None


async def test_the_model_that_answered_is_priced(serve):
    server = serve(json_reply({**ANTHROPIC.whole("Hi"), "model": "claude-haiku-4-5"}))
    assert (await answer(hosted(server))).cost == listed_price("claude-haiku-4-5") != listed_price()


async def test_the_most_exact_key_wins(serve):
    adapter = CHAT.provider(serve(CHAT.answer("Hi")), "m", name="a")
    prices = {"a:m": {"input": "0.1"}, "m": Price(0, 0.1), "a": RATES}
    for cost in (Decimal("0.0000011"), Decimal("0.0000007"), USUAL):
        assert (await answer(adapter, prices=prices)).cost == cost
        del prices[next(iter(prices))]


async def test_failed_attempts_are_included(serve):
    cut = ANTHROPIC.provider(serve(ANTHROPIC.stream(ANTHROPIC.opening())))  # It reports 11 and 1.
    chain = [
        CHAT.provider(serve(CHAT.failure(503)), "unpriced"),
        cut,
        CHAT.provider(serve(CHAT.answer("Hi"))),
    ]
    response = await answer(chain, True, {"test-model": RATES})
    assert [attempt.cost for attempt in response.attempts] == [0, Decimal("0.000032"), USUAL]
    assert response.cost == pickle.loads(pickle.dumps(response)).cost == Decimal("0.000124")
    with pytest.raises(ProviderError) as caught:
        await answer(cut, True, {"test-model": RATES})
    assert caught.value.attempts[0].cost == Decimal("0.000032")


async def test_a_rejected_answer_is_paid_for_and_one_unknown_price_makes_the_sum_unknown(serve):
    chain = [CHAT.provider(serve(CHAT.answer(word)), word) for word in ("no", "yes")]
    for prices, cost in ({"no": RATES, "yes": RATES}, 2 * USUAL), ({"yes": RATES}, None):
        assert (await answer(chain, prices=prices, accept=lambda r: r.content == "yes")).cost == cost


async def test_a_hedge_that_lost_is_included(serve):
    slow = serve(ANTHROPIC.stream(ANTHROPIC.opening(), end="hang"))
    chain = [ANTHROPIC.provider(slow), CHAT.provider(serve(CHAT.answer("Hi", delay=0.5)))]
    response = await answer(chain, prices={"test-model": RATES}, hedge_after=0.05)
    assert {a.outcome: a.cost for a in response.attempts} == {"lost": Decimal("0.000032"), "answered": USUAL}
    assert response.cost == Decimal("0.000124")


async def test_embeddings_have_listed_prices(serve):
    async with LlmClient(hosted(serve(look_up), "openai:text-embedding-3-small")) as client:
        assert (
            (await client.embed("a b c")).cost
            == listed_price("text-embedding-3-small", "openai", input_tokens=3)
            > 0
        )


async def test_the_applications_decimal_context_does_not_round_an_attempt(serve):
    response = await answer(CHAT.provider(serve(CHAT.answer("Hi"))), prices={"test-model": RATES})
    with decimal.localcontext(prec=1):
        assert response.attempts[0].cost == USUAL


@pytest.mark.parametrize("prompt", [3000, 300_000], ids=["short", "past the tiers"])
def test_every_listed_model_costs_what_the_package_says(prompt):
    now, compared = time.time(), 0
    counts = {
        "input_tokens": prompt,
        "output_tokens": 100,
        "cache_read_tokens": 700,
        "cache_write_tokens": 50,
    }
    usage, when = genai_prices.Usage(**counts, output_reasoning_tokens=30), datetime.fromtimestamp(now, UTC)
    for vendor in get_snapshot().providers:
        for model in vendor.models:
            ours = PriceSource(vendor.id, model.id).cost(Usage(prompt, 100, 700, 50, 30), None, now)
            if ours is not None:
                theirs = genai_prices.calc_price(
                    usage, model.id, provider_id=vendor.id, genai_request_timestamp=when
                )
                assert ours == pytest.approx(theirs.total_price, rel=Decimal("1e-20")), (vendor.id, model.id)
                compared += 1
    assert compared > 1000


def test_a_model_that_is_not_sold_by_the_token_is_not_free():
    assert PriceSource("mistral", "mistral-ocr-latest").cost(Usage(10, 10), None, time.time()) is None


def test_every_hosted_vendor_has_a_price_list():
    known = {vendor.id for vendor in get_snapshot().providers}
    assert {vendor.priced_as for vendor in VENDORS.values() if vendor.hosted} <= known


@pytest.mark.parametrize(
    "prices",
    [["m"], {1: RATES}, *({"m": bad} for bad in (3, "cheap", {"inptu": 1}, {"input": -1}, {"input": "nan"}))],
)
def test_a_wrong_price_is_refused(prices):
    with pytest.raises(ConfigurationError):
        LlmClient("anthropic:m", prices=prices)


PROGRAM = f"""
import asyncio, socket, sys
from llmclient import LlmClient, provider

adapter = provider("anthropic:{LISTED}", base_url=sys.argv[1], api_key="test-key-0001")
response = asyncio.run(LlmClient(adapter).generate("Hi"))
assert "genai_prices" not in sys.modules
socket.socket.connect = socket.getaddrinfo = None
print(response.cost)
"""


def test_the_table_is_loaded_only_when_read_and_never_fetched(serve):
    command = [sys.executable, "-c", PROGRAM, serve(ANTHROPIC.answer("Hi")).url]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert Decimal(done.stdout) == listed_price()
