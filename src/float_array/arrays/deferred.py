"""Arrays that someone is producing now.

An array that the caller fills, from a thread or a C callback.
"""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import dropwhile, islice
from traceback import walk_stack
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell, ready
from float_array._runtime.futures import CellFuture, follow
from float_array.arrays.base import BaseFloatArray, Handle, asarray, mark_non_differentiable, wrap
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, PendingError, ShapeError
from float_array.kernels.memory import copy_of
from float_array.sources.base import Source, owned
from float_array.sources.foreign.convert import accept_result
from float_array.sources.foreign.reachability import ALONE, is_fresh, is_immutable
from float_array.sources.pending import FlattenedFuture, Pending

# The calls in which a stock executor delivers a result, innermost first. The last two hold it.
_DELIVERY = [
    ("concurrent.futures._base", "_invoke_callbacks"),
    ("concurrent.futures._base", "set_result"),
    ("concurrent.futures.thread", "run"),
]


class DeferredFloatArray(Handle, form="pending"):
    """The array that a `concurrent.futures` or asyncio future will deliver.

    A fresh ndarray is taken over with no copy, and turns read-only. One that its producer can still
    reach is copied when it arrives. A result of another shape or dtype becomes a ShapeError or
    DTypeError for every reader. Given an array in place of a future, it stands for a snapshot.
    """

    _future: Future[BaseFloatArray] | None = None

    def __init__(self, future: Any, shape: Any = None, dtype: Any = None) -> None:
        if hasattr(future, "add_done_callback"):
            if shape is None:
                raise ShapeError(
                    "Say what the future will give: DeferredFloatArray(future, shape)."
                )
            spec = Spec(shape, "float32" if dtype is None else dtype)
            accept = partial(accept_result, spec, "The future gave", "DeferredFloatArray()")
            cell = follow(future, _private_result).then(accept)
        else:
            array = asarray(future)
            spec = Spec(
                array.shape if shape is None else shape, array.dtype if dtype is None else dtype
            )
            cell = ready(accept_result(spec, "The array has", "DeferredFloatArray()", array))
        self._fa_source = Pending(FlattenedFuture(cell), spec.shape, spec.dtype)
        mark_non_differentiable(self, "DeferredFloatArray", [future])

    @property
    def _cell(self) -> Cell[Any]:
        return self._fa_source.pending or ready(None)

    @property
    def future(self) -> Future[BaseFloatArray]:
        """A future of the ready array. Its holders can neither cancel it nor resolve it."""
        source, cell = self._fa_source, self._cell
        if self._future is None:
            cell = cell.then(lambda _: wrap(source.resolve_nowait()))
            self.__dict__.setdefault("_future", CellFuture(cell, cancellable=False))
        assert self._future is not None
        return self._future

    def cancel(self) -> bool:
        """Stop the producer if it has not started, for every reader and every view of its results.

        Returns whether the array is now cancelled. Readers then get CancelledError.
        """
        return self._cell.cancel()


def _private_result(future: Any) -> Any:
    box = [future.result()]
    if type(box[0]) is not np.ndarray:
        return box[0]
    known = 0 if isinstance(future, CellFuture) else 1 + _delivering_references()
    values = box[0] if is_immutable(box[0]) or is_fresh(box, known) else copy_of(box[0])
    values.flags.writeable = False
    return values


def _delivering_references() -> int:
    """How many of our callers hold the result. If Python's frames differ, it is copied."""
    calls = (
        (x.f_globals.get("__name__"), x.f_code.co_name) for x, _ in walk_stack(sys._getframe())
    )
    outside = [*islice(dropwhile(lambda x: str(x[0]).startswith("float_array."), calls), 3)]
    return 2 if outside == _DELIVERY else int(outside[:2] == _DELIVERY[:2])


def deferred(cell: Cell[Source], shape: Shape, dtype: DType) -> DeferredFloatArray:
    """A handle on what `cell` will hold, as `Pending` describes it. Checks nothing."""
    array = object.__new__(DeferredFloatArray)
    array._fa_source = Pending(cell, shape, dtype)
    return array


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
