"""Every relative link in README.md and docs/ leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
# Inline links and images, reference definitions, and HTML.
_TARGET = re.compile(r'(?:\]\(|^\[[^\]]+\]: |\b(?:src|srcset|href)=")([^\s)"]+)', re.MULTILINE)


def prose(page):
    return _FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", text.strip().lower()).replace(" ", "-") for text in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def broken(page):
    for link in _TARGET.findall(re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and (target.suffix != ".md" or anchor not in anchors(target))):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert list(broken(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `tenant`'s keys\n## Keys\n## Keys\n```sh\n# Comment\nx[0](skipped)\n```\n"
        "[a](#a-tenants-keys) [b](page.md#keys-1) [c](https://example.com) `y[0](skipped)`\n"
        '[`d`](gone.md) [e](#comment) ![f](gone.svg) <img src="gone.png">\n'
    )
    assert list(broken(page)) == ["gone.md", "#comment", "gone.svg", "gone.png"]
