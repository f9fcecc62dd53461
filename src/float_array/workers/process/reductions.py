"""Makes `multiprocessing`'s queues and pools send arrays in shared memory or files by reference.

Only `multiprocessing`'s pickler is changed. An ordinary pickle may be stored, so it holds values.
"""

import pickle
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell
from float_array.arrays.base import BaseFloatArray, wrap_owned
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.arrays.deferred import DeferredFloatArray, make_deferred
from float_array.arrays.in_memory import ExternalFloatArray, FloatBuffer, SharedFloatArray
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.errors import FormatError, PendingError
from float_array.sources.base import Source, wait_resolved
from float_array.sources.file import FileTensor
from float_array.sources.views import unwrap_views
from float_array.storage.local_file import LocalFile
from float_array.storage.mmap import Descriptor
from float_array.storage.shm.fd_server import FdToken, fd_server
from float_array.storage.shm.segment import MIN_SHARED_BYTES, Segment
from float_array.workers.lazy_pickle import LazyPickle
from float_array.workers.shm_placement import find_segment


def _reduce_segment(segment: Segment) -> tuple[Any, ...]:
    """Pickle a segment as a token that the receiving process exchanges for a file descriptor.

    The token holds the segment open, because a sender never learns when its message is received.
    """
    return _receive_segment, (fd_server.offer(segment),)


def _reduce_array(array: BaseFloatArray) -> tuple[Any, ...]:
    source = wait_resolved(array._fa_source)
    if (file := _local_file_of(source)) is not None:
        # The token holds the file open until the array is received, even if the file is replaced.
        token = fd_server.offer(file.descriptor)
        pickled = pickle.dumps(LazyPickle(array))
        return _receive_from_file, (pickled, token, array.shape, array.dtype)
    if (found := find_segment(source)) is None:
        return array.__reduce_ex__(4)
    segment, region = found
    return _receive_array, (segment, array.shape, array.dtype, region.offset, region.strides)


def _local_file_of(source: Source) -> LocalFile | None:
    """Return the local file that stores a large source, so that a receiver can read it from there.

    Return None if the source is small or is not stored in a local file that can be reopened.
    """
    root, _ = unwrap_views(source)
    is_large = source.nbytes >= MIN_SHARED_BYTES
    if isinstance(root, FileTensor) and is_large and root.pickles_by_reference():
        return root.file if isinstance(root.file, LocalFile) else None
    return None


def _receive_from_file(
    pickled: bytes, token: FdToken, shape: Shape, dtype: DType
) -> BaseFloatArray:
    register()
    try:
        array: BaseFloatArray = pickle.loads(pickled).open()
    except (OSError, FormatError) as error:
        return _failed_array(error.with_traceback(None), shape, dtype)
    finally:
        with suppress(OSError):  # the sender has exited
            token.redeem(Descriptor).close()
    return array


def _receive_segment(token: FdToken) -> NDArray | OSError:
    register()
    try:
        return Segment.attach(token)
    except OSError as error:
        return error


def _receive_array(
    segment: NDArray | OSError, shape: Shape, dtype: DType, offset: int, strides: Shape
) -> BaseFloatArray:
    if not isinstance(segment, OSError):
        return wrap_owned(np.ndarray(shape, dtype, segment, offset, strides))
    error = PendingError(
        f"An array in shared memory could not be fetched from its sender ({segment}). "
        "The sender must stay alive until the array has been received."
    )
    return _failed_array(error, shape, dtype)


def _failed_array(error: Exception, shape: Shape, dtype: DType) -> BaseFloatArray:
    """Return an array that raises when read. Raising during unpickling hangs or breaks a pool."""
    cell: Cell[Source] = Cell()
    cell.fail(error)
    return make_deferred(cell, shape, dtype)


def register() -> None:
    """Make `multiprocessing` send arrays that are in shared memory or local files with no copy."""
    ForkingPickler.register(Segment, _reduce_segment)
    in_memory = FloatBuffer, SharedFloatArray, ExternalFloatArray
    for kind in (*in_memory, DeferredFloatArray, ChunkedFloatArray):
        ForkingPickler.register(kind, _reduce_array)
