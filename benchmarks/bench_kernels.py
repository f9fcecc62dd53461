"""The loops over values, and recycled buffers. Needs 5 GB of free disk.

A first call writes to memory that is new to the process. In the steady state, the result before it
has been freed. Peers allocate their results as their users would.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

import float_array as fa
from benchmarks.bench_streaming import OURS, WIDTH, contest, noise
from benchmarks.harness import Row, checkpoint, race
from float_array._runtime.parallel import parallel_for
from float_array.kernels.native import loader
from float_array.kernels.xor_delta import apply_changes, find_changes

ROWS = (1 << 26) // WIDTH  # of 64M values


def forget_buffers() -> None:
    if loops := loader.compiled():
        loops.forget_buffers()


def both_states(
    works: dict[str, Callable[[], Any]], peers: dict[str, Callable[[], Any]], *targets: float
) -> Iterator[Row]:
    """Yield two rows for each work. `targets` are those of the first works, in order."""
    # The first call leaves its result to the cache, where the second finds it.
    ours = [runner for work in works.values() for runner in (forget_buffers, work, work)]
    times = race(*ours, *peers.values(), rounds=5)
    best, name = min(zip(times[len(ours) :], peers, strict=True))
    name += f", the best of {len(peers)}" if len(peers) > 1 else ""
    target_of = dict(zip(works, targets, strict=False))
    for work, first, steady in zip(works, times[1::3], times[2::3], strict=False):
        yield Row(f"{work}, first call", first, name, best)
        yield Row(f"{work}, steady state", steady, name, best, target_of.get(work))


def weights(seed: int, dtype: str, rows: int = ROWS) -> tuple[fa.WeightMap, torch.Tensor]:
    """The same values in memory, for us and for torch."""
    held = fa.cast({"x": noise(rows, seed)}, dtype).materialize().wait()
    return held, fa.to_torch(held["x"]).clone()


def cast(held: fa.WeightMap, dtype: str) -> object:
    return fa.cast(held, dtype).data()


def blend(a: Any, b: Any, c: Any) -> Any:
    return 0.5 * a + 0.3 * b + 0.2 * c


def casts(_: Path) -> Iterator[Row]:
    for narrow in ("bfloat16", "float16", "float8_e4m3fn"):
        for source, dtype in (("float32", narrow), (narrow, "float32")):
            held, tensor = weights(0, source)
            yield from both_states(
                {f"`cast` {source} to {dtype}, 64M": partial(cast, held, dtype)},
                {"torch": partial(tensor.to, getattr(torch, dtype))},
                1 if "8" in narrow else 2.2,
            )


def models(_: Path) -> Iterator[Row]:
    maps, (a, b, c) = zip(*[weights(seed, "bfloat16") for seed in range(3)], strict=True)
    works = {"`average` of three bfloat16 maps, 64M": lambda: fa.average(maps).data()}
    yield from both_states(works, {"torch, `sum(...) / 3`": lambda: sum([a, b, c]) / 3}, 7)
    _, ours, theirs = race(*works.values(), *works.values(), lambda: (a + b + c) / 3, rounds=5)
    yield Row("the same", ours, "torch, `(a + b + c) / 3`", theirs)
    times = race(lambda: fa.compare(*maps[:2]), lambda: (a - b).abs().max(), rounds=5)
    yield Row(
        "`compare` of two bfloat16 maps, 64M", times[0], "torch, `(a - b).abs().max()`", times[1], 5
    )


def arithmetic(_: Path) -> Iterator[Row]:
    import jax
    import numexpr

    maps, tensors = zip(*[weights(seed, "float32", ROWS // 2) for seed in range(3)], strict=True)
    arrays = [fa.FloatBuffer(held["x"]) for held in maps]
    plain, on_jax = [x.numpy() for x in tensors], [jax.numpy.array(x.numpy()) for x in tensors]
    peers = {"NumPy": lambda: plain[0] + plain[1], "torch": lambda: tensors[0] + tensors[1]}
    works = {"`a + b`, 32M float32": lambda: (arrays[0] + arrays[1]).data()}
    yield from both_states(works, peers, 1.5)
    # As float32, or numexpr would work in float64.
    names = dict(zip("abcpqr", [*plain, *np.float32([0.5, 0.3, 0.2])], strict=True))
    jitted, lazy = jax.jit(blend), list(map(fa.chunked, arrays))
    peers = {
        "NumPy": lambda: blend(*plain),
        "numexpr": lambda: numexpr.evaluate("p * a + q * b + r * c", names),
        "`jax.jit`": lambda: jitted(*on_jax).block_until_ready(),
    }
    works = {
        "`.5*a + .3*b + .2*c`, 32M float32, chunked": lambda: blend(*lazy).data(),
        "the same by `average`": lambda: fa.average(maps, [0.5, 0.3, 0.2]).data(),
        "the same by `blockwise`": lambda: fa.blockwise(blend, *arrays).data(),
        "the same on buffers, op by op": lambda: blend(*arrays).data(),
    }
    yield from both_states(works, peers, 2, 2)


def reading(_: Path) -> Iterator[Row]:
    gpt2, step = checkpoint("openai-community/gpt2"), 16 << 20

    def ours() -> object:
        return fa.load(gpt2).materialize().wait()

    def bare() -> object:
        out = np.empty(gpt2.stat().st_size, np.uint8)
        with gpt2.open("rb") as file:
            starts = range(0, out.size, step)
            parallel_for(lambda at: os.preadv(file.fileno(), [out[at : at + step]], at), starts)
        return out

    work = "`materialize()` of gpt2"
    peers = {
        "`safetensors.numpy`": lambda: safetensors.numpy.load_file(gpt2),
        "`safetensors.numpy`, pread": lambda: safetensors.numpy.load_file(gpt2, backend="pread"),
    }
    yield from both_states({work: ours}, peers)
    _, mine, plain = race(forget_buffers, ours, bare, rounds=5)
    yield Row("the same, first call", mine, "bare reads into new memory, on all cores", plain)


def changes(_: Path) -> Iterator[Row]:
    old = weights(0, "bfloat16", 512)[0]["x"].data().view(np.uint16).reshape(-1)
    new = old + (np.random.default_rng(0).random(old.size) < 0.01)
    mine, theirs = old.copy(), old.copy()

    def in_numpy() -> None:
        places = np.flatnonzero(old != new)
        theirs[places] ^= old[places] ^ new[places]

    times = race(lambda: apply_changes(mine, find_changes(old, new)), in_numpy, calls=5)
    yield Row("find and apply 1% of changes, 2M bfloat16, one thread", times[0], "NumPy", times[1])


def files(scratch: Path) -> Iterator[Row]:
    path = scratch / "model.safetensors"
    fa.save({f"layer.{i}": noise(2 * 10**9 // (4 * WIDTH * 40), i) for i in range(40)}, path)
    convert = "assert main(['convert', paths[0], out, '--dtype', 'bfloat16']) == 0"
    copy = "shutil.copyfile(paths[0], out); os.fsync(os.open(out, os.O_RDWR))"
    scripts = [(OURS, convert), ("import os, shutil", copy)]
    (ours, _), (plain, _) = contest(scripts, scratch / "out.safetensors", path)
    yield Row("`convert` of 2 GB to bfloat16", ours, "a copy, also synced", plain, 1 / 1.2)


def rows(scratch: Path) -> Iterator[Row]:
    for part in (casts, models, arithmetic, reading, changes, files):
        yield from part(scratch)
