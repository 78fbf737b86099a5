"""Reading and writing users' text files, without leaving their root folder. Every function here blocks."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from llmclient.errors import ConfigurationError

MAX_FILE = 1024 * 1024
# These flags guard against a link or a pipe that replaces a file after it was checked. Windows has neither.
_NO_LINK_OR_WAIT = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


# A skill's id is also the name of its folder. So is a tenant's, if it keeps to this rule.
ID_RULE = "1 to 64 letters, digits, _ or -"
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NOT_IN_ID = re.compile(r"[^A-Za-z0-9_-]+")
_FOLDER_NAME = re.compile(r"[A-Za-z0-9_%~-]+")


def is_id(value: object) -> bool:
    """Whether this is a valid id, which is safe to use in a header, a path and a Redis key."""
    return isinstance(value, str) and _ID.fullmatch(value) is not None


def percent_encode(text: str, escaped: re.Pattern[str] = _NOT_IN_ID) -> str:
    """Write what `escaped` matches as `%XX`. `urllib.parse.quote` cannot escape dots or letters."""
    return escaped.sub(lambda run: "%" + run[0].encode().hex("%").upper(), text)


def subfolder(root: Path, name: str) -> Path | None:
    """The real path of `root/name`, or None if there is no such folder.

    A link may lead only to a folder of the same name inside the root, as those of Kubernetes mounts do.
    """
    assert _FOLDER_NAME.fullmatch(name)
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
    """The stripped text of a file inside `folder`, or None if there is no such file.

    Raises `ConfigurationError` if it is not a regular file inside that folder, or `read_limited` refuses it.
    """
    path = folder / name
    is_link = False
    try:
        # `os.path.lexists` would report a file in an unreadable folder as missing.
        is_link = stat.S_ISLNK(os.lstat(path).st_mode)
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(folder):
            raise ConfigurationError(f"{path} is a link out of its folder")
        if not stat.S_ISREG(os.stat(real).st_mode):
            raise ConfigurationError(f"{path} is not a file")
        return read_limited(real, str(path), _NO_LINK_OR_WAIT).strip()
    except FileNotFoundError:
        if not is_link:
            return None
        problem = "is not a file"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    raise ConfigurationError(f"{path} {problem}")


def read_limited(path: str | Path, shown_as: str, flags: int = 0) -> str:
    """A file's text, with no byte-order mark and with plain line ends. `flags` are added to `os.open`'s.

    Raises `ConfigurationError` if the file is over 1 MB or is not UTF-8 text, and `OSError` as `open` does.
    """
    # The decoding error is dropped, and not chained, because it holds the file's bytes.
    with (
        contextlib.suppress(UnicodeDecodeError),
        open(path, encoding="utf-8-sig", opener=lambda at, usual: os.open(at, usual | flags)) as file,
    ):
        text = file.read(MAX_FILE + 1)
        if len(text) > MAX_FILE:
            raise ConfigurationError(f"{shown_as} is over 1 MB")
        if "\0" not in text:
            return text
    raise ConfigurationError(f"{shown_as} is not UTF-8 text: save it as UTF-8")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` in one step if the block ends without an error.

    Flush or close what you write before the block ends.
    """
    import tempfile  # Every client imports this module, and few of them write files.

    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", suffix=".tmp", dir=path.parent)
    temporary = Path(name)
    try:
        with open(descriptor, "wb") as file:
            yield temporary
            os.fsync(file)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
