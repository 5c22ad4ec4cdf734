"""The `rowsparse` command, which is also run as `python -m rowsparse`."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from rowsparse.io.summary import summarize

_COLUMNS = "name", "shape", "dtype", "stype", "keys", "bytes"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser("rowsparse", description="Works with rowsparse's files.")
    inspect = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "inspect",
        help="list what a checkpoint, a published folder or a file of arrays holds",
        description="List what is stored at PATH. Damage gives exit status 1, and names the file.",
    )
    inspect.add_argument(
        "path", metavar="PATH", help="a checkpoint, a published folder, or a file for rs.load"
    )
    inspect.add_argument("--json", action="store_true", help="print JSON, for programs")
    inspect.add_argument("--verify", action="store_true", help="read and check everything")
    options = parser.parse_args(arguments)
    hidden = None if options.verify else True  # With None, the bar shows only on a terminal.
    try:
        with tqdm(unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
            summaries = summarize(options.path, bar if options.verify else None)
    except (ValueError, OSError) as error:
        print(f"rowsparse: {error}", file=sys.stderr)
        return 1
    print(json.dumps(summaries, indent=1) if options.json else "\n\n".join(map(_text, summaries)))
    return 0


def _text(summary: dict[str, Any]) -> str:
    """Return a heading and a table of arrays for one result of `summarize`."""
    facts = [f"{name} {summary[name]}" for name in ("format", "version") if name in summary]
    facts += [f"{summary['bytes']:,} bytes"]
    facts += ["verified"] * summary["verified"] + ["no checksums"] * (not summary["checksums"])
    columns = [name for name in _COLUMNS if any(name in x for x in summary["arrays"])]
    rows = [columns, *([_cell(x.get(name, "")) for name in columns] for x in summary["arrays"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([f"{summary['kind']}: {', '.join(facts)}", *lines]).rstrip()


def _cell(x: object) -> str:
    if isinstance(x, tuple):
        return " x ".join(f"{n:,}" for n in x) or "scalar"
    if isinstance(x, int):
        return f"{x:,}"
    return str(x) if str(x).isprintable() else repr(x)  # A name must not control the terminal.


if __name__ == "__main__":
    sys.exit(main())
