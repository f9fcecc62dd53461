import asyncio
import concurrent.futures as cf
import functools
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, Event

import float_array as fa
from float_array.workers.lazy_pickle import LazyPickle
from tests.support import PATIENCE, eventually, model_folder, same_bits, same_weights
from tests.workers import probes
from tests.workers.cluster import local_cluster

pytestmark = pytest.mark.slow

BIG = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)


@pytest.fixture(scope="module")
def client():
    with local_cluster() as client:
        yield client


@pytest.fixture
def cluster(client):
    client.wait_for_workers(2, PATIENCE)
    return fa.DaskExecutor(client)


def tasks(client):
    return [str(key) for key in client.cluster.scheduler.tasks]


@pytest.fixture
def pickled_sizes(monkeypatch):
    """Record the size of each array that this process pickles or unpickles."""
    from float_array.arrays import base
    from float_array.sources import base as source

    sizes, as_payload, from_payload = [], source.as_payload, source.from_payload

    def sent(values, *options):
        sizes.append(values.nbytes)
        return as_payload(values, *options)

    @functools.wraps(from_payload)
    def received(*fields):
        sizes.append((found := from_payload(*fields)).nbytes)
        return found

    for module in (base, source):
        monkeypatch.setattr(module, "as_payload", sent)
        monkeypatch.setattr(module, "from_payload", received)
    return sizes


def test_the_same_submit_code_runs_on_a_cluster(cluster):
    halves = BIG[:9].astype(ml_dtypes.bfloat16)
    gate, writer = fa.promise(fa.Spec(()))
    one, named = fa.submit(
        lambda w, g, key: (w["x"][1:], {"sum": g + 1, key: w["x"].T}),
        fa.WeightMap({"x": halves}),
        gate,
        key="turned",
        returns=(halves[1:], {"sum": gate, "turned": halves.T}),
        executor=cluster,
    )
    writer.finish()
    same_bits(one[2], halves[3])
    same_weights(named, {"sum": np.float32(1), "turned": halves.T})
    assert fa.submit(os.getpid, executor=cluster).result() != os.getpid()
    assert (
        len(set(cluster.map(lambda _: os.urandom(8), [0, 0, 0]))) == 3
    )  # Dask must not treat the call as pure

    async def main():
        return await fa.submit(np.negative, one, returns=one, executor=cluster)

    same_bits(asyncio.run(main()), -halves[1:])


def test_a_chain_stays_on_the_workers_and_only_what_is_read_comes_back(cluster, pickled_sizes):
    x = fa.submit(np.zeros, BIG.shape, "float32", returns=BIG, executor=cluster)
    for _ in range(10):
        x = fa.submit(np.add, x.T[::-1], 1, returns=x, executor=cluster)
    x.wait()
    assert pickled_sizes == []
    assert x[3, 4].item() == 10 and pickled_sizes == [4]
    assert x.data() is not None and x.data().sum() == 10 * BIG.size
    assert pickled_sizes == [4, BIG.nbytes]


def test_a_frozen_map_is_sent_once_and_freed_when_it_is_dropped(client, cluster, pickled_sizes):
    weights = fa.WeightMap({"a": fa.FloatBuffer(BIG), "b": fa.FloatBuffer(BIG[0])})
    totals = [fa.submit(probes.total, weights, executor=cluster) for _ in range(3)]
    assert {total.result() for total in totals} == {probes.total(weights.data())}
    sent = list(pickled_sizes)
    kept = fa.submit(lambda w: w["a"], weights, returns=BIG, executor=cluster).wait()
    assert pickled_sizes == sent and sum("weights" in key for key in tasks(client)) == 1
    del weights, kept
    eventually(lambda: gc.collect() is None or not any(client.has_what().values()))
    eventually(lambda: not tasks(client))


