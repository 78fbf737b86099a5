"""The shell examples of the batch command's page run."""

import json
import subprocess
import sys
from pathlib import Path

from tests.cli.helpers import ROOT
from tests.cli.test_batch_files import table
from tests.cli.test_pages import examples
from tests.support.batches import Vendor


def test_the_examples(server):
    server.script(vendor := Vendor(lambda item: '{"stars": 3}' if "Rate" in item.text else "Because."))
    blocks = examples(ROOT / "docs/batch-command.md", "sh")
    # The page's commands would wait 30 s for their first look at the vendor's job.
    script = "\n".join(["set -eo pipefail", *blocks]).replace("--vendor-batch", "--vendor-batch --poll 0.01")
    command = [sys.executable, "-m", "tests.cli.forking", str(server.port), script]
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "To send\t2" in result.stdout and len(vendor.jobs) == 1
    lines = Path("results.jsonl").read_text().splitlines()
    assert [json.loads(line)["content"] for line in lines] == ["Because."] * 3
    assert [(row["id"], row["output.stars"]) for row in table("rated.csv")] == [("007", "3"), ("008", "3")]
