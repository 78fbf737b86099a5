"""The two sources of a configuration: a TOML file, and `LLMCLIENT_*` variables named for its keys."""

import functools
import json
import os
import re
import tomllib
from typing import Any

from llmclient.config.build import keywords
from llmclient.config.errors import Place, spell
from llmclient.config.schema import SECTIONS, Config, trimmed
from llmclient.core.settings import nearest
from llmclient.errors import ConfigurationError
from llmclient.files import read_limited


def read_file(path: str | os.PathLike[str], /, **overrides: Any) -> dict[str, Any]:
    """The client's keyword arguments, from a TOML file. The overrides win over it."""
    name = os.fspath(path)
    return keywords(_load_toml(name), overrides, "file", lambda place: f"{name}: {spell(place)}")


def _load_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_limited(os.path.expanduser(path), path))
    except ConfigurationError:
        raise
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (ValueError, RecursionError) as error:
        problem = f"is not valid TOML: {error}"
    # This is raised outside the handler because the parser's error can hold the file's text.
    raise ConfigurationError(f"{path} {problem}")


_PREFIX = "LLMCLIENT_"
_KEYS = [
    *[(key,) for key in Config.model_fields if key not in ("limits", "defaults")],
    *[(name, key) for name, section in SECTIONS.items() for key in section.model_fields],
]
VARIABLES = {_PREFIX + "_".join(key).upper(): key for key in _KEYS if key != ("defaults", "timeout")}
_NAMES: dict[Place, str] = {key: name for name, key in VARIABLES.items()}
_JSON_KEYS = ("providers", "prices", "allow_private_hosts", "stop")
# The command's, test suites', and those that Kubernetes sets for a service whose name starts as ours does.
_NOT_SETTINGS = re.compile(r"CONFIG|RECORDINGS|TEST_.+|(.+_)?(SERVICE_(HOST|PORT.*)|PORT(_\d+_.+)?)")


def read_environment(**overrides: Any) -> dict[str, Any]:
    """The client's keyword arguments, from the `LLMCLIENT_*` variables. The overrides win over them."""
    given = {name: text for name in VARIABLES if (text := trimmed(os.environ.get(name, "")))}
    _refuse_unknown(" ".join(given.values()))
    data: dict[str, Any] = {}
    sections: dict[str, dict[str, Any]] = {}
    for name, text in given.items():
        *section, key = VARIABLES[name]
        if key == "stop":  # Its spaces and line ends are the point.
            text = os.environ[name]
        (sections.setdefault(section[0], {}) if section else data)[key] = _parse_variable(name, key, text)
    if "timeout" in data and "timeout" in sections:  # The client lays the parts over the whole.
        sections.setdefault("defaults", {})["timeout"] = sections.pop("timeout")
    if data.get("breaker", "").lower() in ("on", "true", "yes", "1"):
        del data["breaker"]
    if "state" in data and "state" in sections:  # To pick one could leave a budget unshared.
        other = _NAMES["state", next(iter(sections["state"]))]
        raise ConfigurationError(f"{_NAMES['state',]}: set this or {other}, not both")
    # A fault in the Redis settings as a whole is put down to the URL's variable.
    names = {**_NAMES, ("state",): _NAMES["state", "url"]} if "state" in sections else _NAMES
    return keywords({**sections, **data}, overrides, "environment", functools.partial(_variable_name, names))


def _parse_variable(name: str, key: str, text: str) -> Any:
    if key == "prices" or (key in _JSON_KEYS and re.match(r'\[\s*["{]', text)):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = str(error)
        raise ConfigurationError(f"{name} is not valid JSON: {problem}")  # The error holds the text.
    return text


def _refuse_unknown(settings: str) -> None:
    """A variable that a setting names, such as one with a key, may start as ours do."""
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith(_PREFIX) or name in VARIABLES or not value.strip():
            continue
        rest = name[len(_PREFIX) :].upper()
        if _NOT_SETTINGS.fullmatch(rest) or name in re.findall(r"\w+", settings):
            continue
        # With no prefix, which would make every name look near.
        known = {key[-1].upper(): variable for variable, key in reversed(VARIABLES.items())}
        known |= {variable.removeprefix(_PREFIX): variable for variable in VARIABLES}
        known |= {"REDIS_URL": _NAMES["state", "url"], "MODEL": _NAMES["providers",]}
        near = nearest(rest, known)
        advice = f"did you mean {known[near]}?" if near else f"use one of: {', '.join(VARIABLES)}"
        raise ConfigurationError(f"{name}: unknown variable; {advice}")


def _variable_name(names: dict[Place, str], place: Place) -> str:
    if place[:2] == ("defaults", "timeout"):
        place = place[1:]
    length = 2 if place[:2] in names else 1
    return spell((names[place[:length]], *place[length:]))
