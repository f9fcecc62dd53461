"""Runs a `submit` call on a process pool, and passes its large arrays through shared memory.

The parent process owns every segment, including the one for the result, so a worker may exit as
soon as it has replied. If a worker cannot open the segments, the call is sent again by value.
"""

import io
import pickle
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from functools import cache, lru_cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell, ready
from float_array._runtime.futures import copy_outcome
from float_array._runtime.jobs import ExecutorJob, Work
from float_array._runtime.pool import pool
from float_array._runtime.task_group import in_group
from float_array._runtime.tracing import Timing, record
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import NDArray
from float_array.sources.base import Source, as_payload, from_payload
from float_array.sources.materialize import values_of
from float_array.storage.local_file import checking_each_file_once
from float_array.storage.mmap import Descriptor, ProcFd
from float_array.storage.shm.fd_server import fd_server
from float_array.storage.shm.recycling import RecycledFd
from float_array.system.shm import SHARES_DESCRIPTORS
from float_array.workers.arguments import Arguments, PerWorkerRef, call_with, name_of
from float_array.workers.containers import with_private_arrays
from float_array.workers.process import reductions
from float_array.workers.process.recycled import (
    EmptySegment,
    ResultSlot,
    result_segments,
    worker_mappings,
)
from float_array.workers.process.results import Reply, read_reply, write_error, write_result
from float_array.workers.process.ticket import Ticket
from float_array.workers.returns import Check
from float_array.workers.shm_placement import ArrayExporter, SharedRegion
from float_array.workers.worker_cache import attach_and_retain, worker_cache

# The pools whose workers cannot open this process's descriptors, as when they run as another user.
_by_value_only: weakref.WeakSet[Executor] = weakref.WeakSet()

# A stream of calls names the same few segments and dtypes, which are slow to pickle and unpickle.
_dumps_cached = lru_cache(64, typed=True)(pickle.dumps)
_loads_cached = lru_cache(64)(pickle.loads)

reductions.register()


