"""Every recorded reply, read through the public client, agrees with the provider's own SDK."""

import base64
import random

import pytest

from llmclient import LlmClient, ProviderError, StreamInterruptedError
from tests.recorded.recordings import ADAPTERS, load
from tests.support.calls import ask
from tests.support.canned import canned
from tests.support.server import Reply

# Where we differ from `expect` on purpose: {id: (the keys that differ, why)}.
_CUT = (
    ["tool_calls"],
    "The token limit cut the call before its arguments. Reading that as {} would let it run with defaults.",
)
_TAGGED = ["text", "reasoning"], "The server left reasoning in the text, in tags or before a closing one."
_COMMENTARY = ["text", "reasoning"], "A message in the commentary phase is no part of the answer."
EXCEPTIONS = {
    id: exception
    for exception, ids in [
        (_CUT, "2f760e7b3ff7 768c4a5bcb3c a1233a726c78 85df20e8e168 3f156a3e7df1 2db23e26b3d9 b5cb4a57983a"),
        (_TAGGED, "1ef28b4afc03 c6355c00bede d8589d3df3fb 2218fc1f13d5 5a72cccc01c9 22236508c508"),
        (_TAGGED, "09be8101b65a ae0565acd683 21c207a19622 04f4e5e03685 5d13bb31a688 8fd3df108a02"),
        (_TAGGED, "ba3b49b677af 75830c2af70b 998ec1e02ac5 740f2b8aea47 fe681fb1523e fddfc56e1559"),
        (_TAGGED, "080e108c7ff5 5a0d24e5f4e4 601c74b848e8 8b989f46820d 6d197a6469c5 d1b37794c9fc"),
        ((["text"], "The token limit left only the opening tag of the reasoning."), "2f11d50422c1"),
        (_COMMENTARY, "a93e69a42204 7a8a17b42e9f e41dc1885f3d"),
        ((["text"], _COMMENTARY[1]), "ba27954523d8"),
        ((["error"], "Gemini marked its own call as UNEXPECTED_TOOL_CALL."), "41e44f93f0a1 5a4d5ab9cc57"),
    ]
    for id in ids.split()
}


# The class of each recorded error that its status alone does not give, read from its text by hand.
ERROR_CLASSES = {
    id: kind
    for kind, ids in {
        "AuthenticationError": "a194edf1d27a d06665aafb53 4a8897fab22b 89caed86b7eb",
        "ContextLengthError": (
            "1b31bcf46741 4558860de86f dcf6611ba843 426e280b857e "
            "cfcddc3308a2 969faf2271a4 fdcda10d7787 1388d5935ffc"
        ),
        "ModelNotFoundError": (
            "d49a043745d2 8f7a50c9ac29 da3ba23f39d1 d908e62a66fc "
            "aff028a92466 c19ea19c2dc9 b39708218371 29c97525f64c"
        ),
        "BadRequestError": "258330a8d3a8 86cb7fbcfbf4",
        "InvalidResponseError": "924ea98e4adb",  # The model botched a call, and the request was sound.
    }.items()
    for id in ids.split()
}
CLASS_OF_STATUS = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "AuthenticationError",
    404: "ModelNotFoundError",
    429: "RateLimitError",
    500: "UnavailableError",
}


def body_of(exchange):
    if "body_base64" in exchange:
        return base64.b64decode(exchange["body_base64"])
    return exchange["body"].encode()


async def read(provider, exchange):
    """What the client makes of a reply, in the shape of `expect`."""
    async with LlmClient(provider, retries=0) as client:
        try:
            response = await ask(client, stream=exchange["stream"])
        except ProviderError as error:
            cause = error.__cause__ if isinstance(error, StreamInterruptedError) else error
            return {"error": True, "message": cause.message}, None
    calls = [
        {"name": call.name, "arguments": call.arguments}
        | ({"raw_arguments": call.raw_arguments} if call.arguments is None else {})
        for call in response.tool_calls
    ]
    # `expect` leaves out OpenAI's separate refusal text, which we return as content.
    refusal = response.finish_reason == "content_filter" and not exchange["expect"].get("text")
    return {
        "text": "" if refusal and exchange["dialect"].startswith("openai") else response.content,
        "reasoning": bool(response.reasoning),
        "tool_calls": calls,
        "finish": response.raw_finish_reason,
        "input_tokens": response.usage.input_tokens,
        "output_tokens": response.usage.output_tokens,
    }, response.message


def differences(exchange, found):
    expect = exchange["expect"]
    if expect.get("error") or found.get("error"):
        if expect.get("error") != found.get("error"):
            return {"error": (found, expect)}
        said = str(expect.get("message") or "")
        return {} if said.strip()[:200] in found["message"] else {"message": (found["message"], said)}
    expect = {**expect, "finish": expect["finish"] or None}
    return {key: (found[key], expect[key]) for key in found if found[key] != expect[key]}


def unexplained(exchange, found):
    """The differences, unless they are exactly those that `EXCEPTIONS` lists. Parting must lose no text."""
    differ = differences(exchange, found)
    keys, _ = EXCEPTIONS.get(exchange["id"], ((), ""))
    if "text" in differ and not exchange["expect"]["text"].endswith(found["text"]):
        return differ
    return {} if set(differ) == set(keys) else differ or {"listed": keys}


def split(body, seed):
    chance = random.Random(seed)
    cuts = sorted(chance.sample(range(len(body) + 1), min(len(body), 40)))
    return [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]


@pytest.mark.parametrize("dialect", ADAPTERS)
async def test_replies_agree_with_the_official_sdks(dialect, serve):
    server, wrong = serve(), {}
    for exchange in load(dialect):
        body, status, headers = body_of(exchange), exchange["status"], exchange["headers"]
        server.script(Reply(body, status, headers))
        found, message = await read(ADAPTERS[dialect]("test-model", base_url=server.url), exchange)
        pieces = canned(ADAPTERS[dialect], split(body, exchange["id"]), status, headers, base_url=server.url)
        assert await read(pieces, exchange) == (found, message), f"{exchange['id']} depends on its chunks"
        if differ := unexplained(exchange, found):
            wrong[exchange["id"]] = (exchange["host"], differ)
    assert not wrong, "\n".join(f"{id}: {str(what)[:400]}" for id, what in wrong.items())


@pytest.mark.parametrize("dialect", [dialect for dialect in ADAPTERS if dialect != "ollama"])
async def test_each_recorded_error_has_the_right_class(dialect):
    found, wanted = {}, {}
    for exchange in filter(lambda exchange: exchange["expect"].get("error"), load(dialect)):
        id, status = exchange["id"], exchange["status"]
        provider = canned(ADAPTERS[dialect], [body_of(exchange)], status, exchange["headers"])
        async with LlmClient(provider, retries=0) as client:
            with pytest.raises(ProviderError) as caught:
                await ask(client, stream=exchange["stream"])
        found[id] = type(caught.value.attempts[0].error).__name__
        wanted[id] = ERROR_CLASSES.get(id) or CLASS_OF_STATUS.get(status)
    assert found
    assert found == wanted
