"""Compares the C loops with their NumPy fallbacks, at every instruction level that this CPU runs.

One part casts every float32 bit pattern. For float8 targets, the lower levels check one run of
patterns in eight. The other part runs random lengths, offsets and dtypes under the address and
undefined-behaviour sanitizers, which needs gcc.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from math import isclose
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

from float_array.kernels.casts import cast_block, cast_block_numpy, checked_cast
from float_array.kernels.copy import in_c_order
from float_array.kernels.integers import GroupScales, decode_integers, repack_awq
from float_array.kernels.memory import allocate
from float_array.kernels.merges import add_deltas, nth_largest_delta
from float_array.kernels.native import bindings, build, loader
from float_array.kernels.nibbles import decode_nibbles
from float_array.kernels.stats import compute_diff_stats, summarize
from float_array.kernels.sums import weighted_sum, working_dtype
from float_array.kernels.xor_delta import apply_changes, find_changes
from float_array.models.quant.integers import word_count

RUN = 1 << 18  # the number of consecutive float32 bit patterns in one run
FULL_COUNT = (1 << 32) // RUN

_FLOAT8 = ["e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz"]
NARROW = [np.dtype(name) for name in ["float16", "bfloat16", *[f"float8_{x}" for x in _FLOAT8]]]
DTYPES = [np.dtype(np.float64), np.dtype(np.float32), *NARROW]


@contextmanager
def using(level: str) -> Iterator[None]:
    before, os.environ[loader.ENV_VAR] = os.environ.get(loader.ENV_VAR, ""), level
    loader.level.cache_clear()
    try:
        loader.level()
        yield
    finally:
        os.environ[loader.ENV_VAR] = before
        loader.level.cache_clear()


def in_range(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.abs(values.astype(np.float64)) <= float(ml_dtypes.finfo(dtype).max)


def cast_patterns(runs: np.ndarray) -> int:
    """Check that the C loops match the fallback for values in range, and decline the rest."""
    assert loader.levels(), "the kernels are not compiled"
    compared, steps = 0, np.arange(RUN, dtype=np.uint32)
    buffer = np.empty(RUN, np.float64)
    for number, run in enumerate(runs):
        values = (steps + np.uint32(run * RUN)).view(np.float32)  # in increasing magnitude
        cases = []
        for dtype in [np.dtype(np.float64), *NARROW]:
            first, last = in_range(values[[0, -1]], dtype)
            count = RUN if last else int(first and in_range(values, dtype).sum())
            cases.append((dtype, count, _fallback_bits(values[:count], dtype)))
            compared += count
        for rank, level in enumerate(reversed(loader.levels())):
            with using(level):
                for dtype, count, bits in cases:
                    if dtype.itemsize == 1 and rank and number % 8:
                        continue
                    found = bindings.cast(values[:count], dtype, buffer.view(dtype)[:count])
                    assert found is not None, (run, dtype, level)
                    assert (found.view(bits.dtype) == bits).all(), (run, dtype, level)
                    for rest in (values[count:][:1], values[count:][-1:]) if count < RUN else ():
                        assert bindings.cast(rest, dtype, None) is None, (run, dtype, level)
    return compared


def _fallback_bits(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the bits that the NumPy fallback gives for sorted values.

    Rounding preserves order, so if the first and last values give the same bits, one element is
    returned for all.
    """
    bits = f"u{dtype.itemsize}"
    ends = cast_block_numpy(np.append(values[:1], values[-1:]), dtype).view(bits)
    return ends[:1] if len(set(ends)) < 2 else cast_block_numpy(values, dtype).view(bits)


def copy_at_offset(values: np.ndarray, offset: int) -> np.ndarray:
    """Return a copy that starts `offset` bytes into its allocation, and ends at the allocation's
    end.
    """
    memory = np.empty(offset + values.nbytes, np.uint8)
    copy = memory[offset:].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def outcome(fn: Callable[[], Any]) -> Any:
    try:
        with np.errstate(all="ignore"):
            result = fn()
    except OverflowError as error:
        return str(error)
    return (result.dtype, result.shape, result.tobytes()) if hasattr(result, "dtype") else result


