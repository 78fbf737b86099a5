"""pydantic reads a JSON number as a float on its way to a Decimal. As a string it keeps its digits."""

from collections.abc import Iterator
from typing import Any

import msgspec
from pydantic.json_schema import GenerateJsonSchema

from llmclient import codec

_AS_WRITTEN = msgspec.json.Decoder(float_hook=msgspec.Raw)
_NO_FRACTIONS = ("null", "boolean", "integer", "object", "array")


class MarkDecimals(GenerateJsonSchema):
    """In the usual schema, a Decimal looks like `float | str`."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "decimal"}


def quote_decimals(marked: dict[str, Any], text: str) -> str:
    """Make a string of each number that stands where the schema wants a Decimal."""
    try:
        return codec.encode(_quoted(_AS_WRITTEN.decode(text), [marked], marked.get("$defs", {}))).decode()
    except codec.MALFORMED:
        return text  # Validation will say what is wrong with it.


def _quoted(value: Any, schemas: list[Any], definitions: dict[str, Any]) -> Any:
    if not isinstance(value, msgspec.Raw | dict | list):
        return value
    options = [option for schema in schemas for option in _options(schema, definitions)]
    if isinstance(value, dict):
        return {key: _quoted(item, _fields(options, key), definitions) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item, _items(options, place), definitions) for place, item in enumerate(value)]
    # In a union with a float or a string, quotes would change which member is chosen.
    kinds = [kind for option in options if (kind := option.get("type")) not in _NO_FRACTIONS]
    return bytes(value).decode() if kinds and kinds.count("decimal") == len(kinds) else value


def _options(schema: Any, definitions: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield from _options(definitions.get(schema["$ref"].rpartition("/")[2]), definitions)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from _options(member, definitions)
    else:
        yield schema


def _fields(options: list[dict[str, Any]], key: str) -> list[Any]:
    return [
        field
        for option in options
        for field in (
            option.get("properties", {}).get(key, option.get("additionalProperties")),
            *option.get("patternProperties", {}).values(),
        )
    ]


def _items(options: list[dict[str, Any]], place: int) -> list[Any]:
    return [
        first[place] if place < len(first := option.get("prefixItems", ())) else option.get("items")
        for option in options
    ]
