"""A call on a stock process pool, with its large arrays in shared memory.

The parent owns every descriptor, the result's included, so a worker may exit as soon as it has
replied. Where a worker cannot open them, the call is sent again by value.
"""

import io
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell, ready
from float_array._runtime.futures import settle
from float_array._runtime.jobs import ExecutorJob, Work
from float_array._runtime.pool import pool
from float_array._runtime.tracing import Timing, record
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import NDArray
from float_array.sources.base import Source, as_payload, from_payload
from float_array.sources.materialize import values_of
from float_array.storage.local_file import checking_each_file_once
from float_array.storage.mmap import Descriptor
from float_array.storage.shm.proc_fd import ProcFd
from float_array.storage.shm.segment import new_descriptor
from float_array.system.process import HAS_PROC
from float_array.workers.arguments import Arguments, call_with, name_of
from float_array.workers.containers import with_private_arrays
from float_array.workers.process import reductions
from float_array.workers.process.attach import attach
from float_array.workers.process.results import Reply, read_reply, write_error, write_result
from float_array.workers.shm_placement import Place, Placer
from float_array.workers.worker_cache import worker_cache

_by_value_only: weakref.WeakSet[Executor] = weakref.WeakSet()

reductions.register()


class ProcessJob(ExecutorJob[Any]):
    def __init__(
        self,
        fn: Callable[..., Any],
        held: Arguments,
        check: Callable[[Any], Any] | None,
        executor: Executor,
    ) -> None:
        super().__init__(fn, (held,), executor)
        self._check = check
        self._sent: Work | None = None  # kept until the reply, and its segments with it
        self._descriptors: list[Descriptor | ProcFd] = []
        self._output: Descriptor | None = None
        self._awaited: Cell[Any] | None = None
        self._builders: list[set[int]] = []  # of each `per_worker` among its arguments
        self._is_partial = False  # it went without the arrays of one that all workers had built

    def stop(self) -> bool:
        # The pool's own future is left alone: on Python 3.11, a cancelled one makes a pool that
        # breaks later leave its other futures pending for ever. The call goes out empty instead.
        return self.claim() is not None

    def send(self) -> Future[Any] | None:
        parcel: Any = LazyPayload(self)  # bytes, by the time that it arrives
        return None if self.done else self.executor.submit(_serve, parcel)

    def pack(self) -> bytes:
        call = self._sent = self._sent or self.claim()
        if call is None:
            return b""
        fn, (held,) = call
        self._builders = [x._builders.setdefault(self.executor, set()) for x, _ in held.handles]
        workers = {*(getattr(self.executor, "_processes", None) or [None])}
        known = zip(held.handles, self._builders, strict=True)
        built = [each for (_, each), builders in known if workers <= builders]
        sources: list[Source | None] = [*held.arrays]
        for each in built:
            sources[each.start : each.stop] = [None] * (each.stop - each.start)
        self._is_partial = bool(built)
        addresses: list[ProcFd] = []
        arrays: list[tuple[Any, ...] | None]
        output = None
        if self.executor in _by_value_only or not HAS_PROC:
            arrays = [_inline(source) if source else None for source in sources]
        else:
            addresses, arrays = self._share(sources, held.groups())
            self._output = new_descriptor()
            output = ProcFd.of(self._output, os.fstat(self._output.fd))
        claims = [each.claim for each in built]
        message = (held.of(fn), claims, addresses, arrays, output)
        stream = io.BytesIO()
        try:
            _pickler_for(_home_of(self.executor))(stream).dump(message)
        except (
            ArgumentPending
        ) as signal:  # the call goes out empty, and again once the array has arrived
            self._awaited = signal.args[0]
            return b""
        return stream.getvalue()

    def _share(
        self, sources: list[Source | None], groups: list[slice]
    ) -> tuple[list[ProcFd], list[tuple[Any, ...] | None]]:
        placer = Placer()
        needed = ([*filter(None, sources[group])] for group in groups)
        with checking_each_file_once():
            places = iter([place for some in needed for place in placer.place(some)])
        self._descriptors = list(placer.descriptors.values())
        numbers = {origin: i for i, origin in enumerate(placer.descriptors)}

        def described(source: Source, place: Place | None) -> tuple[Any, ...]:
            if place is None:
                return _inline(source)
            return numbers[place.origin], source.shape, source.dtype, place.offset, place.strides

        arrays = [described(source, next(places)) if source else None for source in sources]
        return [x if isinstance(x, ProcFd) else ProcFd.of(x) for x in self._descriptors], arrays

    def receive(self, future: Future[Any]) -> None:
        output, self._output, self._descriptors = self._output, None, []
        failed = future.cancelled() or future.exception() is not None
        if not failed and future.result() is None and not self.done and self._sent:
            awaited, self._awaited = self._awaited, None
            if self._is_partial:
                for builders in self._builders:
                    builders.clear()
            elif awaited is None:
                _by_value_only.add(self.executor)
            (awaited or ready(None)).subscribe(lambda _: pool.post(self.start))
            return
        self._sent = None
        self.claim()
        if failed:
            settle(self, future)
        elif (reply := future.result()) is not None:
            record(reply.span)
            for builders in self._builders if reply.span and reply.trace is None else ():
                builders.add(reply.span.process)
            result = read_reply(reply, output, frozen=self._check is not None)
            del output, reply
            self.resolve(result if self._check is None else self._check(result))


