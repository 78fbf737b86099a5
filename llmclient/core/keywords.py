"""The JSON Schema keywords that jsonschema's own checks get wrong for models' answers.

A schema's patterns are ECMAScript's. `regex` reads their classes and named groups, and `re` does not.
"""

from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import ValidationError


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Exception]:
    """By the numbers as written: in floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, schemas: Any, value: Any, schema: Any) -> Iterator[Exception]:
    for name, item in value.items() if isinstance(value, dict) else ():
        for pattern, inner in schemas.items():
            if regex.search(pattern, name):
                yield from validator.descend(item, inner, path=name, schema_path=pattern)


def _additional_properties(validator: Any, allowed: Any, value: Any, schema: Any) -> Iterator[Exception]:
    patterns = schema.get("patternProperties", ())
    for name, item in value.items() if isinstance(value, dict) else ():
        if name in schema.get("properties", ()) or any(regex.search(pattern, name) for pattern in patterns):
            continue
        if allowed is False:
            yield ValidationError(f"Additional properties are not allowed ({name!r} was unexpected)")
        else:
            yield from validator.descend(item, allowed, path=name)


def _unique_items(validator: Any, unique: Any, value: Any, schema: Any) -> Iterator[Exception]:
    """In linear time. jsonschema compares every pair of objects, which stalls the loop for a long list."""
    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _hashable(value: Any) -> Hashable:
    """Equal for equal JSON values: 1 is 1.0 but not true, and an object's keys have no order."""
    if isinstance(value, dict):
        return frozenset([(name, _hashable(item)) for name, item in value.items()])
    if isinstance(value, list):
        return ("array", *map(_hashable, value))
    return ("boolean", value) if isinstance(value, bool) else value


KEYWORDS = {
    "uniqueItems": _unique_items,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
}
