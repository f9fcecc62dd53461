"""A call on a stock process pool, with its large arrays in shared memory.

The parent owns every descriptor, the result's included, so a worker may exit as soon as it has
replied. Where a worker cannot open them, the call is sent again by value.
"""

import os
import pickle
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from float_array._runtime.futures import settle
from float_array._runtime.pool import pool
from float_array._runtime.tasks import Call, ExecutorJob
from float_array._runtime.tracing import Span, record
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.mapping import Descriptor
from float_array.arrays.pickling import by_value, restore
from float_array.kernels.dtypes import NDArray
from float_array.workers import handles
from float_array.workers.arguments import Arguments, call_with, name_of
from float_array.workers.attachments import Address, attachments
from float_array.workers.placement import Placer
from float_array.workers.replies import Reply, read_reply, write_error, write_result
from float_array.workers.segments import new_descriptor

HAS_PROC = os.path.isdir("/proc/self/fd")

_by_value_only: weakref.WeakSet[Executor] = weakref.WeakSet()

handles.register()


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
        self._sent: Call | None = None  # kept until the reply, and its segments with it
        self._descriptors: list[Descriptor] = []
        self._output: Descriptor | None = None

    def stop(self) -> bool:
        # The pool's own future is left alone: on Python 3.11, a cancelled one makes a pool that
        # breaks later leave its other futures pending for ever. The call goes out empty instead.
        return self.claim() is not None

    def send(self) -> Future[Any] | None:
        parcel: Any = _Parcel(self)  # bytes, by the time that it arrives
        return None if self.done else self.executor.submit(_serve, parcel)

    def pack(self) -> bytes:
        call = self._sent = self._sent or self.claim()
        if call is None:
            return b""
        fn, (held,) = call
        addresses: list[Address] = []
        output = None
        if self.executor in _by_value_only or not HAS_PROC:
            arrays = [_inline(array) for array in held.arrays]
        else:
            addresses, arrays = self._share(held)
            self._output = new_descriptor()
            output = Address.of(self._output, os.fstat(self._output.fd))
        message = (fn, held.args, held.kwargs, addresses, arrays, output)
        return bytes(ForkingPickler.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _share(self, held: Arguments) -> tuple[list[Address], list[tuple[Any, ...]]]:
        placer = Placer()
        places = [place for group in held.groups() for place in placer.place(held.arrays[group])]
        self._descriptors = list(placer.descriptors.values())
        numbers = {origin: i for i, origin in enumerate(placer.descriptors)}
        arrays = [
            _inline(array)
            if place is None
            else (numbers[place.origin], array.shape, array.dtype, place.offset, place.strides)
            for array, place in zip(held.arrays, places, strict=True)
        ]
        return [Address.of(descriptor) for descriptor in self._descriptors], arrays

    def receive(self, future: Future[Any]) -> None:
        output, self._output, self._descriptors = self._output, None, []
        failed = future.cancelled() or future.exception() is not None
        if not failed and future.result() is None and not self.done and self._sent:
            _by_value_only.add(self.executor)
            pool.post(self.start)
            return
        self._sent = None
        self.claim()
        if failed:
            settle(self, future)
        elif (reply := future.result()) is not None:
            record(reply.span)
            result = read_reply(reply, output, frozen=self._check is not None)
            del output, reply
            self.resolve(result if self._check is None else self._check(result))


def _inline(array: BaseFloatArray) -> tuple[Any, ...]:
    return (None, *by_value(array, pickle.HIGHEST_PROTOCOL)[1])


class _Parcel:
    """Packs the call when the pool pickles it, which it does for only a few calls at a time.

    So `submit` does not wait for the copying, and a long queue holds no descriptors.
    """

    def __init__(self, job: ProcessJob) -> None:
        self._job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._job.pack(),)


def _serve(packed: bytes) -> Reply | None:
    """Runs in the worker. None means that `fn` did not run: the call was empty, or unreachable."""
    if not packed:
        return None
    start, name = time.monotonic_ns(), "fn"
    try:
        fn, args, kwargs, addresses, arrays, output = pickle.loads(packed)
        try:
            mapped = [attachments.get(address) for address in addresses]
        except OSError:
            return None
        values = [_unpack(mapped, *array) for array in arrays]
        name = name_of(fn)
        reply = write_result(call_with(fn, args, kwargs, values), lambda: _open_output(output))
    except BaseException as error:
        reply = write_error(error)
    return reply._replace(span=Span.since(start, name, "submit"))


def _unpack(mapped: list[NDArray], number: int | None, *fields: Any) -> NDArray:
    if number is None:
        return restore(*fields).data()
    shape, dtype, offset, strides = fields
    return np.ndarray(shape, dtype, mapped[number], offset, strides)


def _open_output(output: Address | None) -> Descriptor | None:
    try:
        return output.open(os.O_WRONLY) if output else None
    except OSError:
        return None
