"""The tools of a real MCP server, over stdio."""

import os
import sys
from pathlib import Path

import mcp
import pytest

from llmclient import ChatMessage, ConfigurationError, Media, ToolResult, mcp_tools
from tests.assistant.mcp_server import server as in_process
from tests.assistant.scripts import on_both_loops, reply_to, results
from tests.support.formats import ANTHROPIC
from tests.support.scripted import PNG, Call

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]
WEATHER = Call("a", "get_weather", {"city": "Oban"})


@on_both_loops
async def test_a_servers_tools_are_ordinary_tools(scripted):
    async with mcp_tools(COMMAND) as tools:
        [reserve] = [tool.name for tool in tools if tool.name.startswith("berths_reserve")]
        made = [Call(name, name, {}) for name in ("get_weather", reserve, "chart", "pid")]
        assistant, server = scripted(WEATHER, made, "Yes.", wire=ANTHROPIC, tools=tools)
        reply = await reply_to(assistant, "Hi", stream=True)
    weather, invalid, refused, chart, pid = results(reply.messages)
    assert server.requests[0].json["tools"][0]["description"] == "Get the weather in a city."
    assert (reply.content, weather) == ("Yes.", ToolResult("a", "Sunny, 23 degrees"))
    assert invalid.text.endswith("city: 'city' is a required property (Its name.)")
    assert (refused.is_error, "No berth is free." in refused.text) == (True, True)
    assert chart.parts == (Media.from_bytes(PNG, "image/png"),)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.text), 0)


async def test_a_stalled_dead_or_closed_server_gives_error_results(scripted):
    async def outcome(call, **options):
        assistant, _ = scripted(call, "Yes.", tools=tools)
        return results((await assistant.reply("Hi", **options)).messages)[0].text

    async with mcp_tools(COMMAND) as tools:
        assert "timed out" in await outcome(Call("a", "stall", {}), tool_timeout=0.1)
        assert await outcome(WEATHER) == "Sunny, 23 degrees"
        assert await outcome(Call("a", "die", {})) == await outcome(WEATHER)
    assert await outcome(WEATHER) == "The tool failed with an internal error."


async def test_a_prefix_and_an_approval_on_a_client_of_ones_own(scripted):
    async with mcp.Client(in_process) as own:
        for connected in (own, own.session):
            async with mcp_tools(connected, prefix="port_", approval=["get_weather"]) as tools:
                assistant, _ = scripted(WEATHER._replace(name="port_get_weather"), "Yes.", tools=tools)
                history = [ChatMessage("user", "Hi"), *(await assistant.reply("Hi")).messages]
                reply = await assistant.reply(history, decisions={"a": True})
            assert results(reply.messages) == [ToolResult("a", "Sunny, 23 degrees")]
            assert [tool.name for tool in tools if tool.approval] == ["port_get_weather"]


@on_both_loops
async def test_an_exception_leaves_the_block_as_it_is():
    with pytest.raises(KeyError):
        async with mcp_tools(in_process):
            raise KeyError


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        ([], {}, "command is empty"),
        ([Path(__file__).with_name("missing")], {}, "No such file"),
        ([sys.executable, "-c", ""], {}, "cannot list the MCP server's tools"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], {"connect_timeout": 0.2}, "within 0.2 s"),
        (in_process, {"approval": ["get_wether"]}, "'get_wether', which the MCP server does not have"),
    ],
    ids=["empty", "missing", "exits", "silent", "misspelt approval"],
)
@on_both_loops
async def test_a_server_that_cannot_be_used_is_a_configuration_error(server, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        async with mcp_tools(server, **options):
            pytest.fail("it was entered")


async def test_it_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigurationError, match="`mcp` extra"):
        async with mcp_tools(COMMAND):
            pytest.fail("it was entered")


async def test_an_approval_function_covers_all_of_a_servers_tools(scripted):
    async with mcp_tools(in_process, approval=lambda call: call.arguments["city"] == "Wick") as tools:
        assistant, _ = scripted([WEATHER, Call("b", "get_weather", {"city": "Wick"})], tools=tools)
        reply = await assistant.reply("Hi")
    assert results(reply.messages) == [ToolResult("a", "Sunny, 23 degrees")]
    assert [call.id for call in reply.pending] == ["b"]
