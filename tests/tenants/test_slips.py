"""A tenant that is set up slightly wrongly is told so, and never becomes the operator's bill unseen."""

import pytest

from llmclient import (
    AllProvidersFailedError,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    LlmClient,
    MemoryState,
    Tenant,
    TenantDirectory,
    provider,
)
from llmclient.sse import public_error
from llmclient.testing import FakeProvider
from tests.support.calls import codes
from tests.support.formats import CHAT


async def test_each_replica_of_a_gateway_gets_the_token_or_nothing_at_all(serve, tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/credentials.json").write_text('{"access_token": "acme-token"}')
    down, up = serve(CHAT.failure(503)), serve(CHAT.answer("Yes."))
    async with LlmClient([provider("hermes:m", base_url=s.url) for s in (down, up)], retries=0) as client:
        with pytest.raises(AllProvidersFailedError, match="no key for it, only for 'hermes'"):
            await client.generate("Hi", tenant=TenantDirectory(tmp_path).read("acme"))
        assert up.requests == []
        both = TenantDirectory(tmp_path, [row.provider for row in client.health()])
        await client.generate("Hi", tenant=await both.get("acme"))
    assert up.requests[0].headers["authorization"] == "Bearer acme-token"


async def test_a_key_for_no_provider_gets_a_note_where_the_operator_pays():
    response = await LlmClient(FakeProvider("Yes.")).generate(
        "Hi", tenant=Tenant("acme", {"fkae": "acme-key"})
    )
    assert codes(response) == ["unknown_provider"]


async def test_a_call_that_can_never_fit_its_budget_says_so():
    trial = Tenant("trial", budget=Budget(tokens=100))
    with pytest.raises(
        BudgetExceededError, match=r"reserve 5\d\d tokens, which is more than the whole"
    ) as caught:
        await LlmClient(FakeProvider([]), state=MemoryState()).generate("Hi", max_tokens=500, tenant=trial)
    assert caught.value.retry_after is None


@pytest.mark.parametrize(
    ("code", "shown"),
    [("budget", "budget_exceeded"), ("reserved", "rate_limited"), ("unchecked", "unavailable")],
)
def test_a_browser_is_told_of_a_spent_budget_only_when_it_is_spent(code, shown):
    assert public_error(BudgetExceededError("No.", code=code)).code == shown


def test_a_url_is_no_state():
    with pytest.raises(ConfigurationError, match=r"RedisState\(url\)"):
        LlmClient("ollama:m", state="redis://cache.invalid")
