"""Errors in a configuration, each with the path of the key that is wrong."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import TypeAlias

from pydantic import ValidationError

from llmclient.errors import LlmError

KeyPath: TypeAlias = tuple[str | int, ...]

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


class ConfigProblem(ValueError):
    """A wrong value. `key_path` leads to it from the value that was being read."""

    def __init__(self, problem: str, *key_path: str | int) -> None:
        super().__init__(problem)
        self.key_path: KeyPath = key_path


@contextlib.contextmanager
def under_key(*key_path: str | int) -> Iterator[None]:
    """Put these keys before the path of any problem that is raised inside the block."""
    try:
        yield
    except ConfigProblem as problem:
        raise ConfigProblem(str(problem), *key_path, *problem.key_path) from None
    except LlmError as error:
        raise ConfigProblem(str(error), *key_path) from None


def first_problem(error: ValidationError) -> ConfigProblem:
    """Pydantic's first error in our wording. It omits the value, which may be a misplaced secret."""
    first = error.errors(include_input=False)[0]
    key_path = [step for step in first["loc"] if step not in ("<table>", "<plain>")]
    if isinstance(cause := first.get("ctx", {}).get("error"), ValueError):
        return ConfigProblem(str(cause), *key_path, *getattr(cause, "key_path", ()))
    return ConfigProblem(
        _WORDING.get(first["type"]) or first["msg"].replace("Input should", "must"), *key_path
    )


def format_path(key_path: KeyPath) -> str:
    """A path as text, such as `providers[1].limits.concurrency`."""
    return "".join(map(_step, key_path)).removeprefix(".")


def _step(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return "." + (step if re.fullmatch(r"[\w-]+", step, re.ASCII) else json.dumps(step))
