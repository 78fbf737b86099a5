"""Where one vendor's own SDK or documentation departs from the usual."""

import openai
import pytest

from llmclient import (
    ConfigurationError,
    LlmClient,
    Media,
    Tenant,
    Text,
    dump_messages,
    load_messages,
    provider,
)
from tests.formats.reading import failure
from tests.support.calls import ask, codes
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, sse
from tests.support.lookups import embeddings
from tests.support.scripted import preview, tide, user
from tests.support.server import json_reply

IMAGE = "data:image/png;base64,AAAA"


async def next_turn(serve, wire, whole, frames, stream):
    """An adapter, and a stored history that holds its answer."""
    adapter = wire.provider(serve(wire.stream(frames) if stream else json_reply(whole)))
    async with LlmClient(adapter) as client:
        response = await ask(client, stream=stream)
    return adapter, load_messages(dump_messages([user("Hi"), response.message, user("And?")]))


async def test_gemini_is_given_back_the_signature_of_each_image(serve, stream):
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    parts = [
        {"text": "Here."},
        {**image, "thoughtSignature": "b25l"},
        image,
        {**image, "thoughtSignature": "dHdv"},
    ]
    whole = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}
    frames = [*(sse({"candidates": [{"content": {"parts": [part]}}]}) for part in parts), *GEMINI.closing("")]
    adapter, history = await next_turn(serve, GEMINI, whole, frames, stream)
    own, other = preview(adapter, history), preview(GEMINI.adapter, history)
    assert (own.body["contents"][1]["parts"], codes(own)) == (parts, [])
    assert other.body["contents"][1]["parts"] == [{"text": "Here."}, image, image, image]


async def test_openrouter_gives_images_and_takes_them_back(serve, stream):
    made = {"content": "Here.", "images": [{"type": "image_url", "image_url": {"url": IMAGE}}] * 2}
    whole = json_reply({"choices": [{"message": made, "finish_reason": "stop"}]})
    server = serve(CHAT.stream([CHAT.chunk(made), *CHAT.closing("")]) if stream else whole)
    async with LlmClient(provider("openrouter:a/b", base_url=server.url, api_key="key")) as client:
        message = (await ask(client, stream=stream)).message
        await ask(client, [user("Draw."), message, user("Bluer.")], stream)
    assert message.parts == (Text("Here."), *[Media("image/png", b"\0\0\0")] * 2)
    assert server.requests[1].json["messages"][1] == {"role": "assistant", **made}


@pytest.mark.parametrize("url", ["", "data:image/png;base64,", "data:image/png;base64,A", "data:,x", 1])
async def test_an_image_that_cannot_be_read_is_no_answer(url):
    made = {"content": "Here.", "images": [{"image_url": {"url": url}}]}
    error = await failure(CHAT, {"choices": [{"message": made, "finish_reason": "stop"}]})
    assert error.code == "malformed"


@pytest.mark.parametrize("signed", [{}, {"signature": "c2ln"}])
async def test_mistral_is_given_back_its_thinking_chunk(serve, stream, signed):
    def thinking(text, **more):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}

    content = [thinking("Hm.", **signed), {"type": "text", "text": "Yes."}]
    whole = {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}
    deltas = [[thinking("H")], [thinking("m.", **signed)], "Yes."]
    frames = [*(CHAT.chunk({"content": delta}) for delta in deltas), *CHAT.closing("")]
    adapter, history = await next_turn(serve, CHAT, whole, frames, stream)
    assert preview(adapter, history).body["messages"][1] == {"role": "assistant", "content": content}
    assert preview(CHAT.adapter, history).body["messages"][1] == {"role": "assistant", "content": "Yes."}


def test_together_has_a_switch_for_reasoning():
    off, high = [preview(provider("together:m"), reasoning=level).body for level in ("off", "high")]
    assert (off["reasoning"], "reasoning_effort" in off) == ({"enabled": False}, False)
    assert (high["reasoning"], high["reasoning_effort"]) == ({"enabled": True}, "high")