def test_errors_and_cancellations_fail_everything_downstream(client, cluster):
    failed = fa.submit(np.reshape, BIG[0], 7, returns=fa.Spec(7), executor=cluster)
    with pytest.raises(ValueError, match="cannot reshape"):
        fa.submit(np.negative, failed, returns=failed, executor=cluster).data()
    with pytest.raises(fa.ShapeError, match=r"\(3,\).*\(4,\)"):
        fa.submit(np.ones, 3, returns=fa.Spec(4, "float64"), executor=cluster).wait()
    error = fa.submit(probes.raise_picky, executor=cluster).exception()
    assert (type(error), error.code) == (probes.Picky, 3)
    started, release = Event("started", client), Event("release", client)
    slow = fa.submit(
        lambda: Event("started").set() or Event("release").wait(), returns=BIG, executor=cluster
    )
    started.wait()
    assert slow.cancel()
    with pytest.raises(cf.CancelledError):
        slow[0].data()
    release.set()


def test_a_client_that_closes_fails_its_work_with_an_error(client):
    with Client(client.scheduler.address, set_as_default=False) as other:
        stuck = fa.submit(
            lambda: Event("began").set() or Event("closed").wait(), executor=fa.DaskExecutor(other)
        )
        Event("began", client).wait()
    assert isinstance(stuck.exception(PATIENCE), fa.FloatArrayError)
    Event("closed", client).set()


def test_the_work_of_killed_workers_is_done_again(client, cluster):
    weights = fa.FloatBuffer(BIG)
    x = fa.submit(np.add, weights, 1, returns=BIG, executor=cluster)
    y = fa.submit(np.add, x, weights, returns=BIG, executor=cluster).wait()
    for pid in client.run(os.getpid).values():
        os.kill(pid, signal.SIGKILL)
    same_bits(y, BIG + 1 + BIG)
    same_bits(fa.submit(np.negative, weights, returns=BIG, executor=cluster), -BIG)


def test_a_lazy_pickle_holds_no_values_however_deep_or_much_read(tmp_path):
    fa.save({"x": BIG}, tmp_path)
    x = fa.load(tmp_path, mmap=False)["x"]
    x.data()
    y = fa.concatenate([x.T[:2], x[:2]])
    for _ in range(3000):
        y = fa.blockwise(np.add, y, 1)
    stream = pickle.dumps(LazyPickle(y))
    assert len(stream) < BIG.nbytes / 4
    same_bits(pickle.loads(stream).open(), np.concatenate([BIG.T[:2], BIG[:2]]) + 3000)
    fa.save({"x": -BIG}, tmp_path)
    same_bits(pickle.loads(pickle.dumps(LazyPickle(x[5]))).open(), BIG[5])  # now only by value
    del x, y  # this closes the last descriptor of the old file
    with pytest.raises(fa.FormatError, match="no longer the file"):
        pickle.loads(stream).open()


@pytest.mark.parametrize("kind", ["dask", "threads", "processes"])
def test_workers_write_the_same_files_as_a_local_save(cluster, tmp_path, kind, pickled_sizes):
    fa.save({"a": BIG, "b": BIG[:500], "n": np.arange(3)}, tmp_path / "in")
    weights = fa.cast(fa.load(tmp_path / "in"), "bfloat16")
    weights["small"] = fa.submit(np.ones, 3, returns=fa.Spec(3, "float64"))
    weights["kept"] = weights["a"][:2].persist(fa.StorageLevel.MEMORY_AND_DISK)
    fa.save(weights, tmp_path / "local", max_shard_size="1MB")
    pools = {"threads": cf.ThreadPoolExecutor, "processes": cf.ProcessPoolExecutor}
    with pools[kind](2) if kind in pools else cluster as executor:
        fa.save(weights, tmp_path / "remote", max_shard_size="1MB", executor=executor)
    files = [
        {p.name: p.read_bytes() for p in (tmp_path / d).iterdir()} for d in ("local", "remote")
    ]
    assert files[0] == files[1] and len(files[0]) > 2
    assert max(pickled_sizes, default=0) < 10_000


def test_a_save_that_fails_on_a_worker_leaves_the_old_checkpoint(cluster, tmp_path):
    fa.save({"a": BIG, "b": BIG}, tmp_path, max_shard_size=1)
    before = sorted(os.listdir(tmp_path))
    weights = {"a": fa.blockwise(lambda v: -v, fa.load(tmp_path)["a"])}
    weights["b"] = fa.from_chunks(lambda _: 1 / 0, BIG.shape)
    with pytest.raises(ZeroDivisionError):
        fa.save(weights, tmp_path, max_shard_size=1, executor=cluster)
    assert sorted(os.listdir(tmp_path)) == before
    same_weights(fa.load(tmp_path), {"a": BIG, "b": BIG})


