"""The memory that a machine needs when its workers use the weights of a served channel.

Memory is the files in the mirror's folder in /dev/shm, including hidden ones, plus the growth of
each process's proportional set size (PSS) since just before the first version. Pages that a process
maps from /dev/shm are counted once, with the files. So is a pruned file that is still mapped.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa
from benchmarks.harness import Row
from float_array.cli.main import main

MIB, KEEP, VERSIONS = 256, 2, 6

_spawn = multiprocessing.get_context("spawn")


def mirror(url: str, folder: str, ready: Any) -> None:
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    fa.Channel(url).versions()  # imports the client before the baseline is measured
    ready.release()
    main(["mirror", url, folder, "--keep", str(KEEP)])


def worker(channel: str, ready: Any) -> None:
    """Hold the newest version and read all of its pages, as a server does between updates."""
    versions = fa.Channel(channel).follow()
    ready.release()
    for _, weights in versions:
        for values in weights.data().values():
            values[::1024].sum()
        ready.release()


def mib_in_use(pids: list[int], folder: str) -> tuple[float, float]:
    """Return the size of the files in `folder` or mapped from it, and the rest of the PSS."""
    files, kib = {}, 0
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(os.path.join(root, name))
                files[status.st_ino] = status.st_blocks * 512
    for pid in pids:
        is_counted = True
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            first, *rest = line.split()
            if not first.endswith(":"):
                if not (is_counted := folder not in line):
                    start, stop = (int(end, 16) for end in first.split("-"))
                    files.setdefault(int(rest[3]), stop - start)
            elif first == "Pss:" and is_counted:
                kib += int(rest[0])
    return sum(files.values()) / 2**20, kib / 1024


def peak_mib(run: Path, workers: int, through_mirror: bool) -> tuple[float, float]:
    """Publish deltas of 1% of the values. Return the followers' peak in total, and in files."""
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.integers(1 << 16, size=MIB << 13, dtype=np.uint16) for i in range(64)}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        fa.Channel(run, deltas=True) as channel,
        channel.serve() as server,
    ):
        ready, source = _spawn.Semaphore(0), folder if through_mirror else server.url
        processes = [_spawn.Process(target=worker, args=(source, ready)) for _ in range(workers)]
        if through_mirror:
            processes.append(_spawn.Process(target=mirror, args=(server.url, folder, ready)))
        done, samples = threading.Event(), list[tuple[float, float]]()

        def sample() -> None:
            while not done.is_set():
                samples.append(mib_in_use([x.pid for x in processes], folder))
                time.sleep(0.01)

        def wait_for(count: int) -> None:
            assert all(ready.acquire(timeout=120) for _ in range(count)), "a process has failed"

        sampler = threading.Thread(target=sample)
        try:
            for process in processes:
                process.start()
            wait_for(len(processes))
            _, baseline = mib_in_use([x.pid for x in processes], folder)
            sampler.start()
            for step in range(VERSIONS):
                for values in weights.values():
                    values[step::100] += 1
                channel.publish(weights).result()
                wait_for(workers)
        finally:
            done.set()
            sampler.join() if sampler.ident else None
            for process in processes:
                process.kill()
                process.join()
    return max(map(sum, samples)) - baseline, max(files for files, _ in samples)


def rows(scratch: Path) -> Iterator[Row]:
    bound = f"{KEEP} versions kept and one more", (KEEP + 1) * MIB
    for workers in (1, 4):
        peak, files = peak_mib(scratch / str(workers), workers, through_mirror=True)
        work = f"peak memory of `mirror` and {workers} of its workers, {MIB} MiB of weights"
        yield Row(work, peak, *bound, 1, "MiB")
    yield Row("of that, the files in /dev/shm", files, *bound, None, "MiB")
    direct, _ = peak_mib(scratch / "direct", 4, through_mirror=False)
    yield Row(
        "`mirror` and 4 workers", peak, "4 workers that follow the server", direct, None, "MiB"
    )
