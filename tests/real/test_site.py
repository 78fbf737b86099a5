import sys

import llmclient
import llmclient.sse
import llmclient.testing
from tests.real.servers import ROOT, run


def test_the_site_builds_with_no_warning_and_finds_every_public_name(tmp_path):
    run(sys.executable, "-m", "sphinx", "-W", "-q", "-c", "docs", ".", tmp_path, cwd=ROOT)
    reference = (tmp_path / "docs" / "reference.html").read_text("utf-8")
    for module in (llmclient, llmclient.testing, llmclient.sse):
        names = [name for name in module.__all__ if name != "to_sse" or module is llmclient]
        assert [name for name in names if f'id="{module.__name__}.{name}"' not in reference] == []
    assert "breaker" in (tmp_path / "searchindex.js").read_text("utf-8")
    assert "failures.html" in (tmp_path / "index.html").read_text("utf-8")
