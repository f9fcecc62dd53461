"""Arrays whose values are in memory now."""

from collections.abc import Hashable
from typing import Any

from float_array.arrays.base import BaseFloatArray, Handle
from float_array.arrays.views import RESHAPE, Step
from float_array.kernels.dtypes import DType, NDArray, Shape
from float_array.kernels.memory import address_of, seal

_new = object.__new__


class ArrayView(Handle):
    """An ndarray behind the protocol: a view, or the base of the kinds that wrap or own memory."""

    _raw: NDArray  # possibly writable, so never handed out
    _sealed: NDArray | None = None  # made on first use, since it costs as much as a small op
    _frozen: bool = True

    @property
    def shape(self) -> Shape:
        shape: Shape = self._raw.shape
        return shape

    @property
    def dtype(self) -> DType:
        return self._raw.dtype

    @property
    def frozen(self) -> bool:
        return self._frozen

    def _read(self) -> NDArray:
        sealed = self._sealed
        if sealed is None:
            sealed = self._sealed = seal(self._raw, self._frozen)
        return sealed

    _resident = _read

    def _alias(self) -> BaseFloatArray:
        return view_of(self._read(), self._frozen)

    def _identity(self) -> Hashable:
        raw = self._raw
        # Empty arrays may all have one address, and are not tied for that.
        return (address_of(raw), raw.shape, raw.strides, raw.dtype) if raw.size else id(self)

    def _view(self, step: Step, argument: Any) -> BaseFloatArray:
        values = self._sealed
        if values is None:
            values = self._read()
        if step is RESHAPE and not values.flags.c_contiguous:
            try:
                values = values.reshape(argument, copy=False)
            except ValueError:
                return super()._view(step, argument)
        else:
            values = step(values, argument)
        view = _new(ArrayView)  # view_of(), written out: the call is a tenth of a view's cost
        view._raw = view._sealed = values
        view._frozen = self._frozen
        return view


def view_of(sealed: NDArray, frozen: bool) -> ArrayView:
    """A handle on a sealed ndarray."""
    view = _new(ArrayView)
    view._raw = view._sealed = sealed
    view._frozen = frozen
    return view
