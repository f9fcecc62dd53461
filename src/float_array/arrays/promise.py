"""An array that the caller fills, from a thread or a C callback."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell
from float_array.arrays.deferred import DeferredFloatArray, deferred
from float_array.errors import DTypeError, PendingError
from float_array.kernels.dtypes import NDArray
from float_array.kernels.memory import copy_of
from float_array.kernels.spec import as_spec
from float_array.sources.foreign.reachability import ALONE
from float_array.sources.source import Source, owned


class Writer:
    """The producer's end of a promise. Dropping it unfinished fails the array."""

    def __init__(self, cell: Cell[Source], buffer: NDArray) -> None:
        self._cell = cell
        self._buffer = buffer.view()  # so that the references to its base count its views

    @property
    def buffer(self) -> NDArray:
        """The zeroed, C-ordered ndarray to fill. It turns read-only at `finish()`."""
        return self._buffer

    @buffer.setter
    def buffer(self, values: NDArray) -> None:
        if values is not self._buffer:  # `writer.buffer += x` assigns it to itself
            raise AttributeError("Fill the buffer in place: writer.buffer[...] = values.")

    def finish(self) -> None:
        """Hand the buffer to the readers. Raises PendingError the second time.

        It is not copied, unless a view of it is still alive, which could write to it later.
        """
        buffer = self._buffer
        has_views = not self._cell.done and sys.getrefcount(buffer.base) > ALONE
        buffer.flags.writeable = buffer.base.flags.writeable = False  # type: ignore[union-attr]
        self._check(self._cell.resolve(owned(copy_of(buffer) if has_views else buffer.view())))

    def fail(self, error: BaseException) -> None:
        """Give every reader `error`."""
        if not isinstance(error, BaseException):
            raise DTypeError(f"fail() takes an exception, such as RuntimeError({error!r}).")
        self._check(self._cell.fail(error))

    def _check(self, first: bool) -> None:
        # The writer cannot know of a cancellation, so ending after one is no mistake.
        if not first and not self._cell.cancelled:
            raise PendingError("This promise has already ended. Call finish() or fail() once.")

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._cell.done and not _exiting():
            self._cell.fail(
                PendingError(
                    "The writer of this promise was dropped unfinished. "
                    "Keep it until you have called finish() or fail()."
                )
            )


def promise(spec: Any) -> tuple[DeferredFloatArray, Writer]:
    """A pending array, and the writer that fills it. `spec` is a Spec, or an array to be like."""
    spec = as_spec(spec)
    cell: Cell[Source] = Cell()
    return deferred(cell, spec.shape, spec.dtype), Writer(cell, np.zeros(spec.shape, spec.dtype))
