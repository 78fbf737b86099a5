"""SDKs and frameworks, unchanged, through the command while its first provider is down."""

import json
import os
from pathlib import Path

import pytest

from benchmarks.environments import provide, provide_node
from tests.real.servers import MODEL, run
from tests.support.callers import CALLERS, KEY, ChatCaller
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT
from tests.support.gateways import Gateway, provider_table
from tests.support.scripted import Call, Think, says
from tests.support.server import Server

PROGRAMS = Path(__file__).with_name("programs")
FRAMEWORKS = "pydantic-ai-slim[openai,anthropic]==2.85.0 langchain-openai==1.8.11 langchain-anthropic==1.9.3"
ANSWER = "High tide is at 06:10."
# Built from nothing, so that no key, proxy or tracing setting reaches a program.
QUIET = {
    "PATH": os.environ["PATH"],
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}


def tide_table(request):
    """It speaks a format that no caller does, and answers only if its signature has come back."""
    if b"toolResult" not in request.body:
        return says(BEDROCK, Think("A lookup.", "signed-thought"), Call("call_1"))(request)
    is_whole = b"signed-thought" in request.body and b"06:10" in request.body
    return says(BEDROCK, ANSWER if is_whole else "Something was lost.")(request)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder, down, up = tmp_path_factory.mktemp("gateway"), Server(ANTHROPIC.failure(529)), Server(tide_table)
    tables = provider_table("anthropic:m", down.url, "down") + provider_table(
        "bedrock:anthropic.claude-sonnet-4-6", up.url
    )
    (folder / "llm.toml").write_text(f'breaker = false\n{tables}region = "us-east-1"\n')
    with Gateway(folder, "-c", folder / "llm.toml", AWS_EC2_METADATA_DISABLED="true") as running:
        yield running
    down.close()
    up.close()
    assert running.calls
    for call in running.calls:
        assert (call["status"], call["stream"], call["failed"][0]["provider"]) == (200, True, "down")


def printed(gateway, *command, more=()):
    return [json.loads(line) for line in run(*command, gateway.url, KEY, *more, env=QUIET).splitlines()]


@pytest.mark.parametrize("caller", CALLERS)
async def test_the_python_sdks(caller, gateway):
    sdk, history = caller(gateway.url), [{"role": "user", "content": "When is high tide?"}]
    first = await sdk.ask(history, True, tools=[caller.tool])
    second = await sdk.ask([*history, *first.turn, *caller.results(first)], True, tools=[caller.tool])
    assert second.text == ANSWER


def test_pydantic_ai_and_langchain(gateway):
    python = provide("gateway-frameworks", *FRAMEWORKS.split())
    assert printed(gateway, python, "-I", PROGRAMS / "frameworks.py") == [ANSWER] * 6


def test_instructor(gateway):
    python = provide("gateway-instructor", "instructor[anthropic]==1.18.0")
    assert printed(gateway, python, "-I", PROGRAMS / "extraction.py") == ["Oban"] * 4


def test_openais_node_sdk(gateway):
    folder = provide_node("gateway-node", "openai@6.49.0")
    assert printed(gateway, "node", PROGRAMS / "node.mjs", more=[folder]) == [ANSWER] * 2


async def test_spans_are_exported_in_the_callers_trace(serve, tmp_path):
    collector, provider = serve(CHAT.stream(b"")), serve(CHAT.answer("Fine."))
    (tmp_path / "llm.toml").write_text(provider_table("vllm:m", f"{provider.url}/v1"))
    trace = "0af7651916cd43dd8448eb211c80319c"
    with Gateway(tmp_path, "-c", tmp_path / "llm.toml", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) as gateway:
        parent = {"traceparent": f"00-{trace}-b7ad6b7169203331-01"}
        await ChatCaller(gateway.url).ask("my secret", extra_headers=parent)
        gateway.process.terminate()
        gateway.process.wait(20)
    exported = {request.path: request.body for request in collector.requests}
    assert bytes.fromhex(trace) in exported["/v1/traces"]
    assert b"gen_ai" in exported["/v1/metrics"]
    assert b"my secret" not in exported["/v1/traces"]


@pytest.mark.needs_model
async def test_a_local_model_is_served_with_no_vendors_key(tmp_path):
    with Gateway(tmp_path, "-p", f"local:{MODEL}", LLMCLIENT_DEFAULTS_TEMPERATURE="0") as gateway:
        for caller in CALLERS:
            answer = await caller(gateway.url).ask("What is the capital of France?", stream=True)
            assert "Paris" in answer.text
