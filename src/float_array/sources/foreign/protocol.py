"""The one protocol that every function accepts, and the arrays that have nothing more."""

from collections.abc import Hashable
from math import prod
from typing import Any, Protocol, runtime_checkable

import numpy as np

from float_array._runtime.once import Once
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.base.regions import Region
from float_array.base.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import as_readonly, copy_of, is_usable
from float_array.sources.base import BLOCK_SIZE, ReadHints, WholeSource, slice_region


def is_float_array(value: object) -> bool:
    """Whether `value` follows the protocol. Ndarrays and tensors do not: `data` is no method."""
    # Not `value.data`, which on an ndarray or a tensor does work, or raises.
    data = getattr(type(value), "data", None)
    if data is None and not isinstance(value, type):
        data = getattr(value, "__dict__", {}).get("data")
    return callable(data) and all(hasattr(value, n) for n in ("shape", "dtype", "size", "ndim"))


class _Checked(type(Protocol)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return is_float_array(value) if cls is FloatArray else cls in type(value).__mro__


@runtime_checkable
class FloatArray(Protocol, metaclass=_Checked):
    """An array whose shape and dtype are known, and whose values may still be on their way."""

    @property
    def shape(self) -> Shape:
        """x"""

    @property
    def dtype(self) -> DType:
        """x"""

    @property
    def size(self) -> int:
        """x"""

    @property
    def ndim(self) -> int:
        """x"""

    def data(self) -> NDArray:
        """The values. May wait."""


def is_array(x: object) -> bool:
    """Whether `x` is an array of some library, as against a container or a plain value."""
    kind = type(x)
    return (
        any(hasattr(kind, name) for name in ("__array__", "__dlpack__", "__array_interface__"))
        or is_float_array(x)
        or "__array_interface__" in getattr(x, "__dict__", ())
    )




class ProtocolSource(WholeSource):
    """An array of a user's own class, which gives all its values or none."""

    def __init__(self, array: Any, frozen: bool) -> None:
        super().__init__(as_shape(array.shape), as_dtype(array.dtype))
        self._array, self.frozen = array, frozen
        if frozen:
            self._once = Once()
        else:  # nothing can be cached, so every read builds the whole array
            self.hints = ReadHints(max(BLOCK_SIZE, prod(self.shape)))

    def read_whole(self) -> NDArray:
        if self.cached is not None:
            return self.cached
        return checked_values(self._array, self._array.data())

    def read(self, region: Region) -> NDArray:
        if not self.frozen:
            return super().read(region)
        values = self._once.get(lambda: self.cached, self._cache_values, in_background=True)
        return slice_region(values, region)

    def _cache_values(self) -> NDArray:
        self.cached = self.read_whole()
        return self.cached

    def identity(self) -> Hashable:
        return id(self._array)

    def pickles_by_reference(self) -> bool:
        return False


def checked_values(source: Any, values: Any) -> NDArray:
    """What a third party's `data()` returned, held to the promises of ours."""
    values = np.asarray(values)
    name, shape, dtype = type(source).__name__, tuple(source.shape), as_dtype(source.dtype)
    if values.shape != shape:
        raise ShapeError(f"{name}.data() returned shape {values.shape}, but its shape is {shape}.")
    if not is_usable(values):
        values = copy_of(values)
    if values.dtype != dtype:
        raise DTypeError(f"{name}.data() returned dtype {values.dtype}, but its dtype is {dtype}.")
    return as_readonly(values, False)
