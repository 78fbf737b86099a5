"""The numbers that pydantic misreads in JSON: it takes NaN for a float, and reads a Decimal as a float."""

import re
from collections.abc import Iterator
from decimal import Context, Decimal
from typing import Any

_SHAPES = bytes.maketrans(b"123456789AEFIN", b"000000000aefin")
# Once every digit is 0: not finite by name, by size or in escapes, or with more digits than a float keeps.
_SUSPECTS = (b"nan", b"inf", b"e000", b"\\u00", b"0" * 16)
_WORDS = re.compile(rb"nan[a-z]|inf[a-hj-z]")  # Such as "tenant" and "info".
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?\d[\d.eE+-]*)')


def may_be_misread(text: str) -> bool:
    """Looking through the value would cost more than validating it."""
    shape = text.encode(errors="replace").translate(_SHAPES, b"_+-.")
    return max(map(shape.find, _SUSPECTS)) >= 0 and max(map(_WORDS.sub(b" ", shape).find, _SUSPECTS)) >= 0


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict | list | tuple | set | frozenset):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def quote_rounded(text: str, values: list[Any]) -> str:
    """Make a string of each number that was rounded on its way to a Decimal among `values`."""
    decimals = {value for value in values if isinstance(value, Decimal) and value.is_finite()}

    def quote(found: re.Match[str]) -> str:
        if (number := found[1]) and (read := Decimal(repr(float(number)))) in decimals:
            return number if Decimal(number, Context(traps=[])) == read else f'"{number}"'
        return found[0]

    return _STRING_OR_NUMBER.sub(quote, text) if decimals else text
