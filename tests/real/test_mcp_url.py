"""A real MCP server, reached by its URL."""

import sys

import anyio
import pytest

from llmclient import Assistant, ConfigurationError, LlmClient, Media, ToolCall, mcp_tools
from llmclient.testing import FakeProvider
from tests.assistant.scripts import on_both_loops, results
from tests.real.servers import ROOT, RealServer
from tests.support.scripted import PNG
from tests.support.server import json_reply

PROGRAM = """
import sys
from starlette.responses import Response
from tests.assistant.mcp_server import server

@server.custom_route("/ready", ["GET"])
async def ready(request):
    return Response()

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
"""
SUNNY = "Sunny, 23 degrees"
FAILED = "The tool failed with an internal error."


def start(server):
    server.start([sys.executable, "-c", PROGRAM, str(server.port)], "/ready", {"PYTHONPATH": str(ROOT)})
    return server


@pytest.fixture(scope="module")
def harbour():
    with start(RealServer()) as server:
        yield server


async def run(tools, name="get_weather", **options):
    call = ToolCall("a", name, {"city": "Oban"} if name == "get_weather" else {})
    reply = await Assistant(LlmClient(FakeProvider([call, "Done."])), tools=tools).reply("Hi", **options)
    assert reply.content == "Done."
    return results(reply.messages)[0]


@on_both_loops
async def test_its_tools_give_text_images_and_errors_and_outlast_a_timeout(harbour):
    async with mcp_tools(f"{harbour.url}/mcp") as tools:
        [reserve] = [tool.name for tool in tools if tool.name.startswith("berths")]
        assert (await run(tools, "chart")).parts == (Media.from_bytes(PNG, "image/png"),)
        assert "No berth is free." in (await run(tools, reserve)).text
        assert "timed out" in (await run(tools, "stall", tool_timeout=0.2)).text
        assert (await run(tools)).text == SUNNY


@on_both_loops
async def test_a_server_that_dies_gives_error_results_until_it_is_back():
    with start(RealServer()) as server:
        async with mcp_tools(f"{server.url}/mcp") as tools:
            for name in ("die", "get_weather"):
                assert (await run(tools, name, tool_timeout=10)).text == FAILED
            server.kill()
            await anyio.to_thread.run_sync(start, server)
            assert (await run(tools)).text == SUNNY
        assert (await run(tools)).text == FAILED


@on_both_loops
async def test_a_wrong_address_is_a_configuration_error_that_hides_the_urls_secrets(harbour, serve):
    refusing = serve(json_reply({"error": "Sign in."}, 401))
    for url in (f"{harbour.url}/wrong", f"{RealServer().url}/mcp", f"{refusing.url}/mcp"):
        with pytest.raises(ConfigurationError, match="cannot list the MCP server's tools") as caught:
            async with mcp_tools(url.replace("//", "//me:secret@") + "?key=secret"):
                pass
        assert "secret" not in str(caught.value)


async def test_a_server_that_never_answers_runs_out_of_time(serve):
    silent = serve(json_reply({}, delay=600))
    with pytest.raises(ConfigurationError, match=r"within 0\.3 s"):
        async with mcp_tools(f"{silent.url}/mcp", connect_timeout=0.3):
            pass
