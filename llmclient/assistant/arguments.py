"""Checking a call's arguments, and telling the model what to mend."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from llmclient import codec
from llmclient.assistant.values import ToolContext, ToolError
from llmclient.core.messages import ToolCall
from llmclient.core.output import Mismatch, Output, read_output
from llmclient.core.tools import Tool
from llmclient.errors import InvalidRequestError


def bind(tool: Tool, call: ToolCall, context: ToolContext[Any]) -> Callable[[], Any]:
    """The tool's function with checked arguments and defaults. Raises `ToolError` for the model to read."""
    if call.arguments is None:
        raise ToolError("The arguments are not a complete JSON object. Call the tool again.")
    try:
        if tool.signature is not None:
            args, keywords = tool.signature.bind(call.arguments, call.arguments_json, context)
        else:
            args, keywords = [], _by_schema(tool, call.arguments)
    except Mismatch as mismatch:
        lines = [
            f"- {line}{_hint(tool.parameters, path)}"
            for line, (path, _) in zip(mismatch.lines, mismatch.problems, strict=True)
        ]
        raise ToolError("\n".join(["The arguments are not valid:", *lines])) from None
    function: Any = tool.function
    return lambda: function(*args, **keywords)


def checker(tool: Tool) -> Output | None:
    """What checks the arguments of a tool that has only a schema, or None if it takes none."""
    if tool.signature is not None or tool.parameters == {"type": "object", "properties": {}}:
        return None
    try:
        return read_output(tool.parameters)
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f"the schema of tool {tool.name!r}{str(error).removeprefix('output')}"
        ) from None


def _by_schema(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    # Through text, so that a tool that changes its arguments cannot change the history.
    text, check = codec.to_text(arguments), checker(tool)
    checked: dict[str, Any] = check.validate(text, wrapped=False) if check else codec.OBJECT.decode(text)
    if tool.function is not None:
        taken = inspect.signature(tool.function).parameters
        takes_more = any(param.kind is param.VAR_KEYWORD for param in taken.values())
        bound = getattr(tool.function, "keywords", ())  # A partial's own are not the model's to replace.
        if unknown := [name for name in checked if name in bound or not (takes_more or name in taken)]:
            raise Mismatch(*(((name,), "No such argument") for name in unknown))
    properties = tool.parameters["properties"].items()
    defaults = {
        name: field["default"] for name, field in properties if isinstance(field, dict) and "default" in field
    }
    return codec.OBJECT.decode(codec.encode(defaults)) | checked


def _hint(schema: Mapping[str, Any], path: tuple[str | int, ...]) -> str:
    """The description of the innermost field on the path that has one."""
    node: Any = schema
    hint = ""
    for step in path:
        found = (
            option.get("items") if isinstance(step, int) else option.get("properties", {}).get(step)
            for option in _options(schema, node)
        )
        node = next((child for child in found if isinstance(child, dict)), node)
        if node is not schema:
            hint = node.get("description") or hint
    return f" ({hint})" if hint else ""


def _options(schema: Mapping[str, Any], node: Mapping[str, Any]) -> list[Any]:
    definitions = schema.get("$defs", {})
    options = [option for option in (node, *node.get("anyOf", ())) if isinstance(option, Mapping)]
    return [definitions.get(option.get("$ref", "").removeprefix("#/$defs/"), option) for option in options]