class ProcessJob(ExecutorJob[Any]):
    """A cell that computes one `submit` call on the standard process pool or on loky's."""

    def __init__(
        self, fn: Callable[..., Any], arguments: Arguments, check: Check | None, executor: Executor
    ) -> None:
        super().__init__(fn, (arguments,), executor)
        self._check = check
        self._sent: Work | None = None  # keeps the arrays and their segments alive until the reply
        self._descriptors: list[Descriptor | ProcFd] = []
        self._name = name_of(fn)
        self._output: EmptySegment | None = None
        self._slot: ResultSlot | None = None  # used instead if the result has its size
        self._secrets: list[bytes] = []  # of the tokens for arrays inside other objects
        self._awaited: Cell[Any] | None = None
        self._built_by: list[set[int]] = []  # the workers that have each `per_worker` argument
        self._omitted_arrays = False  # whether the arrays of a `per_worker` argument were not sent
        # A ticket costs several system calls, so only the calls of a TaskGroup get one.
        self._needs_ticket = in_group()
        self._ticket: Ticket | None = None

    def stop(self) -> bool:
        # Do not cancel the pool's future. On Python 3.11, a pool that breaks after that leaves its
        # other futures pending forever. A cancelled call is sent as an empty message instead, or
        # the worker skips it if it was sent already.
        if self.claim() is None and not ((ticket := self._ticket) and ticket.take()):
            return False
        self._sent = None
        return True

    def send(self) -> Future[Any] | None:
        payload: Any = LazyPayload(self)  # the worker receives it as bytes
        return None if self.done else self.executor.submit(_run_in_worker, payload)

    def pack(self) -> bytes:
        """Pickle the function and its arguments for a worker, with large arrays in shared memory.

        Return empty bytes if the call was cancelled, or if an argument holds a pending array.
        """
        by_value = self.executor in _by_value_only or not SHARES_DESCRIPTORS
        # Create the ticket before the claim, so that `stop` can always take one of the two.
        ticket = Ticket.create() if self._needs_ticket and self._call and not by_value else None
        self._ticket = ticket
        call = self._sent = self.claim()
        if call is None:
            return b""
        fn, (arguments,) = call
        sources: list[Source | None] = [*arguments.arrays]
        cached = self._find_cached(arguments)
        for ref in cached:
            sources[ref.start : ref.stop] = [None] * (ref.stop - ref.start)
        self._omitted_arrays = bool(cached)
        handles: list[ProcFd | RecycledFd] = []
        arrays: list[tuple[Any, ...] | None]
        output = spare = None
        if by_value:
            arrays = [_by_value(source) if source else None for source in sources]
        else:
            handles, arrays = self._export(sources, arguments.groups())
            self._output = result_segments.take_empty()
            output = self._output.file
            self._slot = result_segments.take(self._name)
            spare = self._slot.spare if self._slot else None
        files = _dumps_cached((tuple(handles), output, spare))
        cached_keys = [ref.key for ref in cached]
        message = (arguments.bind(fn), cached_keys, files, arrays, ticket and ProcFd.of(ticket))
        stream = io.BytesIO()
        try:
            pickler = _pickler_for(_pool_module(self.executor))(stream)
            fd_server.record_offers(self._secrets, pickler.dump, message)
        except ArgumentPending as pending:  # `receive` sends the call again when the array is ready
            self._awaited = pending.args[0]
            return b""
        return stream.getvalue()

    def _find_cached(self, arguments: Arguments) -> list[PerWorkerRef]:
        """Return the `per_worker` arguments that every worker of the pool has already built."""
        self._built_by, cached = [], []
        workers = {*(getattr(self.executor, "_processes", None) or [None])}
        for per_worker, ref in arguments.per_workers:
            self._built_by.append(pids := per_worker._built_by.setdefault(self.executor, set()))
            if workers <= pids:
                cached.append(ref)
        return cached

    def _export(
        self, sources: list[Source | None], groups: list[slice]
    ) -> tuple[list[ProcFd | RecycledFd], list[tuple[Any, ...] | None]]:
        """Return the files and segments that the worker must map, and how to rebuild each array."""
        exporter = ArrayExporter()
        needed = ([*filter(None, sources[group])] for group in groups)
        with checking_each_file_once():
            regions = iter([region for group in needed for region in exporter.export(group)])
        self._descriptors = list(exporter.descriptors.values())
        numbers = {origin: i for i, origin in enumerate(exporter.descriptors)}

        def describe(source: Source, region: SharedRegion | None) -> tuple[Any, ...]:
            if region is None:
                return _by_value(source)
            dtype = _dumps_cached(source.dtype)
            return numbers[region.origin], source.shape, dtype, region.offset, region.strides

        arrays = [describe(source, next(regions)) if source else None for source in sources]
        return exporter.handles(), arrays

    def _take_back(self) -> bool:
        """Make a call that no worker ran cancellable again. Return False if it was cancelled."""
        call, self._sent = self._sent, None
        if call is None:
            return False
        self._call.append(call)
        ticket, self._ticket = self._ticket, None
        return ticket is None or ticket.take()

    def _send_again(self) -> None:
        """Submit the call to the process pool again, after a worker returned it without running it.

        The new attempt waits for a pending array, includes the arrays of `per_worker` objects, or
        sends arrays by value, depending on what stopped the worker.
        """
        awaited, self._awaited = self._awaited, None
        if self._omitted_arrays:  # the worker had not built a `per_worker` object after all
            for pids in self._built_by:
                pids.clear()
        elif awaited is None:  # the worker could not open this process's descriptors
            _by_value_only.add(self.executor)
        (awaited or ready(None)).subscribe(lambda _: pool.post(self.start))

    def receive(self, future: Future[Any]) -> None:
        output, self._output, self._descriptors = self._output, None, []
        slot, self._slot = self._slot, None
        fd_server.withdraw(self._secrets)  # a worker that was killed has not used its tokens
        failed = future.cancelled() or future.exception() is not None
        if not failed and future.result() is None and self._take_back():
            self._send_again()
            return
        self._sent = self._ticket = None
        self.claim()
        if failed:
            if slot is not None:
                result_segments.discard(slot)
            copy_outcome(self, future)
        elif (reply := future.result()) is None:
            self.fail(CancelledError("The call was cancelled before it started."))
        else:
            record(reply.timing)
            if reply.timing and reply.traceback is None:
                for pids in self._built_by:
                    pids.add(reply.timing.process)
            result_segments.record(self._name, reply.segment_size)
            if output and reply.traceback is None and (reply.is_in_spare or not reply.segment_size):
                result_segments.return_empty(output)
            frozen, segment = self._check is not None, output.segment if output else None
            result = read_reply(reply, slot if reply.is_in_spare else segment, frozen)
            del output, segment, slot, reply
            self.resolve(result if self._check is None else self._check(result))


