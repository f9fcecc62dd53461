"""Calls that start when their inputs have arrived, and hold no worker until then."""

import operator
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import copy_context
from typing import Any, Self, TypeVar

from float_array._runtime.cell import Cell
from float_array._runtime.failure import Failure
from float_array._runtime.futures import settle
from float_array._runtime.pool import finish_first_at_exit, here, pool, unfinished, user_pool
from float_array._runtime.process_hooks import unrepeatable

T = TypeVar("T")
Work = tuple[Callable[..., Any], tuple[Any, ...]]


class Job(Cell[T]):
    """`fn(*args)` on the library's pool. It lets go of both before its result appears."""

    _pool = pool
    _again: Work | None = None  # what a forked child runs in its place

    def __init__(self, fn: Callable[..., T], args: tuple[Any, ...]) -> None:
        super().__init__()
        self._nested = here.pool is not None
        self._call: list[Work] = [(fn, args)]

    def after(self, inputs: Cell[Any] | None) -> Self:
        """Start once `inputs` has ended well, or end with its failure."""
        if inputs is None or (inputs.done and inputs.failure is None):
            self.start()
        else:
            self.inputs = (inputs,)
            inputs.subscribe(self._inputs_ended)
        return self

    def repeat_after_fork(self) -> Self:
        """Have a forked child run it again if it had not ended. It must have no side effects."""
        self._again = self._call[0]
        return self

    def on_fork(self, work: Work | None) -> None:
        """From within the job: change what a child would run. With None, a fork waits for it."""
        self._again = work
        if work is None:
            unrepeatable[self] = threading.get_ident()

    def resume(self) -> bool:
        if (work := self._again) is not None:
            self._call = [work]
            self.after(next(iter(self.inputs), None))
        return work is not None

    def forget_work(self) -> None:
        self._again = None
        unrepeatable.pop(self, None)

    def fail(self, error: BaseException | Failure) -> bool:
        self._again = None
        try:
            return super().fail(error)
        finally:
            self.forget_work()
            del self, error

    def claim(self) -> Work | None:
        """Take the call. Of those who would run it or cancel it, only the first gets it."""
        try:
            return self._call.pop()
        except IndexError:
            return None

    def stop(self) -> bool:
        if self.claim() is None:
            return False
        for cell in self.inputs:
            cell.unsubscribe(self._inputs_ended)
        return True

    def start(self) -> None:
        self._pool.post(self._run, self._nested)

    def _start_from_callback(self) -> None:
        self.start()

    def _inputs_ended(self, inputs: Cell[Any]) -> None:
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
            box = [call[0](*call[1])]
        except BaseException as error:
            del call
            self.fail(error)
            del self  # the traceback keeps this frame, and a cycle would delay the report
        else:
            del call
            if self._again is not None:
                self._again = (operator.getitem, (box, 0))
            self.resolve_from(box)


class UserJob(Job[T]):
    """A job that runs a user's function. However long it sleeps, the library's work goes on."""

    _pool = user_pool

    def __init__(self, fn: Callable[..., T], args: tuple[Any, ...]) -> None:
        super().__init__(copy_context().run, (fn, *args))


_executor_kinds: set[type] = set()


class ExecutorJob(Job[T]):
    """`fn(*args)` on an executor of the user's."""

    _future: Future[Any] | None = None

    def __init__(self, fn: Callable[..., T], args: tuple[Any, ...], executor: Executor) -> None:
        super().__init__(fn, args)
        self.executor = executor
        if type(executor) not in _executor_kinds:
            finish_first_at_exit()
            _executor_kinds.add(type(executor))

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
            except BaseException:  # an interrupt: the exit must not wait for a callback
                unfinished.pop(future, None)
                raise

    def send(self) -> Future[Any] | None:
        """Hand the call to the executor."""
        call = self.claim()
        return call and self.executor.submit(call[0], *call[1])

    def receive(self, future: Future[Any]) -> None:
        """Take in what the executor gave back."""
        settle(self, future)

    def _start_from_callback(self) -> None:
        # A callback may be running under the executor's own lock, as during its shutdown.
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


def spawn(
    fn: Callable[..., T],
    *args: Any,
    after: Cell[Any] | None = None,
    executor: Executor | None = None,
) -> Cell[T]:
    """Run `fn(*args)` in the background, once `after` has ended well.

    Pass arrays in `args`, not in a closure: a kept traceback would keep the closure.
    """
    job = Job(fn, args) if executor is None else ExecutorJob(fn, args, executor)
    return job.after(after)
