import asyncio
import concurrent.futures as cf
import gc
import multiprocessing
import os
import pickle
import signal
import time
from collections import deque

import numpy as np
import pytest
import trio

import float_array as fa
from float_array.storage.shm.fd_server import fd_server
from float_array.workers import buffer_pool
from tests.platforms import LINUX, WINDOWS, optional, posix_only
from tests.support import PATIENCE, ROOT, eventually, run_python, same_bits
from tests.workers import probes

SPEC = fa.Spec((512, 256))  # large enough for results to come back through shared memory


def filled(pool, value):
    array, writer = pool.promise(PATIENCE)
    with writer as out:
        out[...] = value
    return array


def is_exhausted(pool):
    try:
        pool.promise(0)
    except TimeoutError:
        return True
    return False


def inode_of(array):
    return probes.backing(np.asarray(array))[1]


def new_processes(method="spawn", **options):
    return cf.ProcessPoolExecutor(1, multiprocessing.get_context(method), **options)


@pytest.fixture(scope="module")
def processes():
    with new_processes() as executor:
        executor.submit(int).result()
        yield executor


def call(executor, fn, *args):
    return fa.submit(fn, *args, executor=executor).result(PATIENCE)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (5, 3, 2)])
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "complex128", "bool"])
def test_a_buffer_is_aligned_and_becomes_the_array_without_a_copy(shape, dtype):
    pool = fa.BufferPool(fa.Spec(shape, dtype), 1)
    array, writer = pool.promise()
    with writer as out:
        out[...] = 1
    same_bits(array, np.ones(shape, pool.spec.dtype))
    assert array.frozen and array.data().ctypes.data == out.ctypes.data
    assert out.ctypes.data % 64 == 0


def test_bad_arguments_are_refused():
    for size, error in ((0, fa.ShapeError), (-1, fa.ShapeError), (2.5, fa.DTypeError)):
        with pytest.raises(error, match="pool"):
            fa.BufferPool(SPEC, size)
    with pytest.raises(fa.ShapeError, match="Spec"):
        fa.BufferPool((3, 4), 2)
    with pytest.raises(fa.DTypeError, match="Send its arrays"):
        pickle.dumps(fa.BufferPool(SPEC, 1))


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x[3:].T,
        lambda x: x.data()[::2],
        lambda x: memoryview(x.data()),
        np.from_dlpack,
        lambda x: fa.WeightMap({"x": x}).snapshot()["x"],
        fa.to_shared_memory,
        pytest.param(lambda x: optional("torch").from_dlpack(x), marks=pytest.mark.slow),
        pytest.param(lambda x: optional("torch").Tensor and fa.to_torch(x), marks=pytest.mark.slow),
        pytest.param(lambda x: optional("jax").Array and fa.to_jax(x), marks=pytest.mark.slow),
    ],
)
def test_a_buffer_is_reused_only_after_its_last_view_or_export_is_dropped(hold):
    pool = fa.BufferPool(SPEC, 1)
    array = filled(pool, 1)
    inode, held = inode_of(array), hold(array)
    del array
    assert is_exhausted(pool) and (np.asarray(held) == 1).all()
    del held
    assert inode_of(filled(pool, 2)) == inode


def test_a_leftover_variable_keeps_its_values_and_does_not_hold_up_the_pool():
    pool, inodes, out = fa.BufferPool(SPEC, 1), set(), None
    for number in range(8):
        array, writer = pool.promise(0)
        previous = out
        with writer as out:
            out[...] = number
        assert previous is None or (previous == number - 1).all()
        assert np.shares_memory(writer.buffer, out)
        with pytest.raises(ValueError, match="WRITEABLE"):
            out.flags.writeable = True
        inodes.add(inode_of(array))
        del array, previous
    assert len(inodes) == 2
    with pytest.raises(fa.PendingError, match="returned to the pool"):
        writer.buffer  # noqa: B018


@pytest.mark.parametrize("view_of", [lambda x: x[:], lambda x: np.asarray(memoryview(x))])
def test_a_leftover_view_changes_no_array(view_of):
    pool = fa.BufferPool(SPEC, 1)
    array, writer = pool.promise()
    with writer as out:
        view = view_of(out)
        view[...] = 1
    view[...] = -1
    assert (array.data() == 1).all() and inode_of(array) and is_exhausted(pool)
    del array
    later = filled(pool, 2)
    assert (view == -1).all()
    view[...] = -2
    assert (later.data() == 2).all()


