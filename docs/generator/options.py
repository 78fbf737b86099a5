"""The table of options in calling.md, from their declarations."""

import re

from llmclient.calls.options import OPTIONS
from llmclient.config.schema import DefaultsTable

_TABLE = re.compile(r"(?<=<!-- `python docs/generate.py` writes this table. -->\n\n)(\|.*\n)+")


def fill_in(page):
    rows = ["| Option | Meaning | In a [configuration](configuration.md) |", "|---|---|---|"]
    for name, option in OPTIONS.items():
        rows.append(
            f"| `{name}` | {option.about} | {'yes' if name in DefaultsTable.model_fields else 'no'} |"
        )
    return _TABLE.sub(lambda _: "\n".join(rows) + "\n", page)
