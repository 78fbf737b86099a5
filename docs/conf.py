"""The manual as a searchable site: `sphinx-build -c docs . site`, with the `docs` extra."""

import re
import shutil
from pathlib import Path

from llmclient import __version__

project, release, html_title = "llmclient", __version__, "llmclient"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme, html_show_copyright, html_copy_source = "furo", False, False

# The site starts at the top of the checkout, so that the pages' links work in both.
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs"]
myst_heading_anchors = 4

default_role = "literal"  # Docstrings put code in single backticks, as Markdown does.
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
suppress_warnings = ["ref.python"]  # A field named `type` is taken for a match of the builtin.
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 90

# Methods that only the library calls.
INTERNAL = """
authorizer missing checked_authorizer located resource build_endpoint endpoint_at is_token engine
signature summary knows_of_trouble objection admit learn take settle pause standing account flush get put"""


def add_navigation(app, page, source):
    """The sidebar follows the README's tables of pages, so that there is one list to keep."""
    if page == root_doc:
        for caption, rows in re.findall(r"(?m)^\| ([\w ]+) \| \|\n((?:\|.*\n)+)", source[0]):
            entries = "\n".join(re.findall(r"(?m)^\| \[.*?\]\(([\w/-]+)\.md\)", rows))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def skip_internal(app, what, name, value, skip, options):
    is_own_get = name == "get" and "ResponseCache" not in getattr(value, "__qualname__", "")
    return True if name in INTERNAL.split() and not is_own_get else None


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_internal)
    app.connect("build-finished", add_index)
