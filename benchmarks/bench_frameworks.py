"""Hand-offs to and from torch, against safetensors' own. The GPU rows need 9 GB of disk."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import float_array as fa
from benchmarks.harness import Row, checkpoint, race


def rows(scratch: Path) -> Iterator[Row]:
    yield from cpu_rows(scratch)
    if torch.cuda.is_available():
        yield from gpu_rows(scratch)
    else:
        print("There is no GPU, so its rows are left out.", file=sys.stderr)


def cpu_rows(scratch: Path) -> Iterator[Row]:
    path, tiny = checkpoint("HuggingFaceTB/SmolLM2-135M"), scratch / "tiny.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tiny_state = {name: x[(slice(8),) * x.ndim].clone() for name, x in state.items()}
    fa.save(tiny_state, tiny)
    wrap, wrap_tiny, export, export_tiny, peer = race(
        lambda: fa.WeightMap(state),
        lambda: fa.WeightMap(tiny_state),
        lambda: fa.to_torch(fa.load(path)),
        lambda: fa.to_torch(fa.load(tiny)),
        lambda: load_file(path),
        rounds=25,
    )
    same = "the same, with at most 64 values a tensor"
    yield Row("wrap SmolLM2's state_dict", wrap, "load_file", peer, 0.5)
    yield Row("wrap SmolLM2's state_dict", wrap, same, wrap_tiny)
    yield Row("load SmolLM2 and export it to torch", export, "load_file", peer, 0.5)
    yield Row("load SmolLM2 and export it to torch", export, same, export_tiny)

    ours, peer = race(
        lambda: fa.to_torch(fa.load(path), out=state),
        lambda: [state[name].copy_(tensor) for name, tensor in load_file(path).items()],
    )
    yield Row("load SmolLM2 into existing tensors", ours, "load_file, copy_", peer)

    gpt2 = checkpoint("openai-community/gpt2")
    ours, peer = race(
        lambda: fa.to_torch(fa.load(gpt2)),
        lambda: {name: tensor.clone() for name, tensor in load_file(gpt2).items()},
        rounds=3,
    )
    yield Row("load the misaligned gpt2 as aligned tensors", ours, "load_file, clone", peer)


def synchronized(work: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: (work(), torch.cuda.synchronize())


def gpu_rows(scratch: Path, layers: int = 32, width: int = 2240) -> Iterator[Row]:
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
