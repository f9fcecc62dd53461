"""A view of any array."""

from collections.abc import Hashable
from typing import Any, Self

from float_array._runtime.cell import Cell
from float_array.arrays.base import BaseFloatArray, Handle
from float_array.arrays.external import ExternalFloatArray
from float_array.arrays.owned import FloatBuffer, FloatScalar
from float_array.arrays.views import Step, Trail, outline
from float_array.kernels.dtypes import NDArray, as_dtype
from float_array.kernels.memory import seal


class SharedFloatArray(Handle):
    """An O(1) view of any array; of the scalar 0 by default. Never waits or copies."""

    _source: BaseFloatArray
    # Steps that the source cannot take itself. They are replayed on each read, since its values
    # may change, and a reshape among them may copy.
    _trail: Trail[NDArray] | None = None

    def __init__(self, array: Any = None) -> None:
        from float_array.arrays.convert import asarray

        source = FloatScalar() if array is None else asarray(array)
        self._shape, self._dtype = tuple(source.shape), as_dtype(source.dtype)
        self._node = source._node
        if isinstance(source, SharedFloatArray):
            self._source, self._trail = source._source, source._trail
        else:
            self._source = source._alias()

    @classmethod
    def copy_of(cls, values: Any, shape: Any = None) -> Self:
        """A view of a new copy of `values`."""
        return cls(FloatBuffer(values, shape))

    @classmethod
    def wrap(cls, values: Any, shape: Any = None) -> Self:
        """A view of `values` themselves. Raises where that would need a copy."""
        if isinstance(values, BaseFloatArray):
            return cls(values if shape is None else values.reshape(shape))
        return cls(ExternalFloatArray(values, shape=shape))

    @property
    def frozen(self) -> bool:
        return self._source.frozen

    def snapshot(self) -> BaseFloatArray:
        if self._trail is None and not self.frozen:
            return self._source.snapshot()
        return super().snapshot()

    def _pending(self) -> Cell[Any] | None:
        return self._source._pending()

    def _read(self) -> NDArray:
        values = self._source._read()
        if self._trail is None:
            return values
        values = self._trail.follow(values, lambda x, step, arg: step(x, arg), remember=False)
        return seal(values, self.frozen)

    def _resident(self) -> NDArray | None:
        return self._source._resident() if self._trail is None else None

    def _concrete(self) -> BaseFloatArray:
        return self._source._concrete() if self._trail is None else self.wait()

    def _identity(self) -> Hashable:
        return self._source._identity() if self._trail is None else id(self._trail)

    def _view(self, step: Step, argument: Any) -> BaseFloatArray:
        if self._trail is None:
            return self._source._view(step, argument)
        return replay(
            self._source, self._trail, step, argument, step(outline(self._shape), argument)
        )


def replay(
    source: BaseFloatArray, trail: Trail[NDArray] | None, step: Step, argument: Any, like: NDArray
) -> SharedFloatArray:
    """The view, shaped as `like`, that takes one more step after `trail`."""
    view = object.__new__(SharedFloatArray)
    view._source, view._trail = source, Trail(trail, step, argument)
    view._shape, view._dtype = like.shape, as_dtype(source.dtype)
    return view
