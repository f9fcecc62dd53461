"""`BufferPool`, a fixed number of reusable buffers in shared memory for streaming pipelines."""

import math
import operator
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from float_array._runtime.cell import Cell
from float_array._runtime.messages import log
from float_array._runtime.pool import shield_pool
from float_array._runtime.process_hooks import after_fork
from float_array._runtime.task_group import add_promise
from float_array.arrays.deferred import DeferredFloatArray, Writer, new_promise
from float_array.base.dtypes import NDArray
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, PendingError, ShapeError
from float_array.sources.base import Source, owned
from float_array.storage.shm.recycling import Lease, RecycledSegment, Recycler
from float_array.workers.reaper import Collector

# Segments beyond the pool's size. One takes the place of a segment that the variable of
# `with writer as out` still refers to, and one takes the copy that a leftover view forces.
_EXTRA_SEGMENTS = 2

_MIN_POLL_SECONDS = 0.0005
_POLL_SECONDS = 0.05  # a longer wait may be due to a reference cycle
_WARN_SECONDS = 30
_MAX_EVENTS = 16  # they pile up while nobody waits


class _Permit:
    """The right to use one of a pool's buffers. The writer holds it first, and then the array.

    The pool refers to a permit only weakly, so a permit that is dropped anywhere is never lost.
    """

    is_finished = False


_Grant = tuple[_Permit, Lease]


