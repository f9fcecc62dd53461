"""Arrays in shared memory or files cross `multiprocessing`'s queues and pools as handles.

Only `multiprocessing`'s own pickler is taught this. A plain pickle, which may be stored, is not.
"""

import os
import pickle
import threading
import weakref
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell
from float_array.arrays.base import BaseFloatArray, own
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.arrays.deferred import DeferredFloatArray, deferred
from float_array.arrays.in_memory import ExternalFloatArray, FloatBuffer, SharedFloatArray
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.errors import FormatError, PendingError
from float_array.sources.base import Source, wait_resolved
from float_array.sources.file import FileTensor
from float_array.sources.views import unwrap_views
from float_array.storage.local_file import LocalFile
from float_array.storage.mmap import Descriptor
from float_array.storage.shm.segment import LARGE, map_segment
from float_array.workers.lazy_pickle import LazyPickle
from float_array.workers.process.fd_server import fd_server
from float_array.workers.shm_placement import shared_place

# The segments that are mapped here, by inode, so that one which arrives again is not mapped again.
_received: weakref.WeakValueDictionary[tuple[int, int], NDArray] = weakref.WeakValueDictionary()


class PickledSegment:
    """A segment within one message. However many arrays lie in it, it takes one ticket."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_segment, (fd_server.ticket(self._descriptor),)


class _Message(threading.local):
    """The pickler's memo keeps an enclosure alive for just as long as its message is written."""

    def __init__(self) -> None:
        self.enclosures: weakref.WeakValueDictionary[Descriptor, PickledSegment] = (
            weakref.WeakValueDictionary()
        )


_message = _Message()


def _reduce(array: BaseFloatArray) -> tuple[Any, ...]:
    source = wait_resolved(array._fa_source)
    if (file := _local_file_of(source)) is not None:
        # The ticket keeps the file open here until it is received, even if it is replaced.
        ticket = fd_server.ticket(file.descriptor)
        return _receive_stored, (pickle.dumps(LazyPickle(array)), ticket, array.shape, array.dtype)
    found = shared_place(source)
    if found is None:
        return array.__reduce_ex__(4)
    place, descriptor = found
    enclosure = _message.enclosures.setdefault(descriptor, PickledSegment(descriptor))
    return _receive_array, (enclosure, array.shape, array.dtype, place.offset, place.strides)


def _local_file_of(source: Source) -> LocalFile | None:
    root, _ = unwrap_views(source)
    if isinstance(root, FileTensor) and source.nbytes >= LARGE and root.pickles_by_reference():
        return root.file if isinstance(root.file, LocalFile) else None
    return None


def _receive_stored(recipe: bytes, ticket: Any, shape: Shape, dtype: DType) -> BaseFloatArray:
    register()
    try:
        array: BaseFloatArray = pickle.loads(recipe).open()
    except (OSError, FormatError) as error:
        return _failed(error.with_traceback(None), shape, dtype)
    finally:
        with suppress(OSError):  # the sender has exited
            os.close(ticket.detach())
    return array


def _failed(error: Exception, shape: Shape, dtype: DType) -> BaseFloatArray:
    """An array that raises when read, since an error while unpickling hangs or breaks a pool."""
    cell: Cell[Source] = Cell()
    cell.fail(error)
    return deferred(cell, shape, dtype)


def _receive_segment(ticket: Any) -> NDArray | OSError:
    try:
        descriptor = Descriptor(ticket.detach())
    except OSError as error:
        return error
    register()
    key = (descriptor.status.st_dev, descriptor.status.st_ino)
    mapped = _received.get(key)
    if mapped is None:
        sealed = map_segment(descriptor)
        assert isinstance(sealed.base, np.ndarray)
        _received[key] = mapped = sealed.base  # the one that every view keeps alive
    return mapped


def _receive_array(
    segment: NDArray | OSError, shape: Shape, dtype: DType, offset: int, strides: Shape
) -> BaseFloatArray:
    if not isinstance(segment, OSError):
        return own(np.ndarray(shape, dtype, segment, offset, strides))
    error = PendingError(
        f"An array in shared memory could not be fetched from its sender ({segment}). "
        "The sender must stay alive until the array has been received."
    )
    return _failed(error, shape, dtype)


def register() -> None:
    """Teach `multiprocessing`'s pickler. Any process that maps a segment needs it."""
    for kind in (
        DeferredFloatArray,
        FloatBuffer,
        SharedFloatArray,
        ExternalFloatArray,
        ChunkedFloatArray,
    ):
        ForkingPickler.register(kind, _reduce)
