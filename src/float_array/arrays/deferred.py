"""Pending arrays: the result of a future, and a promise that the caller fills in."""

import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import dropwhile, islice
from traceback import walk_stack
from types import FrameType
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell, ready
from float_array._runtime.futures import CellFuture, follow
from float_array._runtime.task_group import add_promise
from float_array.arrays.base import (
    BaseFloatArray,
    SourceArray,
    asarray,
    mark_non_differentiable,
    wrap,
)
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, PendingError, ShapeError
from float_array.kernels.memory import copy_of
from float_array.sources.base import Source, owned
from float_array.sources.foreign.convert import accept_result
from float_array.sources.foreign.reachability import UNSHARED_REFCOUNT, is_immutable, is_unshared
from float_array.sources.pending import FlattenedFuture, Pending

# The stack frames through which a ThreadPoolExecutor delivers a result, innermost first. Each of
# the last two holds a reference to the result.
_EXECUTOR_FRAMES = [
    ("concurrent.futures._base", "_invoke_callbacks"),
    ("concurrent.futures._base", "set_result"),
    ("concurrent.futures.thread", "run"),
]

_MAX_CALLERS = 3  # enough to see through a helper function, `contextmanager` or `ExitStack`


class DeferredFloatArray(SourceArray, form="pending"):
    """An array whose values a future will deliver, and whose shape and dtype are known already.

    Creating the array never blocks. If nothing else refers to the ndarray that the future delivers,
    it is taken over zero-copy and made read-only. If its producer can still reach it, it is copied.
    If it has the wrong shape or dtype, every reader gets a ShapeError or DTypeError.

    Args:
        future: A `concurrent.futures` or asyncio future. If an array is passed instead, the new
            array is a snapshot of it.
        shape: The shape of the future's result. It is required for a future.
        dtype: The dtype of the future's result. For a future, the default is float32.

    Raises:
        ShapeError: A future was passed without a shape.
    """

    _future: Future[BaseFloatArray] | None = None

    def __init__(self, future: Any, shape: Any = None, dtype: Any = None) -> None:
        if hasattr(future, "add_done_callback"):
            if shape is None:
                raise ShapeError("Pass the result's shape: DeferredFloatArray(future, shape).")
            spec = Spec(shape, "float32" if dtype is None else dtype)
            accept = partial(accept_result, spec, "The future gave", "DeferredFloatArray()")
            cell = follow(future, _exclusive_result).then(accept)
        else:
            array = asarray(future)
            shape = array.shape if shape is None else shape
            spec = Spec(shape, array.dtype if dtype is None else dtype)
            cell = ready(accept_result(spec, "The array has", "DeferredFloatArray()", array))
        self._fa_source = Pending(FlattenedFuture(cell), spec.shape, spec.dtype)
        mark_non_differentiable(self, "DeferredFloatArray", [future])

    @property
    def _cell(self) -> Cell[Any]:
        return self._fa_source.pending or ready(None)

    @property
    def future(self) -> Future[BaseFloatArray]:
        """A `concurrent.futures.Future` whose result is the ready array. Getting it never blocks.

        Use it with `concurrent.futures.wait` or `add_done_callback`. You cannot cancel it or set
        its result. To cancel the producer, call `cancel()` on the array.
        """
        source, cell = self._fa_source, self._cell
        if self._future is None:
            cell = cell.then(lambda _: wrap(source.resolve_nowait()))
            self.__dict__.setdefault("_future", CellFuture(cell, cancellable=False))
        assert self._future is not None
        return self._future

    def cancel(self) -> bool:
        """Cancel the array's producer if it has not started. Never blocks.

        This affects every reader, and every view of the producer's results: reading them raises
        CancelledError.

        Returns:
            Whether the array is now cancelled.
        """
        return self._cell.cancel()


def _exclusive_result(future: Any) -> Any:
    """Return a finished future's result, protected from later writes by its producer.

    An ndarray is made read-only, and is copied first if other code still refers to it. Any other
    result is returned unchanged.
    """
    holder = [future.result()]  # not in a variable, because `is_unshared` counts references
    if type(holder[0]) is not np.ndarray:
        return holder[0]
    known_references = 0 if isinstance(future, CellFuture) else 1 + _count_caller_references()
    is_exclusive = is_immutable(holder[0]) or is_unshared(holder, known_references)
    values = holder[0] if is_exclusive else copy_of(holder[0])
    values.flags.writeable = False
    return values