def _by_value(source: Source) -> tuple[Any, ...]:
    return (None, *as_payload(values_of(source), True, pickle.HIGHEST_PROTOCOL))


class ArgumentPending(Exception):
    """Raised while a call is pickled for a worker, if an argument holds an array that is pending.

    Its argument is the cell to wait for before the call is sent again.
    """


def _pool_module(executor: Executor) -> str:
    """Return the name of the module that defines an executor's ProcessPoolExecutor class."""
    kinds = reversed(type(executor).__mro__)
    return next(kind.__module__ for kind in kinds if kind.__name__ == "ProcessPoolExecutor")


@cache
def _pickler_for(pool_module: str) -> type[pickle.Pickler]:
    """Return a subclass of a pool's pickler that raises ArgumentPending instead of blocking.

    A pool pickles all calls on one thread, so waiting for an array there would stall every other
    call.
    """
    loky = sys.modules.get(pool_module.replace("process_executor", "backend.reduction"))
    base: Any = getattr(loky, "get_loky_pickler", lambda: ForkingPickler)()
    reducers = () if base is ForkingPickler else (None,)

    class NonBlockingPickler(base):  # type: ignore[misc]
        def __init__(self, stream: io.BytesIO) -> None:
            super().__init__(stream, *reducers, pickle.HIGHEST_PROTOCOL)

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, BaseFloatArray) and not value.done():
                raise ArgumentPending(value._fa_source.pending)
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)

    return NonBlockingPickler


class LazyPayload:
    """A stand-in for a pickled call, which delays the real pickling until a process pool sends it.

    A pool pickles only a few calls at a time. So `submit` does not wait for the copy to shared
    memory, and a long queue of calls holds no file descriptors.
    """

    def __init__(self, job: ProcessJob) -> None:
        self._job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._job.pack(),)


def _run_in_worker(packed: bytes) -> Reply | None:
    """Unpickle and run a submitted call in a worker process, and return its result or error.

    Return None without running it if `packed` is empty, if the call was cancelled, or if this
    worker cannot open the call's shared memory or lacks a `per_worker` object that the call expects
    to be cached.
    """
    try:
        return _run_packed(packed) if packed else None
    finally:
        worker_mappings.after_call()


def _run_packed(packed: bytes) -> Reply | None:
    start, name = time.perf_counter_ns(), "fn"
    try:
        call, cached_keys, files, arrays, ticket = pickle.loads(packed)
        handles, output, spare = _loads_cached(files)
        if not all(map(worker_cache.has, cached_keys)):
            return None
        try:
            mapped = [_attach(handle) for handle in handles]
            if ticket is not None and not Ticket.open(ticket).take():
                return None
        except OSError:
            return None
        name = name_of(call.fn)
        box = [call_with(call, lambda ns: [_rebuild_array(mapped, *arrays[n]) for n in ns])]
        # Pickling copies an ndarray, but it would share the memory of a torch tensor.
        result = with_private_arrays(box, ndarrays=False)
        reply = write_result(result, output, spare)
    except BaseException as error:
        reply = write_error(error)
    return reply._replace(timing=Timing.since(start, name, "submit"))


def _rebuild_array(mapped: list[NDArray], number: int | None, *fields: Any) -> NDArray:
    """Rebuild an array argument in a worker, as a view of the memory map `mapped[number]`.

    `fields` are its shape, dtype, offset and strides. If `number` is None, the array was sent by
    value, and `fields` hold its data.
    """
    if number is None:
        return from_payload(*fields).peek()
    shape, dtype, offset, strides = fields
    return np.ndarray(shape, _loads_cached(dtype), mapped[number], offset, strides)


def _attach(handle: ProcFd | RecycledFd) -> NDArray:
    if isinstance(handle, RecycledFd):
        return worker_mappings.attach(handle)
    return attach_and_retain(handle)
