"""Times every public function and method, and its gradient, beside SciPy, NumPy and PyTorch."""

from arrays import report, surface, timing
from arrays.cases import CASES


def measured() -> str:
    """Run the wanted rows, printing each, and return the summary."""
    if missing := surface.uncovered(CASES):
        raise SystemExit(f"benchmarks/arrays/cases has no case for {', '.join(missing)}")
    rows = []
    for row in timing.run_all(CASES):
        print(*report.cells(row), sep=" | ", flush=True)
        rows.append(row)
    return report.text(rows) if rows else ""