def _count_caller_references() -> int:
    """Return how many references to a future's result `concurrent.futures` holds on this stack.

    They are local variables of the functions that run the future's callbacks, so they do not mean
    that the producer kept the result. If a Python version uses other functions, the count is too
    low, which only causes an extra copy.
    """
    stack = walk_stack(sys._getframe())
    calls = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in stack)
    outside = [*islice(dropwhile(lambda x: str(x[0]).startswith("float_array."), calls), 3)]
    return 2 if outside == _EXECUTOR_FRAMES else int(outside[:2] == _EXECUTOR_FRAMES[:2])


def make_deferred(cell: Cell[Source], shape: Shape, dtype: DType) -> DeferredFloatArray:
    """Return a pending array that gets its values from the future `cell`. Nothing is checked."""
    array = object.__new__(DeferredFloatArray)
    array._fa_source = Pending(cell, shape, dtype)
    return array


class Writer:
    """The producer's side of `promise`: fill `buffer`, then call `finish()` or `fail()`.

    `with writer as out:` does both: `out` is the buffer, and the end of the block calls `finish()`,
    or `fail()` if the block raises. The exception still propagates.

    Any thread may use the writer, including a callback from C. If the writer is garbage-collected
    before either call, the array fails with a PendingError, so readers do not wait forever.
    """

    _cell: Cell[Any] = ready(None)  # replaces the array's cell once the promise has ended

    def __init__(self, cell: Cell[Source], array: Source, buffer: NDArray) -> None:
        self._array = weakref.ref(array)  # every reader holds it, directly or through a view
        # Each further view then adds a reference to `buffer.base`.
        self._buffer: NDArray | None = buffer.view()
        self._calls: list[object] = []  # the first one is the call that ends the promise
        self._cell = cell

    @property
    def buffer(self) -> NDArray:
        """The ndarray to fill in place, which is contiguous in C order.

        It starts as zeros, unless it is from a `BufferPool`. After `finish()` the buffer is
        read-only. Assigning another ndarray to this attribute raises AttributeError.
        """
        buffer = self._buffer
        return self._released_buffer() if buffer is None else buffer

    @buffer.setter
    def buffer(self, values: NDArray) -> None:
        if values is not self._buffer:  # `writer.buffer += x` assigns it to itself
            raise AttributeError("Fill the buffer in place: writer.buffer[...] = values.")

    @property
    def cancelled(self) -> bool:
        """Whether nobody wants the array, so that the producer can skip its work. Never blocks.

        That is so if the array was cancelled, or if it was dropped while it was pending, together
        with its views and the calls that waited for it. Finishing such a promise is no error.
        """
        cell = self._cell
        return cell.cancelled or (not cell.done and self._array() is None)

    def finish(self) -> None:
        """Make the array ready, with the values that are in `buffer`. Does not wait for readers.

        The call is zero-copy, unless a view of the buffer is still alive, such as a slice, a
        memoryview or a torch tensor. Such a view could change the values later, so they are then
        copied. One variable of the caller may still refer to the buffer itself.

        Raises:
            PendingError: `finish()` or `fail()` was already called.
        """
        self._check_first_call(self._end(None))

    def fail(self, error: BaseException) -> None:
        """Fail the array, so that every attempt to read it raises `error`.

        Args:
            error: The exception for the readers.

        Raises:
            PendingError: `finish()` or `fail()` was already called.
            DTypeError: `error` is not an exception object.
        """
        if not isinstance(error, BaseException):
            raise DTypeError(f"fail() takes an exception, such as RuntimeError({error!r}).")
        self._check_first_call(self._end(error))

    def __enter__(self) -> NDArray:
        self._check_first_call(not self._calls)
        return self.buffer

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):
            # Ctrl-C, or the cancellation of the producer's task, must not be raised in other tasks.
            error = PendingError(f"The writer of this promise was stopped by {error!r}.")
        cell = self._cell
        if self._end(error) and error is not None and cell.failure is not None:
            cell.failure.seen = True  # the producer gets the error, so it need not be logged

    def _end(self, error: BaseException | None) -> bool:
        """Finish or fail the promise. Return False if another call has ended it already."""
        self._calls.append(call := object())
        if self._calls[0] is not call:
            return False
        cell = self._cell
        try:
            if error is None:
                self._protect()  # first, since another thread may create a view at any time
                must_copy = not cell.done and self._has_views()
                holder = [self._freeze(self.buffer, must_copy)]
                self._release()
                cell.resolve_from(holder)
        except BaseException as raised:
            error = PendingError(f"finish() of this promise was stopped by {raised!r}.")
            raise
        finally:
            self._release()
            if error is not None:
                cell.fail(error)
            if not cell.cancelled:
                del self._cell  # it holds the values, which a pool may want to reuse
        return True

    def _has_views(self) -> bool:
        """Return whether any object could write to the buffer even after it was made read-only."""
        assert self._buffer is not None
        if sys.getrefcount(self._buffer.base) > UNSHARED_REFCOUNT:
            return True
        # A memoryview or a torch tensor refers to the buffer itself, just as a variable does.
        others = sys.getrefcount(self._buffer) - UNSHARED_REFCOUNT
        if others == 1:
            return not _is_in_variable(id(self._buffer), sys._getframe(2))
        return others > 1

    def _protect(self) -> None:
        buffer = self.buffer
        buffer.flags.writeable = buffer.base.flags.writeable = False  # type: ignore[union-attr]

    def _freeze(self, buffer: NDArray, must_copy: bool) -> Source:
        """Return the frozen source of the finished array."""
        return owned(copy_of(buffer) if must_copy else buffer.view())

    def _release(self) -> None:
        """Drop what the writer must not hold once the promise has ended."""

    def _released_buffer(self) -> NDArray:
        """Return the value of `buffer` after `_release` has dropped the ndarray."""
        raise NotImplementedError

    def _check_first_call(self, is_first: bool) -> None:
        # The producer cannot know that a reader cancelled, so finishing after that is no error.
        if not is_first and not self._cell.cancelled:
            raise PendingError("This promise has already ended. Call finish() or fail() once.")

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._cell.done or _exiting():
            return
        if self.cancelled:
            self._cell.cancel()
        else:
            cause = "The writer of this promise was dropped unfinished."
            self._cell.fail(PendingError(f"{cause} Keep it until you call finish() or fail()."))