class BufferPool:
    """A fixed number of reusable buffers, which gives a pipeline backpressure with no copies.

    `promise` returns a pending array and a writer, as `fa.promise` does, but waits while all the
    buffers are in use. The buffers are in shared memory and are aligned to 64 bytes, so the arrays
    reach threads and worker processes zero-copy. A buffer is used again when its array and all of
    that array's views and exports have been dropped, in every process. Any thread may use the pool.

    Creating a pool does not block. Each buffer is allocated when it is first needed, and is freed
    when the pool and the buffer's array have been dropped.

    Args:
        spec: The shape and dtype of each buffer, as a `Spec` or as an array to match.
        size: The number of arrays that can be in use at the same time.

    Raises:
        ShapeError: `spec` has no shape and dtype, or `size` is less than 1.
        DTypeError: `size` is not an integer.
    """

    def __init__(self, spec: Any, size: int) -> None:
        from float_array.workers.process import reductions  # imports multiprocessing, which is slow

        self._spec = as_spec(spec)
        try:
            self._size = operator.index(size)
        except TypeError:
            raise DTypeError(f"A pool's size is a number of buffers, not {size!r}.") from None
        if self._size < 1:
            raise ShapeError(f"A pool needs at least 1 buffer, not {size}.")
        self._nbytes = max(1, math.prod(self._spec.shape) * self._spec.dtype.itemsize)
        self._recycler = Recycler(self._size + _EXTRA_SEGMENTS, math.inf, is_awaited=True)
        self._reset()
        _pools.add(self)
        reductions.register()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # reentrant, since a signal handler may use the pool
        self._serving = threading.Lock()  # held by the thread that hands buffers to the waiters
        self._in_use: dict[RecycledSegment, weakref.ref[_Permit]] = {}
        # The waiters in order of arrival. A waiter's list gets its buffer, and nothing else refers
        # to that list, so a waiter that leaves for any reason gives the buffer back.
        self._waiters: dict[Cell[None], list[_Grant]] = {}
        self._events: SimpleQueue[object] = SimpleQueue()  # an item for each dropped permit
        self._collector = Collector()
        self._served_at = 0.0
        self._has_warned = False

    @property
    def spec(self) -> Spec:
        """The shape and dtype of each buffer."""
        return self._spec

    @property
    def size(self) -> int:
        """The number of arrays that can be in use at the same time."""
        return self._size

    def promise(self, timeout: float | None = None) -> tuple[DeferredFloatArray, Writer]:
        """Take a buffer, and return a pending array and the writer that fills it. Copies nothing.

        The call blocks while all buffers are in use. Waiters are served in order of arrival. The
        buffer is not cleared: it holds the values of an earlier array, so write every element.

        Args:
            timeout: The longest time to wait, in seconds. The default is to wait without a limit.

        Returns:
            `(array, writer)`. Pass the array to its consumers, and fill the buffer inside
            `with writer as out:`.

        Raises:
            TimeoutError: No buffer became free in time. The message says what holds the buffers.
            CancelledError: The enclosing `TaskGroup` was cancelled while no buffer was free.
            OSError: There is not enough shared memory for a buffer.
        """
        waiter: Cell[None] = Cell()
        try:
            if not self._enqueue(waiter):
                with suppress(TimeoutError):
                    waiter.block(timeout)
            if not waiter.done:
                self._collector.collect(list(self._in_use.copy().values()), is_urgent=True)
                self._serve()
                if not waiter.done:
                    raise TimeoutError(self._explain_wait(timeout or 0))
            return self._redeem(waiter)
        finally:
            if waiter in self._waiters:  # no function call, so Ctrl-C cannot come between
                del self._waiters[waiter]
            waiter.resolve(None)  # so that a TaskGroup forgets a waiter that gave up

    async def promise_async(self) -> tuple[DeferredFloatArray, Writer]:
        """Take a buffer as `promise` does, but wait without blocking the event loop.

        This works with asyncio, trio and anyio, and copies nothing. To limit the wait, use the
        event loop's timeouts. A cancelled call takes no buffer.

        Returns:
            `(array, writer)`. The buffer is not cleared, so write every element.

        Raises:
            CancelledError: The enclosing `TaskGroup` was cancelled while no buffer was free.
            OSError: There is not enough shared memory for a buffer.
        """
        waiter: Cell[None] = Cell()
        try:
            if not self._enqueue(waiter):
                await waiter
            return self._redeem(waiter)
        finally:
            if waiter in self._waiters:
                del self._waiters[waiter]
            waiter.resolve(None)

    def _enqueue(self, waiter: Cell[None]) -> bool:
        """Put a waiter at the end of the queue, and return whether it was served at once."""
        self._waiters[waiter] = []
        self._serve()
        if self._events.qsize() > _MAX_EVENTS and not self._serving.locked():
            with suppress(Empty):
                while True:
                    self._events.get_nowait()
        if not waiter.done:
            add_promise(waiter)  # a cancelled group would otherwise wait for a blocked producer
            self._events.put(None)  # a thread that is serving already may have to poll sooner
            shield_pool.post(self._serve_in_background)
        return waiter.done

    def _redeem(self, waiter: Cell[None]) -> tuple[DeferredFloatArray, Writer]:
        if waiter.failure is not None:
            waiter.result()
        return new_promise(self._spec, _PoolWriter, self, self._waiters[waiter])

    def _unserved(self) -> list[Cell[None]]:
        return [waiter for waiter in self._waiters.copy() if not waiter.done]

    def _serve(self) -> None:
        """Give the free buffers to the first waiters."""
        with self._lock:
            for segment, permit in self._in_use.copy().items():
                if permit() is None and not segment.has_readers():
                    self._in_use.pop(segment, None)
            for waiter in self._unserved():
                if self._waiters.get(waiter) == []:
                    if len(self._in_use) >= self._size:
                        return
                    try:
                        self._waiters.get(waiter, []).append(self._grant(_Permit()))
                    except OSError as error:
                        waiter.fail(error)
                self._served_at = time.monotonic()
                waiter.resolve(None)

    def _grant(self, permit: _Permit) -> _Grant:
        lease = self._recycler.lease(self._nbytes)
        lease.segment.shared_mapping()
        # The callback is not Python code, in which a Ctrl-C would be swallowed.
        self._in_use[lease.segment] = weakref.ref(permit, self._events.put)
        return permit, lease

    def _replace(self, permit: _Permit, old: Lease) -> Lease:
        """Return a lease on another segment, which counts as the same buffer as `old` did."""
        with self._lock:
            _, lease = self._grant(permit)
            self._in_use.pop(old.segment, None)
        return lease

    def _serve_in_background(self) -> None:
        """Hand out buffers as they become free, until no waiter is left or another thread does it.

        Other processes send no notice when they release a buffer, so this also polls.
        """
        while self._unserved() and self._serving.acquire(blocking=False):
            try:
                start = time.monotonic()
                while self._unserved():
                    self._poll(time.monotonic() - max(start, self._served_at))
            finally:
                self._serving.release()

    def _poll(self, waited: float) -> None:
        """Wait a moment for a free buffer, after no waiter has got one for `waited` seconds."""
        permits = list(self._in_use.copy().values())
        if waited >= _POLL_SECONDS:
            self._collector.collect(permits)
        if waited >= _WARN_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning(self._explain_wait(_WARN_SECONDS))
        is_remote = any(permit() is None for permit in permits)
        pause = min(_MIN_POLL_SECONDS + waited / 8, _POLL_SECONDS) if is_remote else _POLL_SECONDS
        with suppress(Empty):
            self._events.get(timeout=pause)
        self._serve()

    def _explain_wait(self, seconds: float) -> str:
        holders = Counter(_holder_of(permit()) for permit in self._in_use.copy().values())
        counts = ", ".join(f"{count} {holder}" for holder, count in holders.items())
        return (
            f"{self!r} had no free buffer for {seconds:g} s. In use: {counts or 'none'}. A buffer "
            "is free when its array and all views and exports of that array have been dropped. In "
            "a loop, `frame, writer = pool.promise()` still holds the previous `frame` while it "
            "waits. Delete the arrays that you no longer need (`del frame`), or use a larger pool."
        )

    def __repr__(self) -> str:
        return f"BufferPool({self._spec!r}, {self._size})"

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "A BufferPool cannot be pickled or copied. Send its arrays to the other process, or "
            "create another pool there."
        )


