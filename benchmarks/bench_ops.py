"""Dispatch, `mod` and donation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask.array as da
import jax.numpy as jnp
import numpy as np
import torch

import float_array as fa
from benchmarks.harness import Row, in_fresh_process, race
from float_array import ops

SIZE = 1 << 25
LINKS = 200


def dispatch() -> Iterator[Row]:
    values = np.ones(10, np.float32)
    ours, in_jax, in_dask = fa.FloatBuffer(values), jnp.asarray(values), da.from_array(values)
    times = race(lambda: ours + ours, lambda: in_jax + in_jax, rounds=15, calls=2000)
    yield Row("add of two ready 10-element arrays", times[0], "JAX", times[1], 2)

    def chain(x: Any, step: Any) -> Any:
        for _ in range(LINKS):
            x = x + step
        return x

    def our_chain() -> Any:
        start, writer = fa.promise(values)
        end = chain(start, ours)
        writer.finish()
        return end.data()

    times = race(our_chain, lambda: chain(in_dask, in_dask).compute())
    work = "one link of a pending chain, built and run"
    yield Row(work, times[0] / LINKS, "dask.array", times[1] / LINKS, 20)


def large() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(SIZE, np.float32) * 100
    y = rng.random(SIZE, np.float32) * 10 + 0.5
    a, b = fa.FloatBuffer(x), fa.FloatBuffer(y)
    in_torch = torch.from_numpy(x), torch.from_numpy(y)
    for fmod, numpys, torchs in ((False, np.mod, torch.remainder), (True, np.fmod, torch.fmod)):
        times = race(
            lambda fmod=fmod: ops.mod(a, b, fmod).data(),
            lambda fn=numpys: fn(x, y),
            lambda fn=torchs: fn(*in_torch),
            rounds=5,
        )
        work = f"mod, {fmod=}, 32M float32"
        yield Row(work, times[0], "NumPy", times[1])
        yield Row(work, times[0], "torch", times[2], 1)


def donation() -> Iterator[Row]:
    setup = f"""
        import numpy as np, float_array as fa
        from float_array import ops
        x, step = (fa.FloatBuffer.adopt(np.ones({SIZE}, np.float32)) for _ in range(2))
    """
    chain = """
        for _ in range(20):
            x = ops.add(x, step, allow_inplace=[True, False])
        x.wait()
    """
    peak, allowed = (in_fresh_process(setup, work)[1] for work in (chain, "(x + step).wait()"))
    work = "peak memory of a chain of 20 adds with allow_inplace"
    yield Row(work, peak, "the inputs and one more buffer", allowed, 1, "MiB")


def rows(scratch: Path) -> Iterator[Row]:
    yield from dispatch()
    yield from large()
    yield from donation()
