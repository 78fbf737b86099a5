"""Tool schemas as pydantic, zod and MCP servers write them, without the forms that vendors refuse.

A rewritten schema allows at least all that the caller's does, and says the rest in words.
"""

import functools
import re
from typing import Any

from msgspec.structs import replace

from llmclient.core import codec
from llmclient.core.errors import InvalidRequestError
from llmclient.core.messages import ChatMessage, ToolCall
from llmclient.core.schemas import Schema, follow, map_schemas, modernize
from llmclient.core.tools import Tool
from llmclient.providers.request import Request
from llmclient.providers.shared.history import encode_for_wire, unsupported
from llmclient.providers.shared.schema import RARE_PATTERN, Misfit, inline_references
from llmclient.providers.tool_calls import rename_arguments

_NOT_AT_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")
_ODD_IN_NAME = re.compile(r"[^a-zA-Z0-9_.-]")
_LONGEST_NAME = 64


def fit_tool_schema(request: Request, tool: Tool) -> Tool:
    quirks = request.quirks
    try:
        plain, names = _rewrite(
            encode_for_wire(tool.parameters)[0],
            quirks["tool_refs"],
            quirks["tool_schema_ids"],
            quirks["plain_argument_names"],
        )
    except Misfit as misfit:
        raise unsupported(f"the schema of tool {tool.name!r}: {misfit}") from None
    except (RecursionError, TypeError, AttributeError):
        raise InvalidRequestError(f"the schema of tool {tool.name!r} is malformed or too deep") from None
    if plain is None:
        return tool
    request.note("schema_rewritten", f"the schema of tool {tool.name!r} was put in a form that it takes")
    if names:
        request.argument_names = {
            **request.argument_names,
            tool.name: {new: old for old, new in names.items()},
        }
        request.messages = [_with_names(message, tool.name, names) for message in request.messages]
    return replace(tool, parameters=plain)


@functools.lru_cache(maxsize=1024)
def _rewrite(
    encoded: bytes, references: bool, ids: bool, plain_names: bool
) -> tuple[Schema | None, dict[str, str]]:
    """The new schema, or None if the given one will do, and the arguments that it renames."""
    given = codec.OBJECT.decode(encoded)
    schema = modernize(given)
    schema = map_schemas(_flat_root(schema, schema, ()), _plain)
    if not references and b'"$ref":' in encoded:
        schema = inline_references(schema)
    names = _plain_names(schema["properties"]) if plain_names else {}
    for name in names:
        if isinstance(field := schema["properties"][name], dict):
            _describe(field, f"its real name is {name}")
    if names:
        schema["properties"] = {names.get(name, name): value for name, value in schema["properties"].items()}
        schema["required"] = [names.get(name, name) for name in schema.get("required", ())]
    if schema != given or not ids:  # The draft that it names may no longer be the one that it is written in.
        schema = {key: value for key, value in schema.items() if key not in ("$schema", "$id")}
    return (None if schema == given else schema), names


def _flat_root(node: Any, root: Schema, followed: tuple[str, ...]) -> Schema:
    """One object with the properties of all the schemas that this one combines."""
    if not isinstance(node, dict) or node.keys().isdisjoint(_NOT_AT_ROOT):
        return node if isinstance(node, dict) else {}
    flat = {key: value for key, value in node.items() if key not in _NOT_AT_ROOT}
    every = [_flat_root(member, root, followed) for member in node.get("allOf", ())]
    if (reference := node.get("$ref")) and reference not in followed:
        every.append(_flat_root(follow(root, reference), root, (*followed, reference)))
    some = [_flat_root(member, root, followed) for member in (*node.get("anyOf", ()), *node.get("oneOf", ()))]
    properties = _joined([flat, *every, {"properties": _joined(some, "anyOf")}], "allOf")
    choices = [member.get("required", []) for member in some]
    required = [name for member in (flat, *every) for name in member.get("required", ())]
    required += [name for choice in choices[:1] for name in choice if all(name in other for other in choices)]
    flat |= {"properties": properties, "required": list(dict.fromkeys(required))}
    if choices and all(choices):
        shapes = [", ".join(_spell(name, member) for name in member["required"]) for member in some]
        _describe(flat, f"give one of these sets of arguments: {' | '.join(shapes)}")
    return flat


def _joined(members: list[Schema], keyword: str) -> Schema:
    """All the members' properties. Where they differ on one, their schemas for it go under the keyword."""
    found: dict[str, list[Any]] = {}
    for member in members:
        for name, value in member.get("properties", {}).items():
            if value not in found.setdefault(name, []):
                found[name].append(value)
    return {name: values[0] if len(values) == 1 else {keyword: values} for name, values in found.items()}


def _spell(name: str, member: Schema) -> str:
    """With its value, if it is the tag that tells the members of a union apart."""
    field = member.get("properties", {}).get(name)
    values = [field["const"]] if isinstance(field, dict) and "const" in field else []
    return "=".join([name, *map(codec.to_text, values)])


def _plain(node: Schema) -> Schema:
    kinds = node.get("type") or ()
    if "array" in kinds and node.get("items", True) in (True, False) and node.get("items") != {}:
        members = node.get("prefixItems", [])
        if node.get("items") is False:
            node["maxItems"] = len(members)
        distinct = [member for at, member in enumerate(members) if member not in members[:at]]
        is_tuple = members and node.get("maxItems", len(members) + 1) <= len(members)
        node["items"] = {} if not is_tuple else distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    if isinstance(node.get("pattern"), str) and RARE_PATTERN.search(node["pattern"]):
        _describe(node, f"must match {node.pop('pattern')}")
    if "properties" in node and (
        undeclared := [n for n in node.get("required", ()) if n not in node["properties"]]
    ):
        node["properties"] = {**node["properties"], **{name: {} for name in undeclared}}
    return node


def _describe(node: Schema, words: str) -> None:
    node["description"] = f"{node.get('description') or ''} ({words})".strip()


def _plain_names(properties: Schema) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in properties:
        if (plain := _ODD_IN_NAME.sub("_", name)[:_LONGEST_NAME] or "_") != name:
            is_taken = plain in properties or plain in names.values()
            names[name] = f"{plain[:50]}_{codec.digest(name)[:8]}" if is_taken else plain
    return names


def _with_names(message: ChatMessage, tool: str, names: dict[str, str]) -> ChatMessage:
    if not message.tool_calls:
        return message
    parts = [
        rename_arguments(part, names) if isinstance(part, ToolCall) and part.name == tool else part
        for part in message.parts
    ]
    return replace(message, content=parts)
