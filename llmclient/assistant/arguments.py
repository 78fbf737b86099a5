"""Checking the arguments of a tool call."""

import functools
import inspect
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from llmclient import codec
from llmclient.assistant.values import ToolContext, ToolError
from llmclient.core.messages import ToolCall
from llmclient.core.output import Mismatch, Output, read_output
from llmclient.core.schemas import follow
from llmclient.core.tools import Tool
from llmclient.errors import InvalidRequestError


def bind(tool: Tool, call: ToolCall, context: ToolContext[Any]) -> functools.partial[Any]:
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
            f"- {line}{_hint(dict(tool.parameters), path)}"
            for line, (path, _) in zip(mismatch.lines, mismatch.problems, strict=True)
        ]
        raise ToolError("\n".join(["The arguments are not valid:", *lines])) from None
    return functools.partial(tool.function or tool, *args, **keywords)


def as_validated(tool: Tool, call: ToolCall, work: functools.partial[Any]) -> ToolCall:
    """The call with the values that its tool would get, in the shape of JSON. A `Decimal` stays one.

    The model's own spelling will not do for a rule: it may write true as "yes", or leave a default out.
    """
    # A partial of a partial may be merged into one, which then has the tool's own arguments too.
    function = tool.function or tool
    own = functools.partial(function) if work.func is not function else functools.partial(tool)
    named = dict(zip(inspect.signature(function).parameters, work.args[len(own.args) :], strict=False))
    given = {
        name: value
        for name, value in (named | work.keywords).items()
        if name not in own.keywords and not isinstance(value, ToolContext)
    }
    plain = msgspec.to_builtins(given, builtin_types=[Decimal], str_keys=True, enc_hook=_plain)
    return ToolCall(call.id, call.name, plain)


def _plain(value: Any) -> Any:
    from pydantic import BaseModel
    from pydantic_core import to_jsonable_python

    return value.model_dump(by_alias=True) if isinstance(value, BaseModel) else to_jsonable_python(value)


def argument_validator(tool: Tool) -> Output | None:
    """The validator for a tool that has only a JSON schema.

    Returns None if the tool has a typed signature or takes no arguments.
    """
    if tool.signature is not None or tool.parameters == {"type": "object", "properties": {}}:
        return None
    try:
        return read_output(tool.parameters)
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f"the schema of tool {tool.name!r}{str(error).removeprefix('output')}"
        ) from None


def _by_schema(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """Validate arguments against the tool's JSON schema, and add the schema's defaults."""
    # The arguments are copied through JSON, so that a tool cannot change the history.
    text, check = codec.to_text(arguments), argument_validator(tool)
    checked: dict[str, Any] = check.validate(text, wrapped=False) if check else codec.OBJECT.decode(text)
    if tool.function is not None:
        taken = inspect.signature(tool.function).parameters
        takes_more = any(param.kind is param.VAR_KEYWORD for param in taken.values())
        # The model may not replace the keywords of a `functools.partial`.
        bound = getattr(tool.function, "keywords", ())
        if unknown := [name for name in checked if name in bound or not (takes_more or name in taken)]:
            raise Mismatch(*(((name,), "No such argument") for name in unknown))
    properties = tool.parameters["properties"].items()
    defaults = {
        name: field["default"] for name, field in properties if isinstance(field, dict) and "default" in field
    }
    return codec.OBJECT.decode(codec.encode(defaults)) | checked


def _hint(schema: dict[str, Any], path: tuple[str | int, ...]) -> str:
    """The description of the innermost field on the path that has one."""
    node: Any = schema
    hint = ""
    for step in path:
        found = (
            option.get("items") if isinstance(step, int) else option.get("properties", {}).get(step)
            for option in _alternatives(schema, node)
        )
        node = next((child for child in found if isinstance(child, dict)), node)
        if node is not schema:
            hint = node.get("description") or hint
    return f" ({hint})" if hint else ""


def _alternatives(schema: dict[str, Any], node: Mapping[str, Any]) -> list[Any]:
    """A schema and each member of its `anyOf`, with references followed."""
    members = [member for member in (node, *node.get("anyOf", ())) if isinstance(member, Mapping)]
    targets = [follow(schema, member.get("$ref", "")) for member in members]
    return [
        target if isinstance(target, dict) else member
        for member, target in zip(members, targets, strict=True)
    ]
