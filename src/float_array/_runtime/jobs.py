"""Background calls that start when their inputs are ready, and use no thread until then."""

import operator
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import copy_context
from typing import Any, Self, TypeVar

from float_array._runtime.cell import Cell, Failure, Joined, join
from float_array._runtime.futures import copy_outcome
from float_array._runtime.pool import pool, register_exit_wait, thread_state, unfinished, user_pool
from float_array._runtime.process_hooks import unrepeatable

T = TypeVar("T")
Work = tuple[Callable[..., Any], tuple[Any, ...]]


class Job(Cell[T]):
    """A cell that computes `fn(*args)` on the library's thread pool.

    The job drops its references to `fn` and `args` before it resolves, so a long chain of jobs
    frees its intermediate values as it runs.
    """

    _pool = pool
    _fork_work: Work | None = None  # the call that a forked child runs to redo this job

    def __init__(self, fn: Callable[..., T], args: tuple[Any, ...]) -> None:
        Cell.__init__(self)  # super() would slow down each small `submit` call
        self._nested = thread_state.pool is not None
        self._call: list[Work] = [(fn, args)]

    def after(self, inputs: Cell[Any] | None) -> Self:
        """Start the job once the cell `inputs` has resolved. If that cell fails, fail the job."""
        if inputs is None or (inputs.done and inputs.failure is None):
            self.start()
        else:
            self.inputs = (inputs,)
            inputs.subscribe(self._inputs_done)
        return self

    def repeat_after_fork(self) -> Self:
        """Make a forked child rerun the job if it is unfinished. It must have no side effects."""
        self._fork_work = self._call[0]
        return self

    def on_fork(self, work: Work | None) -> None:
        """Set the call that a forked child runs to redo this job. Call it from the running job.

        None means that the job cannot be redone, so a fork waits until the job has finished.
        """
        self._fork_work = work
        if work is None:
            unrepeatable[self] = threading.get_ident()

    def resume(self) -> bool:
        if (work := self._fork_work) is not None:
            self._call = [work]
            self.after(next(iter(self.inputs), None))
        return work is not None

    def forget_work(self) -> None:
        self._fork_work = None
        unrepeatable.pop(self, None)

    def fail(self, error: BaseException | Failure) -> bool:
        self._fork_work = None
        try:
            return super().fail(error)
        finally:
            self.forget_work()
            del self, error

    def claim(self) -> Work | None:
        """Take the job's function and arguments, in order to run or cancel the job.

        Only the first caller gets them, and later callers get None. So a job runs at most once.
        """
        try:
            return self._call.pop()
        except IndexError:
            return None

    def stop(self) -> bool:
        if self.claim() is None:
            return False
        for cell in self.inputs:
            cell.unsubscribe(self._inputs_done)
        return True

    def start(self) -> None:
        self._pool.post(self._run, self._nested)

    def _start_from_callback(self) -> None:
        self.start()

    def _inputs_done(self, inputs: Cell[Any]) -> None:
        self.inputs = ()
        if inputs.failure is None:
            self._start_from_callback()
        elif self.claim() is not None:
            self.fail(inputs.failure)

    def _run(self) -> None:
        call = self.claim()
        if call is None:
            return
        try:
            holder = [call[0](*call[1])]
        except BaseException as error:
            del call
            self.fail(error)
            del self  # the traceback holds this frame; a cycle would delay logging the error
        else:
            del call
            if self._fork_work is not None:
                self._fork_work = (operator.getitem, (holder, 0))
            self.resolve_from(holder)


class UserJob(Job[T]):
    """A job that runs a user's function.

    It uses a separate thread pool, so a function that blocks cannot delay the library's own work.
    """

    _pool = user_pool

    def __init__(self, fn: Callable[..., T], args: tuple[Any, ...]) -> None:
        Job.__init__(self, copy_context().run, (fn, *args))


_executor_types: set[type] = set()