def _inline(source: Source) -> tuple[Any, ...]:
    return (None, *as_payload(values_of(source), True, pickle.HIGHEST_PROTOCOL))


class ArgumentPending(Exception):
    """Its argument is the cell of an array that was found inside an object, and is pending."""


def _home_of(executor: Executor) -> str:
    kinds = reversed(type(executor).__mro__)
    return next(kind.__module__ for kind in kinds if kind.__name__ == "ProcessPoolExecutor")


@cache
def _pickler_for(home: str) -> type[pickle.Pickler]:
    """The one that the pool would use, but that it never waits: the pool's one feeder runs it."""
    loky = sys.modules.get(home.replace("process_executor", "backend.reduction"))
    base: Any = getattr(loky, "get_loky_pickler", lambda: ForkingPickler)()
    reducers = () if base is ForkingPickler else (None,)

    class Impatient(base):  # type: ignore[misc]
        def __init__(self, stream: io.BytesIO) -> None:
            super().__init__(stream, *reducers, pickle.HIGHEST_PROTOCOL)

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, BaseFloatArray) and not value.done():
                raise ArgumentPending(value._fa_source.pending)
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)

    return Impatient


class LazyPayload:
    """Packs the call when the pool pickles it, which it does for only a few calls at a time.

    So `submit` does not wait for the copying, and a long queue holds no descriptors.
    """

    def __init__(self, job: ProcessJob) -> None:
        self._job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._job.pack(),)


def _serve(packed: bytes) -> Reply | None:
    """Runs in the worker. None if `fn` did not run: the call was empty, or lacked its arrays."""
    if not packed:
        return None
    start, name = time.monotonic_ns(), "fn"
    try:
        call, claims, addresses, arrays, output = pickle.loads(packed)
        if not all(map(worker_cache.has, claims)):
            return None
        try:
            mapped = [attach(address) for address in addresses]
        except OSError:
            return None
        name = name_of(call.fn)
        box = [call_with(call, lambda numbers: [_unpack(mapped, *arrays[n]) for n in numbers])]
        result = with_private_arrays(
            box, ndarrays=False
        )  # a tensor's pickle would share its memory
        reply = write_result(result, lambda: _open_output(output))
    except BaseException as error:
        reply = write_error(error)
    return reply._replace(span=Timing.since(start, name, "submit"))


def _unpack(mapped: list[NDArray], number: int | None, *fields: Any) -> NDArray:
    if number is None:
        return from_payload(*fields).peek()
    shape, dtype, offset, strides = fields
    return np.ndarray(shape, dtype, mapped[number], offset, strides)


def _open_output(output: ProcFd | None) -> Descriptor | None:
    try:
        return output.open(os.O_WRONLY) if output else None
    except OSError:
        return None