def test_a_promise_that_fails_or_is_cancelled_or_dropped_returns_its_buffer():
    pool = fa.BufferPool(SPEC, 1)
    failed, first = pool.promise(0)
    with pytest.raises(OSError, match="no signal"), first:
        raise OSError("no signal")
    cancelled, second = pool.promise(0)
    assert cancelled.cancel() and is_exhausted(pool)  # the producer may still be writing
    second.finish()
    dropped, third = pool.promise(0)
    del third
    assert not is_exhausted(pool)
    for array, error in ((failed, OSError), (dropped, fa.PendingError)):
        with pytest.raises(error):
            array.data()


def test_a_timeout_says_what_holds_the_buffers():
    pool = fa.BufferPool(SPEC, 2)
    held = filled(pool, 1), pool.promise()
    with pytest.raises(TimeoutError, match=r"1 held by an array.*1 held by a writer.*del frame"):
        pool.promise(0.01)
    del held
    assert not is_exhausted(pool)


def test_a_long_wait_is_explained_in_the_log(monkeypatch, caplog):
    monkeypatch.setattr(buffer_pool, "_WARN_SECONDS", 0)
    pool = fa.BufferPool(SPEC, 1)
    held = filled(pool, 1)
    waiting = fa.submit(filled, pool, 2)
    eventually(lambda: "del frame" in caplog.text)
    del held
    assert waiting.result(PATIENCE)[0, 0].item() == 2


def test_a_buffer_that_only_a_reference_cycle_holds_is_collected():
    pool = fa.BufferPool(SPEC, 1)
    gc.disable()
    try:
        for timeout in (0, PATIENCE):
            cycle = [filled(pool, 1)]
            cycle.append(cycle)
            del cycle
            pool.promise(timeout)
    finally:
        gc.enable()


def test_waiters_are_served_in_order_and_a_newcomer_does_not_jump_the_queue():
    pool, order = fa.BufferPool(SPEC, 1), []
    held = filled(pool, 0)

    def take(number):
        taken = pool.promise(PATIENCE)
        order.append(number)
        del taken

    with cf.ThreadPoolExecutor(5) as threads:
        for number in range(5):
            threads.submit(take, number)
            eventually(lambda: len(pool._waiters) > number)  # noqa: B023
        del held
        take(5)
    assert order == [*range(6)]


def test_an_asyncio_task_that_is_cancelled_after_it_was_served_loses_no_buffer():
    async def main():
        pool = fa.BufferPool(SPEC, 1)
        held = filled(pool, 1)
        first, second = (asyncio.create_task(pool.promise_async()) for _ in range(2))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.promise_async(), 0.01)
        del held
        assert is_exhausted(pool)  # the buffer went to `first`, which has not run yet
        first.cancel()
        array, writer = await asyncio.wait_for(second, PATIENCE)
        assert first.cancelled() and array.shape == writer.buffer.shape

    asyncio.run(main())


@posix_only("trio does not start under Wine")
def test_trio_tasks_share_a_pool_and_can_be_cancelled():
    pool, seen = fa.BufferPool(SPEC, 2), []

    async def produce(number):
        array, writer = await pool.promise_async()
        with writer as out:
            out[...] = number
            await trio.sleep(0)
        seen.append(await fa.submit(np.max, array))

    async def main():
        held = pool.promise(), pool.promise()
        with trio.move_on_after(0.01):
            await produce(-1)
        del held
        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                for number in range(20):
                    nursery.start_soon(produce, number)

    trio.run(main)
    assert sorted(seen) == [*range(20)]


def test_threads_never_share_a_buffer_or_exceed_the_size():
    pool, users = fa.BufferPool(fa.Spec(64), 3), set()

    def work(seed):
        for number in range(seed * 1000, seed * 1000 + 150):
            array = filled(pool, number)
            users.add(number)
            time.sleep(0)
            assert len(users) <= 3 and (array.data() == number).all()
            users.remove(number)
            del array

    with cf.ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))


@pytest.mark.slow
@posix_only("uses a timer signal")
def test_interrupts_at_random_moments_lose_no_buffer():
    code = """
        import random, signal
        from collections import deque
        sys.unraisablehook = lambda _: None
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        pool, held = fa.BufferPool(fa.Spec(8), 2), deque(maxlen=1)
        def step():
            array, writer = pool.promise(30)
            with writer as out:
                out[...] = 1
            held.append(array)
            try:
                spare = pool.promise(30), pool.promise(0.0002)
            except TimeoutError:
                pass
        random.seed(0)
        for _ in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                step()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        held.clear()
        print(len([pool.promise(30) for _ in range(2)]))
    """
    assert run_python(code).stdout == "2\n"


def test_a_cancelled_task_group_cancels_a_promise_of_a_pool():
    with fa.TaskGroup() as group:
        array, writer = fa.BufferPool(SPEC, 1).promise()
        group.cancel()
    assert writer.cancelled and array.done()


