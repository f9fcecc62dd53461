"""Each call in the manual's table of what blocks and what copies behaves as its row says."""

import pickle
import re
import threading
import tracemalloc
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import float_array as fa
from float_array._runtime.cell import Cell
from tests.support import ROOT

TABLE = (ROOT / "docs/waits-and-copies.md").read_text().split("\n## ")[0]
ROWS = [line.strip("| ").split(" | ") for line in TABLE.splitlines() if line.startswith("| `")]
CALLS = [(call, *answers) for calls, *answers in ROWS for call in re.findall("`(.+?)`", calls)]
SHAPE = (4096, 2048)  # much larger than the buffers that streaming uses


def evaluate(call, x, tmp_path):
    names = {
        "fa": fa,
        "np": np,
        "pickle": pickle,
        "torch": torch,
        "x": x,
        "w": fa.WeightMap({"x": x}),
    }
    return eval(call, names | {"path": tmp_path / "w.safetensors", "folder": tmp_path / "run"})


def finish(result):
    if isinstance(result, Future):
        result.result()
    elif isinstance(result, fa.BaseFloatArray | fa.WeightMap):
        result.wait()
    return result


def waits(call, tmp_path, monkeypatch):
    x, writer = fa.promise(fa.Spec((8, 8)))
    block, caller, waited = Cell.block, threading.get_ident(), []

    def feed_then_block(cell, timeout=None):
        if threading.get_ident() == caller and not x.done():
            waited.append(True)
            writer.finish()
        block(cell, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(Cell, "block", feed_then_block)
        result = evaluate(call, x, tmp_path)
    if not waited:
        writer.finish()
    finish(result)
    return bool(waited)


def shared_memory():
    """Return the size of each shared-memory segment that this process has open, by inode."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:" in str(link.readlink()):
                status = link.stat()
                sizes[status.st_ino] = status.st_size
    return sizes


def copies(call, x, tmp_path):
    """Return whether the call allocates as much as `x`, or returns its values in other memory."""
    open_channel, channels, before = fa.Channel, [], shared_memory()

    def keep_open(*args, **options):  # so that the channel's shared memory can be measured
        channels.append(open_channel(*args, **options))
        return channels[-1]

    tracemalloc.start()
    try:
        with mock.patch.object(fa, "Channel", keep_open):
            result = finish(evaluate(call, x, tmp_path))
        shared = [size for inode, size in shared_memory().items() if inode not in before]
        if max(tracemalloc.get_traced_memory()[1], sum(shared)) >= x.nbytes:
            return True
    finally:
        tracemalloc.stop()
    if isinstance(result, fa.WeightMap):
        (result,) = result.values()
    if getattr(result, "nbytes", 0) != x.nbytes or hasattr(result, "chunks"):  # or it is lazy
        return False
    return not np.may_share_memory(fa.asarray(result).data(), x.data())


@pytest.fixture(scope="module")
def values():
    return fa.FloatBuffer(np.ones(SHAPE, np.float32)).data()  # aligned as JAX needs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "pending", "frozen", "borrowed"), CALLS, ids=[c[0] for c in CALLS]
)
def test_a_call_does_as_its_row_says(
    call, pending, frozen, borrowed, values, tmp_path, monkeypatch
):
    found = [waits(call, tmp_path, monkeypatch)]
    for is_frozen in (True, False):
        x = fa.ExternalFloatArray.from_address(values.ctypes.data, SHAPE, frozen=is_frozen)
        found.append(copies(call, x, tmp_path))
    assert ["yes" if answer else "no" for answer in found] == [pending, frozen, borrowed]


def test_the_table_was_found():
    assert len(CALLS) > 40
