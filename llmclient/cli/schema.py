"""Reading the JSON Schema that `--schema FILE` names."""

import json
import os
from collections import Counter
from typing import Any

from llmclient.core.output import read_output
from llmclient.core.settings import nearest
from llmclient.errors import InvalidRequestError
from llmclient.files import read_limited


def read_schema(path: str) -> dict[str, Any]:
    """The JSON Schema in a file, ready to be given as `output=`.

    Raises `InvalidRequestError` if the file is not a valid schema, `ConfigurationError` if it is over 1 MB
    or is not UTF-8 text, and `OSError` if it cannot be opened.
    """
    if path.lstrip().startswith("{") and not os.path.exists(path):
        raise InvalidRequestError("--schema takes the name of a file: save the schema in one")
    text = read_limited(os.path.expanduser(path), path)
    try:
        schema = json.loads(text, object_pairs_hook=unique_keys, parse_constant=_refuse_constant)
        if not isinstance(schema, dict):
            raise ValueError('it must be an object, such as {"type": "object", "properties": {...}}')
        read_output(schema)
        _check_keywords(schema)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise InvalidRequestError(f"{path} is not JSON: {problem}") from None
    except RecursionError:
        raise InvalidRequestError(f"{path} is nested too deeply") from None
    except InvalidRequestError as error:
        raise InvalidRequestError(path + str(error).removeprefix("output")) from None
    except ValueError as error:
        raise InvalidRequestError(f"{path} is not a JSON schema: {error}") from None
    return schema


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises `ValueError` for a repeated key, where `json` keeps the last."""
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is there twice")
    return fields


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _check_keywords(schema: dict[str, Any]) -> None:
    """A validator skips the keywords that it does not know, so a slip would let any answer pass."""
    from jsonschema import Draft7Validator, Draft202012Validator
    from referencing.jsonschema import DRAFT202012

    rules = {*Draft7Validator.VALIDATORS, *Draft202012Validator.VALIDATORS}
    others = "then else minContains maxContains $defs definitions title description default examples example"
    known = {word.lower(): word for word in (*rules, *others.split())}
    unread = [schema]
    while unread:
        part = unread.pop()
        for key in part:
            if key in known.values() or key.startswith("x-"):
                continue
            if near := nearest(key.strip().lower(), known, cutoff=0.85):
                raise ValueError(f"unknown keyword {key!r}; did you mean {known[near]!r}?")
        # Older drafts allow a list of schemas as `items`.
        inner = [item for held in DRAFT202012.subresources_of(part) for item in _as_list(held)]
        unread += [item for item in inner if isinstance(item, dict)]
    for key in ("schema", "json_schema", "parameters", "input_schema"):
        if isinstance(schema.get(key), dict):
            raise ValueError(f"it wraps one, so save only what is under {key!r}")
    if not rules & schema.keys():
        raise ValueError('it has no keyword such as "type" or "properties", so any answer would pass')


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
