"""Keeping the environment's secrets out of a pickle.

A pickle travels through queues, object stores and logs. So a secret that is also the value of a variable is
replaced by that variable's name, and the process that loads the pickle reads its own.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

from llmclient.core.secrets import Secret, secrets_in
from llmclient.errors import ConfigurationError

_SHORTEST = 8  # A shorter value, such as "1", may be inside a secret by chance.


class _FromVariable:
    """Unpickles as text: `before`, a variable's value, and `after`."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_variable, self._arguments


def _read_variable(kind: type[str], before: str, name: str, after: str) -> str:
    if not (value := _value_of(name)):
        raise ConfigurationError(
            f"the client was pickled without the secret in {name}: set that variable here too"
        )
    return kind(before + value + after)


def _value_of(name: str) -> str:
    return os.environ.get(name, "").lstrip("\ufeff").strip()


def rebuild(kind: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return kind(*arguments, **keywords)


def by_variable(value: Any, secrets: Iterable[object]) -> Any:
    """A copy of some settings for a pickle, with a reference for each text that holds such a secret."""
    wanted = [secret.strip() for secret in secrets if isinstance(secret, str) and secret.strip()]
    values = {
        name: _value_of(name) for name in sorted(os.environ, key=lambda name: "KEY" not in name.upper())
    }
    # A variable may be a secret, a part of one as in "Bearer ...", or a URL with one.
    variables = {
        name: text
        for name, text in values.items()
        if any([one in text or (len(text) >= _SHORTEST and text in one) for one in wanted])
    }

    def copy(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: copy(inner) for key, inner in item.items()}
        if type(item) in (list, tuple):
            return type(item)(map(copy, item))
        is_secret = isinstance(item, str) and any([one in item for one in wanted])
        if is_secret and (found := [name for name, text in variables.items() if text in item]):
            name = max(found, key=lambda name: len(variables[name]))
            before, _, after = item.partition(variables[name])
            return _FromVariable(Secret if isinstance(item, Secret) else str, before, name, after)
        return item

    return copy(value)


def as_arguments(value: object, first: object, **keywords: Any) -> tuple[Any, ...]:
    """For `__reduce__`: the value is made afresh from its arguments, with nothing that it has opened."""
    if isinstance(first, str) and "://" in first:
        query = secrets_in({}, first)
        first = by_variable(first, [urlsplit(first).password, *query])
    return rebuild, (type(value), (first,), keywords)
