"""A worker process's result or error, on its way back.

Both are pickled here, not by the pool, which breaks for good if it cannot unpickle one.
"""

import io
import pickle
import traceback
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.tracing import Timing
from float_array.arrays.base import BaseFloatArray, own
from float_array.base.dtypes import NDArray, Shape, as_dtype, is_supported
from float_array.errors import FloatArrayError
from float_array.kernels.memory import bytes_of
from float_array.sources.base import InMemory, Source, wait_resolved
from float_array.sources.scan import read_all
from float_array.sources.write import write_sources
from float_array.storage.mmap import Descriptor, map_bytes
from float_array.storage.shm.segment import LARGE, map_segment

# An array is worth a slot from this size on, if together they are LARGE.
_SLOT_BYTES = 1024


class Reply(NamedTuple):
    payload: bytes
    # For each slot of the payload, an offset in the output segment, or else the bytes themselves.
    slots: list[int] | list[bytearray]
    trace: str | None = None  # set if the payload is an error
    span: Timing | None = None


class WorkerTraceback(Exception):
    """The cause of an error from another process: its traceback there, as text."""


def _slot(number: int, shape: Shape, dtype: str, ours: bool) -> Any:
    """Only a name in the payload, which the reader replaces."""
    raise pickle.UnpicklingError("This reply can be read only with its slots.")


class _ReplyWriter(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.sources: list[Source] = []

    def reducer_override(self, value: Any) -> Any:
        ours = isinstance(value, BaseFloatArray)
        if ours:
            source = wait_resolved(value._fa_source)
        elif type(value) is np.ndarray and value.nbytes >= _SLOT_BYTES and _is_plain(value):
            source = InMemory(value)
        else:
            return NotImplemented
        self.sources.append(source)
        return _slot, (len(self.sources) - 1, source.shape, source.dtype.name, ours)


def _is_plain(values: NDArray) -> bool:
    return is_supported(values.dtype) and values.dtype.isnative


def write_result(result: Any, open_output: Callable[[], Descriptor | None]) -> Reply:
    file = io.BytesIO()
    writer = _ReplyWriter(file)
    writer.dump(result)
    sources = writer.sources
    nbytes = sum(source.nbytes for source in sources)
    if nbytes >= LARGE and (output := open_output()) is not None:
        return Reply(file.getvalue(), write_sources(output.fd, sources))
    return Reply(
        file.getvalue(), [bytearray(bytes_of(read_all(source)).data) for source in sources]
    )


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: Any) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    error.__dict__.update(state)
    return error


class _WithoutInit:
    """Pickles an error whose `__init__` takes other arguments than its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args, vars(self._error))


def write_error(error: BaseException) -> Reply:
    trace = "".join(traceback.format_exception(error))
    for form in (error, _WithoutInit(error)):
        try:
            payload = pickle.dumps(form)
            if str(pickle.loads(payload)) == str(error) or form is not error:
                return Reply(payload, [], trace)
        except Exception:
            continue
    stand_in = FloatArrayError(f"The worker raised {error!r}, which cannot be pickled.")
    return Reply(pickle.dumps(stand_in), [], trace)


class _ReplyReader(pickle.Unpickler):
    def __init__(self, reply: Reply, output: Descriptor | None, frozen: bool) -> None:
        super().__init__(io.BytesIO(reply.payload))
        self._slots = _ReplySlots(reply, output, frozen)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._slots.array if found is _slot else found


class _ReplySlots:
    """Apart from the reader, whose memo would otherwise hold it and the arrays in a cycle."""

    def __init__(self, reply: Reply, output: Descriptor | None, frozen: bool) -> None:
        self._slots, self._output, self._frozen = reply.slots, output, frozen
        self._mapped: dict[bool, NDArray] = {}

    def array(self, number: int, shape: Shape, dtype: str, ours: bool) -> Any:
        slot = self._slots[number]
        if isinstance(slot, int):
            values = np.ndarray(shape, as_dtype(dtype), self._map(ours or self._frozen), slot)
        else:
            values = np.frombuffer(slot, np.uint8).view(as_dtype(dtype)).reshape(shape)
        return own(values) if ours else values

    def _map(self, frozen: bool) -> NDArray:
        output = self._output
        assert output is not None
        if frozen not in self._mapped:
            self._mapped[frozen] = (
                map_segment(output)
                if frozen
                else map_bytes(output.fd, output.status.st_size, None, writable=True)
            )
        return self._mapped[frozen]


def read_reply(reply: Reply, output: Descriptor | None, frozen: bool) -> Any:
    """The result, or raises the error. Plain ndarrays arrive writable unless `frozen`."""
    value = _ReplyReader(reply, output, frozen).load()
    if reply.trace is not None:
        raise value from WorkerTraceback(f"\n{reply.trace}")
    return value
