"""Times the sides of a workload in turns, and writes the results into the docs."""

import atexit
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
ROUNDS = 7
_TURN = 0.04  # seconds; long enough for the previous side's threads to stop spinning
# With these, glibc keeps freed memory, so that a peer's time is not mostly page faults.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}

Step = Callable[[], Any]
Sides = tuple[Any, ...]  # the fields of a `Workload` that follow its name
Workloads = dict[str, Callable[[], Sides]]  # by name; each is built only when it is timed


@dataclass
class Settings:
    only: "re.Pattern[str] | str" = ""  # the names to time
    quick: bool = False
    publishes: bool = True
    matched: bool = False  # whether `only` has matched a name


settings = Settings()


def environment(*, tuned: bool) -> dict[str, str]:
    """The variables for a new process. One that measures memory must not be tuned."""
    others = {name: value for name, value in os.environ.items() if name not in _ALLOCATOR}
    return {**others, **_ALLOCATOR} if tuned else others


def choose_allocator(*, tuned: bool) -> None:
    """Start this process again if need be, since glibc reads its settings only once."""
    if (variables := environment(tuned=tuned)) != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def peak_memory() -> int:
    """Return this process's largest resident size. `getrusage` would count its parent's too."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def temporary_folder() -> str:
    """A folder that lasts until the process ends."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder.name


def wanted(name: str) -> bool:
    found = bool(re.search(settings.only, name))
    settings.matched |= found
    return found


@dataclass
class Workload:
    name: str
    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]]
    traffic: int = 0  # bytes that it has to read and write


@dataclass
class Result:
    name: str
    ours: float
    peers: dict[str, float]
    traffic: int

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours


def seconds(
    sides: Sequence[Callable[[], Any]],
    wait: Callable[[], Any] = lambda: None,
    rounds: int = ROUNDS,
    turn: float = _TURN,
    quick_rounds: int = 3,
) -> list[float]:
    """Each side's median time for one call. `wait` lets queued work finish."""
    turns: list[list[float]] = [[] for _ in sides]
    for round in range((quick_rounds if settings.quick else rounds) + 1):
        for side, medians in zip(sides, turns, strict=True):
            times: list[float] = []
            end = time.perf_counter() + turn
            while len(times) < 2 or time.perf_counter() < end + 12.5 * turn * (len(times) < 7):
                start = time.perf_counter()
                side()
                wait()
                times.append(time.perf_counter() - start)
            if round:  # the first one compiles
                medians.append(statistics.median_low(times))
    return [statistics.median(medians) for medians in turns]


def measure(
    workload: Workload, wait: Callable[[], Any] = lambda: None, rounds: int = ROUNDS
) -> Result:
    ours, *others = seconds([workload.ours, *workload.peers.values()], wait, rounds)
    peers = dict(zip(workload.peers, others, strict=True))
    return shown(Result(workload.name, ours, peers, workload.traffic))


def measure_all(workloads: Workloads, rounds: int = ROUNDS) -> list[Result]:
    results = []
    for name in filter(wanted, workloads):
        results.append(measure(Workload(name, *workloads[name]()), rounds=rounds))
        gc.collect()  # the tables, before the next ones are built
    return results


def shown(result: Result) -> Result:
    print(*row(result), sep=" | ", flush=True)
    return result


def ms(time: float) -> str:
    return f"{float(f'{time * 1e3:.3g}'):g}"


HEADER = ("Workload", "Ours, ms", "GB/s", "Peers, ms", "Ratio")


def row(result: Result) -> list[str]:
    peers = ", ".join(f"{name} {ms(time)}" for name, time in result.peers.items())
    speed = f"{result.traffic / result.ours / 1e9:.0f}" if result.traffic else ""
    return [result.name, ms(result.ours), speed, peers, f"**{result.ratio:.2f}**"]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table in Markdown, without the columns that are empty in every row."""
    rows = list(rows)
    kept = [k for k in range(len(header)) if not rows or any(cells[k] for cells in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells[k] for k in kept)} |" for cells in lines)


def rows_printed_by(command: Sequence[str], limit: float) -> tuple[list[list[str]], str]:
    """Return the rows that a process prints as JSON within `limit` seconds, and how it failed."""
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=max(limit, 0))
        output, failure = (
            done.stdout,
            f"failed with status {done.returncode}" * bool(done.returncode),
        )
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", "ran out of time"
    return [json.loads(line) for line in output.splitlines() if line.startswith(b'["')], failure


def publish(section: str, text: str, page: str = "benchmarks.md") -> None:
    """Replace the text between a section's two markers."""
    if not settings.publishes:
        return
    start, end, path = f"<!-- {section} -->", f"<!-- end {section} -->", DOCS / page
    before, _, after = re.split(f"{start}|{end}", path.read_text("utf-8"))
    path.write_text(f"{before}{start}\n{text}\n{end}{after}", "utf-8")
