"""No example is left without a test that runs it."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path.name for path in (ROOT / "examples").iterdir() if path.name[0].isalpha())


@pytest.mark.parametrize("name", EXAMPLES)
def test_some_test_is_about_it(name):
    tests = [path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py")]
    assert any(f"examples/{name}" in text for text in tests), f"no test names examples/{name}"
