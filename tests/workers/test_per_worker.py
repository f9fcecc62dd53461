import gc
import multiprocessing
import os
import pickle
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import loky
import numpy as np
import pytest

import float_array as fa
from float_array.workers.worker_cache import worker_cache
from tests.support import PATIENCE, eventually
from tests.workers import probes

N = 1 << 17
WEIGHTS = {"w": np.arange(N, dtype=np.float32)}


class Model:
    """A model that creates a marker file, and deletes the file when it is freed."""

    def __init__(self, weights, folder, scale=1):
        if (folder / "broken").exists():
            raise OSError("the vocabulary is missing")
        self.weights, self.scale, self.itself = weights, scale, self
        self.mark = folder / f"{os.getpid()}-{uuid.uuid4()}.model"
        self.mark.touch()

    def __del__(self):
        if hasattr(self, "mark"):
            self.mark.unlink()


def predict(model, ids):
    return model.mark.name, (model.weights["w"][ids] * model.scale).tolist()


@pytest.fixture(scope="module", params=["default", "threads", "processes", "loky", "dask"])
def executor(request):
    with ExitStack() as stack:
        if request.param == "dask":
            distributed = pytest.importorskip("distributed")
            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            client = stack.enter_context(
                distributed.Client(n_workers=1, threads_per_worker=2, **options)
            )
            yield fa.DaskExecutor(client)
        elif request.param == "default":
            yield None
        else:
            make = {
                "threads": lambda: ThreadPoolExecutor(2),
                "processes": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
                "loky": lambda: loky.ProcessPoolExecutor(2),
            }
            yield stack.enter_context(make[request.param]())


@pytest.mark.slow
def test_each_process_builds_once_and_frees_the_object_after_it_is_dropped(executor, tmp_path):
    weights = {"w": WEIGHTS["w"].copy()}
    model = fa.per_worker(Model, weights, tmp_path, scale=2)
    weights["w"] += 1
    calls = [fa.submit(predict, model, np.array([i]), executor=executor) for i in range(20)]
    del model  # the pending calls keep it alive
    marks, results = zip(*[call.result(PATIENCE) for call in calls], strict=True)
    assert results == tuple([2.0 * i] for i in range(20))
    assert len(set(marks)) == len({mark.split("-")[0] for mark in marks})
    eventually(lambda: (gc.collect(), not list(tmp_path.glob("*.model")))[1])


@pytest.mark.slow
def test_a_failed_build_reaches_its_calls_and_is_tried_again(executor, tmp_path):
    (tmp_path / "broken").touch()
    model = fa.per_worker(Model, WEIGHTS, tmp_path)
    for call in [fa.submit(predict, model, [1], executor=executor) for _ in range(4)]:
        with pytest.raises(OSError, match="vocabulary"):
            call.result(PATIENCE)
    (tmp_path / "broken").unlink()
    assert fa.submit(predict, model, [1], executor=executor).result(PATIENCE)[1] == [1]


def test_threads_that_ask_during_a_build_share_it_and_its_arguments_may_be_pending():
    (late, writer), go, builds = fa.promise(fa.Spec(2)), threading.Event(), []
    inner = fa.per_worker(lambda x: builds.append(go.wait(PATIENCE)) or x + 1, late)
    outer = fa.per_worker(lambda x, y: [x + y], inner, np.ones(2))
    calls = [
        fa.submit(lambda _, named: (named["m"], id(named["m"])), late, {"m": outer})
        for _ in range(9)
    ]
    writer.finish()
    go.set()
    first, *others = [call.result(PATIENCE) for call in calls]
    assert (
        first[0][0].tolist() == [2, 2]
        and all(x[1] == first[1] for x in others)
        and builds == [True]
    )


@pytest.mark.slow
def test_workers_map_the_one_copy_of_the_weights():
    pytest.importorskip("torch")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tensors = fa.per_worker(fa.to_torch, WEIGHTS)
        assert fa.submit(backing_of, tensors, executor=pool).result(PATIENCE)[0] == probes.SHARED


def backing_of(tensors):
    return probes.backing(tensors["w"].numpy())


def test_pickling_a_per_worker_object_raises():
    with pytest.raises(TypeError, match="argument of submit"):
        pickle.dumps(fa.per_worker(dict))


@pytest.mark.slow
def test_lazy_arguments_are_computed_for_the_build_and_not_for_each_call(executor):
    reads = []
    total = fa.per_worker(np.sum, fa.from_chunks(lambda _: reads.append(1) or np.ones(N), N, float))
    assert [fa.submit(float, total, executor=executor).result(PATIENCE) for _ in "abc"] == [N] * 3
    assert len(reads) == 1


@pytest.mark.slow
def test_the_build_arguments_are_not_sent_once_all_workers_have_built_the_object():
    reads = []
    total = fa.per_worker(np.sum, fa.from_chunks(lambda _: reads.append(1) or np.ones(2), 2, float))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [fa.submit(float, total, executor=pool).result(PATIENCE) for _ in "abc"] == [2] * 3
    assert len(reads) == 1  # such a small array is sent by value


def forget_all():
    worker_cache._cells.clear()


@pytest.mark.slow
def test_the_build_arguments_are_sent_again_to_a_worker_that_lost_the_object(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model = fa.per_worker(Model, WEIGHTS, tmp_path)
        marks = []
        for _ in range(2):
            for i in range(3):
                mark, result = fa.submit(predict, model, np.array([i]), executor=pool).result()
                assert result == [i]
                marks.append(mark)
            pool.submit(forget_all).result()
        assert len(set(marks)) == 2
        assert fa.submit(probes.backing, WEIGHTS["w"], executor=pool).result()[0] == probes.SHARED
