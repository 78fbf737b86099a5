"""Walking a JSON schema, and saying in draft 2020-12 what older drafts and generators say another way."""

from collections.abc import Callable
from itertools import count
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")


def map_schemas(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to a copy of every schema in it, each before those inside it.

    Only the places that hold schemas are entered, so a property named `items` or a default is left alone.
    """
    if not isinstance(node, dict):
        return node
    node = change(dict(node))
    for key, value in node.items():
        if key in _MAPS and isinstance(value, dict):
            node[key] = {name: map_schemas(child, change) for name, child in value.items()}
        elif key in _LISTS and isinstance(value, list):
            node[key] = [map_schemas(child, change) for child in value]
        elif key in _SINGLES:
            node[key] = map_schemas(value, change)
    return node


def modernize(schema: Schema) -> Schema:
    """The same schema in draft 2020-12, with every reference into it leading to a definition or the root."""
    home = "definitions" if "definitions" in schema and "$defs" not in schema else "$defs"
    names: dict[str, str] = {}  # The definition that each reference into the schema's body becomes.
    waiting: list[tuple[str, Any]] = []
    numbers = count(1)

    def change(node: Schema) -> Schema:
        reference = node.get("$ref")
        if isinstance(reference, str) and _leads_inside(reference):
            if reference not in names and (target := follow(schema, reference)) is not None:
                name = next(name for n in numbers if (name := f"Shared{n}") not in schema.get(home, ()))
                names[reference] = f"#/{home}/{name}"
                waiting.append((name, target))
            node["$ref"] = names.get(reference, reference)
        return _in_new_words(node)

    modern: Schema = map_schemas(schema, change)
    while waiting:
        name, target = waiting.pop()
        modern.setdefault(home, {})[name] = map_schemas(target, change)
    return modern


def follow(schema: Schema, reference: str) -> Any:
    """What a reference such as `#/properties/a` leads to, or None."""
    if not reference.startswith("#/"):
        return None
    node: Any = schema
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        return None
    return node


def _leads_inside(reference: str) -> bool:
    """zod writes a type that is used twice as a reference to the property that had it first."""
    steps = reference.split("/")
    return len(steps) > 1 and not (len(steps) == 3 and steps[1] in ("$defs", "definitions"))


def _in_new_words(node: Schema) -> Schema:
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if not isinstance(node.get("required", []), list):  # Draft 3 says it on the property itself.
        del node["required"]
    if isinstance(properties := node.get("properties"), dict):
        flagged = [
            name for name, it in properties.items() if isinstance(it, dict) and it.get("required") is True
        ]
        if flagged:
            node["required"] = list(dict.fromkeys([*node.get("required", ()), *flagged]))
    return node
