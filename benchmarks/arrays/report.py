"""The summary of the rows, and the tables of the worst."""

import statistics
from collections.abc import Sequence

from harness import ms, table

from arrays.operands import LAYOUTS
from arrays.timing import Row

_HEADER = ("Case", "Layout", "Ours, ms", "Peer, ms", "Ratio", "Net", "Fastest peer", "Note")
_SUMMARY = ("Rows", "Count", "Geometric mean", "Median", "Net below 0.8", "Net below 0.5", "Failed")


def cells(row: Row) -> list[str]:
    memory = f"{row.our_bytes / 1e6:.0f} MB beside {row.their_bytes / 1e6:.0f} MB"
    times = [ms(row.ours), ms(row.theirs), f"{row.ratio:.2f}", f"**{row.net_ratio:.2f}**"]
    note = row.problem or memory * row.wastes_memory
    return [f"`{row.case.name}`", row.layout, *(times if row.peer else [""] * 4), row.peer, note]


def _summary(title: str, rows: Sequence[Row]) -> list[str]:
    timed = [row for row in rows if row.peer]
    ratios = [row.ratio for row in timed]
    means = (statistics.geometric_mean, statistics.median)
    counts = [sum(row.net_ratio < bound for row in timed) for bound in (0.8, 0.5)]
    counts.append(sum(bool(row.problem) for row in rows))
    return [
        title,
        str(len(rows)),
        *(f"{f(ratios):.2f}" if timed else "" for f in means),
        *map(str, counts),
    ]


def text(rows: Sequence[Row], worst: int = 15) -> str:
    groups = {
        "All": rows,
        "Core cases": [row for row in rows if row.layout in row.case.headline],
        "Gradients": [row for row in rows if row.case.name.startswith("d/d")],
        **{f"Layout: {name}": [row for row in rows if row.layout == name] for name in LAYOUTS},
    }
    slowest = sorted((row for row in rows if row.peer), key=lambda row: row.net_ratio)
    wasteful = sorted((row for row in rows if row.wastes_memory), key=lambda row: -row.our_bytes)
    lists = {
        "The slowest rows:": slowest[:worst],
        "Rows that failed:": [row for row in rows if row.problem],
        f"Of {len(wasteful)} rows with over twice the peer's memory, the largest:": wasteful[:5],
    }
    parts = [table(_SUMMARY, [_summary(*group) for group in groups.items() if group[1]])]
    for title, listed in lists.items():
        escaped = [[cell.replace("|", r"\|") for cell in cells(row)] for row in listed]
        parts += [title, table(_HEADER, escaped)] if listed else []
    return "\n\n".join(parts)
