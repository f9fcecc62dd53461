import asyncio
import gc
import os
import random
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context

import anyio
import numpy as np
import pytest
import trio

import float_array as fa
from tests.platforms import posix_only
from tests.support import PATIENCE, ROOT, eventually, run_python

SPEC = fa.Spec((4,))


class Stop(Exception):
    pass


class Gate:
    """A function that runs until it is opened, or until the group around it is cancelled."""

    def __init__(self):
        self.started, self.opened, self.finished = (threading.Event() for _ in range(3))

    def __call__(self):
        self.started.set()
        assert self.opened.wait(PATIENCE)
        self.finished.set()
        return np.ones(4, np.float32)

    def open_after(self, future):
        future.add_done_callback(lambda _: threading.Thread(target=self.opened.set).start())


def fail(text):
    raise ValueError(text)


@pytest.fixture
def one_thread():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def queue_ten(executor, ran, opens=True):
    """Start a call that blocks the executor, and ends once the ten calls behind it are done."""
    gate = Gate()
    running = fa.submit(gate, returns=SPEC, executor=executor)
    queued = [fa.submit(ran.append, i, executor=executor) for i in range(10)]
    if opens:
        gate.open_after(queued[-1])
    assert gate.started.wait(PATIENCE)
    return gate, running, queued


def test_a_normal_exit_waits_for_calls_and_ops():
    gate = Gate()
    with fa.TaskGroup():
        x = fa.submit(gate, returns=SPEC)
        y = x * 2 + 1
        assert not y.done()
        threading.Thread(target=gate.opened.set).start()
    assert y.done() and y.data().tolist() == [3] * 4


def test_a_normal_exit_raises_the_first_error_that_nobody_has_read(one_thread, caplog):
    with pytest.raises(ValueError, match="second"), fa.TaskGroup():
        first, _, third = (
            fa.submit(fail, x, executor=one_thread) for x in ("1st", "second", "3rd")
        )
        after = fa.submit(int, executor=one_thread)
        assert "1st" in str(first.exception())
    assert after.result(0) == 0
    assert "3rd" in str(third.exception(0))
    del first, _, third
    gc.collect()
    assert not caplog.records


def test_an_error_that_several_calls_share_is_raised_and_not_also_logged(caplog):
    error = Stop()
    with pytest.raises(Stop), fa.TaskGroup():
        for _ in range(3):
            fa.promise(SPEC)[1].fail(error)
    error = None
    gc.collect()
    assert not caplog.text


def test_an_error_that_was_read_through_a_later_stage_is_not_raised_again():
    with fa.TaskGroup():
        x = fa.submit(fail, "early", returns=SPEC)
        with pytest.raises(ValueError, match="early"):
            fa.submit(np.sum, x + 1).result()


def test_the_errors_of_ops_promises_and_wrong_results_are_raised():
    with pytest.raises(fa.ShapeError), fa.TaskGroup():
        fa.submit(np.ones, 5, np.float32, returns=SPEC)
    with pytest.raises(Stop), fa.TaskGroup():
        _, writer = fa.promise(SPEC)
        writer.fail(Stop())
    with pytest.raises(IndexError), fa.TaskGroup():
        fa.ops.Op("broken", lambda x: x[9], lambda spec: spec)(fa.FloatBuffer(np.ones(4)))


def test_an_exception_cancels_what_has_not_started_and_waits_for_the_rest(one_thread):
    ran = []
    with pytest.raises(Stop), fa.TaskGroup():
        gate, running, queued = queue_ten(one_thread, ran, opens=False)
        doubled = running * 2
        gate.open_after(doubled.future)
        raise Stop
    assert gate.finished.is_set() and running.data(timeout=0).all()
    assert all(x.cancelled() for x in queued) and not ran
    with pytest.raises(CancelledError):
        doubled.data(timeout=0)


def test_an_exception_cancels_promises_and_so_frees_the_calls_that_block_on_them():
    started = threading.Event()
    with pytest.raises(Stop), fa.TaskGroup():
        x, writer = fa.promise(SPEC)
        blocked = fa.submit(lambda: started.set() or x.data())
        assert started.wait(PATIENCE) and not writer.cancelled
        raise Stop
    assert writer.cancelled and blocked.done()
    writer.finish()


def test_work_from_outside_the_group_is_neither_cancelled_nor_waited_for():
    x, writer = fa.promise(SPEC)
    outside = x + 1
    with pytest.raises(Stop), fa.TaskGroup():
        inside = outside * 2
        raise Stop
    assert inside.done() and not outside.done()
    writer.finish()
    assert outside.data().all()


