"""Arrays in shared memory cross `multiprocessing`'s queues and pools as handles.

Only `multiprocessing`'s own pickler is taught this. A plain pickle, which may be stored, is not.
"""

import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.deferred import DeferredFloatArray, deferred
from float_array.arrays.external import ExternalFloatArray
from float_array.arrays.mapping import Descriptor
from float_array.arrays.owned import FloatBuffer, own
from float_array.arrays.pickling import by_value
from float_array.arrays.resident import ArrayView
from float_array.arrays.shared import SharedFloatArray
from float_array.errors import PendingError
from float_array.kernels.dtypes import DType, NDArray, Shape
from float_array.workers.courier import courier
from float_array.workers.placement import mapped_place
from float_array.workers.segments import Segment, map_segment

# The segments that are mapped here, by inode, so that one which arrives again is not mapped again.
_received: weakref.WeakValueDictionary[tuple[int, int], NDArray] = weakref.WeakValueDictionary()


class _Enclosure:
    """A segment within one message. However many arrays lie in it, it takes one ticket."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_segment, (courier.ticket(self._descriptor),)


class _Message(threading.local):
    """The pickler's memo keeps an enclosure alive for just as long as its message is written."""

    def __init__(self) -> None:
        self.enclosures: weakref.WeakValueDictionary[Descriptor, _Enclosure] = (
            weakref.WeakValueDictionary()
        )


_message = _Message()


def _reduce(array: BaseFloatArray) -> tuple[Any, ...]:
    values = array.wait()._resident()
    place = None if values is None else mapped_place(values)
    descriptor = place.origin.descriptor() if place and isinstance(place.origin, Segment) else None
    if place is None or descriptor is None:
        return by_value(array, 4)
    enclosure = _message.enclosures.setdefault(descriptor, _Enclosure(descriptor))
    return _receive_array, (enclosure, array.shape, array.dtype, place.offset, place.strides)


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
    # An array that raises when read, since an error while unpickling hangs or breaks a pool.
    cell: Cell[BaseFloatArray] = Cell()
    cell.fail(
        PendingError(
            f"An array in shared memory could not be fetched from its sender ({segment}). "
            "The sender must stay alive until the array has been received."
        )
    )
    return deferred(cell, shape, dtype)


def register() -> None:
    """Teach `multiprocessing`'s pickler. Any process that maps a segment needs it."""
    for kind in (DeferredFloatArray, FloatBuffer, ArrayView, SharedFloatArray, ExternalFloatArray):
        ForkingPickler.register(kind, _reduce)
