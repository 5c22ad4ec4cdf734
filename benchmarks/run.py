"""Runs the benchmarks, and writes their tables and charts into docs/."""

import argparse
import os
import platform
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import costs
import dynamic
import fusion
import kernels
import ml_dtypes
import models
import numpy as np
import serving
import third_party
import torch
import trainers
import training
from harness import DOCS, HEADER, Result, measure, publish, row, seconds, table
from matplotlib.figure import Figure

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


def mxnet_seconds(python: str, results: list[Result]) -> list[str]:
    script, names = Path(__file__).with_name("mxnet_peer.py"), [r.name for r in results]
    answer = subprocess.check_output([python, script], input="\n".join(names), text=True)
    return answer.splitlines()


def chart(results: list[Result]) -> None:
    figure = Figure(figsize=(9, 0.36 * len(results) + 1), layout="constrained")
    axes, names = figure.subplots(), [r.name.replace("`", "") for r in results]
    bars = axes.barh(names, [r.ratio - 1 for r in results], left=1, color="#7db7e0")
    axes.bar_label(bars, [f"{r.ratio:.1f}" for r in results], padding=3)
    axes.set(xscale="log", xlabel="fastest peer's time / rowsparse's time", xlim=(0.8, 40))
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.invert_yaxis()
    figure.savefig(DOCS / "operators.png", dpi=110)


def operators(options: argparse.Namespace) -> None:
    results = [measure(w) for family in kernels.ALL for w in family(kernels.Inputs())]
    if options.mxnet:
        for result, time in zip(results, mxnet_seconds(options.mxnet, results), strict=True):
            result.peers.update({"MXNet": float(time)} if time else {})
    publish("operators", f"{machine()}\n\n{table(HEADER, map(row, results))}")
    chart([r for r in results if not any(x.startswith("our") for x in r.peers)])


def variants(options: argparse.Namespace) -> None:
    def column(**changes: object) -> list[Result]:
        print(changes, flush=True)
        return [measure(w) for f in kernels.ANY_WIDTH for w in f(kernels.Inputs(**changes))]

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
    rows = [row(measure(w, rounds=21)) for family in models.ALL for w in family()]
    publish("models", f"{machine()}\n\n{table(HEADER, rows)}")


def steps(options: argparse.Namespace) -> None:
    results = [measure(w, rounds=35) for w in training.steps()]
    results += [*map(measure, training.whole_reads()), *training.replay()]
    results += [trainers.through_lightning(), *map(measure, trainers.compiled())]
    publish("steps", f"{machine()}\n\n{table(HEADER, map(row, results))}")


def limits(options: argparse.Namespace) -> None:
    rows = [row(measure(w)) for w in trainers.limits()]
    publish("limits", table(HEADER, rows), "when-it-helps.md")


def third_party_models(options: argparse.Namespace) -> None:
    text = table(third_party.HEADER, third_party.rows())
    publish("third-party", f"{machine()}\n\n{text}", "when-it-helps.md")


def dynamic_tables(options: argparse.Namespace) -> None:
    growth = table(dynamic.GROWTH_HEADER, dynamic.growth_rows())
    rows = [row(measure(w, rounds=21)) for w in dynamic.steps()]
    publish("dynamic", f"{table(HEADER, rows)}\n\n{growth}\n\n{dynamic.in_a_new_process()}")


def fused_lookups(options: argparse.Namespace) -> None:
    publish("fusion", table(HEADER, [row(measure(w)) for w in fusion.workloads()]))


def served_tables(options: argparse.Namespace) -> None:
    rows = [row(measure(w, rounds=21)) for w in serving.lookups()]
    print(versions := table(serving.VERSIONS_HEADER, serving.version_rows()))
    publish("serving", f"{versions}\n\n{table(HEADER, rows)}")


def heights(options: argparse.Namespace) -> None:
    def times(height: int) -> list[float]:  # one side at a time: the dense one alone needs 10 GB
        sides = [
            lambda: training.dense_adamw_step(height),
            lambda: training.adamw_step(height),
            lambda: training.adamw_step(height, lazy=True),
        ]
        return [1e3 * seconds([make()])[0] for make in sides]

    rows = [10**4, 10**5, 10**6, 10**7]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, measured = figure.subplots(), list(map(times, rows))
    print(measured)
    axes.loglog(rows, measured, "o-", label=["dense fused AdamW", "rowsparse", "rowsparse, lazy"])
    axes.set(xlabel="rows in the table", ylabel="ms per step, with clipping")
    axes.legend()
    figure.savefig(DOCS / "heights.png", dpi=110)


def distributed(options: argparse.Namespace) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script, env = Path(__file__).with_name("two_ranks.py"), {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([*launcher, "--local-addr=127.0.0.1", script], env=env, check=True)


SECTIONS = {
    "distributed": distributed,
    "models": ordinary_models,
    "steps": steps,
    "limits": limits,
    "third-party": third_party_models,
    "dynamic": dynamic_tables,
    "fusion": fused_lookups,
    "serving": served_tables,
    "heights": heights,
    "operators": operators,
    "variants": variants,
    "costs": other_costs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--mxnet", metavar="PYTHON", help="an interpreter that has MXNet 1.9.1")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch.optim's own code
    warnings.filterwarnings("ignore", "a step of .* is dense")
    if len(options.sections) == 1:
        return SECTIONS[options.sections[0]](options)
    for name in options.sections or SECTIONS:  # apart, so that none inherits a warm heap
        peer = ["--mxnet", options.mxnet] if options.mxnet else []
        subprocess.run([sys.executable, __file__, name, *peer], check=True)


if __name__ == "__main__":
    main()
