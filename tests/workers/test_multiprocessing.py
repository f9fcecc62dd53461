"""Tests of loky's process pool, of lazy pickles, and of arrays inside other objects."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import loky
import numpy as np
import pytest

import float_array as fa
from float_array.workers.lazy_pickle import LazyPickle
from tests.support import PATIENCE, file_tensor, same_bits
from tests.workers import probes

pytestmark = pytest.mark.slow
SPAWN = multiprocessing.get_context("spawn")


def total_of(batch):
    return float(np.sum(batch.x))


def test_a_pending_array_inside_an_object_blocks_no_other_call():
    x, writer = fa.promise(fa.Spec(4))
    with ProcessPoolExecutor(1, SPAWN) as pool:
        y = fa.submit(np.exp, x, returns=x, executor=pool)
        total = fa.submit(total_of, SimpleNamespace(x=y), executor=pool)
        assert fa.submit(abs, -1, executor=pool).result(PATIENCE) == 1
        writer.finish()
        assert total.result(PATIENCE) == 4


def test_lokys_workers_map_a_loaded_file_and_take_lambdas(tmp_path):
    x = file_tensor(tmp_path / "weights", np.ones(1 << 20, np.float32))
    with loky.ProcessPoolExecutor(1) as pool:
        backing = fa.submit(lambda x: probes.backing(x), x, executor=pool).result(PATIENCE)
    assert str(tmp_path / "weights") in backing[0]


def test_a_lazy_pickle_outlives_the_name_of_its_file(tmp_path):
    fa.save({"x": np.ones(3)}, tmp_path)
    x = fa.load(tmp_path)["x"]
    sent = pickle.dumps(LazyPickle(x))
    fa.save({"x": np.zeros(3)}, tmp_path)
    same_bits(pickle.loads(sent).open(), np.ones(3))


def test_a_lazy_pickle_holds_only_the_part_of_an_array_in_memory_that_it_needs(tmp_path):
    for large in np.zeros((1000, 1000)), np.memmap(tmp_path / "m", "f8", "w+", shape=(1000, 1000)):
        assert len(pickle.dumps(LazyPickle(fa.chunked(large)[:1] + 1))) < 20_000
