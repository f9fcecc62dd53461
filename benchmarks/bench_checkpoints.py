"""Loading and saving gpt2 (523 MiB of float32), with a warm page cache."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch

import float_array as fa
from benchmarks.harness import Row, checkpoint, race


def touch(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Read one byte of every page."""
    for values in arrays.values():
        values.reshape(-1).view(np.uint8)[::4096].max()
    return arrays


def plain_write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def rows(scratch: Path) -> Iterator[Row]:
    gpt2, aligned = checkpoint("openai-community/gpt2"), scratch / "aligned.safetensors"
    fa.save(fa.load(gpt2), aligned)  # the published file is misaligned

    def by_torch(**options: str) -> object:
        tensors = safetensors.torch.load_file(aligned, **options)
        return touch({name: tensor.numpy() for name, tensor in tensors.items()})

    ours, torch, torch_pread, numpy, numpy_pread = race(
        lambda: touch(fa.load(aligned).data()),
        by_torch,
        lambda: by_torch(backend="pread"),
        lambda: touch(safetensors.numpy.load_file(aligned)),
        lambda: touch(safetensors.numpy.load_file(aligned, backend="pread")),
    )
    work = "open an aligned file, touch every page"
    yield Row(work, ours, "`safetensors.torch`", torch, 1)
    yield Row(work, ours, "`safetensors.torch`, pread", torch_pread)
    yield Row(work, ours, "`safetensors.numpy`", numpy, 20)
    yield Row(work, ours, "`safetensors.numpy`, pread", numpy_pread)

    weights, content = fa.load(gpt2).materialize().wait(), aligned.read_bytes()
    ours, plain = race(
        lambda: fa.save(weights, scratch / "ours.safetensors"),
        lambda: plain_write(scratch / "plain", content),
        rounds=5,
    )
    yield Row("save", ours, "plain write and fsync", plain, 1 / 1.15)
