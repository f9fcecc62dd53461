"""Helpers that are shared by the tests of all layers."""

import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import float_array as fa

ROOT = Path(__file__).parent.parent

# The timeout in seconds for something that must happen. Only a failing test waits this long.
PATIENCE = 60

PEAK_MEMORY = """
def peak_mib():
    if sys.platform == "win32":
        import psutil
        return psutil.Process().memory_info().peak_wset / 2**20
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
"""


def run_python(code, *args, check=True, **options):
    """Run `code` in a fresh process, where it has `np`, `fa`, `sys` and `peak_mib()`."""
    prelude = f"import sys\nimport numpy as np\nimport float_array as fa\n{PEAK_MEMORY}\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def eventually(condition):
    """Poll until `condition()` is true, for changes with no event, like garbage collection."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def same_bits(actual, expected):
    """Assert that two arrays have the same shape, dtype and bytes."""
    actual = actual.data() if isinstance(actual, fa.FloatArray) else np.asarray(actual)
    expected = expected.data() if isinstance(expected, fa.FloatArray) else np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("the values are equal, but their bits are not")


def same_weights(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        same_bits(actual[name], expected[name])


def write_safetensors(path, header, data=b"", misalign=0):
    """Write a safetensors file by hand, with its data `misalign` bytes past a multiple of 8."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * ((misalign - len(text)) % 8)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def file_tensor(path, values, misalign=0, mmap=True):
    """Write the float32 `values` to a new file at `path`, and return them as loaded from it."""
    header = {"x": {"dtype": "F32", "shape": values.shape, "data_offsets": [0, values.nbytes]}}
    return fa.load(write_safetensors(path, header, values.tobytes(), misalign), mmap=mmap)["x"]


def random_view(rng, shape):
    """Return a function that takes one random view of a float-array array or ndarray of `shape`."""
    kind = rng.integers(4)
    if kind == 0:
        axes = tuple(int(axis) for axis in rng.permutation(len(shape)))
        return lambda x: x.transpose(axes)
    if kind == 1:
        left, sizes = int(np.prod(shape)), []
        while left > 1 and len(sizes) < 3:
            sizes.append(int(rng.choice([n for n in range(1, min(left, 99) + 1) if left % n == 0])))
            left //= sizes[-1]
        return lambda x: x.reshape((*sizes, left))
    key = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        if rng.random() < 0.1 and len(shape) < 5:
            key.append(None)
        if size and rng.random() < 0.25:
            key.append(int(rng.integers(-size, size)))
        else:
            ends = [
                int(rng.integers(-size - 1, size + 2)) if rng.random() < 0.3 else None for _ in "ab"
            ]
            key.append(slice(*ends, int(rng.choice([1, 1, 1, 2, 3, -1, -2]))))
    return lambda x: x[(*key, ...)]


def model_folder(repo):
    """Return the folder of a real model's weights, config and tokenizer in the Hub's cache."""
    from huggingface_hub import snapshot_download

    patterns = ["model.safetensors", "*.json", "*.txt"]
    return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"]))