def random_nibbles(
    rng: np.random.Generator, columns: int, scale: float, whole_groups: bool = False
) -> bindings.Nibbles:
    """Return a block of 4-bit codes with a random layout, in unaligned memory."""
    rows, size = int(rng.integers(1, 4)), int(rng.choice([1, 5, 16, 32, 128, 700]))
    skip = int(rng.choice([0, rng.integers(size)]))
    if whole_groups:  # the layout that has a loop of its own
        size, skip = 32 * int(rng.integers(1, 5)), 0
        columns = -(-columns // size) * size
    grid = (rows, -(-(skip + columns) // size))

    def floats(shape: Any, factor: float = 1.0) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = (rng.standard_normal(shape) * factor).astype(np.float32)
        return copy_at_offset(values, int(rng.integers(9)))

    packed = copy_at_offset(rng.integers(256, size=(rows, -(-columns // 2)), dtype="u1"), 1)
    zeros, biases = (floats(grid) if rng.random() < 0.5 else None for _ in range(2))
    grids = floats(grid, scale), zeros, biases
    return bindings.Nibbles(packed, columns, floats(16), size, *grids, rng.random() < 0.5, skip)


def one_round(rng: np.random.Generator) -> None:
    """Compare every C loop with its fallback on one random case."""
    size = int(rng.choice([1, 40, 1100, 9000]) * rng.random()) + 1
    dtypes = [DTYPES[i] for i in rng.choice([0, 1, 1, 2, 3, 3, 3, rng.integers(4, 11)], 4)]
    *sources, dtype = dtypes if rng.random() < 0.5 else dtypes[:1] * 4
    scale = rng.choice([1, 1, 1, 1e-2, 1e-6, 1e-22, 1e-39, 1e-160, 2e4, 1e38, 1e160])
    base, blocks = rng.standard_normal(size) * scale, []
    for source in sources:
        values = base * (1 + rng.standard_normal(size) * (rng.random(size) < rng.random()) / 9)
        if rng.random() < 0.15:
            values[rng.integers(size, size=2)] = rng.choice([np.nan, -np.nan, np.inf, 0, -0.0], 2)
        with np.errstate(all="ignore"):
            blocks.append(copy_at_offset(values.astype(source), int(rng.integers(9))))
    a, b, _ = blocks
    blocks = blocks[: rng.integers(1, 4)]
    factors = None if rng.random() < 0.5 else rng.standard_normal(len(blocks)).tolist()
    tolerances = (0, 0) if rng.random() < 0.7 else (0.01, 0.01 * scale)
    out = copy_at_offset(np.zeros(size, dtype), int(rng.integers(9)))
    word = np.dtype(rng.choice(["u1", "u2", "u4", "u8", "c16"]))
    old = copy_at_offset(rng.integers(256, size=size * word.itemsize, dtype="u1").view(word), 1)
    new = copy_at_offset(old, 3)
    new.view(np.uint8)[rng.random(new.nbytes) < rng.random() ** 6] ^= 16
    matrix = copy_at_offset(np.resize(old, rng.integers(100, 300, 2)), int(rng.integers(9)))

    models = [
        bindings.TaskVector(x, rng.choice([1, 1, 0, 0.3, 2e38]).item(), *sparsity)
        for x in blocks
        for sparsity in [
            [(), (scale / 99,), (0, copy_at_offset(rng.random(size) < 0.6, 1), 0.6)][size % 3]
        ]
    ]
    options = {
        "elect_sign": rng.random() < 0.6,
        "scale": rng.choice([1, -0.7]).item(),
        "dtype": dtype,
    }
    rank, work_dtype = int(rng.integers(size)) + 1, working_dtype([a.dtype, b.dtype])

    nibbles = random_nibbles(rng, size, scale)
    whole_groups = random_nibbles(rng, size, scale, whole_groups=True)

    bits, rows = int(rng.integers(2, 9)), len(nibbles.scales)
    words = copy_at_offset(rng.integers(1 << 32, size=(8, word_count(size, bits)), dtype="u4"), 1)
    order = rng.integers(nibbles.scales.shape[1], size=size) if rng.random() < 0.3 else None
    offsets = nibbles.scales if nibbles.zeros is None else nibbles.zeros
    grid = GroupScales(
        nibbles.scales, offsets, size % 2 == 0, nibbles.group_size, nibbles.skip, order
    )

    def integers() -> np.ndarray:
        result = copy_at_offset(np.zeros((rows, size), dtype), 1)
        decode_integers(words[-rows:], bits, grid, result, "w")
        return result

    def changed() -> list[bytes]:
        changes, values = find_changes(old, new), copy_at_offset(old, 5)
        apply_changes(values, changes)
        assert values.tobytes() == new.tobytes()
        return [part.tobytes() for part in changes]

    def everything() -> tuple[list[Any], list[float], float]:
        found, summary = compute_diff_stats(a, b, *tolerances), summarize(a)
        calls = [
            lambda: cast_block(a, dtype),
            lambda: checked_cast(a, dtype, "w", out),
            lambda: weighted_sum(*blocks, coefficients=factors, dtype=dtype, name="w"),
            lambda: in_c_order(matrix[::-1, 1:].T),
            lambda: add_deltas(models, b, name="w", **options),
            lambda: nth_largest_delta(lambda visit: visit(a, b), rank, work_dtype),
            lambda: decode_nibbles(nibbles, dtype, "w"),
            lambda: decode_nibbles(whole_groups, NARROW[size % 2], "w"),
            lambda: repack_awq(words),
            integers,
            changed,
        ]
        exact = [*map(outcome, calls), found[:3], summary._replace(mean=0)]
        return exact, list(found[3:]), summary.mean

    with using(loader.NUMPY_FALLBACK):
        expected, norms, mean = everything()
    for level in loader.levels():
        with using(level):
            exact, our_norms, our_mean = everything()
        for i, (ours, theirs) in enumerate(zip(exact, expected, strict=True)):
            assert ours == theirs, f"result {i} differs at {level}: {size} of {sources}, {dtype}"
        # Sums are taken in another order.
        assert np.allclose(our_norms, norms, rtol=1e-5, atol=0), (level, our_norms, norms)
        assert isclose(our_mean, mean, abs_tol=1e-13 * scale), (level, our_mean, mean)


def random_rounds(count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    held = {}
    for _ in range(count):
        one_round(rng)
        slot, size = rng.integers(4), int(rng.integers(4, 7) << 20)
        held[slot] = allocate((size,), np.dtype(np.uint8))
        held[slot][[0, -1]] = slot
        assert all(values[0] == values[-1] == slot for slot, values in held.items())


def sanitized(count: int, seed: int) -> None:
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CC="gcc"):
        build.build(folder, "-g -fsanitize=address,undefined -fno-sanitize-recover=all")
        code = f"""if True:
            from stress.kernels import build, loader, random_rounds
            loader.library_paths = lambda: build.library_paths({folder!r})
            assert loader.levels()
            random_rounds({count}, {seed})
        """
        settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}  # Python frees little
        root = Path(__file__).parent.parent
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | settings, cwd=root, check=True
        )


def run(count: int, seed: int) -> str:
    runs = np.random.default_rng(seed).permutation(FULL_COUNT)[:count]
    rounds = max(1, len(runs) // 16)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        clean = pool.submit(sanitized, rounds, seed)
        compared = sum(pool.map(cast_patterns, np.array_split(runs, 64)))
        clean.result()
    return (
        f"{len(runs) * RUN:,} float32 patterns to {len(NARROW) + 1} dtypes at "
        f"{', '.join(loader.levels())}: {compared:,} in range match NumPy's bits; "
        f"{rounds:,} random rounds are clean under the sanitizers"
    )