def test_a_cancelled_task_group_ends_the_wait_of_a_producer_for_a_buffer():
    pool = fa.BufferPool(SPEC, 1)
    held = filled(pool, 1)
    with fa.TaskGroup() as group:
        assert is_exhausted(pool) and not group._promises
        producer = fa.submit(pool.promise, PATIENCE)
        eventually(lambda: pool._waiters)
        group.cancel()
    assert producer.cancelled()
    del held
    assert not is_exhausted(pool)


def test_a_worker_maps_each_buffer_once_and_unmaps_it_when_the_pool_is_dropped(processes):
    pool, seen = fa.BufferPool(SPEC, 1), set()
    for number in range(5):
        array = filled(pool, number)
        found = call(processes, probes.inspect, {"x": array})["x"]
        assert found[1] == inode_of(array) and found[3] == number * array.size
        seen.add(found[:3] if LINUX or WINDOWS else found[:2])  # macOS maps it for each call
        del array
    assert len(seen) == 1
    del pool
    eventually(lambda: found[1] not in probes.segments_of(processes) | probes.segments())


def test_a_worker_that_keeps_its_argument_holds_the_buffer_until_it_drops_it(processes):
    pool = fa.BufferPool(SPEC, 1)
    result = call(processes, probes.keep_and_return, filled(pool, 1))
    with pytest.raises(TimeoutError, match="1 held by another process"):
        pool.promise(0.01)
    assert call(processes, probes.kept_total) == 512 * 256
    filled(pool, 2)
    assert (result == 1).all()


def test_a_reference_cycle_in_an_idle_worker_does_not_hold_a_buffer(processes):
    pool = fa.BufferPool(SPEC, 1)
    for number in range(2):
        call(processes, probes.keep_in_cycle, filled(pool, number))
    assert filled(pool, 2)[0, 0].item() == 2


@posix_only("Windows maps shared memory read-only")
def test_a_page_that_a_worker_wrote_to_does_not_hide_a_later_frame(processes):
    pool = fa.BufferPool(SPEC, 1)
    for number in range(12):
        fn = probes.scribble_and_return if number % 4 == 3 else probes.identity
        assert (call(processes, fn, filled(pool, 10 * number)) == 10 * number).all()


@pytest.mark.parametrize("returns", [SPEC, None])
def test_results_reuse_segments_but_never_one_that_is_still_read(processes, returns):
    pool, rng, kept, inodes = fa.BufferPool(SPEC, 3), np.random.default_rng(0), deque(), []
    for number in range(40):
        out = fa.submit(np.negative, filled(pool, number), returns=returns, executor=processes)
        values = out.data(timeout=PATIENCE) if returns else out.result(PATIENCE)
        assert (values == -number).all() and values.flags.writeable == (returns is None)
        inodes.append(inode_of(values))
        if returns is None:
            values[0] = 99  # must not show in a later result
        if rng.random() < 0.3:
            kept.append((number, values[1:]))
        if len(kept) > 3:
            kept.popleft()
        assert all((view == -n).all() for n, view in kept)
    assert len(set(inodes)) < 30
    del out, values, kept
    eventually(lambda: not {*inodes} & (probes.segments() | probes.segments_of(processes)))


def test_a_result_that_a_worker_keeps_is_not_overwritten(processes):
    def full(value, spec=SPEC):
        return fa.submit(np.full, spec.shape, value, spec.dtype, returns=spec, executor=processes)

    for number in range(3):
        full(number).wait()
    call(processes, probes.keep, full(1))
    for number in range(2, 8):  # results of another size do not fit the recycled segments
        spec = SPEC if number % 3 else fa.Spec(1 << 18)
        same_bits(full(number, spec), np.full(spec.shape, number, "float32"))
    assert call(processes, probes.kept_total) == 512 * 256


@pytest.mark.slow
def test_a_killed_worker_costs_the_pool_no_buffer():
    pool = fa.BufferPool(SPEC, 2)
    with new_processes(probes.QUICKEST_START) as executor:
        call(executor, probes.keep, filled(pool, 1))
        with pytest.raises(cf.BrokenExecutor):
            call(executor, probes.die, filled(pool, 2))
    assert len([filled(pool, 3), filled(pool, 4)]) == 2


@pytest.mark.slow
@posix_only("stops a process with a signal")
def test_a_call_that_a_killed_worker_never_received_costs_the_pool_no_buffer():
    pool = fa.BufferPool(SPEC, 1)
    with new_processes("fork") as executor:
        worker = call(executor, os.getpid)
        os.kill(worker, signal.SIGSTOP)
        queued = fa.submit(id, probes.Report("frame", filled(pool, 1)), executor=executor)
        eventually(lambda: fd_server._offered)
        os.kill(worker, signal.SIGKILL)
        assert isinstance(queued.exception(PATIENCE), cf.BrokenExecutor)
    assert filled(pool, 2)[0, 0].item() == 2


