"""A checkpoint to a GPU and back, against safetensors. Needs 9 GB of disk."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import float_array as fa
from benchmarks.harness import Row, race


def synchronized(work: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: (work(), torch.cuda.synchronize())


def rows(scratch: Path, layers: int = 32, width: int = 2240) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("There is no GPU, so these rows are left out.", file=sys.stderr)
        return
    shapes = {"norm": (width,), "post_norm": (width,)}
    shapes |= dict.fromkeys(("q", "k", "v", "o"), (width, width))
    shapes |= dict.fromkeys(("gate", "up", "down"), (3 * width, width))
    state = {
        f"layers.{layer}.{name}": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for layer in range(layers)
        for name, shape in shapes.items()
    }
    size = f"{sum(tensor.nbytes for tensor in state.values()) / 1e9:.1f} GB"
    path = scratch / "large.safetensors"

    pauses = []

    def save_in_the_background() -> None:
        start = time.perf_counter()
        saved = fa.save_async(state, path)
        torch.cuda.current_stream().synchronize()  # the next step queues behind the snapshot
        pauses.append(time.perf_counter() - start)
        saved.result()

    ours, peer = race(save_in_the_background, lambda: save_file(state, path), rounds=3)
    pause = statistics.median(pauses[1:])
    yield Row(f"training pause of save_async, {size} on the GPU", pause, "save_file", peer, 100)
    yield Row("the same save, start to finish, with fsync", ours, "save_file, without", peer, 1.5)

    state.clear()
    ours, peer = race(
        synchronized(lambda: fa.to_torch(fa.load(path), device="cuda")),
        synchronized(lambda: load_file(path, device="cuda")),
        rounds=5,
    )
    yield Row(f"{size} checkpoint to the GPU, warm cache", ours, "load_file", peer, 5)
