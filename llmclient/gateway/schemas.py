"""A caller's JSON schema as typed output. Checking an answer against it must not stall a worker."""

import functools
from typing import Any

from llmclient import codec
from llmclient.core.output import Output, read_output
from llmclient.errors import InvalidRequestError
from llmclient.translate.schemas import DIALECTS, fit

_MOST_NODES = 600  # With each reference written out, so a recursive schema always has more.
_LONGEST_KEPT = 65_536
_UNBOUNDED = frozenset(("pattern", "patternProperties", "$dynamicRef", "$recursiveRef", "$id"))


def typed_output(schema: dict[str, Any]) -> tuple[Output, bool]:
    """The output, and whether answers are checked against all of it. Raises `InvalidRequestError`."""
    encoded = codec.encode_fixing(schema)[0]
    return (_read if len(encoded) <= _LONGEST_KEPT else _read.__wrapped__)(encoded)


@functools.lru_cache(maxsize=256)
def _read(encoded: bytes) -> tuple[Output, bool]:
    schema = codec.OBJECT.decode(encoded)
    if _is_cheap(schema):
        return read_output(schema), True
    outline = read_output({"type": "object"} if schema.get("type") == "object" else {})
    output = Output(schema, lambda text: outline.validate(text, wrapped=False))
    try:  # Checking the schema itself is slow too, so only what its rewrites rely on is tried.
        for dialect in DIALECTS:
            fit(output, dialect)
    except (TypeError, AttributeError, LookupError, ValueError, RecursionError):
        raise InvalidRequestError("output is not a valid JSON schema") from None
    return output, False


def _is_cheap(schema: dict[str, Any]) -> bool:
    """A pattern, or references that multiply, can take exponential time on an answer made for that."""
    pending: list[Any] = [schema]
    for _ in range(_MOST_NODES):
        if not pending:
            return True
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict:
            if not _UNBOUNDED.isdisjoint(node):
                return False
            pending += node.values()
            if "$ref" in node:
                if (target := _follow(schema, node["$ref"])) is None:
                    return False
                pending.append(target)
    return False


def _follow(schema: Any, reference: Any) -> Any:
    if (
        not isinstance(reference, str)
        or not reference.startswith("#/")
        or "%" in reference
        or "~" in reference
    ):
        return None
    for key in reference.split("/")[1:]:
        schema = schema.get(key) if type(schema) is dict else None
    return schema
