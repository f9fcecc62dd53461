"""A queue of calls that run one at a time, in the order in which they were made."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from float_array._runtime import process_hooks
from float_array._runtime.cancel_scope import in_signal_handler, run_shielded
from float_array._runtime.cell import Cell
from float_array._runtime.jobs import Job
from float_array._runtime.pool import pool

T = TypeVar("T")
_Launch = Callable[[Callable[[], None]], object]

_SUPERSEDE_SECONDS = 1  # how long a signal handler waits for an earlier call's inputs

# The slices to search for a key's first or last job: one end of the list, then the whole list.
_FIRST = slice(1), slice(None)
_LAST = slice(-1, None), slice(None, None, -1)


class _QueuedJob(Job[T]):
    """A job that starts only when it reaches the front of a `SerialQueue`."""

    queue: "SerialQueue"
    key: Hashable
    launch: _Launch  # safe to call twice, because only one caller can claim the job
    needs: Cell[Any] | None  # the cell that must resolve before the job can run

    def start(self) -> None:
        self.queue._advance(self.key)

    def finish_as(self, other: Cell[T]) -> None:
        self._set_outcome(other.value, other.failure)


class _QueueState:
    """The jobs and waiters of a `SerialQueue` in one process.

    All keys share one list of jobs. A list for each key would have to be removed once it is empty,
    and no atomic operation can do that.
    """

    def __init__(self) -> None:
        self.jobs: list[_QueuedJob[Any]] = []
        self.background: dict[Cell[Any], None] = {}  # unfinished calls of `run`, in order
        self.capacity_waiters: set[Cell[None]] = set()  # one per `wait_for_capacity` call

    def find(self, key: Hashable, parts: tuple[slice, slice]) -> _QueuedJob[Any] | None:
        for part in parts:
            for job in self.jobs[part]:  # a copy, so that other threads cannot shift the items
                if job.key == key:
                    return job
        return None


class SerialQueue:
    """Runs the calls that have the same key one at a time, in call order.

    A call that fails or is cancelled does not block the later ones. Adding a call is one atomic
    step, and any thread that uses the queue advances it, so a signal handler can safely interrupt a
    caller at any point. In a forked child, the queue starts empty.
    """

    def __init__(self) -> None:
        self._by_process: dict[object, _QueueState] = {}

    @property
    def _state(self) -> _QueueState:
        known, process = self._by_process, process_hooks.process
        return known.get(process) or known.setdefault(process, _QueueState())

    def run(
        self, fn: Callable[..., T], *args: Any, after: Cell[Any] | None = None, key: Hashable = None
    ) -> Cell[T]:
        """Queue `fn(*args)` to run in the background, and return its cell.

        It starts once the earlier calls with the same `key` are done and the cell `after` has
        resolved.
        """
        return self._enqueue(_QueuedJob(fn, args), None, after, key)

    def run_quick(self, fn: Callable[..., T], *args: Any) -> Cell[T]:
        """Queue a short call, and return its cell.

        The thread that finishes the previous call runs it. If the queue is empty, it has run by the
        time this method returns. It does not count towards `has_capacity`.
        """
        return self._enqueue(_QueuedJob(fn, args), run_shielded, None, None)

    def run_inline(self, fn: Callable[[], None], after: Cell[Any] | None, key: Hashable) -> None:
        """Queue `fn`, block until earlier calls with `key` are done, and run it on this thread.

        `fn` also waits for the cell `after`. The caller must be inside `run_shielded`. If a signal
        handler makes this call, earlier calls whose inputs stay pending are skipped, because only
        the interrupted code may be able to provide those inputs. The skipped calls get the outcome
        of this call.
        """
        job, at_front = _QueuedJob(fn, ()), Cell[Any]()
        job.subscribe(at_front.resolve)
        try:
            self._enqueue(job, at_front.resolve, after, key)
            while not at_front.done:
                with suppress(TimeoutError):
                    at_front.block(_SUPERSEDE_SECONDS)
                if not at_front.done:
                    self._supersede_blocked(job)
            job._run()
        finally:
            job.cancel()
            del fn, at_front
        job.result()

    def has_capacity(self, limit: int) -> bool:
        """Return whether fewer than `limit` of the calls queued by `run` are unfinished."""
        return len(self._state.background) < limit

    def wait_for_capacity(self, limit: int) -> None:
        """Block until fewer than `limit` of the calls queued by `run` are unfinished.

        Raises PendingError if the oldest of those calls needs the event loop that this thread is
        running, because the wait would then deadlock.
        """
        while not self.has_capacity(limit):
            waiter, state = Cell[None](), self._state
            waiter.inputs = tuple(state.background.copy())[:1]
            try:
                state.capacity_waiters.add(waiter)
                if not self.has_capacity(limit):
                    waiter.block()
            finally:
                state.capacity_waiters.discard(waiter)

    def _enqueue(
        self, job: _QueuedJob[T], launch: _Launch | None, after: Cell[Any] | None, key: Hashable
    ) -> Cell[T]:
        state = self._state
        job.queue, job.key, job.launch, job.needs = self, key, launch or pool.post, after
        job.subscribe(self._on_done)
        if after is not None:
            job.after(after)
        if (first := state.find(key, _FIRST)) is not None:
            job.inputs += (first, state.find(key, _LAST) or first)
        try:  # the two updates make no function call, so no signal handler runs between them
            if launch is None:
                state.background[job] = None
            state.jobs += (job,)
            self._after_enqueue(job)
        except BaseException:
            self._after_enqueue(job)
            raise
        return job

    def _after_enqueue(self, job: _QueuedJob[Any]) -> None:
        if job.done:  # its inputs failed, so `_on_done` may have run before it was added
            self._on_done(job)
        else:
            self._advance(job.key)

    def _advance(self, key: Hashable) -> None:
        """Drop the finished jobs of `key`, and start the next one if its inputs are ready."""
        while (first := (state := self._state).find(key, _FIRST)) is not None:
            if not first.done:
                needs = first.needs
                if first._call and (needs is None or (needs.done and needs.failure is None)):
                    first.inputs, first.needs = (), None
                    first.launch(first._run)
                return
            with suppress(ValueError):  # another thread removed it
                state.jobs.remove(first)

    def _on_done(self, job: Any) -> None:
        job.inputs, job.needs, job.launch = (), None, id  # frees its inputs, breaks a cycle
        state = self._state
        state.background.pop(job, None)
        self._advance(job.key)
        for waiter in state.capacity_waiters.copy():
            waiter.resolve(None)

    def _supersede_blocked(self, job: _QueuedJob[None]) -> None:
        """If a signal handler queued `job`, skip the earlier calls whose inputs are pending.

        Only the interrupted code may be able to provide those inputs, so waiting could deadlock.
        The skipped calls later resolve or fail together with `job`.
        """
        jobs = self._state.jobs
        same_key = [other for other in jobs[:] if other.key == job.key]
        earlier = same_key[: same_key.index(job)] if job in same_key else []
        blocked = [other for other in earlier if (needs := other.needs) and not needs.done]
        if blocked and in_signal_handler():
            for other in blocked:
                if other.stop():
                    jobs.remove(other)
                    job.subscribe(other.finish_as)
            self._advance(job.key)
