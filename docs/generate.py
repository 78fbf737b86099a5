"""Writes features.md and the options' table: `python docs/generate.py [FOLDER]`."""

import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent
NOTICE = "<!-- Written by `python docs/generate.py`. Edit the code or docs/generator/, not this page. -->\n"

if __name__ == "__main__":
    sys.path.insert(0, str(DOCS.parent))  # The checkout, even if another copy is installed.
    from docs.generator import features, options

    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else DOCS
    (folder / "features.md").write_text(f"{NOTICE}\n{features.page()}", encoding="utf-8", newline="\n")
    calling = options.fill_in((DOCS / "calling.md").read_text(encoding="utf-8"))
    (folder / "calling.md").write_text(calling, encoding="utf-8", newline="\n")
