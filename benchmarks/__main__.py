"""Run the suites named on the command line, or all, and print a Markdown table for each.

A suite is a module `bench_NAME` whose `rows(scratch)` yields Rows. Each runs in its own process,
so that none inherits another's threads or memory.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row


def figure(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:.0f} {unit}"
    for scale, name in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if value >= scale:
            return f"{value / scale:.3g} {name}"
    return f"{value * 1e9:.0f} ns"


def line(row: Row) -> str:
    verdict = ""
    if row.target is not None:
        verdict = f"{row.target:.3g}x, {'met' if row.ratio >= row.target else 'missed'}"
    ours, peer = figure(row.ours, row.unit), figure(row.peer, row.unit)
    return f"| {row.work} | {ours} | {row.peer_name} | {peer} | {row.ratio:.3g}x | {verdict} |"


def run(name: str) -> None:
    print(f"\n## {name}\n\n| Work | Ours | Peer | Theirs | Ratio | Target |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory(prefix="float-array-bench-") as scratch:
        for row in importlib.import_module(f"benchmarks.bench_{name}").rows(Path(scratch)):
            print(line(row), flush=True)


if __name__ == "__main__":
    suites = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    names = sys.argv[1:] or suites
    if unknown := set(names) - set(suites):
        sys.exit(f"No suite is called {', '.join(unknown)}. There are: {', '.join(suites)}.")
    if len(names) == 1:
        run(names[0])
    else:
        sys.exit(max([subprocess.call([sys.executable, "-m", "benchmarks", n]) for n in names]))
