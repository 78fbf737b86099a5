"""An adapter for an invented format, written against the public names alone."""

import json

import pytest

from llmclient import (
    ConfigurationError,
    Decoder,
    InvalidResponseError,
    LlmClient,
    Provider,
    RateLimitError,
    StreamInterruptedError,
    Usage,
)
from tests.support.calls import ask
from tests.support.formats import CHAT, sse
from tests.support.server import Reply, json_reply


class AcmeDecoder(Decoder):
    def on_event(self, name, data):
        event = json.loads(data)
        self.draft.text(event["say"])
        if "spent" in event:
            self.draft.usage = Usage(*event["spent"])
            self.draft.finish("stop", "over")


class Acme(Provider):
    def path(self, request):
        return "/talk"

    def auth_headers(self, key):
        return {"X-Acme": key}

    def body(self, request):
        turns = [[message.role, message.text] for message in request.messages]
        return {**self.start_body(request), "rules": request.system, "turns": turns}

    def decoder(self, request):
        return AcmeDecoder(request)

    def error(self, status, headers, body):
        return RateLimitError(body.decode(), status=status)


@pytest.mark.parametrize("end", ["\r", "\n"])
async def test_a_line_break_in_its_header_is_never_sent(serve, end):
    class Careless(Acme):
        def auth_headers(self, key):
            return {"x-acme": f"{key}{end}x-admin: 1"}

    server = serve()
    async with LlmClient(Careless("m", base_url=server.url, api_key="acme-key")) as client:
        with pytest.raises(ConfigurationError, match="line break"):
            await client.generate("Hi")
    assert server.connections == 0


async def test_it_gets_the_shared_rules_and_gives_a_response(serve, stream):
    last = {"say": "lo", "spent": [3, 2]}
    server = serve(
        Reply([sse({"say": "Hel"}), sse(last)]) if stream else json_reply({**last, "say": "Hello"})
    )
    prompt = [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Rhyme."}]
    async with LlmClient(Acme("m", base_url=server.url, api_key="acme-key", name="acme")) as client:
        response = await ask(client, prompt, stream, system="Be brief.", max_tokens=9)
        assert "acme-key" not in repr(client.preview("Hi"))
    assert (response.content, response.provider, response.model) == ("Hello", "acme", "m")
    assert response.usage == Usage(3, 2)
    (request,) = server.requests
    assert (request.path, request.headers["x-acme"]) == ("/talk", "acme-key")
    turns = [["user", "Hi\n\n<instructions>Rhyme.</instructions>"]]
    assert request.json == {"max_tokens": 9, "rules": "Be brief.", "turns": turns}


@pytest.mark.parametrize(
    ("reply", "kind"),
    [(Reply(b"Not now, acme-key.", 418), RateLimitError), (json_reply({"odd": 1}), InvalidResponseError)],
)
async def test_its_failures_fall_back(serve, stream, reply, kind):
    chain = [
        Acme("m", base_url=serve(reply).url, api_key="acme-key"),
        CHAT.provider(serve(CHAT.answer("Yes."))),
    ]
    async with LlmClient(chain) as client:
        response = await ask(client, stream=stream)
    assert (response.content, type(response.attempts[0].error)) == ("Yes.", kind)
    assert "acme-key" not in repr(response)


async def test_a_stream_that_it_never_finishes_is_interrupted(serve):
    async with LlmClient(Acme("m", base_url=serve(Reply([sse({"say": "Hel"})])).url)) as client:
        with pytest.raises(StreamInterruptedError) as caught:
            await ask(client, stream=True)
    assert caught.value.partial.content == "Hel"


def test_it_needs_a_base_url():
    with pytest.raises(ConfigurationError, match="base_url"):
        Acme("m")
