"""The recordings from Bedrock, Vertex and Azure, read through the clouds' own providers."""

import re
from urllib.parse import unquote

import pytest

from llmclient import ChatMessage, LlmClient, ProviderError, Tool, ToolResult, provider
from tests.recorded.recordings import load
from tests.recorded.test_replay import body_of, read, split, unexplained
from tests.support.calls import ask
from tests.support.canned import CannedEngine, CannedReply
from tests.support.checkers.bedrock import problems
from tests.support.server import Reply

# The provider's name, the recordings' dialect, their hosts, and how many there are at least.
CLOUDS = [
    ("bedrock", "bedrock", "", 161),
    ("vertex", "gemini", "aiplatform", 87),
    ("azure-chat", "openai-chat", r"\.azure\.com", 15),
    ("azure-responses", "openai-responses", r"\.azure\.com", 9),
]
TOOL = Tool("tide")
# What Bedrock said, the error's class, and what the checker must say of the same request.
REFUSALS = {
    "security token": ("AuthenticationError", None),
    "Input Tokens Exceeded": ("ContextLengthError", None),
    "model identifier is invalid": ("ModelNotFoundError", None),
    "extraneous key": ("BadRequestError", "no such file in a tool result"),
    "s3Uri|document.source.type": ("BadRequestError", "nothing from S3"),
    "video content block": ("BadRequestError", "takes no video"),
}


def model_of(exchange):
    named = re.search(r"/model/(.+)/converse|/models/([^/]+):", exchange["path"])
    return unquote(named[1] or named[2]) if named else exchange["request"]["model"]


def cloud(name, exchange, url, chunks=None):
    where = re.search(r"/projects/(\w+)/locations/([\w-]+)", exchange["path"])
    options = {"project": where[1], "region": where[2]} if where else {}
    adapter = provider(f"{name}:{model_of(exchange)}", base_url=url, api_key="test-key-0001", **options)
    if chunks is not None:
        adapter.engine = CannedEngine(lambda _: CannedReply(chunks, exchange["status"], exchange["headers"]))
    return adapter


def canned(exchange):
    return LlmClient(cloud("bedrock", exchange, "http://canned.invalid", [body_of(exchange)]), retries=0)


@pytest.mark.parametrize(("name", "dialect", "hosts", "least"), CLOUDS)
async def test_replies_agree_with_the_official_sdks(serve, name, dialect, hosts, least):
    server, wrong = serve(), {}
    for exchange in (exchange for exchange in load(dialect) if re.search(hosts, exchange["host"])):
        body = body_of(exchange)
        server.script(Reply(body, exchange["status"], exchange["headers"]))
        found, message = await read(cloud(name, exchange, server.url), exchange)
        pieces = cloud(name, exchange, server.url, split(body, exchange["id"]))
        assert await read(pieces, exchange) == (found, message), f"{exchange['id']} depends on its chunks"
        if differ := unexplained(exchange, found):
            wrong[exchange["id"]] = differ
        if "api-version" not in exchange["path"]:  # The others were recorded on Azure's older paths.
            assert unquote(exchange["path"]).endswith(unquote(server.requests[-1].path))
    assert wrong == {}
    assert len(server.requests) >= least


def test_the_checker_accepts_what_bedrock_accepted():
    accepted = [exchange for exchange in load("bedrock") if exchange["status"] == 200]
    assert len(accepted) > 100
    assert {e["id"]: found for e in accepted if (found := list(problems(e["request"], model_of(e))))} == {}


async def test_each_refusal_has_its_class_and_the_checker_sees_its_cause():
    matched = set()
    for exchange in (exchange for exchange in load("bedrock") if exchange["status"] != 200):
        [pattern] = [pattern for pattern in REFUSALS if re.search(pattern, exchange["body"])]
        kind, cause = REFUSALS[pattern]
        with pytest.raises(ProviderError) as caught:
            await ask(canned(exchange), stream=exchange["stream"])
        assert type(caught.value).__name__ == kind
        assert cause is None or cause in " ".join(problems(exchange["request"], model_of(exchange)))
        matched.add(pattern)
    assert matched == set(REFUSALS)


def test_accepted_tool_loops_fail_once_broken():
    loops = [e for e in load("bedrock") if "toolResult" in e["request"]["messages"][-1]["content"][0]]
    assert len(loops) > 20
    for exchange in loops:
        body, turns = exchange["request"], exchange["request"]["messages"]
        broken = [{**body, "messages": wrong} for wrong in (turns[:-1], turns[-1:], [*turns, turns[-1]])]
        for wrong in [*broken, {"messages": turns}]:
            assert list(problems(wrong, model_of(exchange))), exchange["id"]


async def test_each_answer_goes_back_legally_with_its_signatures():
    signed = 0
    for exchange in (exchange for exchange in load("bedrock") if exchange["status"] == 200):
        async with canned(exchange) as client:
            response = await ask(client, stream=exchange["stream"], tools=[TOOL])
        results = [ToolResult(call.id, "Done.") for call in response.tool_calls]
        then = ChatMessage("tool", results) if results else ChatMessage("user", "Go on.")
        [sent] = client.preview([ChatMessage("user", "Hi"), response.message, then], tools=[TOOL])
        assert list(problems(sent.body, model_of(exchange))) == [], exchange["id"]
        signatures = re.findall(rb'"(?:signature|redactedContent)": ?"([^"]+)"', body_of(exchange))
        assert all(signature.decode() in str(sent.body) for signature in signatures), exchange["id"]
        signed += bool(signatures)
    assert signed >= 9
