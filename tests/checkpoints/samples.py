"""Sample weights and assertions that the tests of several formats share."""

import pickle

import numpy as np
import pytest

import float_array as fa
from float_array.system import remove_file
from float_array.workers.lazy_pickle import LazyPickle
from tests.platforms import WINDOWS
from tests.support import random_view, run_python, same_bits, same_weights


def version(number, count=4, size=16):
    """Return weights whose values identify the save `number`. Each has 4 * `size` bytes."""
    return {f"h.{i}.w": np.full(size, 100 * number + i, np.float32) for i in range(count)}


def random_bits(dtype, shape, seed=0):
    """Return an array of random bit patterns, which may include NaNs with payloads."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    raw = rng.integers(2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize))
    return raw.astype(np.uint8).view(dtype).reshape(shape)


def bytes_read():
    """Return the bytes that this process has read through system calls so far."""
    if WINDOWS:
        pytest.skip("Wine does not count the bytes that a process reads")
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


def loads_as(path, expected):
    """Assert that `path` has the `expected` values: whole, as views, streamed and pickled."""
    rng = np.random.default_rng(0)
    for mmap in (True, False):
        for name, array in fa.load(path, mmap=mmap).items():
            for _ in range(3):
                view = random_view(rng, array.shape)
                same_bits(view(array), view(expected[name]))
        same_weights(fa.load(path, mmap=mmap), expected)
        same_weights(fa.load(path, mmap=mmap).materialize(), expected)
    weights = fa.load(path)
    for name, array in weights.items():
        same_bits(array.persist(fa.StorageLevel.MEMORY_AND_DISK), expected[name])
    same_weights(pickle.loads(pickle.dumps(LazyPickle(dict(weights)))).open(), expected)


def survives_replacement(path, expected):
    weights = fa.load(path)
    remove_file(path)
    path.write_bytes(b"something else")
    assert weights.is_stale()
    same_weights(pickle.loads(pickle.dumps(LazyPickle(dict(weights)))).open(), expected)
    same_weights(weights, expected)


def peak_of_converting(source, target):
    """Return the peak MiB that a conversion adds in a fresh process that cannot import torch."""
    code = """
        sys.modules["torch"] = None
        before = peak_mib()
        fa.save(fa.load(sys.argv[1]), sys.argv[2])
        print(peak_mib() - before)
    """
    return float(run_python(code, source, target).stdout)
