import concurrent.futures as cf
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.platforms import LINUX, WINDOWS, linux_only, posix_only
from tests.support import PATIENCE, ROOT, eventually, file_tensor, run_python, same_bits
from tests.workers import probes

pytestmark = pytest.mark.slow

SHARED = probes.SHARED
BIG = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)


def new_pool(method="spawn", **options):
    return cf.ProcessPoolExecutor(1, multiprocessing.get_context(method), **options)


@pytest.fixture(scope="module", params=multiprocessing.get_all_start_methods())
def pool(request):
    with new_pool(request.param) as pool:
        pool.submit(int).result()
        yield pool


def call(pool, fn, *args):
    return fa.submit(fn, *args, executor=pool).result(PATIENCE)


@pytest.mark.smoke
def test_large_arguments_and_results_go_through_shared_memory(pool):
    assert call(pool, probes.backing, BIG)[0] == SHARED
    out = fa.submit(np.negative, BIG, returns=BIG, executor=pool)
    same_bits(out, -BIG)
    name, inode, _ = probes.backing(out.data())
    assert name == SHARED and call(pool, probes.backing, out[100:])[1] == inode


def test_arrays_inside_any_result_use_shared_memory_and_are_writable(pool):
    report = call(pool, probes.report)
    report.values += 1
    assert probes.backing(report.values)[0] == SHARED and report.values.sum() == 2 << 18


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, bool])
def test_every_layout_and_dtype_keeps_its_bits(pool, dtype):
    values = np.random.default_rng(0).normal(size=(700, 900)).astype(dtype)
    for source in (values, np.asfortranarray(values)):
        x = fa.ExternalFloatArray(source, frozen=True)
        views = [x[::-1, ::-1], x, x.T, x[5:400:2, 3], x[1, 2], x[:0], x.T.reshape(-1), x[:, :400]]
        back = fa.submit(probes.identity, views, returns=views, executor=pool)
        for result, view in zip(back, views, strict=True):
            same_bits(result, view)


@pytest.mark.smoke
def test_a_worker_maps_the_original_file_even_after_it_is_replaced(pool, tmp_path):
    path = tmp_path / "w.safetensors"
    fa.save({"w": BIG}, path)
    weights, inode = fa.load(path), path.stat().st_ino
    fa.save({"w": -BIG}, path)
    first = call(pool, probes.inspect, weights)
    assert first["w"][1] == inode and first["w"][3] == BIG.sum()
    assert call(pool, probes.inspect, weights.data()) == first


@pytest.mark.parametrize("kind", ["buffer", "misaligned", "unmapped", "lazy"])
def test_any_other_frozen_array_is_copied_once_and_mapped_once(pool, tmp_path, kind):
    x = {
        "buffer": lambda: fa.FloatBuffer(BIG),
        "misaligned": lambda: file_tensor(tmp_path / "x", BIG, misalign=1),
        "unmapped": lambda: file_tensor(tmp_path / "x", BIG, mmap=False),
        "lazy": lambda: fa.blockwise(np.negative, -BIG),
    }[kind]()
    first = call(pool, probes.inspect, {"x": x})
    x.data()
    assert first["x"][0] == SHARED and first["x"][3] == BIG.sum()
    assert call(pool, probes.inspect, {"x": x.snapshot()}) == first
    assert call(pool, probes.backing, x[10:20].T)[1] == first["x"][1]
    for view in (lambda v: v[::-1, 3:].T, lambda v: v.T.reshape(-1), lambda v: v.reshape(4, -1)[1]):
        same_bits(call(pool, probes.identity, view(x)), view(BIG))


def test_a_worker_maps_an_array_that_is_persisted_on_disk(pool, tmp_path):
    x = fa.chunked(BIG).persist(directory=tmp_path)
    assert call(pool, probes.backing, x)[0].startswith(str(tmp_path))


@pytest.mark.smoke
def test_a_borrowed_array_is_snapshotted_at_each_call(pool):
    live = np.zeros(1 << 18)
    x, totals = fa.asarray(live), []
    for _ in range(3):
        totals.append(fa.submit(np.max, x, executor=pool))
        live += 1
    assert [total.result() for total in totals] == [0, 1, 2]


def test_a_worker_unmaps_a_segment_soon_after_the_parent_drops_it(pool):
    for make in (fa.FloatBuffer, fa.to_shared_memory):
        weights = fa.WeightMap({"w": make(BIG)})
        inode = call(pool, probes.inspect, weights)["w"][1]
        assert inode in probes.segments_of(pool)
        del weights
        eventually(lambda: inode not in probes.segments_of(pool) | probes.segments())  # noqa: B023


