"""Sends the result or the error of a call from a worker process back to its parent.

Both are pickled here instead of by the pool, because a pool breaks permanently if it cannot
unpickle a result.
"""

import io
import os
import pickle
import traceback
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.tracing import Timing
from float_array.arrays.base import BaseFloatArray, wrap_owned
from float_array.base.dtypes import NDArray, Shape, as_dtype, is_supported
from float_array.errors import FloatArrayError
from float_array.kernels.memory import bytes_of
from float_array.sources.base import InMemory, Source, wait_resolved
from float_array.sources.scan import read_all
from float_array.sources.write import Placement
from float_array.storage.mmap import ProcFd
from float_array.storage.shm.segment import MIN_SHARED_BYTES, Segment
from float_array.workers.process.recycled import ResultSlot, Spare, worker_mappings
from float_array.workers.shm_placement import aligned_offsets, write_into, write_through

# An ndarray that is smaller than this stays inside the pickle.
_MIN_ARRAY_BYTES = 1024


class Reply(NamedTuple):
    """What a worker sends back: a pickled result or error, with its arrays stored separately."""

    payload: bytes
    # For each array in the payload, its offset in the output segment, or else its bytes.
    arrays: list[int] | list[bytearray]
    traceback: str | None = None  # set if the payload is an error
    timing: Timing | None = None
    segment_size: int = 0  # the size of the segment that holds the arrays, if one does
    is_in_spare: bool = False  # whether that segment is the recycled one


class WorkerTraceback(Exception):
    """The `__cause__` of an error from a worker process. Its message is the worker's traceback."""


def _array_placeholder(number: int, shape: Shape, dtype: str, is_float_array: bool) -> Any:
    """Mark the position of an array in a worker's pickled result. This is never meant to run.

    The parent's unpickler replaces this function with one that rebuilds the array.
    """
    raise pickle.UnpicklingError("This reply can be read only by read_reply().")


class _ReplyWriter(ForkingPickler):
    """A pickler that collects the arrays in `sources`, and pickles a placeholder for each one."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.sources: list[Source] = []

    def reducer_override(self, value: Any) -> Any:
        is_float_array = isinstance(value, BaseFloatArray)
        if is_float_array:
            source = wait_resolved(value._fa_source)
        elif type(value) is np.ndarray and value.nbytes >= _MIN_ARRAY_BYTES and _is_plain(value):
            source = InMemory(value)
        else:
            return NotImplemented
        number = len(self.sources)
        self.sources.append(source)
        return _array_placeholder, (number, source.shape, source.dtype.name, is_float_array)


def _is_plain(values: NDArray) -> bool:
    return is_supported(values.dtype) and values.dtype.isnative


def write_result(result: Any, empty: ProcFd | None, spare: Spare | None) -> Reply:
    """Pickle a worker's result for its parent process, with the arrays stored separately.

    If the arrays are large in total, they are written to one of the parent's segments: to `spare`
    if it has the right size, and otherwise to `empty`.
    """
    file = io.BytesIO()
    writer = _ReplyWriter(file)
    writer.dump(result)
    sources = writer.sources
    if empty is not None and sum(source.nbytes for source in sources) >= MIN_SHARED_BYTES:
        *offsets, size = aligned_offsets(source.nbytes for source in sources)
        spare = spare if spare is not None and spare.file.size == size else None
        if (output := _open_output(empty, spare)) is not None:
            placements = map(Placement, sources, offsets)
            if not isinstance(output, Segment):
                write_through(output, placements)
            else:
                output.allocate(size)
                write_into(output, placements)
            return Reply(file.getvalue(), offsets, None, None, size, spare is not None)
    return Reply(file.getvalue(), [bytearray(bytes_of(read_all(x)).data) for x in sources])


def _open_output(empty: ProcFd, spare: Spare | None) -> Segment | NDArray | None:
    """Return the segment or the mapping to write a result to, or None if it cannot be opened.

    A mapping is the fastest way to overwrite pages, and `pwrite` the fastest to allocate them.
    """
    with suppress(OSError):
        if spare is not None and not spare.is_new:
            return worker_mappings.output(spare.file)
        return Segment.open(empty if spare is None else spare.file, os.O_WRONLY)
    return None


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: Any) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    error.__dict__.update(state)
    return error


class _WithoutInit:
    """A wrapper that pickles an error whose `__init__` cannot be called with the error's `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args, vars(self._error))


def write_error(error: BaseException) -> Reply:
    """Pickle an error in a form that is known to unpickle, together with its traceback as text."""
    text = "".join(traceback.format_exception(error))
    for candidate in (error, _WithoutInit(error)):
        try:
            payload = pickle.dumps(candidate)
            if str(pickle.loads(payload)) == str(error) or candidate is not error:
                return Reply(payload, [], text)
        except Exception:
            continue
    substitute = FloatArrayError(f"The worker raised {error!r}, which cannot be pickled.")
    return Reply(pickle.dumps(substitute), [], text)


Output = Segment | ResultSlot | None  # where a worker has written the arrays of its result


class _ReplyReader(pickle.Unpickler):
    def __init__(self, reply: Reply, output: Output, frozen: bool) -> None:
        super().__init__(io.BytesIO(reply.payload))
        self._arrays = _ReplyArrays(reply, output, frozen)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._arrays.get if found is _array_placeholder else found


class _ReplyArrays:
    """Rebuilds the arrays of a worker's result in the parent, from shared memory or from bytes.

    This is separate from the unpickler, whose memo would otherwise keep the unpickler and the
    arrays alive in a reference cycle.
    """

    def __init__(self, reply: Reply, output: Output, frozen: bool) -> None:
        self._stored, self._output, self._frozen = reply.arrays, output, frozen
        self._mapped: dict[bool, NDArray] = {}

    def get(self, number: int, shape: Shape, dtype: str, is_float_array: bool) -> Any:
        stored = self._stored[number]
        if isinstance(stored, int):
            mapping = self._map(is_float_array or self._frozen)
            values = np.ndarray(shape, as_dtype(dtype), mapping, stored)
        else:
            values = np.frombuffer(stored, np.uint8).view(as_dtype(dtype)).reshape(shape)
        return wrap_owned(values) if is_float_array else values

    def _map(self, frozen: bool) -> NDArray:
        output = self._output
        assert output is not None
        if frozen not in self._mapped:
            self._mapped[frozen] = _map_output(output, frozen)
        return self._mapped[frozen]


def _map_output(output: Segment | ResultSlot, frozen: bool) -> NDArray:
    if isinstance(output, Segment):
        return output.map() if frozen else output.map_range(0, output.size)
    recycled = output.lease.segment
    mapping = recycled.shared_mapping() if frozen else recycled.private_mapping(output.segment)
    memory = output.lease.memory(mapping, frozen=frozen)
    return memory.array(mapping.shape, mapping.dtype, writable=not frozen)


def read_reply(reply: Reply, output: Output, frozen: bool) -> Any:
    """Return a worker's result or raise its error. Plain ndarrays are writable unless `frozen`."""
    value = _ReplyReader(reply, output, frozen).load()
    if reply.traceback is not None:
        raise value from WorkerTraceback(f"\n{reply.traceback}")
    return value
