import anthropic
import openai
import pytest

from llmclient import InvalidRequestError, InvalidResponseError, LlmClient, Tenant, UnsupportedError
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES
from tests.support.lookups import look_up
from tests.support.server import json_reply
from tests.support.threaded import make_client

ANSWER_SETTINGS = {
    "max_tokens": 50,
    "temperature": 0,
    "stop": "x",
    "hedge_after": 1,
    "accept": lambda _: False,
}


def tide(port: str) -> str:
    """The next high water."""


@pytest.mark.parametrize("wire", [ANTHROPIC, RESPONSES, GEMINI], ids=repr)
async def test_the_whole_prompt_is_counted(serve, wire, engine):
    async with make_client(wire.provider(server := serve(look_up)), engine=engine) as client:
        assert await client.count_tokens("one two three") == 3
        tenant = Tenant("acme", system="You are Acme's.")
        count = await client.count_tokens(
            "Hi", system="Be brief.", tools=[tide], output=list[int], tenant=tenant
        )
    body = server.requests[1].body
    assert count == body.count(b" ") + 1
    assert all(part in body for part in (b"Be brief.", b"Acme's", b"high water", b'"integer"'))


async def test_the_request_is_the_anthropic_sdks(serve):
    server = serve(look_up)
    with anthropic.Anthropic(base_url=server.url, api_key="test-key-0001") as sdk:
        sdk.messages.count_tokens(
            model="test-model", system="S", messages=[{"role": "user", "content": "Hi"}]
        )
    async with LlmClient(ANTHROPIC.provider(server, extra_body={"top_k": 5})) as client:
        await client.count_tokens("Hi", system="S", **ANSWER_SETTINGS)
    theirs, ours = ((r.path, r.json) for r in server.requests)
    assert ours == theirs


async def test_the_request_is_the_openai_sdks(serve):
    server = serve(look_up)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="test-key-0001") as sdk:
        turn = {"type": "message", "role": "user", "content": "Hi"}
        sdk.responses.input_tokens.count(model="test-model", input=[turn])
    async with LlmClient(RESPONSES.provider(server)) as client:
        await client.count_tokens("Hi", **ANSWER_SETTINGS)
    theirs, ours = ((r.path, r.json, r.headers["authorization"]) for r in server.requests)
    assert ours == theirs


async def test_gemini_gets_system_text_inside_a_whole_request(serve):
    async with LlmClient(GEMINI.provider(server := serve(look_up)), defaults={"system": "S"}) as client:
        await client.count_tokens("Hi")
    assert server.requests[0].path == "/v1beta/models/test-model:countTokens"
    assert server.requests[0].json == {
        "generateContentRequest": {
            "model": "models/test-model",
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
        }
    }


@pytest.mark.parametrize("wire", [CHAT, OLLAMA], ids=repr)
async def test_a_provider_that_cannot_count_is_passed_over(serve, wire):
    unable, able = wire.provider(server := serve(look_up)), ANTHROPIC.provider(serve(look_up))
    async with LlmClient([unable, able]) as client:
        assert await client.count_tokens("a b") == 2
        with pytest.raises(UnsupportedError, match="cannot count"):
            await client.count_tokens("a b", providers=unable)
    assert server.requests == []


@pytest.mark.parametrize("body", [{}, [], *({"input_tokens": bad} for bad in (None, -1, 1.5, "many"))])
async def test_a_reply_without_a_count_is_an_error(serve, body):
    async with LlmClient(ANTHROPIC.provider(serve(json_reply(body))), retries=0) as client:
        with pytest.raises(InvalidResponseError):
            await client.count_tokens("Hi")


async def test_an_empty_prompt_is_refused(serve):
    async with LlmClient(ANTHROPIC.provider(serve(look_up))) as client:
        with pytest.raises(InvalidRequestError):
            await client.count_tokens([])