def test_useless_garbage_collections_become_rare():
    pool, collections = fa.BufferPool(SPEC, 1), []
    held = filled(pool, 1)
    gc.callbacks.append(lambda _, info: collections.append(info["generation"]))
    try:
        assert all(is_exhausted(pool) for _ in range(200))
    finally:
        gc.callbacks.pop()
    assert held.done() and 0 < collections.count(2) < 200  # two entries for each collection


@posix_only("forks")
def test_a_worker_that_was_forked_while_a_buffer_was_in_use_does_not_hold_it():
    pool = fa.BufferPool(SPEC, 1)
    with new_processes("fork") as executor:
        for number in range(3):
            assert call(executor, np.max, filled(pool, number)) == number


@posix_only("forks")
def test_a_forked_child_and_its_parent_do_not_change_each_others_arrays():
    pool, context = fa.BufferPool(SPEC, 2), multiprocessing.get_context("fork")
    held, (unfinished, writer) = [filled(pool, 1)], pool.promise()
    writer.buffer[...] = 2
    refilled = context.Event()

    def child():
        assert refilled.wait(PATIENCE) and (held[0].data() == 1).all()
        writer.buffer[...] = -1
        assert [filled(pool, -2), filled(pool, -3)]

    process = context.Process(target=child)
    process.start()
    writer.finish()
    held.clear()
    later = filled(pool, 3)
    refilled.set()
    process.join()
    assert process.exitcode == 0 and (unfinished.data() == 2).all() and (later.data() == 3).all()


@pytest.mark.parametrize("ending", ["drop", "kill"])
def test_an_array_on_a_queue_holds_its_buffer_until_the_receiver_lets_go(ending):
    pool, context = fa.BufferPool(SPEC, 1), multiprocessing.get_context(probes.QUICKEST_START)
    inbox, outbox = context.SimpleQueue(), context.SimpleQueue()
    process = context.Process(target=probes.hold, args=(inbox, outbox), daemon=True)
    process.start()
    array = filled(pool, 1)
    inode = inode_of(array)
    inbox.put(array)
    del array
    assert is_exhausted(pool)
    inbox.put(True)
    assert outbox.get() == (inode, 1) and is_exhausted(pool)
    if ending == "drop":
        inbox.put(False)
    else:
        probes.kill(process.pid)
    assert inode_of(filled(pool, 2)) == inode
    inbox.put(None)
    process.join()


@pytest.mark.slow
def test_a_dask_cluster_gets_every_frame_and_returns_the_buffers():
    pytest.importorskip("distributed")
    from tests.workers.cluster import local_cluster

    pool = fa.BufferPool(SPEC, 2)
    with local_cluster(1) as client:
        executor = fa.DaskExecutor(client)
        outs = [
            fa.submit(np.negative, filled(pool, number), returns=SPEC, executor=executor)
            for number in range(6)
        ]
        assert [set(out.data().flat) for out in outs] == [{-number} for number in range(6)]
        rows = [fa.submit(np.max, filled(pool, n)[:2], executor=executor) for n in range(6)]
        assert [row.result() for row in rows] == list(range(6))


def test_without_proc_the_frames_are_sent_by_value(monkeypatch, processes):
    monkeypatch.setattr("float_array.workers.process.job.SHARES_DESCRIPTORS", False)
    monkeypatch.setattr("float_array.storage.shm.recycling.reopen", lambda _: os.stat("none/fd"))
    pool = fa.BufferPool(SPEC, 1)
    call(processes, probes.keep, filled(pool, 1))
    assert processes.submit(np.max, filled(pool, 2)).result().item() == 2
    filled(pool, 3)
    assert call(processes, probes.kept_total) == 512 * 256


@pytest.mark.slow
@posix_only("Windows has a fixed limit of 8192")
def test_a_pool_may_have_more_buffers_than_the_process_has_descriptors():
    code = """
        import concurrent.futures as cf, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        pool = fa.BufferPool(fa.Spec(16), 200)
        with cf.ProcessPoolExecutor(1) as processes:
            for start in (0, 200):
                arrays = []
                for number in range(start, start + 200):
                    array, writer = pool.promise(30)
                    with writer as out:
                        out[...] = number
                    arrays.append(array)
                firsts = fa.submit(np.max, arrays, 1, executor=processes).result()
                assert firsts.tolist() == [*range(start, start + 200)]
                del array
    """
    run_python(code, cwd=ROOT)
