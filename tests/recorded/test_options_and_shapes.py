"""Log probabilities, tiers and histories in the vendors' own shapes, against real traffic."""

import json
import re

import pytest

from llmclient import InvalidRequestError, LlmClient, to_messages
from tests.recorded.recordings import ADAPTERS, load
from tests.recorded.test_replay import body_of
from tests.support.calls import ask
from tests.support.canned import canned


def accepted(dialect, pattern):
    return [it for it in load(dialect) if it["status"] == 200 and re.search(pattern, it["body"])]


async def replay(exchange, **options):
    adapter = canned(ADAPTERS[exchange["dialect"]], [body_of(exchange)], quirks={"think_tag": ""})
    return await ask(LlmClient(adapter, retries=0), stream=exchange["stream"], **options)


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "gemini"])
async def test_logprobs_spell_the_answer(dialect):
    exchanges = accepted(dialect, r'"logprob":|"logProbability"')
    assert exchanges
    for exchange in exchanges:
        response = await replay(exchange, logprobs=True)
        spelt = "".join(token.token for token in response.logprobs or ())
        assert response.content.strip() in spelt, exchange["id"]
        assert all(token.logprob <= 0 for token in response.logprobs or ())


@pytest.mark.parametrize(
    ("dialect", "pattern", "tier"),
    [
        ("anthropic", r'"service_tier": ?"standard"', "default"),
        ("openai-chat", r'"service_tier": ?"on_demand"', "default"),
        ("openai-responses", r'"service_tier": ?"flex"', "flex"),
        ("openai-responses", r'"service_tier": ?"priority"', "priority"),
        ("gemini", r'"serviceTier": ?"standard"', "default"),
        ("gemini", "ON_DEMAND_FLEX", "flex"),
    ],
)
async def test_the_tier_is_read(dialect, pattern, tier):
    exchanges = [it for it in accepted(dialect, pattern) if not it["expect"].get("error")][:20]
    assert {(await replay(exchange)).service_tier for exchange in exchanges} == {tier}


@pytest.mark.parametrize(("dialect", "key"), [("anthropic", "messages"), ("openai-responses", "input")])
def test_accepted_histories_are_read_with_their_signatures(dialect, key):
    # The recordings' long base64 was shortened, and the rest are refused by design.
    allowed = "media URL is malformed|cannot be sent on|is not supported|item_reference|unknown part type"
    read = []
    for exchange in load(dialect):
        history = exchange["request"].get(key)
        if exchange["status"] != 200 or not isinstance(history, list):
            continue
        try:
            parts = [part for message in to_messages(history) for part in message.parts]
        except InvalidRequestError as error:
            assert re.search(allowed, str(error)), (exchange["id"], error)
            read.append(False)
            continue
        read.append(True)
        kept = json.dumps([part.replay.data for part in parts if getattr(part, "replay", None)])
        for signature in re.findall(r'"(?:signature|encrypted_content)": ("[^"]+")', json.dumps(history)):
            assert signature in kept, exchange["id"]
    assert sum(read) > 0.85 * len(read) > 300
