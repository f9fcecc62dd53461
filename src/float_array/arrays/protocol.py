"""The one protocol that every function accepts."""

from typing import Protocol, runtime_checkable

from float_array.kernels.dtypes import DType, NDArray, Shape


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
