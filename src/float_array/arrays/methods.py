"""The methods that people know from ndarrays. Each is a row here, and one in `ops.methods`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from float_array.arrays.operators import Operators, operations
from float_array.errors import DTypeError

R = TypeVar("R")
T = TypeVar("T")


def _checked(name: str, options: dict[str, Any]) -> dict[str, Any]:
    if options.pop("out", None) is not None:
        raise DTypeError(f"{name}() gives a new array, and fills no out=. Use x.data().{name}().")
    if refused := options.keys() & {"where", "initial"}:
        raise DTypeError(f"{name}() takes no {min(refused)}=. Use x.data().{name}().")
    return options


def _later(name: str, doc: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return operations.methods[name](self, *args, **_checked(name, options))

    method.__name__, method.__doc__ = name, f"{doc} Never waits."
    return method


def _reduction(name: str, what: str) -> Callable[..., Any]:
    def method(self: Any, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        if isinstance(keepdims, str | type | np.dtype):  # NumPy has its dtype in that place
            return method(self, axis, dtype=keepdims, **options)
        return operations.methods[name](self, axis, keepdims, **_checked(name, options))

    method.__name__, method.__doc__ = name, f"{what}, along `axis` or of all. Never waits."
    return method


class _Attribute(Generic[T]):
    """A property that a subclass may still assign to, for an attribute of its own."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get = get

    def __get__(self, array: Any, owner: type | None = None) -> T:
        return self if array is None else self._get(array)  # type: ignore[return-value]


class Methods(Operators[R]):
    """They mean what NumPy's do."""

    sum: Callable[..., R] = _reduction("sum", "The sum")
    mean: Callable[..., R] = _reduction("mean", "The mean")
    var: Callable[..., R] = _reduction("var", "The variance, with `ddof`")
    std: Callable[..., R] = _reduction("std", "The standard deviation, with `ddof`")
    max: Callable[..., R] = _reduction("max", "The maximum")
    min: Callable[..., R] = _reduction("min", "The minimum")
    argmax: Callable[..., R] = _reduction("argmax", "The position of the first maximum")
    argmin: Callable[..., R] = _reduction("argmin", "The position of the first minimum")
    any: Callable[..., R] = _reduction("any", "Whether any value is true")
    all: Callable[..., R] = _reduction("all", "Whether all values are true")

    clip: Callable[..., R] = _later("clip", "The values, held between `min` and `max`.")
    round: Callable[..., R] = _later("round", "The values rounded to `decimals`, halves to even.")
    copy: Callable[..., R] = _later(
        "copy", "A snapshot with its gradient, which holds no larger array."
    )
    flatten: Callable[..., R] = _later("flatten", "Such a snapshot, along one axis.")
    ravel: Callable[..., R] = _later("ravel", "A view along one axis.")
    squeeze: Callable[..., R] = _later("squeeze", "A view without some or all axes of size 1.")
    swapaxes: Callable[..., R] = _later("swapaxes", "A view with two axes exchanged.")

    mT: _Attribute[R] = _Attribute(lambda x: x.swapaxes(-1, -2))
    itemsize: _Attribute[int] = _Attribute(lambda x: np.dtype(x.dtype).itemsize)

    def astype(self, dtype: Any, *, copy: bool = True) -> R:
        """The values in another dtype. Never waits. Nothing writes to it, so `copy` is idle."""
        result: R = operations.methods["astype"](self, dtype)
        return result

    def tolist(self: Any) -> Any:
        """The values as nested lists of Python numbers. Waits."""
        return self.data().tolist()

    def tobytes(self: Any, order: Any = "C") -> bytes:
        """A copy of the values' bytes. Waits."""
        return bytes(self.data().tobytes(order))

    def __format__(self: Any, spec: str) -> str:
        if spec and self.shape:
            raise DTypeError(f"A format takes one value, not shape {self.shape}. Index it first.")
        return format(self.item(), spec) if spec else str(self)

    def __round__(self: Any, digits: int | None = None) -> Any:
        return round(self.item(), digits)