def _holder_of(permit: _Permit | None) -> str:
    if permit is None:
        return "held by another process, a queue or a torch tensor"
    if permit.is_finished:
        return "held by an array, a view or an unfinished call in this process"
    return "held by a writer that has not finished"


class _PoolWriter(Writer):
    """The writer of a pool's buffer, which holds the buffer only until the promise has ended.

    The ndarray that the producer fills keeps its segment from being refilled, but holds no permit.
    So a leftover variable keeps its values, and the pool uses another segment in the meantime.
    """

    def __init__(
        self, cell: Cell[Source], array: Source, pool: BufferPool, grant: list[_Grant]
    ) -> None:
        self._pool, self._grant = pool, grant[:]
        self._values: Callable[[], Source | None] = lambda: None
        super().__init__(cell, array, self._ndarray(grant[0][1], None))

    def _ndarray(self, lease: Lease, permit: _Permit | None) -> NDArray:
        """Return a segment's values: frozen if they hold a permit, and otherwise writable."""
        memory = lease.memory(lease.segment.shared_mapping(), frozen=bool(permit), owner=permit)
        return memory.array(self._pool.spec.shape, self._pool.spec.dtype, writable=not permit)

    def _freeze(self, buffer: NDArray, must_copy: bool) -> Source:
        permit, lease = self._grant[0]
        if must_copy:
            lease = self._pool._replace(permit, lease)
            self._ndarray(lease, None)[...] = buffer
        permit.is_finished = True
        source = owned(self._ndarray(lease, permit))
        self._values = weakref.ref(source)
        return source

    def _release(self) -> None:
        self._buffer, self._grant = None, []

    def _released_buffer(self) -> NDArray:
        source = self._values()
        if source is None or (values := source.peek()) is None:
            raise PendingError("This promise has ended, and its buffer has returned to the pool.")
        return values


_pools: weakref.WeakSet[BufferPool] = weakref.WeakSet()


@after_fork
def _reset_pools() -> None:
    for pool in list(_pools):
        pool._reset()
