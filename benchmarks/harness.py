"""Timing, and the rows that the suites report."""

import gc
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    """One measurement. `ratio` is the peer's figure over ours, so more is better."""

    work: str
    ours: float
    peer_name: str
    peer: float
    target: float | None = None  # the least ratio that meets it
    unit: str = "s"  # or "MiB"

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


def race(*runners: Callable[[], object], rounds: int = 7, calls: int = 1) -> list[float]:
    """Each runner's median seconds a call. They take turns, after one round of warming up.

    A result is freed after the clock stops, except between the calls of one round.
    """
    times: list[list[float]] = [[] for _ in runners]
    for _ in range(rounds + 1):
        for runner, taken in zip(runners, times, strict=True):
            gc.collect()
            start = time.perf_counter()
            for _ in range(calls):
                result = runner()
            taken.append((time.perf_counter() - start) / calls)
            del result
    return [statistics.median(taken[1:]) for taken in times]


def in_fresh_process(setup: str, work: str, *args: object) -> tuple[float, float]:
    """The seconds that `work` takes, and the process's peak resident MiB, mapped pages included."""
    code = "\n".join(
        [
            "import sys, time",
            textwrap.dedent(setup),
            "_start = time.perf_counter()",
            textwrap.dedent(work),
            "print(time.perf_counter() - _start)",
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])",
        ]
    )
    command = [sys.executable, "-c", code, *map(str, args)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    seconds, kib = output.split()[-2:]
    return float(seconds), int(kib) / 1024


def checkpoint(repo: str) -> Path:
    """A real model's safetensors file."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, "model.safetensors"))
