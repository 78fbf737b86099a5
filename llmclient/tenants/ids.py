"""A tenant's id, and how it is spelt where some characters have a meaning.

Each spelling gives different ids different results. An id of up to 64 letters, digits, `_` and `-` is spelt
as it is everywhere. The spellings name stored data, so they must not change.
"""

import hashlib
import re
import string
from urllib.parse import quote

from llmclient.errors import UnknownTenantError
from llmclient.files import is_id, percent_encode

_RULE = "text of 1 to 256 characters, with no line break or other control character"
# Without these characters an id cannot forge a line of a log, and can always be encoded as UTF-8.
_TENANT_ID = re.compile(r"[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]{1,256}")
_PLAIN_IN_HEADER = string.punctuation.replace("%", "").replace(",", "")  # A comma parts a header's values.
_ESCAPED_IN_FOLDER = re.compile(r"[^a-z0-9_-]+")
_LONGEST_FOLDER = 128


def check_id(id: object) -> None:
    if not (isinstance(id, str) and _TENANT_ID.fullmatch(id)):
        raise UnknownTenantError(f"a tenant id must be {_RULE}, not {id!r:.80}")


def header_value(id: str) -> str:
    """The id in visible ASCII. Percent-decoding gives it back."""
    return quote(id, safe=_PLAIN_IN_HEADER)


def folder_name(id: str) -> str:
    """The name of a tenant's folder. Raises `UnknownTenantError` for a malformed id.

    Capitals and all that is not ASCII are escaped, because a file system may ignore case or normalise
    Unicode. Dots are too, so that no id names a folder such as `..` or `acme.old`.
    """
    check_id(id)
    if is_id(id):
        return id
    name = percent_encode(id, _ESCAPED_IN_FOLDER)
    if len(name) > _LONGEST_FOLDER:
        return f"{name[:63]}~{hashlib.sha256(id.encode()).hexdigest()}"
    return name
