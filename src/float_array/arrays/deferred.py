"""Arrays that someone is producing now."""

from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from float_array._runtime.cell import Cell, ready
from float_array._runtime.futures import CellFuture, follow
from float_array.arrays.base import BaseFloatArray, Handle
from float_array.arrays.convert import asarray, from_python, is_python_value
from float_array.arrays.owned import own
from float_array.arrays.spec import Spec
from float_array.arrays.views import Step, Trail, outline
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import DType, NDArray, Shape, as_dtype, is_supported
from float_array.kernels.memory import copy_of, is_usable

_new = object.__new__


class DeferredFloatArray(Handle):
    """The array that a `concurrent.futures` or asyncio future will deliver.

    The result is taken over with no copy, so its producer must not write to it again. A result
    of another shape or dtype becomes a ShapeError or DTypeError for every reader. Given an array
    in place of a future, it stands for a snapshot of that array.
    """

    _cell: Cell[BaseFloatArray]  # of a frozen array that is not itself pending
    _trail: Trail[BaseFloatArray] | None = None
    _future: Future[BaseFloatArray] | None = None
    # On an op's result, an object that all its aliases and views share. Its reference count says
    # who may yet read the cell; the cell's own cannot, since the runtime refers to that too.
    _ticket: object = None

    def __init__(self, future: Any, shape: Any = None, dtype: Any = None) -> None:
        if hasattr(future, "add_done_callback"):
            if shape is None:
                raise ShapeError(
                    "Say what the future will give: DeferredFloatArray(future, shape)."
                )
            spec = Spec(shape, "float32" if dtype is None else dtype)
            accept = partial(accept_result, spec, "The future gave", "DeferredFloatArray()")
            self._cell = flatten(follow(future).then(accept))
        else:
            array = asarray(future)
            spec = Spec(
                array.shape if shape is None else shape, array.dtype if dtype is None else dtype
            )
            array = accept_result(spec, "The array has", "DeferredFloatArray()", array)
            self._cell = flatten(ready(array))
        self._shape, self._dtype = spec.shape, spec.dtype

    @property
    def frozen(self) -> bool:
        return True

    @property
    def future(self) -> Future[BaseFloatArray]:
        """A future of the ready array. Its holders can neither cancel it nor resolve it."""
        if self._future is None:
            cell = self._cell.then(partial(_viewed, self._trail, self._ticket))
            self.__dict__.setdefault("_future", CellFuture(cell, cancellable=False))
        assert self._future is not None
        return self._future

    def cancel(self) -> bool:
        """Stop the producer if it has not started, for every reader and every view of its results.

        Returns whether the array is now cancelled. Readers then get CancelledError.
        """
        return self._cell.cancel()

    def _pending(self) -> Cell[Any]:
        return self._cell

    def _concrete(self) -> BaseFloatArray:
        ticket, trail, cell = self._ticket, self._trail, self._cell
        array = cell.result()
        if trail is not None:
            array = trail.follow(array, _take_step, remember=True)
        elif ticket is not None:
            array = array._alias()  # the cell's own handle ends if its memory is reused
        return array._concrete()

    def _read(self) -> NDArray:
        return self._concrete()._read()

    def _resident(self) -> NDArray | None:
        cell = self._cell
        return self._concrete()._resident() if cell.done and cell.failure is None else None

    def _alias(self) -> BaseFloatArray:
        alias = deferred(self._cell, self._shape, self._dtype)
        alias._trail, alias._ticket = self._trail, self._ticket
        return alias

    def _identity(self) -> Hashable:
        return id(self._trail or self._cell)

    def _view(self, step: Step, argument: Any) -> BaseFloatArray:
        view = _new(DeferredFloatArray)
        view._ticket = self._ticket
        view._cell = self._cell
        shape = self._shape  # only `T` has no argument
        view._shape = shape[::-1] if argument is None else step(outline(shape), argument).shape
        view._dtype = self._dtype
        view._trail = trail = _new(Trail)  # Trail(), written out: the call is a fifth of the cost
        trail.link = (self._trail, step, argument)
        return view


def _take_step(array: BaseFloatArray, step: Step, argument: Any) -> BaseFloatArray:
    return array._view(step, argument)


def _viewed(
    trail: Trail[BaseFloatArray] | None, ticket: object, array: BaseFloatArray
) -> BaseFloatArray:
    """Takes `ticket` only to hold it until now."""
    return (array if trail is None else trail.follow(array, _take_step, remember=True))._alias()


def deferred(cell: Cell[BaseFloatArray], shape: Shape, dtype: DType) -> DeferredFloatArray:
    """A handle on a cell that will hold a frozen, ready array like this. Checks nothing."""
    array = _new(DeferredFloatArray)
    array._cell = cell
    array._shape = shape
    array._dtype = dtype
    return array


def accept_result(spec: Spec, gave: str, promiser: str, result: Any) -> BaseFloatArray:
    """A producer's result as a frozen array, if it is what was promised."""
    array: BaseFloatArray
    if type(result) is np.ndarray and is_supported(result.dtype):
        array = own(result.view() if is_usable(result) else copy_of(result))
    else:
        try:
            if is_python_value(result):  # Python's numbers have no width of their own
                values = from_python(result, None, keep_integers=True)
                fits = np.can_cast(values.dtype, spec.dtype, "same_kind")
                array = own(from_python(result, spec.dtype, keep_integers=True) if fits else values)
            else:
                array = asarray(result).snapshot()
        except DTypeError as error:
            raise DTypeError(
                f"{gave} {type(result).__name__}, but {promiser} promised an array of shape "
                f"{spec.shape}. {error}"
            ) from None
    if array.shape != spec.shape:
        raise ShapeError(f"{gave} shape {array.shape}, but {promiser} promised {spec.shape}.")
    if array.dtype != spec.dtype:
        raise DTypeError(
            f"{gave} dtype {as_dtype(array.dtype)}, but {promiser} promised {spec.dtype}. "
            "Nothing is converted: change the one or the other."
        )
    return array


class _Flattened(Cell[BaseFloatArray]):
    """Ends when its source has, and then the array that the source gave has too."""

    def __init__(self, source: Cell[BaseFloatArray]) -> None:
        super().__init__()
        self._array: BaseFloatArray | None = None
        self._follow(source)

    def stop(self) -> bool:
        return self._array is None and any(source.cancel() for source in self.inputs)

    def poll(self) -> bool:
        if self._array is None:
            for source in self.inputs:
                source.poll()
        return self.done

    def _follow(self, source: Cell[Any]) -> None:
        self.inputs = (source,)
        if source.done:
            self._arrived(source)
        else:
            source.subscribe(self._arrived)

    def _arrived(self, source: Cell[Any]) -> None:
        array, self._array = self._array, None
        if source.failure is not None:
            self.fail(source.failure)
        elif array is not None:
            self.resolve(array._concrete())
        elif (inner := source.value._pending()) is None:
            self.resolve(source.value)
        else:
            self._array = source.value
            self._follow(inner)


def flatten(cell: Cell[BaseFloatArray]) -> Cell[BaseFloatArray]:
    """From a cell of an array that may itself be pending, a cell of a ready one."""
    return _Flattened(cell)
