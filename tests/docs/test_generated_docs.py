"""The generated pages say what the code does now."""

import subprocess
import sys
from pathlib import Path

import pytest
from genai_prices.data_snapshot import get_snapshot

from docs.generator import features

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    result = subprocess.run([sys.executable, DOCS / "generate.py", folder], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("name", ["features.md", "calling.md"])
def test_the_page_is_not_stale(name, fresh):
    wanted, found = [(folder / name).read_text("utf-8").splitlines() for folder in (fresh, DOCS)]
    assert found == wanted, "run `python docs/generate.py`"


def test_every_vendor_with_prices_has_a_price_list():
    lists = {row.adapter().vendor.priced_as for row in features.rows()} - {None}
    assert lists and lists <= {vendor.id for vendor in get_snapshot().providers}
