"""`TaskGroup`, which ties background work to a `with` block so that none of it outlives the block.

Like a cell, a group takes no lock. A thread that adds work first records it and then reads the
group's state. A thread that changes the state does so first and then reads the recorded work. So at
least one of the two sees the other.
"""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from float_array._runtime import process_hooks
from float_array._runtime.cell import Cell, Failure
from float_array._runtime.event_loops import await_shielded
from float_array._runtime.jobs import Job

J = TypeVar("J", bound=Job[Any])

_current: ContextVar["TaskGroup | None"] = ContextVar("task_group", default=None)


class TaskGroup:
    """A `with` or `async with` block that waits for, or cancels, the work that is started in it.

    Without a group, a call still runs after its caller has timed out or failed. A group owns the
    `submit` calls, ops and promises that are started inside the block, also by the functions that
    those calls run on threads, and by asyncio or trio tasks that the block starts.

    At a normal exit, the group blocks until its calls, ops and saves are done. It then raises the
    first error that nobody has read. On an exception, a cancellation or Ctrl-C, the group cancels
    its promises and all calls and ops that have not started, and blocks until the running ones are
    done. It never cancels a `save_async` or a `publish`. Groups can be nested, and a group can be
    entered only once.
    """

    def __init__(self) -> None:
        self._calls: dict[Cell[Any], None] = {}  # the unfinished calls and ops, in order
        self._promises: dict[Cell[Any], None] = {}
        self._saves: dict[Cell[Any], Cell[Any] | None] = {}  # each with the inputs it waits for
        self._failures: dict[Failure, None] = {}
        self._max_failures = 64  # when there are this many, those that were read are dropped
        self._parent: TaskGroup | None = None
        self._children: set[TaskGroup] = set()
        self._process: object = None  # the process in which the block is running, if it is
        self._entered = self._cancelled = False
        self._wakeup: Cell[Any] = (
            Cell()
        )  # what the exit waits for while a save's inputs are pending

    def cancel(self) -> None:
        """Cancel the group's promises, and its calls and ops that have not started. Never blocks.

        Work that is started in the group later is cancelled too, and so are nested groups. Reading
        a cancelled result raises CancelledError. Any thread may call this method.
        """
        self._cancelled = True
        for cell in (*self._calls.copy(), *self._promises.copy()):
            cell.abort()
        for child in self._children.copy():
            child.cancel()
        self._wakeup.resolve(None)

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("This TaskGroup was already entered. Create a new one.")
        self._entered, self._process = True, process_hooks.process
        self._parent = parent = _first_open(_current.get())
        if parent is not None:
            parent._children.add(self)
            self._cancelled |= parent._cancelled
        _current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._wait()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            try:
                if error is not None:
                    self.cancel()
                    self._wait()
            finally:
                self._close(raise_unread=error is None)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                await self._wait_async()
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            try:
                if error is not None:
                    self.cancel()
                    await await_shielded(self._wait_async)
            finally:
                self._close(raise_unread=error is None)

    def _wait(self) -> None:
        for cell in self._unfinished():
            cell.block()

    async def _wait_async(self) -> None:
        for cell in self._unfinished():
            await _finished(cell)

    def _unfinished(self) -> Iterator[Cell[Any]]:
        """Yield each cell that the exit must wait for, including those that are added meanwhile."""
        while self._process is process_hooks.process:  # a forked child has none of the work
            cells = [*self._calls.copy()] or [
                save
                for save, inputs in self._saves.copy().items()
                # After a cancellation, the inputs from outside the group may never be ready.
                if inputs is None or inputs.done or not self._cancelled
            ]
            if not cells:
                return
            for cell in cells:
                if (inputs := self._saves.get(cell)) is not None and not inputs.done:
                    yield self._ready_or_cancelled(inputs)
                    continue
                if self._cancelled and cell in self._calls:
                    cell.abort()  # again, in case it was on its way to an executor the first time
                yield cell
                self._on_done(cell)  # this thread may wake before the callback has run

    def _ready_or_cancelled(self, inputs: Cell[Any]) -> Cell[Any]:
        """Return a cell that resolves when `inputs` is done or the group is cancelled."""
        wakeup = self._wakeup = Cell()
        wakeup.inputs = (inputs,)  # so that a wait detects a deadlock with an event loop
        inputs.subscribe(lambda _: wakeup.resolve(None))
        if self._cancelled:
            wakeup.resolve(None)
        return wakeup

    def _close(self, raise_unread: bool) -> None:
        """Stop accepting work, and pass what is unfinished to the enclosing group."""
        is_same_process, self._process = self._process is process_hooks.process, None
        parent = self._parent
        if _current.get() is self:
            _current.set(parent)
        if parent is not None:
            parent._children.discard(self)
        for cell in self._promises.copy() if is_same_process else ():
            if cell.done:
                self._on_done(cell)
            elif (owner := _first_open(parent)) is not None:
                owner._add(owner._promises, cell)
        failures, self._failures = self._failures, {}
        if not raise_unread:
            return
        for failure in failures.copy():
            if not failure.seen:
                for other in failures.copy():  # a broken pool gives one error to all its calls
                    if other.error is failure.error:
                        other.seen = True
                raise failure.read()
        if parent is not None and parent._cancelled:
            raise CancelledError("The enclosing TaskGroup was cancelled.")

    def _add(self, members: dict[Cell[Any], Any], cell: Cell[Any], inputs: object = None) -> None:
        members[cell] = inputs
        cell.subscribe(self._on_done)
        if self._cancelled and members is not self._saves:
            cell.abort()

    def _on_done(self, cell: Cell[Any]) -> None:
        failure, failures = cell.failure, self._failures
        if failure is not None and not failure.seen and self._process is not None:
            failures[failure] = None
            if len(failures) >= self._max_failures:
                for read in [x for x in failures.copy() if x.seen]:
                    failures.pop(read, None)
                self._max_failures = 64 + 2 * len(failures)
        for members in (self._calls, self._promises, self._saves):
            members.pop(cell, None)