def test_an_unfinished_promise_passes_to_the_enclosing_group():
    with pytest.raises(Stop), fa.TaskGroup():
        with fa.TaskGroup():
            x, writer = fa.promise(SPEC)
        assert not x.done()
        raise Stop
    assert writer.cancelled


def test_an_inner_group_that_fails_leaves_the_outer_one_alone():
    with fa.TaskGroup():
        x, writer = fa.promise(SPEC)
        outer = x + 1
        with pytest.raises(Stop), fa.TaskGroup():
            inner = x + 2
            raise Stop
        later = x + 3
        writer.finish()
    assert outer.data()[0] == 1 and later.data()[0] == 3 and inner.future.cancelled()


@pytest.mark.parametrize("stock", [False, True])
def test_a_group_owns_what_its_calls_start_on_threads(stock, one_thread):
    with pytest.raises(ValueError, match="nested"), fa.TaskGroup():
        fa.submit(
            lambda: fa.submit(fail, "nested") and None, executor=one_thread if stock else None
        )


def test_cancelling_a_group_cancels_a_group_inside_one_of_its_calls():
    x, writer = fa.promise(SPEC)
    entered, went_on = threading.Event(), []

    def stage():
        with fa.TaskGroup():
            fa.submit(np.sum, x)
            entered.set()
        went_on.append(True)

    with pytest.raises(Stop), fa.TaskGroup():
        call = fa.submit(stage)
        assert entered.wait(PATIENCE)
        raise Stop
    assert call.cancelled() and not went_on
    writer.finish()


def test_a_cancelled_group_starts_nothing_more_and_exits_without_an_error():
    ran = []
    with fa.TaskGroup() as group:
        group.cancel()
        calls = [fa.submit(ran.append, i) for i in range(20)]
        _, writer = fa.promise(SPEC)
    assert all(x.cancelled() for x in calls) and writer.cancelled and not ran
    assert fa.submit(int).result() == 0


def test_code_that_outlives_a_group_starts_its_work_in_the_enclosing_one():
    with pytest.raises(ValueError, match="late"), fa.TaskGroup():
        with fa.TaskGroup() as inner:
            context = copy_context()
            inner.cancel()
        context.run(fa.submit, fail, "late")
    assert context.run(fa.submit, int).result() == 0
    with pytest.raises(RuntimeError, match="already entered"), inner:
        pass


def test_saves_and_publishes_are_waited_for_and_never_cancelled(tmp_path):
    x, writer = fa.promise(SPEC)
    with pytest.raises(Stop), fa.TaskGroup():
        saves = [fa.save_async({"w": np.full(4, i)}, tmp_path / "a") for i in range(2)]
        published = fa.Channel(tmp_path / "run").publish({"w": np.ones(4)})
        waiting = fa.save_async({"w": x}, tmp_path / "b")
        raise Stop
    assert [save.result(0) for save in saves] == [None, None] and published.result(0) == 0
    writer.finish()
    assert waiting.result() is None and fa.load(tmp_path / "a")["w"].data().all()

    with pytest.raises(ZeroDivisionError), fa.TaskGroup():
        fa.save_async({"w": fa.blockwise(lambda _: 1 / 0, x, dtype="float32")}, tmp_path / "c")


def test_cancelling_a_group_ends_its_wait_for_a_save_whose_arrays_are_pending(tmp_path):
    x, writer = fa.promise(SPEC)
    group, saves = fa.TaskGroup(), []

    def save():
        with group:
            saves.append(fa.save_async({"w": x}, tmp_path / "a"))

    exited = fa.submit(save)
    try:
        eventually(lambda: group._wakeup.inputs)
        group.cancel()
        exited.result(PATIENCE)
    finally:
        writer.finish()
    assert saves[0].result() is None


def test_a_long_lived_group_holds_no_finished_results_and_no_errors_that_were_read():
    class Error(Exception):
        pass

    def raise_error():
        raise Error

    with fa.TaskGroup():
        results = [weakref.ref(fa.submit(Gate).result()) for _ in range(10)]
        errors = [weakref.ref(fa.submit(raise_error).exception()) for _ in range(1000)]
        gc.collect()
        eventually(lambda: not any(ref() for ref in results))
        assert sum(ref() is not None for ref in errors) < 100


async def time_out_asyncio(body):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await body(lambda: timeout.reschedule(0))


async def time_out_anyio(body):
    with anyio.CancelScope() as scope:
        await body(scope.cancel)
    assert scope.cancelled_caught


