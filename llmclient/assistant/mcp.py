"""The tools of an MCP server, as ordinary tools."""

import base64
import logging
import math
import re
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus

from llmclient import codec
from llmclient.assistant.values import ToolError
from llmclient.core.messages import Media, Text, paragraphs
from llmclient.core.policies import is_seconds
from llmclient.core.tools import Tool
from llmclient.errors import ConfigurationError
from llmclient.extras import needs_extra

_MAX_PAGES = 1000

log = logging.getLogger("llmclient")


@asynccontextmanager
async def mcp_tools(
    server: Any,
    *,
    prefix: str = "",
    approval: bool | Collection[str] | Callable[..., Any] = False,
    connect_timeout: float = 60,
) -> AsyncIterator[list[Tool]]:
    """Connect to an MCP server, and give its tools for as long as the block lasts.

    Yields a list of `Tool`, to pass to an `Assistant`. Raises `ConfigurationError` if the `mcp` extra is
    missing, if the server cannot be reached or does not list its tools in time, or if `approval` names a tool
    that it lacks.

    Args:
        server: A command as a list of words, a URL, anything else that `mcp.Client` takes, or a client or
            session that you have connected and will close.
        prefix: Goes before each tool's name, to keep two servers' tools apart.
        approval: True, the server's names of the tools that must be approved before they run, or a function
            of the call, as for `tool`.
        connect_timeout: Seconds for the server to start and list its tools.
    """
    with needs_extra("mcp", "mcp_tools"):
        import mcp

    if not is_seconds(connect_timeout):
        raise ConfigurationError("connect_timeout must be a positive number of seconds")
    if isinstance(server, list | tuple):
        if not server:
            raise ConfigurationError("the MCP server's command is empty")
        server = mcp.StdioServerParameters(command=str(server[0]), args=[str(word) for word in server[1:]])
    # The connection's task groups open inside this scope, so it stays open too, with its deadline lifted.
    with anyio.move_on_after(connect_timeout) as scope:
        # The stack is closed without the block's exception, which the task groups would wrap in an
        # `ExceptionGroup`.
        stack = AsyncExitStack()
        try:
            connection = _Connection(server, await stack.enter_async_context(anyio.create_task_group()), mcp)
            stack.callback(connection.close)
            listed = await _connect(connection, mcp)
            scope.deadline = math.inf
            if not scope.cancel_called:
                rules = _approval_rules(approval, [item.name for item in listed])
                yield [_tool(connection, item, prefix, rules.get(item.name, False)) for item in listed]
        finally:
            await stack.aclose()
    if scope.cancel_called:
        raise ConfigurationError(f"the MCP server did not list its tools within {connect_timeout:g} s")


class _Connection:
    """Holds an `mcp.Client` in a task of its own.

    When one HTTP request fails, the client cancels the task that entered it and is of no further use. That
    must not be the caller's task, which may be running a whole service.
    """

    def __init__(self, server: Any, tasks: TaskGroup, mcp: Any) -> None:
        self._server, self._tasks, self._mcp = server, tasks, mcp
        self._client = server if isinstance(server, mcp.Client | mcp.ClientSession) else None
        self._may_connect = True
        self._connecting, self._closed = anyio.Lock(), anyio.Event()

    async def client(self) -> Any:
        """The connected client. Only a URL is connected to a second time."""
        async with self._connecting:
            if self._client is not None:
                return self._client
            if not self._may_connect:
                raise ConnectionError("the connection to the MCP server is closed")
            self._may_connect = isinstance(self._server, str)
            return await self._tasks.start(self._hold)

    def close(self) -> None:
        self._may_connect = False
        self._closed.set()

    async def _hold(self, *, task_status: TaskStatus[Any]) -> None:
        client = None
        try:
            async with self._mcp.Client(self._server) as client:
                try:
                    self._client = client
                    task_status.started(client)
                    await self._closed.wait()
                finally:
                    self._client = None
        except Exception:
            if client is None:
                raise  # It goes to the caller of `start`.
            log.warning("the connection to an MCP server broke")  # The error's text may quote the URL.


async def _connect(connection: _Connection, mcp: Any) -> list[Any]:
    try:
        return await _list(await connection.client(), mcp)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise ConfigurationError(
            f"cannot list the MCP server's tools: {type(error).__name__}: {error}"
        ) from error


def _approval_rules(
    approval: bool | Collection[str] | Callable[..., Any], names: list[str]
) -> dict[str, Any]:
    if approval is True or callable(approval):
        return dict.fromkeys(names, approval)
    approved = [approval] if isinstance(approval, str) else approval or ()
    if unknown := [name for name in approved if name not in names]:
        raise ConfigurationError(f"approval names {unknown[0]!r}, which the MCP server does not have")
    return dict.fromkeys(approved, True)


async def _list(server: Any, mcp: Any) -> list[Any]:
    listed, cursor = [], None
    for _ in range(_MAX_PAGES):
        if isinstance(server, mcp.Client):
            page = await server.list_tools(cursor=cursor)
        else:
            page = await server.list_tools(params=mcp.types.PaginatedRequestParams(cursor=cursor))
        listed += page.tools
        if not (cursor := page.next_cursor):
            return listed
    raise ConfigurationError(f"its list has over {_MAX_PAGES} pages")


def _tool(connection: _Connection, listed: Any, prefix: str, approval: Any) -> Tool:
    fields = listed.input_schema.get("properties", {})
    optional = [
        k for k, field in fields.items() if isinstance(field, dict) and field.get("default", 0) is None
    ]

    async def call(**arguments: Any) -> Any:
        # A server may list null as the default of a field that it would refuse null for.
        given = {k: v for k, v in arguments.items() if v is not None or k not in optional}
        result = await (await connection.client()).call_tool(listed.name, given)
        parts = [_part(block) for block in result.content]
        if result.is_error:
            raise ToolError(paragraphs(parts) or "The tool failed.")
        if not parts:
            return "" if result.structured_content is None else result.structured_content
        return parts if any(isinstance(part, Media) for part in parts) else paragraphs(parts)

    name = prefix + listed.name
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name if re.match("[A-Za-z_]", name) else f"_{name}")
    if legal != name or len(name) > 64:  # The digest keeps `a.b` and `a/b` apart.
        legal = f"{legal[:59]}_{codec.digest(name)[:4]}"
    return Tool(legal, listed.description or "", listed.input_schema, function=call, approval=approval)


def _part(block: Any) -> Text | Media:
    block = getattr(block, "resource", block)
    if (text := getattr(block, "text", None)) is not None:
        return Text(text)
    data = getattr(block, "data", None) or getattr(block, "blob", None)
    media_type = getattr(block, "mime_type", None) or "application/octet-stream"
    if data and media_type.startswith(("image/", "audio/", "application/pdf")):
        return Media.from_bytes(base64.b64decode(data), media_type)
    return Text(f"[{media_type} at {getattr(block, 'uri', 'no address')}]")