async def _finished(cell: Cell[Any]) -> None:
    """Wait until `cell` is done, without raising its error or marking the error as read."""
    done: Cell[Any] = Cell()

    def wake(_: object) -> None:
        done.resolve(None)

    cell.subscribe(wake)
    try:
        await done
    finally:
        cell.unsubscribe(wake)


def _first_open(group: TaskGroup | None) -> TaskGroup | None:
    """Return `group`, or the nearest group around it whose block has not ended.

    A task that outlives a block, and a worker that was forked in one, still see the block's group.
    """
    while group is not None and group._process is not process_hooks.process:
        group = group._parent
    return group


def in_group() -> bool:
    """Return whether the calling code runs inside a `TaskGroup`."""
    return _first_open(_current.get()) is not None


def start_in_group(job: J, inputs: Cell[Any] | None) -> J:
    """Start a call or an op once `inputs` has resolved, as a member of the current group if any."""
    group = _current.get()
    if group is None or (group := _first_open(group)) is None:
        return job.after(inputs)
    try:
        group._add(group._calls, job)  # first, so that a cancelled group never starts the job
        return job if job.done else job.after(inputs)
    except BaseException:  # after Ctrl-C, the group must not wait for a job that never started
        job.cancel()
        raise


def add_promise(cell: Cell[Any]) -> None:
    """Let the current group, if any, cancel `cell` and raise its error, but not wait for it."""
    if (group := _first_open(_current.get())) is not None:
        group._add(group._promises, cell)


def add_save(cell: Cell[Any], inputs: Cell[Any] | None) -> None:
    """Let the current group, if any, wait for a save and raise its error, but not cancel it.

    `inputs` is the cell that must resolve before the save can start.
    """
    if (group := _first_open(_current.get())) is not None:
        group._add(group._saves, cell, inputs)
