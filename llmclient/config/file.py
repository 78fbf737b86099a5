"""A TOML file."""

import os
import tomllib
from typing import Any

from llmclient.config.build import keywords
from llmclient.config.mistakes import spell
from llmclient.errors import ConfigurationError
from llmclient.files import MAX_FILE


def read_file(path: str | os.PathLike[str], /, **overrides: Any) -> dict[str, Any]:
    """The client's keyword arguments, from a TOML file. The overrides win over it."""
    name = os.fspath(path)
    return keywords(_load(name), overrides, "file", lambda place: f"{name}: {spell(place)}")


def _load(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE + 1)
        if len(text) <= MAX_FILE and "\0" not in text:
            return tomllib.loads(text)
        problem = "is over 1 MB" if len(text) > MAX_FILE else "is not UTF-8 text: save it as UTF-8"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text: save it as UTF-8"
    except (ValueError, RecursionError) as error:
        problem = f"is not valid TOML: {error}"
    raise ConfigurationError(f"{path} {problem}")  # Out here: a decoding error holds the file's bytes.