class ExecutorJob(Job[T]):
    """A cell that computes `fn(*args)` on an executor that the user supplied."""

    _future: Future[Any] | None = None

    def __init__(self, fn: Callable[..., T], args: tuple[Any, ...], executor: Executor) -> None:
        Job.__init__(self, fn, args)
        self.executor = executor
        if type(executor) not in _executor_types:
            register_exit_wait()
            _executor_types.add(type(executor))

    def stop(self) -> bool:
        future = self._future
        return super().stop() or (future is not None and future.cancel())

    def start(self) -> None:
        try:
            future = self._future = self.send()
        except Exception as error:
            if "after shutdown" in str(error):
                error.add_note(
                    "A call goes to its executor only once its arguments are ready. "
                    "Wait for the results before the executor shuts down, inside its `with` block."
                )
            self.claim()
            self.fail(error)
            return
        if future is not None:
            try:
                unfinished[future] = None
                future.add_done_callback(self._finished)
            except BaseException:  # interrupted: the callback may never run, so do not wait at exit
                unfinished.pop(future, None)
                raise

    def send(self) -> Future[Any] | None:
        """Submit the call to the executor. Return its future, or None if the job was cancelled."""
        call = self.claim()
        return call and self.executor.submit(call[0], *call[1])

    def receive(self, future: Future[Any]) -> None:
        """Resolve or fail the job with the outcome of the executor's finished future."""
        copy_outcome(self, future)

    def _start_from_callback(self) -> None:
        # Submit from another thread: a callback may hold the executor's lock, as in its shutdown.
        pool.post(self.start)

    def _finished(self, future: Future[Any]) -> None:
        self._future = None
        try:
            self.receive(future)
        except BaseException as error:
            self.fail(error)
        finally:
            unfinished.pop(future, None)
            del self, future


class ThreadPoolJob(ExecutorJob[T]):
    """A job that runs on a thread of a user's `ThreadPoolExecutor`, and resolves itself there.

    The result does not pass through the executor's future, which takes a lock for each access. That
    future only reports an error of the call, or that the executor dropped the call.
    """

    def send(self) -> Future[Any] | None:
        return self.executor.submit(self._run)

    def receive(self, future: Future[Any]) -> None:
        if not self.done and (future.cancelled() or future.exception() is not None):
            self.claim()
            copy_outcome(self, future)

    def _run(self) -> None:
        if (call := self.claim()) is not None:
            holder = [call[0](*call[1])]
            del call
            self.resolve_from(holder)


def spawn(
    fn: Callable[..., T],
    *args: Any,
    after: Cell[Any] | None = None,
    executor: Executor | None = None,
) -> Cell[T]:
    """Run `fn(*args)` in the background once the cell `after` has resolved, and return a cell.

    Pass arrays in `args` and not in a closure. If the call fails, its traceback keeps the closure
    alive.
    """
    job = Job(fn, args) if executor is None else ExecutorJob(fn, args, executor)
    return job.after(after)


_MAX_CHAIN_LENGTH = 3


class _ChainedJob(Job[T]):
    """A job that counts the unfinished jobs that must run, one after another, before it.

    `spawn_with_backpressure` uses the count to block a loop that queues such jobs faster than they
    finish.

    Attributes:
        length: The number of unfinished jobs of this class in the chain that ends with this job.
        external: A cell for everything else that the chain waits for, or None if there is nothing.
    """

    length = 1
    external: Cell[Any] | None = None


def spawn_with_backpressure(fn: Callable[..., T], *args: Any, after: Cell[Any] | None) -> Cell[T]:
    """Run `fn(*args)` in the background once the cell `after` has resolved.

    The call first blocks on `after` if that is the end of a long chain of jobs started by this
    function, and the chain waits for nothing else. Such a wait is short and cannot deadlock, unlike
    a wait for a promise or for a user's function. `fn` must have no side effects, because a forked
    child may run it again.
    """
    length = 0
    external: list[Cell[Any] | None] = []
    stack = [] if after is None else [after]
    visited = set(stack)
    while stack:
        cell = stack.pop()
        if cell.done:
            continue
        if isinstance(cell, _ChainedJob):
            length = max(length, cell.length)
            external.append(cell.external)
        elif isinstance(cell, Joined):
            unvisited = set(cell.inputs) - visited
            visited |= unvisited
            stack += unvisited
        else:
            external.append(cell)
    job = _ChainedJob(fn, args).repeat_after_fork()
    job.external = join(external)
    if after is not None and job.external is None and length >= _MAX_CHAIN_LENGTH:
        after.block()
    else:
        job.length = length + 1
    if job.external is not None:  # once done, that cell would only keep a value alive
        job.external.subscribe(lambda _: setattr(job, "external", None))
    return job.after(after)
