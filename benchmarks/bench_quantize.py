"""Models quantized from folder to folder. Needs 8 GB of free disk.

The peer is llmcompressor, in the environment that `make test-makers` builds. Without that
environment, only the bounds on memory and time are measured.
"""

import shutil
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.bench_adapters import COLD, CONVERT, OURS, layer_rows, save_folder
from benchmarks.bench_streaming import WIDTH, noise
from benchmarks.harness import Row, in_fresh_process
from tests.makers import llmcompressor_peer as peer
from tests.support import model_folder


def smollm(scratch: Path, rounds: int = 3) -> Iterator[Row]:
    source, ours, theirs = model_folder(peer.MODEL), scratch / "ours", scratch / "theirs"
    for scheme in "fp8", "int4":
        runs = []
        for _ in range(rounds):
            for folder in ours, theirs:
                shutil.rmtree(folder, ignore_errors=True)
            own = in_fresh_process(OURS, CONVERT, *peer.command(source, ours, scheme)[1:])
            runs.append((*own, *peer.model_free_ptq(source, theirs, scheme)))
        seconds, peak, peer_seconds, peer_peak = map(statistics.median, zip(*runs, strict=True))
        work, name = f"SmolLM2-135M to {scheme}", "llmcompressor"
        yield Row(work, seconds, name, peer_seconds, 5)
        yield Row(f"{work}, memory", peak, name, peer_peak, None, "MiB")
        error, peer_error = (peer.squared_error(source, folder) for folder in (ours, theirs))
        yield Row(f"{work}, error", error, name, peer_error, 1, "(sum of squares)")


def bounds(scratch: Path, schemes: Iterable[str] = ("fp8", "int4")) -> Iterator[Row]:
    """The sizes are of the bfloat16 source."""
    sizes, base, out = (0.5, 5), scratch / "base", scratch / "out"
    seconds: dict[str, list[float]] = {scheme: [] for scheme in schemes}
    for gigabytes in sizes:
        layers = layer_rows(gigabytes, 2 * WIDTH).items()
        weights = {f"{name}.weight": noise(rows, 0).astype("bfloat16") for name, rows in layers}
        save_folder(base, weights, "config.json", {})
        for scheme, times in seconds.items():
            taken, peak = in_fresh_process(OURS + COLD, CONVERT, base, out, "--quantize", scheme)
            shutil.rmtree(out)
            times.append(taken)
            work = f"{gigabytes} GB to {scheme}, 60% of it in one tensor"
            yield Row(work, peak, "the bound", 100, 1, "MiB")
        shutil.rmtree(base)
    for scheme, (small, large) in seconds.items():
        # Linear time gives a ratio of 1. The target allows for a disk whose speed varies.
        linear = small * sizes[1] / sizes[0]
        yield Row(f"{sizes[1]} GB to {scheme}", large, f"{sizes[0]} GB, scaled up", linear, 2 / 3)


def rows(scratch: Path) -> Iterator[Row]:
    if peer.PYTHON.exists():
        yield from smollm(scratch)
    else:
        print(f"llmcompressor is skipped: {peer.PYTHON} is missing.", file=sys.stderr)
    yield from bounds(scratch)