def test_what_a_vendors_request_type_lacks_is_not_sent():
    together = preview(provider("together:m"), tools=[tide], parallel_tool_calls=False)
    assert ("parallel_tool_calls" in together.body, codes(together)) == (False, ["setting_dropped"])
    fireworks = preview(provider("fireworks:m"), [{"role": "user", "content": "Hi", "name": "ann"}])
    assert fireworks.body["messages"] == [{"role": "user", "content": "ann: Hi"}]


@pytest.mark.parametrize(
    ("vendor", "origin", "root"),
    [
        ("groq", "https://api.groq.com", "/openai/v1"),
        ("cerebras", "https://api.cerebras.ai", "/v1"),
        ("together", "https://api-inference.together.ai", "/v1"),
        ("deepseek", "https://api.deepseek.com", ""),
    ],
)
def test_a_vendors_bare_origin_is_completed_as_its_sdk_does(vendor, origin, root, monkeypatch):
    given = preview(provider(f"{vendor}:m", base_url=origin))
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", f"{origin}/")
    assert given.url == preview(f"{vendor}:m").url == f"{origin}{root}/chat/completions"
    assert "authorization" in given.headers


async def test_anthropics_token_is_a_bearer_and_goes_only_where_its_key_would(serve, monkeypatch):
    server, elsewhere = serve(ANTHROPIC.answer("Yes.")), serve(ANTHROPIC.answer("Yes."))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", " token-0001\n")
    async with LlmClient("anthropic:m") as client:
        await client.generate("Hi")
        await client.generate("Hi", tenant=Tenant("acme", credentials={"anthropic": "acme-key"}))
        await client.generate("Hi", providers=provider("anthropic:m", base_url=elsewhere.url))
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key-0002")
        await client.generate("Hi")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "")
        monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "two\nlines")
        with pytest.raises(ConfigurationError, match="ANTHROPIC_AUTH_TOKEN"):
            await client.generate("Hi")
    sent = [
        (r.headers.get("authorization"), r.headers.get("x-api-key"))
        for r in server.requests + elsewhere.requests
    ]
    assert sent == [("Bearer token-0001", None), (None, "acme-key"), (None, "key-0002"), (None, None)]


def test_openais_account_goes_only_with_the_operators_key_to_a_trusted_host(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-0001")
    monkeypatch.setenv("OPENAI_ORG_ID", " org-1\n")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")

    def account(adapter="openai:m", **options):
        headers = preview(adapter, **options).headers
        return headers.get("openai-organization"), headers.get("openai-project")

    assert account() == account("openai-chat:m") == account(tenant=Tenant("acme")) == ("org-1", "proj-1")
    assert account(provider("openai:m", headers={"OpenAI-Project": "proj-2"})) == ("org-1", "proj-2")
    assert account(provider("openai:m", base_url="https://gw.example.com", api_key="k")) == (None, None)
    assert account(tenant=Tenant("acme", credentials={"openai": "k"})) == (None, None)
    assert account(tenant=Tenant("acme", providers=[provider("openai:m", api_key="k")])) == (None, None)


@pytest.mark.parametrize("vendor", ["azure-chat", "azure-responses"])
async def test_azures_dated_lookups_take_the_paths_of_its_sdk(serve, vendor):
    server = serve(
        lambda request: json_reply({"data": []}) if request.method == "GET" else embeddings(request)
    )
    settings = {"api_key": "key-0001", "api_version": "2024-10-21"}
    async with LlmClient(provider(f"{vendor}:prod-7", base_url=server.url, **settings)) as client:
        await client.list_models()
        await client.embed(["a"])
    async with openai.AsyncAzureOpenAI(azure_endpoint=server.url, **settings) as official:
        await official.models.list()
        await official.embeddings.create(model="prod-7", input=["a"])
    paths = [request.path for request in server.requests]
    assert paths[:2] == paths[2:]
