"""The one protocol that every function accepts, and the arrays that have nothing more."""

from collections.abc import Hashable
from math import prod
from typing import Any, Protocol, runtime_checkable

import numpy as np

from float_array._runtime.serial_queue import SerialQueue
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype
from float_array.base.regions import Region
from float_array.base.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import as_readonly, copy_of, is_usable
from float_array.sources.base import BLOCK_SIZE, ReadHints, WholeSource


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
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def size(self) -> int: ...

    @property
    def ndim(self) -> int: ...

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


_builds = SerialQueue()


class ProtocolSource(WholeSource):
    """An array of a user's own class, which gives all its values or none."""

    def __init__(self, array: Any, frozen: bool) -> None:
        super().__init__(as_shape(array.shape), as_dtype(array.dtype))
        self._array, self.frozen = array, frozen
        if not frozen:  # nothing can be kept, so each read builds the whole array
            self.hints = ReadHints(max(BLOCK_SIZE, prod(self.shape)))

    def read_whole(self) -> NDArray:
        return (
            checked_values(self._array, self._array.data()) if self.cached is None else self.cached
        )

    def read(self, region: Region) -> NDArray:
        if self.frozen and self.cached is None:  # one thread builds the values, not each
            _builds.run(self._build, key=id(self)).result()
        return super().read(region)

    def _build(self) -> None:
        self.cached = self.read_whole()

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