def _is_in_variable(target: int, method: FrameType) -> bool:
    """Return whether a variable in a near caller of `method` is the object with the id `target`.

    NumPy does not count an ndarray's exports, so only this tells the variable of `with writer as
    out` from a memoryview of it. Do not count the variables: since Python 3.14, several of them can
    share one reference.
    """
    frame = method
    for _ in range(_MAX_CALLERS):
        if frame.f_back is None:
            break
        frame = frame.f_back
        holder = [frame.f_locals]
        is_found = target in map(id, [*holder[0].values()])
        # Before Python 3.13, a function's frame keeps this dict, and so its present variables
        # alive. The dict is left as it is if a debugger or a caller of `locals()` uses it.
        is_copy = type(holder[0]) is dict and frame.f_code.co_flags & CO_OPTIMIZED
        if is_copy and not frame.f_trace and sys.getrefcount(holder[0]) <= UNSHARED_REFCOUNT + 1:
            holder[0].clear()
        if is_found:
            return True
    return False


def new_promise(
    spec: Spec, make_writer: Callable[..., Writer], *args: Any
) -> tuple[DeferredFloatArray, Writer]:
    """Return a pending array, and its writer `make_writer(cell, source, *args)`."""
    cell: Cell[Source] = Cell()
    array = make_deferred(cell, spec.shape, spec.dtype)
    writer = make_writer(cell, array._fa_source, *args)
    add_promise(cell)
    return array, writer


def promise(spec: Any) -> tuple[DeferredFloatArray, Writer]:
    """Create a pending array, and a writer through which you supply its values later.

    The call never blocks. It allocates the buffer that readers will later see, zero-copy.

    Args:
        spec: A `Spec`, or an array whose shape and dtype the new array should have.

    Returns:
        `(array, writer)`. Pass the array to its consumers now. Then fill the buffer inside
        `with writer as out:`, or fill `writer.buffer` and call `writer.finish()`.
    """
    spec = as_spec(spec)
    return new_promise(spec, Writer, np.zeros(spec.shape, spec.dtype))