def test_an_array_that_a_worker_keeps_stays_valid(pool):
    x = fa.FloatBuffer(BIG)
    inode = call(pool, probes.backing, x)[1]
    call(pool, probes.keep, x)
    del x
    eventually(lambda: inode not in probes.segments())
    assert call(pool, probes.kept_total) == BIG.sum()
    eventually(lambda: inode not in probes.segments_of(pool))


@posix_only("forks")
def test_a_forked_worker_does_not_pin_copies_that_were_made_for_others(pool):
    x = fa.FloatBuffer(BIG)
    inode = call(pool, probes.backing, x)[1]
    with new_pool("fork") as later:
        assert inode not in call(later, probes.segments)


@posix_only("Windows maps shared memory read-only")
def test_a_write_through_the_read_only_flag_stays_in_the_worker(pool):
    x = fa.to_shared_memory(BIG)
    assert call(pool, probes.scribble, x) == 1
    same_bits(x, BIG)


@pytest.mark.smoke
def test_an_error_keeps_its_type_and_no_bad_call_breaks_the_pool(pool):
    error = fa.submit(probes.raise_picky, executor=pool).exception()
    assert (type(error), str(error), error.code) == (probes.Picky, "x has code 3", 3)
    assert "in raise_picky" in "".join(traceback.format_exception(error))
    for fn, args in [(probes.Unreadable, ()), (str, (probes.Unreadable(),))]:
        with pytest.raises(ValueError, match="not a number"):
            call(pool, fn, *args)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        call(pool, lambda: 1)
    assert call(pool, int, "5") == 5


def test_a_cancelled_call_does_not_run(pool, tmp_path):
    gate = probes.Gate()
    busy = [fa.submit(probes.pass_gate, gate.address, executor=pool)]
    busy += [fa.submit(int, executor=pool) for _ in range(4)]
    cancelled = fa.submit((tmp_path / "ran").touch, executor=pool)
    with gate:
        assert cancelled.cancel()
    assert call(pool, int) == 0 and not (tmp_path / "ran").exists()


def test_a_result_survives_its_workers_exit():
    with new_pool(max_tasks_per_child=1) as pool:
        outs = [fa.submit(np.add, BIG, i, returns=BIG, executor=pool) for i in range(2)]
    same_bits(outs[1], BIG + 1)


def test_a_killed_worker_fails_everything_downstream():
    with new_pool() as pool:
        doomed = fa.submit(probes.die, BIG, returns=BIG, executor=pool)
        queued = [fa.submit(np.negative, BIG, returns=BIG, executor=pool) for _ in range(6)]
        queued.pop(4).cancel()
        for x in (doomed, *queued, fa.submit(np.negative, doomed[0], returns=BIG[0])):
            with pytest.raises(cf.BrokenExecutor):
                x.data(timeout=PATIENCE)


@pytest.mark.skipif(
    WINDOWS or os.geteuid() != 0, reason="only root can start a worker as another user"
)
def test_a_worker_that_may_not_open_our_descriptors_gets_values():
    with new_pool("fork", initializer=os.setuid, initargs=(65534,)) as pool:
        for _ in range(2):
            same_bits(fa.submit(np.negative, BIG, returns=BIG, executor=pool), -BIG)


@linux_only("a variant of Linux")
def test_a_system_without_proc_or_memfd_gets_the_same_results(monkeypatch):
    monkeypatch.setattr("float_array.workers.process.job.SHARES_DESCRIPTORS", False)
    monkeypatch.setattr("float_array.storage.shm.segment.create_memory_file", lambda: None)
    with new_pool() as pool:
        assert call(pool, probes.backing, BIG)[0] != SHARED
        same_bits(fa.submit(np.negative, BIG, returns=BIG, executor=pool), -BIG)
        shared = fa.to_shared_memory({"w": BIG})
        assert probes.backing(shared["w"].data())[0] != SHARED
        seen = pool.submit(probes.inspect_float_arrays, shared).result()["w"]
        assert seen[1] == probes.backing(shared["w"].data())[1] != 0 and seen[3] == BIG.sum()


