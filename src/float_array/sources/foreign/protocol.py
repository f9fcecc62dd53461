"""The `FloatArray` protocol, and the source for a user's class that implements only that."""

from collections.abc import Hashable
from math import prod
from typing import Any, Protocol, runtime_checkable

import numpy as np

from float_array._runtime.once import Once
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.base.regions import Region
from float_array.base.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import as_readonly, copy_of, is_aligned_native
from float_array.sources.base import BLOCK_SIZE, ReadHints, WholeSource, slice_region


def is_float_array(value: object) -> bool:
    """Return whether `value` implements `FloatArray`.

    Ndarrays and torch tensors do not, because their `data` is an attribute and not a method.
    """
    # Look on the class, because `value.data` does work or raises on an ndarray or a tensor.
    data = getattr(type(value), "data", None)
    if data is None and not isinstance(value, type):
        data = getattr(value, "__dict__", {}).get("data")
    return callable(data) and all(hasattr(value, n) for n in ("shape", "dtype", "size", "ndim"))


class _FloatArrayMeta(type(Protocol)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return is_float_array(value) if cls is SupportsData else cls in type(value).__mro__


@runtime_checkable
class SupportsData(Protocol, metaclass=_FloatArrayMeta):
    """The protocol for an array whose shape and dtype are known, but whose values may be pending.

    Every array of this library implements it. Any other object with `shape`, `dtype`, `size`,
    `ndim` and a `data()` method does too, and is accepted wherever the library takes an array.
    Reading those four attributes does not block or copy. `isinstance(x, FloatArray)` checks for the
    protocol without reading any values.

    At run time, `fa.FloatArray` is this class. For a type checker, `fa.FloatArray` is
    `BaseFloatArray`, which can be indexed and awaited. To also accept an object that has only the
    five members, annotate with `SupportsData`, and convert the object with `asarray`.
    """

    @property
    def shape(self) -> Shape:
        """The size of each axis."""

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the values."""

    @property
    def size(self) -> int:
        """The number of elements."""

    @property
    def ndim(self) -> int:
        """The number of axes."""

    def data(self) -> NDArray:
        """Return the values as an ndarray, blocking until they are ready.

        This library's arrays are zero-copy if the values are already in memory. Otherwise the call
        reads or computes them.

        Returns:
            An ndarray with this array's shape and dtype. The caller must not write to it.

        Raises:
            Exception: The error of the work that produces the values, if that work failed.
        """


def is_array(x: object) -> bool:
    """Return whether `x` is an array of any library, and not a container or a plain value."""
    kind = type(x)
    return (
        any(
            hasattr(kind, name)
            for name in ("__array__", "__dlpack__", "__float_array__", "__array_interface__")
        )
        or is_float_array(x)
        or "__array_interface__" in getattr(x, "__dict__", ())
    )


class ProtocolSource(WholeSource):
    """A source for a user's `FloatArray` class, whose `data()` returns all the values at once."""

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
    """Check the result of a user's `data()` against the shape and dtype that `source` declares.

    Returns the values read-only, and copies them if they are misaligned or byte-swapped.
    """
    values = np.asarray(values)
    name, shape, dtype = type(source).__name__, tuple(source.shape), as_dtype(source.dtype)
    if values.shape != shape:
        raise ShapeError(f"{name}.data() returned shape {values.shape}, but its shape is {shape}.")
    if not is_aligned_native(values):
        values = copy_of(values)
    if values.dtype != dtype:
        raise DTypeError(f"{name}.data() returned dtype {values.dtype}, but its dtype is {dtype}.")
    return as_readonly(values, False)
