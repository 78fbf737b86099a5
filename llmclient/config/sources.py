"""The two sources of a configuration: a TOML file, and `LLMCLIENT_*` variables named for its keys."""

import functools
import json
import os
import re
import tomllib
from typing import Any

from llmclient.config.build import client_keywords
from llmclient.config.errors import KeyPath, format_path
from llmclient.config.schema import SECTIONS, Config, trimmed
from llmclient.core.settings import nearest
from llmclient.errors import ConfigurationError
from llmclient.files import read_limited

_PREFIX = "LLMCLIENT_"
_ONLY_TABLES = ("limits", "defaults", "response_cache", "routes", "keys")
_KEYS = [
    *[(key,) for key in Config.model_fields if key not in _ONLY_TABLES],
    *[(name, key) for name, section in SECTIONS.items() for key in section.model_fields],
]
VARIABLES = {_PREFIX + "_".join(key).upper(): key for key in _KEYS if key != ("defaults", "timeout")}
_NAMES: dict[KeyPath, str] = {key: name for name, key in VARIABLES.items()}
_JSON_KEYS = ("providers", "prices", "allow_private_hosts", "stop")
# These `LLMCLIENT_*` variables are not the client's. They belong to the command, to test suites, or to
# Kubernetes, which sets some for a service whose name starts with "llmclient".
_NOT_SETTINGS = re.compile(
    r"CONFIG|SERVE_(KEY|ARGUMENTS)|RECORDINGS|TEST_.+|(.+_)?(SERVICE_(HOST|PORT.*)|PORT(_\d+_.+)?)"
)


def read_file(path: str | os.PathLike[str], /, **overrides: Any) -> dict[str, Any]:
    """Return the client's keyword arguments from a TOML file. The overrides win over it.

    Raises `ConfigurationError`, naming the file and the key, if the file cannot be read or a value is wrong.
    """
    name = os.fspath(path)
    data = load_file(name)
    return client_keywords(data, overrides, "file", lambda key_path: f"{name}: {format_path(key_path)}")


def load_file(path: str) -> dict[str, Any]:
    """A file's data, not yet validated."""
    data = _load_toml(path)
    for table in ("state", "response_cache", "keys"):
        _anchor_path(data.get(table), path)
    return data


def _anchor_path(table: object, config_path: str) -> None:
    """Start a relative path at the file's folder. Or each working directory would have budgets of its own."""
    path = table.get("path") if isinstance(table, dict) else None
    # What is not a file's path is left for the store to refuse.
    if isinstance(table, dict) and isinstance(path, str) and path.strip() not in ("", ":memory:"):
        folder = os.path.dirname(os.path.expanduser(config_path))
        table["path"] = os.path.join(folder, os.path.expanduser(path))


def _load_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_limited(os.path.expanduser(path), path))
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (ValueError, RecursionError) as error:
        problem = f"is not valid TOML: {error}"
    # This is raised outside the handler because the parser's error can hold the file's text.
    raise ConfigurationError(f"{path} {problem}")


def read_environment(**overrides: Any) -> dict[str, Any]:
    """Return the client's keyword arguments from the `LLMCLIENT_*` variables. The overrides win over them.

    Raises `ConfigurationError`, naming the variable, if one is unknown or its value is wrong.
    """
    given = {name: text for name in VARIABLES if (text := trimmed(os.environ.get(name, "")))}
    _refuse_unknown(" ".join(given.values()))
    data: dict[str, Any] = {}
    sections: dict[str, dict[str, Any]] = {}
    for name, text in given.items():
        *section, key = VARIABLES[name]
        if key == "stop":  # Whitespace matters in a stop sequence, so it is not trimmed.
            text = os.environ[name]
        (sections.setdefault(section[0], {}) if section else data)[key] = _parse_variable(name, key, text)
    # The client applies the separate timeouts over the overall one.
    if "timeout" in data and "timeout" in sections:
        sections.setdefault("defaults", {})["timeout"] = sections.pop("timeout")
    if data.get("breaker", "").lower() in ("on", "true", "yes", "1"):
        del data["breaker"]
    # Guessing which was meant could leave a budget unshared between workers.
    if "state" in data and "state" in sections:
        other = _NAMES["state", next(iter(sections["state"]))]
        raise ConfigurationError(f"{_NAMES['state',]}: set this or {other}, not both")
    # An error in the state's settings as a whole is reported under the variable that names its store.
    store = "path" if "path" in sections.get("state", ()) else "url"
    names = {**_NAMES, ("state",): _NAMES["state", store]} if "state" in sections else _NAMES
    return client_keywords(
        {**sections, **data}, overrides, "environment", functools.partial(_variable_name, names)
    )


def _parse_variable(name: str, key: str, text: str) -> Any:
    if key == "prices" or (key in _JSON_KEYS and re.match(r'\[\s*["{]', text)):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = str(error)
        # This is raised outside the handler because the parser's error holds the text.
        raise ConfigurationError(f"{name} is not valid JSON: {problem}")
    return text


def _refuse_unknown(settings: str) -> None:
    """Raise for an unknown `LLMCLIENT_*` variable, unless a setting names it, as `api_key_env` may."""
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith(_PREFIX) or name in VARIABLES or not value.strip():
            continue
        rest = name[len(_PREFIX) :].upper()
        if _NOT_SETTINGS.fullmatch(rest) or name in re.findall(r"\w+", settings):
            continue
        # Names are compared without the prefix, which would make them all look alike.
        known = {key[-1].upper(): variable for variable, key in reversed(VARIABLES.items())}
        known |= {variable.removeprefix(_PREFIX): variable for variable in VARIABLES}
        known |= {"REDIS_URL": _NAMES["state", "url"], "MODEL": _NAMES["providers",]}
        near = nearest(rest, known)
        advice = f"did you mean {known[near]}?" if near else f"use one of: {', '.join(VARIABLES)}"
        raise ConfigurationError(f"{name}: unknown variable; {advice}")


def _variable_name(names: dict[KeyPath, str], key_path: KeyPath) -> str:
    if key_path[:2] == ("defaults", "timeout"):
        key_path = key_path[1:]
    length = 2 if key_path[:2] in names else 1
    return format_path((names[key_path[:length]], *key_path[length:]))