@pytest.mark.parametrize("method", sorted({probes.QUICKEST_START, "spawn"}))
def test_shared_arrays_cross_a_queue_by_reference_though_the_sender_drops_them(method):
    context = multiprocessing.get_context(method)
    inbox, outbox = context.SimpleQueue(), context.Queue()
    process = context.Process(target=probes.relay, args=(inbox, outbox))
    process.start()
    weights = fa.to_shared_memory({"a": BIG, "b": BIG[0]})
    weights["view"] = weights["a"].T[3:]
    inode = probes.backing(weights["a"].data())[1]
    assert len(pickle.dumps(weights)) > BIG.nbytes  # a plain pickle is still by value
    inbox.put(weights)
    del weights
    seen, back = outbox.get(timeout=PATIENCE)
    inbox.put(None)
    process.join()
    assert {entry[1] for entry in seen.values()} == {inode}
    assert probes.backing(back["a"].data())[1] == inode
    same_bits(back["view"], BIG.T[3:])
    del back
    eventually(lambda: gc.collect() is None or inode not in probes.segments())


def test_shared_arrays_cross_a_multiprocessing_pool_by_reference():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        weights = fa.to_shared_memory({"a": fa.FloatBuffer(BIG)})
        for seen in pool.map(probes.inspect_float_arrays, [weights] * 3):
            assert seen["a"][1] == probes.backing(weights["a"].data())[1]
    assert np.shares_memory(fa.to_shared_memory(weights)["a"].data(), weights["a"].data())


def test_an_array_whose_sender_has_exited_raises_when_it_is_read():
    code = """
        from multiprocessing.reduction import ForkingPickler
        sys.stdout.write(ForkingPickler.dumps(fa.to_shared_memory(np.ones(9))).hex())
    """
    x = pickle.loads(bytes.fromhex(run_python(code).stdout))
    with pytest.raises(fa.FloatArrayError, match="must stay alive"):
        x.data()


def test_nothing_is_left_after_a_kill(tmp_path):
    code = """if True:
        import concurrent.futures as cf, multiprocessing, os, sys, numpy as np, float_array as fa
        from tests.workers import probes
        pool = cf.ProcessPoolExecutor(1, multiprocessing.get_context(probes.QUICKEST_START))
        x = fa.FloatBuffer(np.ones(1 << 20))
        out = fa.submit(np.negative, x, returns=x, executor=pool).wait()
        pool.submit(len, fa.to_shared_memory(x)).result()
        print(fa.submit(lambda: 0).result(), pool.submit(os.getpid).result(), flush=True)
        sys.stdin.read()
    """
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    environment = {**os.environ, "TMPDIR": str(tmp_path)}

    def segments():
        if WINDOWS:  # a segment has a name for as long as any process holds it
            return os.listdir(tmp_path)
        held = [*probes.mappings(worker), *probes.open_files(worker)]
        return [x for x, *_ in held if (x == SHARED if LINUX else x.startswith(str(tmp_path)))]

    with subprocess.Popen([sys.executable, "-c", code], env=environment, **options) as parent:
        worker = int(parent.stdout.readline().split()[1])
        try:
            assert segments()
            parent.kill()
            eventually(lambda: not segments())  # although the worker is still alive
        finally:
            probes.kill(worker)
    assert not os.listdir(tmp_path)


@posix_only("Windows has a fixed limit of 8192")
def test_5000_arrays_and_5000_kept_results_fit_256_descriptors():
    code = """
        import concurrent.futures as cf, resource
        from float_array.storage.shm.segment import MIN_SHARED_BYTES
        from tests.workers import probes
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        weights = fa.WeightMap({str(i): fa.FloatBuffer(np.full(256, i)) for i in range(5000)})
        spec, expected = fa.Spec(MIN_SHARED_BYTES, "uint8"), 256 * sum(range(5000))
        with cf.ProcessPoolExecutor(2) as pool:
            for sent in (weights, fa.to_shared_memory(weights)):
                assert fa.submit(probes.total, sent, executor=pool).result() == expected
            kept = [
                fa.submit(np.full, spec.shape, i % 256, "uint8", returns=spec, executor=pool)
                for i in range(5000)
            ]
            assert [x[-1].item() for x in kept] == [i % 256 for i in range(5000)]
            assert probes.backing(kept[0].data())[0] == probes.SHARED
            again = fa.submit(probes.total, {str(i): kept[i] for i in range(256)}, executor=pool)
            assert again.result() == MIN_SHARED_BYTES * sum(range(256))
    """
    run_python(code, cwd=ROOT)
