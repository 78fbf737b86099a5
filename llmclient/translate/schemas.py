"""Rewriting JSON schemas into forms that a provider takes.

An output's schema is fitted to a dialect, by a table of each dialect's limits. A tool's schema, as pydantic,
zod and MCP servers write them, only loses the forms that vendors refuse. Either way, the new schema says
in words what it leaves off, and the local check is always of the caller's own.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from llmclient import codec
from llmclient.core.messages import ChatMessage, ToolCall, rename_arguments
from llmclient.core.output import WRAPPER_KEY, Output
from llmclient.core.schemas import Schema, follow, map_schemas, modernize
from llmclient.core.tools import Tool
from llmclient.errors import InvalidRequestError
from llmclient.translate.history import encode_for_wire, unsupported
from llmclient.translate.request import Request


class Dialect(NamedTuple):
    keywords: frozenset[str] | None = None  # None for all.
    formats: frozenset[str] | None = None
    closed: bool = False  # The root is an object, and every object lists all its keys.
    all_required: bool = False
    recursion: bool = True
    max_min_items: float = float("inf")
    most: Mapping[str, int] = {}  # Caps on "levels", "properties", "optional properties" and "unions".


_CORE = frozenset(
    "type properties required additionalProperties items anyOf enum $ref $defs description".split()
)
_FORMATS = frozenset("date-time time date duration email hostname ipv4 ipv6 uuid".split())
_BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})

DIALECTS = {
    "open": Dialect(),
    "openai": Dialect(
        _CORE | _BOUNDS | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern", "format"},
        _FORMATS,
        closed=True,
        all_required=True,
        most={"levels": 10, "properties": 5000},
    ),
    "anthropic": Dialect(
        _CORE | {"minItems", "format"},
        _FORMATS | {"uri"},
        closed=True,
        recursion=False,
        max_min_items=1,
        most={"optional properties": 24, "unions": 16},
    ),
    "gemini": Dialect(_CORE | _BOUNDS | {"prefixItems", "format", "allOf"}),
}

# A limit that is left off the wire is told to the model in words.
_IN_WORDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} entries",
    "maxItems": "at most {} entries",
    "pattern": "must match {}",
    "format": "written as {}",
    "uniqueItems": "no repeats",
    "default": "normally {}",
}
_ANNOTATIONS = frozenset({"title", "examples", "$schema", "$id", "$comment", "discriminator", "deprecated"})
_SCHEMA_MAPS = ("properties", "$defs")
_SCHEMA_LISTS = ("anyOf", "allOf", "prefixItems")
_SCHEMAS = ("items", "additionalProperties")
# Lookarounds, flags, named groups and Unicode classes, which vendors' regular expressions lack.
RARE_PATTERN = re.compile(r"\(\?(?!:)|\\[pP]\{|\\u\{")
_MOST_INLINED = 100_000
_INTO_ROOT = r"^#(?=$|/(?!\$defs/))"
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Fitted(NamedTuple):
    schema: Schema
    wrapped: bool
    left_off: tuple[str, ...]  # Keywords that only the local check enforces.
    misfit: str | None  # Why the dialect cannot express it. The schema is then whole, not rewritten.
    made_required: bool = False


class Misfit(Exception):
    pass


@functools.lru_cache(maxsize=512)
def fit(output: Output, dialect_name: str) -> Fitted:
    dialect = DIALECTS[dialect_name]
    schema, wrapped = modernize(output.schema), False
    if dialect.keywords is None:
        return Fitted(schema, False, (), None)
    schema = _open_root(schema)
    if dialect.closed and (schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "enum"}):
        schema, wrapped = _wrap(schema), True
    rewriter = _Rewriter(dialect)
    try:
        _check_references(schema)
        if not dialect.recursion and _is_recursive(schema):
            raise Misfit("it is recursive")
        rewritten = rewriter.rewrite(schema, "$", 0)
        return Fitted(rewritten, wrapped, tuple(sorted(rewriter.left_off)), None, rewriter.made_required)
    except Misfit as misfit:
        return Fitted(schema, wrapped, (), str(misfit))


def _open_root(schema: Schema) -> Schema:
    """Use `$defs` for `definitions`, and put the definition in place of a root that only refers to one."""
    if "definitions" in schema and "$defs" not in schema:
        renamed = {"$defs" if key == "definitions" else key: value for key, value in schema.items()}
        schema = _retarget(renamed, "^#/definitions/", "#/$defs/")
    target = schema.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/"))
    only_refers = schema.keys() - _ANNOTATIONS <= {"$ref", "$defs", "description"}
    return {**target, "$defs": schema["$defs"]} if only_refers and isinstance(target, dict) else schema


def _wrap(schema: Schema) -> Schema:
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    definitions = schema.get("$defs", {})
    if any(re.match(_INTO_ROOT, reference) for reference in _references(schema)):
        name = next(name for n in count() if (name := f"Root{n or ''}") not in definitions)
        definitions = _retarget({**definitions, name: inner}, _INTO_ROOT, f"#/$defs/{name}")
        inner = {"$ref": f"#/$defs/{name}"}
    wrapper = {"type": "object", "properties": {WRAPPER_KEY: inner}, "required": [WRAPPER_KEY]}
    return {**wrapper, "$defs": definitions} if definitions else wrapper


def _retarget(node: Any, pattern: str, new: str) -> Any:
    if isinstance(node, list):
        return [_retarget(item, pattern, new) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _retarget(value, pattern, new) for key, value in node.items()}
    if isinstance(copy.get("$ref"), str):
        copy["$ref"] = re.sub(pattern, new, copy["$ref"])
    return copy


def _check_references(schema: Schema) -> None:
    """Any other target, such as an anchor, might not outlast the rewrite."""
    known = {"#", *(f"#/$defs/{name}" for name in schema.get("$defs", ()))}
    for reference in _references(schema):
        if reference not in known:
            raise Misfit(f"it refers to {reference}")


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _references(child)


def _is_recursive(schema: Schema) -> bool:
    graph = {f"#/$defs/{name}": set(_references(node)) for name, node in schema.get("$defs", {}).items()}
    graph["#"] = set(_references(schema))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def _map_children(node: Schema, change: Any) -> Schema:
    """Copy a schema, with `change(child, step)` for each schema directly inside it."""
    copy = dict(node)
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            copy[key] = {name: change(child, f".{name}") for name, child in value.items()}
        elif key in (*_SCHEMA_LISTS, "oneOf") and isinstance(value, list):
            copy[key] = [change(child, "") for child in value]
        elif key in _SCHEMAS and isinstance(value, dict):
            copy[key] = change(value, "[]")
    return copy


class _Rewriter:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._counts: Counter[str] = Counter()
        self.left_off: set[str] = set()
        self.made_required = False

    def rewrite(self, node: Any, path: str, level: int) -> Any:
        if not isinstance(node, dict):
            if self._dialect.closed:
                raise Misfit(f"{path} allows any value")
            return node
        node = _simplify(node)
        if self._dialect.closed:
            level += "properties" in node
            node = self._close(node, path, level)
        node = self._leave_off(node)
        node = _map_children(node, lambda child, step: self.rewrite(child, path + step, level))
        if "$ref" in node and len(node) > 1:  # Nothing may stand beside a reference.
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
            self._count("unions", 1)
        return node

    def _close(self, node: Schema, path: str, level: int) -> Schema:
        kinds = node.get("type", ())
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if "allOf" in node or "prefixItems" in node or isinstance(node.get("items"), list):
            raise Misfit(f"{path} is a tuple or an intersection")
        if not node.keys() & {"type", "anyOf", "enum", "$ref"} or ("array" in kinds and "items" not in node):
            raise Misfit(f"{path} allows any value")
        self._count("unions", "anyOf" in node or len(kinds) > 1)
        if "object" not in kinds:
            return node
        properties, required = node.get("properties", {}), node.get("required", [])
        extra = node.get("additionalProperties", not properties)
        if extra is not False or "patternProperties" in node or not properties.keys() >= set(required):
            raise Misfit(f"{path} is a free-form object")
        if self._dialect.all_required:
            for name in (name for name in properties if name not in required):
                if not _can_say_nothing(properties[name]):
                    raise Misfit(f"{path}.{name} is optional, and the model would have to invent it")
                self.made_required = True
            required = list(properties)
        self._counts["levels"] = 0
        self._count("levels", level)
        self._count("properties", len(properties))
        self._count("optional properties", len(properties) - len(required))
        return {**node, "properties": properties, "required": required, "additionalProperties": False}

    def _count(self, what: str, more: int) -> None:
        self._counts[what] += more
        if what in self._dialect.most and self._counts[what] > self._dialect.most[what]:
            raise Misfit(f"it has over {self._dialect.most[what]} {what}")

    def _leave_off(self, node: Schema) -> Schema:
        kept = {key: value for key, value in node.items() if self._takes(key, value)}
        left = [key for key in node if key not in kept and key not in _ANNOTATIONS]
        self.left_off.update(key for key in left if key != "default")
        words = [
            _IN_WORDS[key].format(node[key]) for key in left if key in _IN_WORDS and node[key] is not None
        ]
        if words:
            kept["description"] = f"{kept.get('description', '')} ({'; '.join(words)})".strip()
        return kept

    def _takes(self, key: str, value: Any) -> bool:
        dialect = self._dialect
        if key == "format" and dialect.formats is not None and value not in dialect.formats:
            return False
        if key == "minItems" and value > dialect.max_min_items:
            return False
        if key == "pattern" and RARE_PATTERN.search(value):
            return False
        return dialect.keywords is None or key in dialect.keywords


def _simplify(node: Schema) -> Schema:
    """Say the same, or allow more, with keywords that every dialect has."""
    node = dict(node)
    if len(node.get("allOf", ())) == 1 and isinstance(only := node["allOf"][0], dict):
        del node["allOf"]
        node = {**only, **node}
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "type" not in node and (kinds := {_TYPE_NAMES.get(type(v), "") for v in node.get("enum", ())}):
        if "" in kinds:
            raise Misfit("it has an enum of objects or lists")
        node["type"] = kinds.pop() if len(kinds) == 1 else sorted(kinds)
    return node


def _can_say_nothing(node: Any) -> bool:
    """Null, an empty list or the default stands for a property that is left out."""
    if not isinstance(node, dict):
        return False
    kinds = node.get("type", ())
    empty = "null" in kinds or ("array" in kinds and not node.get("minItems"))
    choices = [*node.get("anyOf", ()), *node.get("oneOf", ())]
    return empty or "default" in node or any(map(_can_say_nothing, choices))


def inline_references(schema: Mapping[str, Any]) -> Schema:
    """The same schema without `$ref`, or `Misfit`."""
    root = _open_root(dict(schema))
    if _is_recursive(root):
        raise Misfit("it is recursive")
    definitions = root.pop("$defs", {})
    nodes = iter(range(_MOST_INLINED))

    def inline(node: Any, step: str) -> Any:
        if next(nodes, None) is None:
            raise Misfit("it is too large without references")
        if not isinstance(node, dict):
            return node
        if not isinstance(reference := node.get("$ref"), str):
            return _map_children(node, inline)
        target = definitions.get(reference.removeprefix("#/$defs/"))
        if not isinstance(target, dict):
            raise Misfit(f"it refers to {reference}")
        return inline({**target, **{key: value for key, value in node.items() if key != "$ref"}}, step)

    inlined: Schema = inline(root, "")
    return inlined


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