def test_dask_arrays_convert_both_ways_without_computing(client, tmp_path):
    regions = []
    lazy = fa.from_chunks(lambda r: regions.append(r) or BIG[r], BIG.shape, max_chunk_size=1 << 18)
    theirs = fa.to_dask(lazy)
    ours = fa.chunked(theirs + 1)
    assert not regions and theirs.chunksize == (256, 1024) and ours.shape == BIG.shape
    same_bits(ours[300:302], BIG[300:302] + 1)
    assert all(256 <= rows.start < rows.stop <= 512 for rows, _ in regions)
    fa.save({"x": BIG}, tmp_path)
    turned = fa.to_dask(fa.load(tmp_path)["x"].T)
    same_bits(turned[5].compute(scheduler=client), BIG.T[5])
    for values in (np.float32(2), np.ones((0, 3), ml_dtypes.bfloat16)):
        same_bits(fa.to_dask(values).compute(), values)
    same_bits(fa.chunked(da.arange(10, chunks=3))[::-1], np.arange(10)[::-1])


def test_a_merge_of_gpt2_survives_a_killed_worker_with_a_small_client(client, cluster, tmp_path):
    gpt2 = fa.load(model_folder("openai-community/gpt2"))
    sources = [tmp_path / str(i) for i in range(3)]
    for i, folder in enumerate(sources):
        copy = gpt2.map(lambda _, x: fa.blockwise(np.multiply, x, 1 + i / 7))  # noqa: B023
        fa.save(copy, folder, max_shard_size="100MB")
    code = """if True:
        import sys
        from float_array.cli.main import main
        try:
            sys.exit(main())
        finally:
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    out = tmp_path / "merged"
    options = ["-o", out, "--max-shard-size", "100MB", "--scheduler", client.scheduler.address]
    pids = client.run(os.getpid)
    command = [sys.executable, "-c", code, "merge", *sources, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as merging:

        def writer():
            """Find a worker that is in the middle of a shard."""
            assert merging.poll() is None
            for pid in pids.values():
                if any(name.startswith(str(out)) for name, _ in probes.open_files(pid)):
                    os.kill(pid, signal.SIGKILL)
                    return True

        eventually(writer)
        peak_mib = int(merging.communicate()[0].split()[-1]) / 1024
    assert merging.returncode == 0 and peak_mib < 200, peak_mib
    print(f"client peak: {peak_mib:.0f} MiB")
    assert (
        len(set(json.loads(next(out.glob("*.index.json")).read_text())["weight_map"].values())) > 3
    )
    assert fa.digest(fa.load(out)) == fa.digest(fa.average([fa.load(p) for p in sources]))
    shutil.rmtree(tmp_path)


def test_a_task_group_cancels_queued_tasks_and_waits_for_the_running_ones(
    client, cluster, tmp_path
):
    def work(path, gate):
        path.write_text("started")
        assert Event(gate).wait(PATIENCE)
        path.write_text("finished")
        return np.ones(4, np.float32)

    def started():
        return sorted(int(path.name) for path in tmp_path.iterdir())

    def open_gate(_):
        if sum(x.future.cancelled() for x in results) == 10:
            Event("group", client).set()

    with pytest.raises(TimeoutError), fa.TaskGroup():
        results = [
            fa.submit(work, tmp_path / str(i), "group", returns=fa.Spec((4,)), executor=cluster)
            for i in range(12)
        ]
        for x in results:
            x.future.add_done_callback(open_gate)
        eventually(lambda: len(started()) == 2)
        results[0].wait(0)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["finished"] * 2
    assert all(results[i].data().all() for i in started())
    with fa.TaskGroup():
        later = [fa.submit(int, executor=cluster) for _ in range(4)]
    assert all(x.done() for x in later) and len(started()) == 2
