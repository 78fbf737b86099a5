"""Draw a run of `compare`: each client's CPU over llmclient's, on the main workloads.

    python -m benchmarks.compare --only main --json FILE.json
    python -m benchmarks.chart FILE.json OUT.svg [--format anthropic]

Bars are the best rounds, in one wire format. Each workload has a scale of its own, from zero. The picture
brings its own white ground, so that it reads the same on a dark page. matplotlib draws it, in an environment
of its own under `.cache/benchmarks/`.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from .clients import OURS
from .environments import ROOT, provide
from .workloads import MAIN

_TITLES = {
    "short": "Short call",
    "history": "201-turn history",
    "burst": "Token burst",
    "paced": "50 paced streams",
    "concurrent": "256 calls at once",
    "chat": "Chat turn, TLS",
}
_INK, _FAINT, _OURS, _ALSO_OURS, _PEER = "#1f2328", "#59636e", "#0969da", "#9cc3f0", "#a8b1bb"

Figures = dict[str, dict[str, dict[str, Any]]]  # By workload, then by client.


def read(file: Path, wire: str) -> tuple[Figures, str]:
    run = json.loads(file.read_bytes())
    results = [row for row in run["results"] if row["format"] == wire]
    figures = {name: {row["client"]: row for row in results if row["workload"] == name} for name in MAIN}
    if missing := [name for name in MAIN if not figures[name].get(OURS, {}).get("best")]:
        raise ValueError(f"it has no figure for {OURS} in the {wire} format on: {', '.join(missing)}")
    server = f"a loopback server{' with TLS' if run.get('tls') else ''}"
    return figures, f"The {wire} format, against {server}; best of {run['rounds']}. {run['machine']}."


def _gap(result: dict[str, Any]) -> str:
    return "not measurable" if result.get("not_measurable") else "failed" if result.get("error") else "n/a"


def draw(figures: Figures, method: str, out: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, which keeps the file small, and ids do not change from run to run.
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 10, "text.color": _INK}
    )
    matplotlib.rcParams["font.sans-serif"] = ["Helvetica", "Arial", "DejaVu Sans"]
    ratios = {
        name: {client: row["best"] / rows[OURS]["best"] for client, row in rows.items() if row["best"]}
        for name, rows in figures.items()
    }
    clients = sorted(
        {client for rows in figures.values() for client in rows},
        key=lambda client: (client != OURS, ratios[MAIN[0]].get(client, math.inf), client),
    )
    colours = [_OURS if name == OURS else _ALSO_OURS if name.startswith(OURS) else _PEER for name in clients]
    figure = Figure(figsize=(11, 1.5 + 0.28 * len(clients)), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(h_pad=0.09, w_pad=0.09)
    panels = figure.subplots(1, len(MAIN), sharey=True)
    for panel, (name, row) in zip(panels, ratios.items(), strict=True):
        bars = panel.barh(clients, [row.get(client, 0) for client in clients], color=colours, height=0.68)
        labels = [
            f"{row[each]:.{1 if row[each] < 9.95 else 0}f}x"
            if each in row
            else _gap(figures[name].get(each, {}))
            for each in clients
        ]
        panel.bar_label(bars, labels, padding=3, fontsize=9)
        ours = figures[name][OURS]
        unit = ours["unit"].removeprefix("us/")
        panel.set_title(_TITLES[name], loc="left", fontsize=10, fontweight="bold")
        panel.set_xlabel(
            f"1x = {ours['best']:,.{1 if ours['best'] < 10 else 0}f} µs a {unit}",
            loc="left",
            fontsize=9,
            color=_FAINT,
        )
        panel.set(xlim=(0, max(row.values()) * 1.3), xticks=[])
        panel.tick_params(left=False, labelcolor=_INK)
        panel.spines[:].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(
        f"Client CPU relative to {OURS} (less is better)", x=0.01, ha="left", fontsize=13, fontweight="bold"
    )
    figure.supxlabel(method, x=0.01, ha="left", fontsize=8.5, color=_FAINT)
    figure.savefig(out, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.chart",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("run", type=lambda name: Path(name).resolve(), metavar="FILE.json")
    parser.add_argument("out", type=lambda name: Path(name).resolve(), metavar="OUT.svg")
    parser.add_argument("--format", default="openai", help="default openai")
    parser.add_argument("--here", action="store_true", help="use this Python's own matplotlib")
    options = parser.parse_args()
    try:
        figures, method = read(options.run, options.format)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.run} is not a run to draw: {error}")
    if options.here:
        draw(figures, method, options.out)
        return 0
    command = [
        provide("chart", "matplotlib>=3.9"),
        "-m",
        "benchmarks.chart",
        "--here",
        "--format",
        options.format,
    ]
    return subprocess.run([*command, options.run, options.out], cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
