"""The figures as Markdown tables and as JSON."""

import json
import os
import platform

from .clients import OURS
from .environments import installed_packages
from .rounds import COLD, Cell, fastest_peer
from .workloads import SYNC, WORKLOADS

COLD_START_TARGET = 2  # the official SDK's time over llmclient's
MEMORY_TARGET_MB = 45


def as_markdown(cells: list[Cell], rounds: int, tls: bool) -> str:
    method = f"Best of {rounds}{', over TLS' if tls else ''}; {machine()}."
    lines = [f"{method} The ratio is the fastest peer's figure over llmclient's."]
    for wire in dict.fromkeys(cell.wire for cell in cells):
        for blocking in (False, True):  # Not every client has both kinds of call.
            if own := [cell for cell in cells if cell.wire == wire and (cell.workload in SYNC) == blocking]:
                lines += ["", *_table(wire, own, rounds)]
    lines += ["", *_leads(cells)]
    notes = []
    if any(_cut_short(cell, rounds) for cell in cells):
        notes.append("- † Fewer rounds: slow, and far behind the fastest peer.")
    notes += dict.fromkeys(
        f"- {cell.client.name} has no async interface, so its figures are all for blocking calls in threads."
        for cell in cells
        if cell.client.only_blocks
    )
    notes += dict.fromkeys(
        f"- {cell.client.name} is not measurable over TLS: {' '.join(cell.not_measurable.split())}"
        for cell in cells
        if cell.not_measurable
    )
    notes += dict.fromkeys(
        f"- {cell.client.name} failed: {' '.join(cell.error.split())}" for cell in cells if cell.error
    )
    return "\n".join([*lines, "", *notes] if notes else lines)


def as_json(cells: list[Cell], rounds: int, tls: bool) -> str:
    results = [
        {
            "workload": cell.workload,
            "format": cell.wire,
            "client": cell.client.name,
            "unit": "ms" if cell.workload == COLD else f"us/{WORKLOADS[cell.workload].unit}",
            "best": cell.best,
            "rounds": cell.figures,
            "peak_mb": min(cell.peaks_mb, default=None),
            "partial_values": cell.partial_values,
            "kb_sent": cell.kb_sent,
            "tls": cell.tls,
            "unsupported": cell.unsupported,
            "not_measurable": cell.not_measurable,
            "error": cell.error,
        }
        for cell in cells
    ]
    clients = {cell.client.name: cell.client for cell in cells}
    packages = {name: installed_packages(client) for name, client in clients.items()}
    document = {"machine": machine(), "rounds": rounds, "tls": tls, "results": results, "packages": packages}
    return json.dumps(document, indent=2) + "\n"


def machine() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"Python {platform.python_version()} on {system}, {os.cpu_count()} cores"


def _table(wire: str, cells: list[Cell], rounds: int) -> list[str]:
    rows = [[f"{wire} format", *dict.fromkeys(cell.client.name for cell in cells), "Ratio", "Target"]]
    for name in dict.fromkeys(cell.workload for cell in cells):
        row = [cell for cell in cells if cell.workload == name]
        rows += _cold_rows(row, rounds) if name == COLD else [_cpu_row(row, rounds)]
        if any(cell.partial_values for cell in row):
            counts = [f"{cell.partial_values:,}" if cell.partial_values else "" for cell in row]
            rows.append(["Partial values given", *counts, "", ""])
        if name != COLD and WORKLOADS[name].steps > 1:
            rows += _size_rows(row)
    return aligned(rows)


def _leads(cells: list[Cell]) -> list[str]:
    """A lead says nothing of a peer that gave no figure, so each row names those."""
    rows = [["Leads", "Format", "Best peer", "Lead", "Official SDK", "Lead", "No figure"]]
    for name, wire in dict.fromkeys((cell.workload, cell.wire) for cell in cells):
        row = [cell for cell in cells if (cell.workload, cell.wire) == (name, wire)]
        columns = ["Cold start" if name == COLD else WORKLOADS[name].title, wire]
        for peer in fastest_peer(row), _fastest_sdk(row):
            lead = _lead(peer, row)
            columns += [peer.client.name if peer else "", f"{lead:.2f}x" if lead else ""]
        missing = [f"{cell.client.name} ({_gap(cell)})" for cell in row if cell.error or cell.not_measurable]
        rows.append([*columns, ", ".join(missing)])
    return aligned(rows)


def _fastest_sdk(row: list[Cell]) -> Cell | None:
    return fastest_peer([cell for cell in row if cell.is_official])


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a Markdown table, whose first row is its head."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])], *rows[1:]]
    return [
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |" for row in rows
    ]


def _cpu_row(row: list[Cell], rounds: int) -> list[str]:
    workload = WORKLOADS[row[0].workload]
    return [
        f"{workload.title}, µs/{workload.unit}",
        *(_figure(cell, rounds) for cell in row),
        *_ratio(fastest_peer(row), row, workload.target),
    ]


def _size_rows(row: list[Cell]) -> list[list[str]]:
    """If a cost grows no faster than the bytes sent, a longer loop's figure for each kB is no higher."""
    columns = [
        (f"{cell.kb_sent:,.1f}", f"{cell.best / cell.kb_sent:,.1f}")
        if cell.best and cell.kb_sent
        else ("", "")
        for cell in row
    ]
    sent, costs = zip(*columns, strict=True)
    return [["kB sent", *sent, "", ""], ["µs/kB", *costs, "", ""]]


def _cold_rows(row: list[Cell], rounds: int) -> list[list[str]]:
    peaks = {cell.client.name: min(cell.peaks_mb) for cell in row if cell.best}
    verdict = _verdict(peaks[OURS] < MEMORY_TARGET_MB) if OURS in peaks else ""
    return [
        [
            "Cold start, ms (ratio: official SDK)",
            *(_figure(cell, rounds) for cell in row),
            *_ratio(_fastest_sdk(row), row, COLD_START_TARGET),
        ],
        [
            "Cold start, peak MB",
            *(f"{peaks[cell.client.name]:.1f}" if cell.best else _gap(cell) for cell in row),
            "",
            f"<{MEMORY_TARGET_MB}{verdict}",
        ],
    ]


def _gap(cell: Cell) -> str:
    """What stands in place of a figure."""
    if cell.unsupported:
        return "n/a"
    if cell.not_measurable:
        return "not measurable"
    return "wrong" if (cell.error or "").startswith("wrong answer") else "failed"


def _figure(cell: Cell, rounds: int) -> str:
    if cell.best is None:
        return _gap(cell)
    number = f"{cell.best:.1f}" if cell.best < 100 else f"{cell.best:,.0f}"
    return number + ("†" if _cut_short(cell, rounds) else "")


def _cut_short(cell: Cell, rounds: int) -> bool:
    return cell.best is not None and len(cell.figures) < rounds


def _lead(peer: Cell | None, row: list[Cell]) -> float | None:
    ours = next((cell.best for cell in row if cell.client.name == OURS), None)
    return peer.best / ours if peer and peer.best and ours else None


def _ratio(peer: Cell | None, row: list[Cell], target: float) -> list[str]:
    if not (lead := _lead(peer, row)):
        return ["", f"{target:g}x"]
    return [f"{lead:.2f}x", f"{target:g}x{_verdict(lead >= target)}"]


def _verdict(met: bool) -> str:
    return " met" if met else " missed"
