"""256 MiB to and from a worker process.

The weights are gpt2's first layers, up to that size. Every pool is a `ProcessPoolExecutor` of one
spawned worker; with `torch.multiprocessing` imported, it passes tensors through shared memory.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.multiprocessing

import float_array as fa
from benchmarks.harness import Row, checkpoint, race

NBYTES = 256 << 20
SPEC = fa.Spec(NBYTES // 4)


@cache
def computed() -> np.ndarray:
    """Made once in each worker, so that only the transfer is timed."""
    return np.ones(SPEC.shape, np.float32)


def computed_tensor() -> torch.Tensor:
    return torch.from_numpy(computed())


def touch(arrays: Mapping[str, Any]) -> None:
    for values in arrays.values():
        np.asarray(values).reshape(-1)[::1024].max()


def first_layers() -> fa.WeightMap:
    weights, left = fa.WeightMap(), NBYTES
    for name, array in fa.load(checkpoint("openai-community/gpt2")).items():
        if array.nbytes <= left:
            weights[name], left = array, left - array.nbytes
    return weights.materialize().wait()


def rows(scratch: Path) -> Iterator[Row]:
    context = torch.multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context) as our_pool,
        ProcessPoolExecutor(1, context) as stock_pool,
        ProcessPoolExecutor(1, context) as torch_pool,
    ):

        def read(values: Any) -> Any:
            touch({"": values})
            return values

        ours, stock, shared = race(
            lambda: read(fa.submit(computed, returns=SPEC, executor=our_pool).data()),
            lambda: read(stock_pool.submit(computed).result()),
            lambda: read(torch_pool.submit(computed_tensor).result()),
        )
        work = "256 MiB result from a process, every page touched"
        yield Row(work, ours, "stock pool", stock, 5)
        yield Row(work, ours, "torch.multiprocessing", shared, 1.2)

        many = first_layers()
        one = fa.WeightMap({"all": fa.FloatBuffer(computed())})
        for weights, form in ((many, f"{len(many)} gpt2 tensors"), (one, "one tensor")):
            arrays = {name: np.array(array) for name, array in weights.items()}
            tensors = {name: torch.tensor(a).share_memory_() for name, a in arrays.items()}
            # Ours and torch's are short, so each round takes several calls.
            ours, shared = race(
                lambda w=weights: fa.submit(touch, w, executor=our_pool).result(),
                lambda t=tensors: torch_pool.submit(touch, t).result(),
                calls=10,
            )
            (stock,) = race(lambda a=arrays: stock_pool.submit(touch, a).result(), rounds=3)
            work = f"pass 256 MiB again ({form}), every page touched"
            yield Row(work, ours, "stock pool", stock, 300)
            yield Row(work, ours, "torch.multiprocessing", shared, 10)
