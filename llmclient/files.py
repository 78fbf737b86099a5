"""Reading users' text files from under a root that must not be left. All of this blocks."""

import os
import re
import stat
from pathlib import Path

from llmclient.errors import ConfigurationError

MAX_FILE = 1024 * 1024
# In case a link or a pipe takes a file's place after it was checked. Windows has neither flag.
_AS_CHECKED = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


# For the ids of tenants and skills, which are folders' names.
ID_RULE = "1 to 64 letters, digits, _ or -"
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def is_id(value: object) -> bool:
    """Such an id is safe in a header, a path and a Redis key."""
    return isinstance(value, str) and _ID.fullmatch(value) is not None


def subfolder(root: Path, name: str) -> Path | None:
    """The real path of `root/name`, or None if there is no such folder.

    A link may lead only to a folder of the same name inside the root, as those of Kubernetes mounts do.
    """
    assert is_id(name)
    root = Path(os.path.realpath(root))
    folder = Path(os.path.realpath(root / name))
    if not folder.is_relative_to(root) or folder.name != name:
        raise ConfigurationError(f"{root / name} is a link to somewhere else")
    if not os.path.isdir(folder):
        return None
    # Where the file system ignores case, "Acme" would open the folder of "acme".
    if os.path.exists(root / name.swapcase()) and name.swapcase() != name and name not in os.listdir(root):
        raise ConfigurationError(f"{root / name} exists only in another case")
    return folder


def read_text(folder: Path, name: str) -> str | None:
    """A file's text, with plain line ends and no space around it, or None if there is no such file."""
    path = folder / name
    is_link = False
    try:
        # Not `os.path.lexists`, to which a folder that may not be read has no files.
        is_link = stat.S_ISLNK(os.lstat(path).st_mode)
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(folder):
            raise ConfigurationError(f"{path} is a link out of its folder")
        if not stat.S_ISREG(os.stat(real).st_mode):
            raise ConfigurationError(f"{path} is not a file")
        with open(
            real, encoding="utf-8-sig", opener=lambda at, flags: os.open(at, flags | _AS_CHECKED)
        ) as file:
            text = file.read(MAX_FILE + 1)
    except FileNotFoundError:
        if not is_link:
            return None
        problem = "is not a file"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text: save it as UTF-8"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    else:
        if len(text) <= MAX_FILE and "\0" not in text:
            return text.strip()
        problem = "is over 1 MB" if len(text) > MAX_FILE else "is not UTF-8 text: save it as UTF-8"
    raise ConfigurationError(f"{path} {problem}")  # Out here: a decoding error holds the file's bytes.
