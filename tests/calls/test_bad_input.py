"""Wrong prompts, options and settings are refused before anything is sent, by index or by name."""

import pytest

from llmclient import (
    ChatMessage,
    ConfigurationError,
    InvalidRequestError,
    LlmClient,
    Ollama,
    OpenAIChat,
    Timeouts,
    provider,
)
from tests.support.calls import ask, codes
from tests.support.formats import CHAT
from tests.support.threaded import make_client

HI = {"role": "user", "content": "Hi"}


@pytest.fixture
def client(serve):
    server = serve(CHAT.answer("Yes."))
    yield LlmClient(CHAT.provider(server))
    assert server.connections == 0


@pytest.mark.parametrize(
    ("prompt", "why"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ([], "empty"),
        ([{"role": "system", "content": ""}], "empty"),
        ([HI, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": []}], "message 2"),
        (None, "NoneType"),
        (b"Hi", "bytes"),
        (HI, "dict"),
        (["Hi"], "message 0.*str"),
        ([HI, {"role": "robot", "content": "Hi"}], "message 1.*'robot'"),
        ([HI, ChatMessage("robot", "Hi")], "message 1.*'robot'"),
        ([HI, {"role": ["user"], "content": "Hi"}], "message 1.*role"),
        ([HI, {"content": "Hi"}], "message 1.*role"),
        ([HI, {"role": "user"}], "message 1.*content"),
        ([HI, {"role": "user", "content": 5}], "message 1.*int"),
        ([HI, {"role": "assistant", "content": 0}, HI], "message 1.*int"),
        ([HI, ChatMessage("user", None)], "message 1.*NoneType"),
        ([HI, ChatMessage("user", [5])], "message 1.*int"),
        ([HI, {"role": "user", "content": [{"type": "text", "text": 5}]}], "message 1.*text"),
        ([HI, {"role": "user", "content": [{"type": "smell"}]}], "message 1.*smell"),
        ([HI, {**HI, "name": 5}], "message 1.*name"),
        ([HI, {"role": "tool", "content": "High."}], "message 1.*tool_call_id"),
    ],
)
async def test_a_wrong_prompt_is_refused(client, stream, prompt, why):
    with pytest.raises(InvalidRequestError, match=why):
        await ask(client, prompt, stream)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "system": [5, ["Be brief."]],
        "max_tokens": [0, -1, 1.5, "9", True, 2**40],
        "temperature": [-0.1, 2.1, float("nan"), "1"],
        "top_p": [1.1, -1],
        "stop": ["", [""], [5], 5],
        "seed": [1.5, 2**64],
        "timeout": [0, -1, float("nan"), "9"],
        "total_timeout": [0],
        "extra_body": [{"top_k": 5}, {"a": {"x": object()}}],
        "headers": [{"x-a": "b"}, {"a": {"x-a": "b\r\nx-b: c"}}, {"a": {"x a": "b"}}, {"a": {"x-a": 5}}],
    }.items(),
)
async def test_a_wrong_option_is_refused_by_name(client, name, values):
    for value in values:
        with pytest.raises(InvalidRequestError, match=f"^{name} "):
            await client.generate("Hi", **{name: value})
        with pytest.raises(ConfigurationError, match=f"^{name} "):
            LlmClient("groq:m", defaults={name: value})


async def test_a_misspelt_option_is_a_type_error(client):
    with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
        await client.generate("Hi", max_token=5)
    for call in (client.generate_stream, client.preview):
        with pytest.raises(TypeError, match="temprature"):
            call("Hi", temprature=None)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: LlmClient([]), "empty"),
        (lambda: LlmClient("antropic:m"), "did you mean 'anthropic'"),
        (lambda: LlmClient("gpt-6.2-sol"), "vendor:model"),
        (lambda: LlmClient("openai: "), "vendor:model"),
        (lambda: LlmClient([OpenAIChat]), "the class OpenAIChat"),
        (lambda: LlmClient("groq:m", engine="curl"), "engine"),
        (lambda: LlmClient("groq:m", http_client=object()), "http_client"),
        (lambda: LlmClient("groq:m", max_connections=0), "max_connections"),
        (lambda: LlmClient("groq:m", timeout=0), "timeout"),
        (lambda: Timeouts(idle=-1), "idle"),
        (lambda: OpenAIChat(""), "model"),
        (lambda: OpenAIChat("m", api_key=5), "api_key"),
        (lambda: OpenAIChat("m", late_system="inline"), "late_system"),
        (lambda: OpenAIChat("m", headers={"content-length": "5"}), "headers"),
        (lambda: Ollama("m", num_ctx=0), "num_ctx"),
    ],
)
def test_a_wrong_setup_is_refused(make, why):
    with pytest.raises(ConfigurationError, match=why):
        make()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "host:80",
        "ftp://host",
        "http://",
        "http://a b",
        "http://host:port",
        "http://me:hush@host",
        5,
        "http://999.1.1.1",
        "http://a..b",
        "http://[::1",
    ],
)
def test_a_wrong_base_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigurationError, match="base_url") as caught:
        provider("groq:m", base_url=url)
    assert "hush" not in str(caught.value)


async def test_half_a_surrogate_pair_in_a_prompt_is_replaced(serve, wire, engine):
    server = serve(wire.answer("Yes."))
    async with make_client(wire.provider(server), engine=engine) as client:
        response = await client.generate("a\ud83db \ud83c\udf0a", system="\udc00")
    assert "a\ufffdb 🌊" in server.requests[0].body.decode()
    assert codes(response) == ["surrogate_replaced"]


def test_a_subclass_of_str_is_text(wire):
    class Cell(str):
        """As the items of a numpy array are."""

    client = LlmClient(wire.adapter("m"))
    for prompt in (
        Cell("Hi"),
        [{"role": Cell("user"), "content": Cell("Hi")}],
        [ChatMessage("user", [Cell("Hi")])],
    ):
        body = repr(client.preview(prompt, system=Cell("Be brief."))[0].body)
        assert "'Hi'" in body and "'Be brief.'" in body
