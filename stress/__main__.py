"""Run the fault suites named on the command line, or all, in full. The same seed repeats a run."""

import argparse
import importlib
import time

SUITES = (
    "kills",
    "store_kills",
    "pauses",
    "channels",
    "network",
    "interrupts",
    "graphs",
    "parsers",
    "kernels",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(SUITES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="in place of each suite's full count")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}")
    for name in options.suites or SUITES:
        suite, start = importlib.import_module(f"stress.{name}"), time.monotonic()
        summary = suite.run(options.count or suite.FULL_COUNT, options.seed)
        print(f"{name}: {summary} ({time.monotonic() - start:.0f} s)", flush=True)
