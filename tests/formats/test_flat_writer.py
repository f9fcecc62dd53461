import errno
import os
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import numpy as np
import pytest

import float_array as fa
from tests.support import PATIENCE, same_bits
from tests.workers import probes


def test_a_lost_write_that_only_a_background_sync_reports_fails_the_save(tmp_path, monkeypatch):
    fa.save({"x": np.ones(3)}, tmp_path)
    reported, fsync = threading.Event(), os.fsync

    def report_once(fd):
        if not reported.is_set():
            reported.set()
            raise OSError(errno.EIO, "Input/output error")
        fsync(fd)

    def produce(region):
        if region[0].stop == 1 << 23:
            assert reported.wait(PATIENCE)
        return np.zeros(region[0].stop - region[0].start, np.float32)

    monkeypatch.setattr(os, "fsync", report_once)
    with pytest.raises(OSError, match="Input/output error"):
        fa.save({"x": fa.from_chunks(produce, 1 << 23)}, tmp_path)
    same_bits(fa.load(tmp_path)["x"], np.ones(3))


def test_a_worker_that_is_killed_fails_the_save_and_leaves_the_old_checkpoint(tmp_path):
    fa.save({"x": np.ones(3)}, tmp_path)
    weights = {str(i): fa.from_chunks(probes.die, 3) for i in range(50)}
    with ProcessPoolExecutor(1) as pool, pytest.raises(BrokenExecutor):
        fa.save(weights, tmp_path, max_shard_size=1, executor=pool)
    assert os.listdir(tmp_path) == ["model.safetensors"]
