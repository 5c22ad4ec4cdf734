"""Runs the benchmarks, and writes their tables and charts into docs/."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import (
    DOCS,
    HEADER,
    Result,
    choose_allocator,
    environment,
    measure_all,
    publish,
    row,
    seconds,
    settings,
    table,
    wanted,
)

if __name__ == "__main__":  # before the slow imports, since it may start the process again
    choose_allocator(tuned="--default-allocator" not in sys.argv)

import arrays
import costs
import dlrm
import dynamic
import fusion
import kernels
import language_models
import ml_dtypes
import models
import numpy as np
import retrieval
import serving
import third_party
import torch
import trainers
import training
import variations

import rowsparse as rs


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = rs.get_num_threads()
    for library in (rs, torch):
        library.set_num_threads(count)
    yield
    for library in (rs, torch):
        library.set_num_threads(before)


def machine() -> str:
    x, y = (torch.from_numpy(rs.zeros(2**27, stype="dense")).fill_(1) for _ in range(2))
    read, copy = seconds([x.sum, lambda: y.copy_(x)])
    described = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return (
        f"{described} ({torch.backends.cpu.get_cpu_capability()}), {rs.get_num_threads()} threads, "
        f"NumPy {np.__version__}, PyTorch {torch.__version__}. In the same run, PyTorch read "
        f"512 MB at {x.nbytes / read / 1e9:.0f} GB/s and copied it at "
        f"{2 * x.nbytes / copy / 1e9:.0f} GB/s, counting both directions."
    )


def report(section: str, results: list[Result]) -> None:
    if settings.publishes:  # `machine` takes a while
        publish(section, f"{machine()}\n\n{table(HEADER, map(row, results))}")


@contextmanager
def drawing(name: str, width: float, height: float) -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure.subplots()
    if settings.publishes:
        figure.savefig(DOCS / name, dpi=110)


def mxnet_seconds(python: str, results: list[Result]) -> list[str]:
    script, names = Path(__file__).with_name("mxnet_peer.py"), [r.name for r in results]
    answer = subprocess.check_output([python, script], input="\n".join(names), text=True)
    return answer.splitlines()


def chart(results: list[Result]) -> None:
    names = [r.name.replace("`", "") for r in results]
    with drawing("operators.png", 9, 0.36 * len(results) + 1) as axes:
        bars = axes.barh(names, [r.ratio - 1 for r in results], left=1, color="#7db7e0")
        axes.bar_label(bars, [f"{r.ratio:.1f}" for r in results], padding=3)
        axes.set(xscale="log", xlabel="fastest peer's time / rowsparse's time", xlim=(0.8, 40))
        axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
        axes.invert_yaxis()


def operators(options: argparse.Namespace) -> None:
    results = measure_all(kernels.workloads(kernels.ALL))
    if options.mxnet:
        for result, time in zip(results, mxnet_seconds(options.mxnet, results), strict=True):
            result.peers.update({"MXNet": float(time)} if time else {})
    report("operators", results)
    if settings.publishes:
        chart([r for r in results if not any(x.startswith("our") for x in r.peers)])


def public_names(options: argparse.Namespace) -> None:
    print(text := arrays.measured())
    if settings.publishes:
        publish("arrays", f"{machine()}\n\n{text}")


def variants(options: argparse.Namespace) -> None:
    def column(**changes: object) -> list[Result]:
        print(changes, flush=True)
        return measure_all(kernels.workloads(kernels.ANY_WIDTH, **changes))

    columns = {f"Width {width}": column(width=width) for width in (1, 8, 24, 40, 256)}
    columns |= {"float16": column(dtype="float16"), "bfloat16": column(dtype=ml_dtypes.bfloat16)}
    with threads(1):
        columns["1 thread"] = column()
    rows = [
        [results[0].name, *(f"{r.ratio:.2f}" for r in results)]
        for results in zip(*columns.values(), strict=True)
    ]
    publish("variants", table(["Workload", *columns], rows))


def other_costs(options: argparse.Namespace) -> None:
    text = table(["Cost", "Measured"], [cells for cost in costs.ALL for cells in cost()])
    print(text)
    publish("costs", text)


def ordinary_models(options: argparse.Namespace) -> None:
    results = measure_all(models.STEPS, rounds=21)
    with torch.no_grad():
        results += measure_all(models.INFERENCE, rounds=21)
    report("models", results)


def whole_dlrm(options: argparse.Namespace) -> None:
    report("dlrm", measure_all(dlrm.STEPS, rounds=21))


def steps(options: argparse.Namespace) -> None:
    results = measure_all(training.STEPS, rounds=35)
    report("steps", [*results, *training.replay(), *trainers.through_lightning()])


def varied_steps(options: argparse.Namespace) -> None:
    report("variations", measure_all(variations.STEPS))


def limits(options: argparse.Namespace) -> None:
    publish("limits", table(HEADER, map(row, measure_all(trainers.LIMITS))), "when-it-helps.md")


def third_party_models(options: argparse.Namespace) -> None:
    text = table(third_party.HEADER, third_party.rows())
    if settings.publishes:
        publish("third-party", f"{machine()}\n\n{text}", "when-it-helps.md")


def language_model_steps(options: argparse.Namespace) -> None:
    rows = language_models.rows(tuned=not options.default_allocator)
    print(text := table(language_models.HEADER, rows))
    if settings.publishes:
        publish("language-models", f"{machine()}\n\n{text}", "language-models.md")


def dynamic_tables(options: argparse.Namespace) -> None:
    parts = [table(HEADER, map(row, measure_all(dynamic.STEPS, rounds=21)))]
    if growth := list(dynamic.growth_rows()):
        parts.append(table(dynamic.GROWTH_HEADER, growth))
    if wanted("Memory under eviction"):
        parts.append(dynamic.in_a_new_process())
    print(*parts[1:], sep="\n")
    publish("dynamic", "\n\n".join(parts))


def fused_lookups(options: argparse.Namespace) -> None:
    publish("fusion", table(HEADER, map(row, measure_all(fusion.STEPS))))


def served_tables(options: argparse.Namespace) -> None:
    lookups = table(HEADER, map(row, measure_all(serving.LOOKUPS, rounds=21)))
    if rows := list(serving.version_rows()):
        print(versions := table(serving.VERSIONS_HEADER, rows))
        publish("serving", f"{versions}\n\n{lookups}")


def searches(options: argparse.Namespace) -> None:
    report("retrieval", list(retrieval.results()))


def heights(options: argparse.Namespace) -> None:
    def times(height: int) -> list[float]:  # one side at a time: the dense one alone needs 10 GB
        sides = [
            lambda: training.dense_adamw_step(height),
            lambda: training.adamw_step(height),
            lambda: training.adamw_step(height, lazy=True),
        ]
        return [1e3 * seconds([make()])[0] for make in sides]

    rows = [10**4, 10**5, 10**6, 10**7]
    measured = list(map(times, rows))
    print(measured)
    with drawing("heights.png", 7, 4) as axes:
        axes.loglog(
            rows, measured, "o-", label=["dense fused AdamW", "rowsparse", "rowsparse, lazy"]
        )
        axes.set(xlabel="rows in the table", ylabel="ms per step, with clipping")
        axes.legend()


def distributed(options: argparse.Namespace) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launcher += ["--local-addr=127.0.0.1", str(Path(__file__).with_name("two_ranks.py"))]
    rows = []
    for part, tuned in [("times", not options.default_allocator), ("memory", False)]:
        env = environment(tuned=tuned) | {"OMP_NUM_THREADS": "1"}
        rows += json.loads(subprocess.check_output([*launcher, part], env=env).splitlines()[-1])
    print(text := table(["What", "Measured"], rows))
    publish("distributed", text)


SECTIONS = {
    "distributed": distributed,
    "models": ordinary_models,
    "dlrm": whole_dlrm,
    "steps": steps,
    "variations": varied_steps,
    "limits": limits,
    "third-party": third_party_models,
    "language-models": language_model_steps,
    "dynamic": dynamic_tables,
    "fusion": fused_lookups,
    "serving": served_tables,
    "retrieval": searches,
    "heights": heights,
    "operators": operators,
    "arrays": public_names,
    "variants": variants,
    "costs": other_costs,
}
_WHOLE = {"distributed", "heights", "costs"}  # the sections that `--only` cannot divide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--mxnet", metavar="PYTHON", help="an interpreter that has MXNet 1.9.1")
    trial = parser.add_argument_group("options that print, and publish nothing")
    trial.add_argument("--only", metavar="REGEX", type=re.compile, help="time matching rows")
    trial.add_argument("--quick", action="store_true", help="take fewer rounds")
    trial.add_argument("--default-allocator", action="store_true", help="leave malloc untuned")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    if options.only and (whole := _WHOLE.intersection(options.sections)):
        parser.error(f"--only cannot divide the section {min(whole)!r}")
    settings.only, settings.quick = options.only or "", options.quick
    settings.publishes = not (options.only or options.quick or options.default_allocator)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch.optim's own code
    warnings.filterwarnings("ignore", "a step of .* is dense")
    names = options.sections or [x for x in SECTIONS if not (options.only and x in _WHOLE)]
    if len(names) == 1 or options.only:
        for name in names:
            SECTIONS[name](options)
        if options.only and not settings.matched:
            parser.error(f"no row matches {options.only.pattern!r}")
        return
    flags = [x for x in sys.argv[1:] if x not in SECTIONS]
    for name in names:  # apart, so that none inherits a warm heap
        subprocess.run([sys.executable, __file__, name, *flags], check=True)


if __name__ == "__main__":
    main()
