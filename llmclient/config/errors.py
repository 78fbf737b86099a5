"""Errors in a configuration, each with the path of the key that is wrong."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import TypeAlias

from pydantic import ValidationError

from llmclient.errors import LlmError

Place: TypeAlias = tuple[str | int, ...]

_WORDING = {
    "missing": "is missing",
    "model_type": "must be a table",
    "dict_type": "must be a table",
    "list_type": "must be a list",
    "string_type": "must be a string",
    "too_short": "is empty",
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "must be a whole number"),
    **dict.fromkeys(["float_type", "float_parsing"], "must be a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "must be true or false"),
}


class Mistake(ValueError):
    """`place` starts from the value that was being read."""

    def __init__(self, problem: str, *place: str | int) -> None:
        super().__init__(problem)
        self.place: Place = place


@contextlib.contextmanager
def at(*place: str | int) -> Iterator[None]:
    """Give a place to what goes wrong inside."""
    try:
        yield
    except Mistake as mistake:
        raise Mistake(str(mistake), *place, *mistake.place) from None
    except LlmError as error:
        raise Mistake(str(error), *place) from None


def first_mistake(error: ValidationError) -> Mistake:
    """Without the value, which may be a secret in the wrong place."""
    first = error.errors(include_input=False)[0]
    place = [step for step in first["loc"] if step not in ("<table>", "<plain>")]
    if isinstance(cause := first.get("ctx", {}).get("error"), ValueError):
        return Mistake(str(cause), *place, *getattr(cause, "place", ()))
    return Mistake(_WORDING.get(first["type"]) or first["msg"].replace("Input should", "must"), *place)


def spell(place: Place) -> str:
    """As in `providers[1].limits.concurrency`."""
    return "".join(map(_step, place)).removeprefix(".")


def _step(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return "." + (step if re.fullmatch(r"[\w-]+", step, re.ASCII) else json.dumps(step))