LOOPS = {
    "asyncio": lambda body: asyncio.run(time_out_asyncio(body)),
    "anyio": lambda body: asyncio.run(time_out_anyio(body)),
    "trio": lambda body: trio.run(time_out_anyio, body),
}
LOOP_NAMES = ["asyncio", "anyio", pytest.param("trio", marks=posix_only("trio fails under Wine"))]


@pytest.mark.parametrize("loop", LOOP_NAMES)
@pytest.mark.parametrize("where", ["body", "exit"])
def test_an_async_timeout_cancels_the_queue_and_waits_without_blocking_the_loop(
    loop, where, one_thread
):
    ran, gate = [], Gate()

    async def open_gate_after(future):
        with anyio.CancelScope(shield=True):
            while not future.done():
                await anyio.lowlevel.checkpoint()
            await anyio.wait_all_tasks_blocked()
            gate.opened.set()

    async def body(expire):
        async with anyio.create_task_group() as tasks:
            try:
                async with fa.TaskGroup():
                    fa.submit(gate, executor=one_thread)
                    queued = [fa.submit(ran.append, i, executor=one_thread) for i in range(10)]
                    tasks.start_soon(open_gate_after, queued[-1])
                    assert gate.started.wait(PATIENCE)
                    expire()
                    if where == "body":
                        await queued[-1]
            finally:
                ran.append(gate.finished.is_set())

    LOOPS[loop](body)
    assert ran == [True]


def test_a_second_asyncio_cancellation_does_not_end_the_wait():
    gate = Gate()

    async def request():
        async with fa.TaskGroup():
            await fa.submit(gate)

    async def main():
        task = asyncio.create_task(request())
        await asyncio.to_thread(gate.started.wait)
        for _ in range(3):
            task.cancel()
            await anyio.wait_all_tasks_blocked()
        assert not task.done()
        gate.opened.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


def test_concurrent_tasks_have_separate_groups():
    async def request(x, error):
        async with fa.TaskGroup():
            y = x + 1
            await asyncio.sleep(0)
            if error:
                raise error
        return y

    async def main():
        x, writer = fa.promise(SPEC)
        good, bad = (asyncio.create_task(request(x, error)) for error in (None, Stop()))
        with pytest.raises(Stop):
            await bad
        writer.finish()
        assert (await good).data(timeout=0).all()

    asyncio.run(main())


@posix_only("fork")
def test_a_forked_child_neither_waits_for_nor_cancels_the_work_of_its_parent():
    gate = Gate()
    with fa.TaskGroup():
        call = fa.submit(gate)
        if (pid := os.fork()) == 0:
            try:
                with fa.TaskGroup():
                    own = fa.submit(int, "7")
                os._exit(own.result(0))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        gate.opened.set()
    assert call.result(0).all()


@pytest.mark.slow
def test_ctrl_c_during_the_wait_cancels_the_queue():
    run_python(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from tests.signals import signal_main_thread

        def interrupt():
            while sys._current_frames()[main].f_code.co_name not in ("block", "_wait_polling"):
                pass
            signal_main_thread()
            queued[-1]._cell.block()
            ran.append("running")

        ran, executor, main = [], ThreadPoolExecutor(1), threading.get_ident()
        try:
            with fa.TaskGroup():
                fa.submit(interrupt, executor=executor)
                queued = [fa.submit(ran.append, i, executor=executor) for i in range(10)]
        except KeyboardInterrupt:
            assert ran == ["running"], ran
        else:
            sys.exit("not interrupted")
    """,
        cwd=ROOT,
    )


@pytest.mark.parametrize("seed", range(5))
def test_no_function_of_a_random_graph_runs_after_its_group_has_exited(seed, one_thread):
    rng, running, exited, late = random.Random(seed), [], [], []

    def step(x, depth):
        running.append(None)
        if depth:
            fa.submit(step, x, depth - 1, returns=SPEC, executor=one_thread if depth % 2 else None)
        late.extend(exited)
        running.pop()
        return x + 1

    arrays = [(fa.FloatBuffer(np.zeros(4, np.float32)), 0)]
    with pytest.raises(Stop), fa.TaskGroup():
        for _ in range(200):
            x, value = rng.choice(arrays)
            y = fa.submit(step, x, rng.randrange(4), returns=SPEC) if rng.random() < 0.7 else x + 1
            arrays.append((y, value + 1))
        raise Stop
    exited.append(True)
    assert not running and all(x.done() for x, _ in arrays)
    one_thread.submit(int).result()
    assert not late
    for x, value in arrays:
        if not (isinstance(x, fa.DeferredFloatArray) and x.future.cancelled()):
            assert x.data().tolist() == [value] * 4
