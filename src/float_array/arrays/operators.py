"""Python's operators and NumPy's functions, as they apply to our arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from float_array._upward import ops
from float_array.errors import DTypeError

if TYPE_CHECKING:
    from float_array.arrays.base import BaseFloatArray

Result: TypeAlias = "BaseFloatArray"

# They ask for the shape or the dtype alone, which never waits.
_WITHOUT_VALUES = frozenset({np.shape, np.ndim, np.size, np.result_type})


def _unary(ufunc: np.ufunc) -> Callable[[Any], Result]:
    def method(self: Any) -> Any:
        return ops().apply_ufunc(ufunc, self)

    return method


def _binary(ufunc: np.ufunc) -> Callable[[Any, Any], Result]:
    def method(self: Any, other: Any) -> Any:
        return ops().apply_ufunc(ufunc, self, other)

    return method


def _pair(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Result], Callable[[Any, Any], Result]]:
    def reflected(self: Any, other: Any) -> Any:
        return ops().apply_ufunc(ufunc, other, self)

    return _binary(ufunc), reflected


def _equality(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        try:
            return ops().apply_ufunc(ufunc, self, other)
        except DTypeError:  # what holds no numbers, such as a list of names, is simply unequal
            return NotImplemented

    return method


class Operators:
    """Each operator dispatches an op and never waits. None works in place: `x += y` rebinds."""

    __add__, __radd__ = _pair(np.add)
    __sub__, __rsub__ = _pair(np.subtract)
    __mul__, __rmul__ = _pair(np.multiply)
    __truediv__, __rtruediv__ = _pair(np.divide)
    __floordiv__, __rfloordiv__ = _pair(np.floor_divide)
    __mod__, __rmod__ = _pair(np.mod)
    __divmod__, __rdivmod__ = _pair(np.divmod)
    __pow__, __rpow__ = _pair(np.power)
    __matmul__, __rmatmul__ = _pair(np.matmul)
    __and__, __rand__ = _pair(np.bitwise_and)
    __or__, __ror__ = _pair(np.bitwise_or)
    __xor__, __rxor__ = _pair(np.bitwise_xor)
    __lshift__, __rlshift__ = _pair(np.left_shift)
    __rshift__, __rrshift__ = _pair(np.right_shift)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __hash__ = object.__hash__

    def __contains__(self, value: Any) -> bool:
        """Whether any element equals `value`. Waits."""
        equal: Any = self == value
        return hasattr(equal, "max") and bool(equal.size and equal.max())

    def astype(self, dtype: Any) -> Result:
        """The values in another dtype. Never waits."""
        result: Result = ops().astype(self, dtype)
        return result

    def sum(self, axis: Any = None, keepdims: bool = False) -> Result:
        """The sum over an axis, a tuple of them, or all. Never waits."""
        result: Result = ops().sum(self, axis, keepdims)
        return result

    def mean(self, axis: Any = None, keepdims: bool = False) -> Result:
        """The mean over an axis, a tuple of them, or all. Never waits."""
        result: Result = ops().mean(self, axis, keepdims)
        return result

    def max(self, axis: Any = None, keepdims: bool = False) -> Result:
        """The maximum over an axis, a tuple of them, or all. Never waits."""
        result: Result = ops().max(self, axis, keepdims)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain = method == "__call__" and not options
        if plain and (ufunc.signature is None or ufunc is np.matmul):
            return ops().apply_ufunc(ufunc, *inputs)
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Operators) for target in targets):
            raise DTypeError(
                f"{ufunc.__name__}() cannot write to a FloatArray, which is read-only. Use its "
                "result, or give the input up to an op with allow_inplace."
            )
        return _call_with(np.asarray, getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Without this, np.sum(x) would call x.sum(), and give one of ours.
        convert = _without_values if function in _WITHOUT_VALUES else np.asarray
        return _call_with(convert, getattr(function, "_implementation", function), args, kwargs)


def _without_values(array: Any) -> Any:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _call_with(convert: Callable[[Any], Any], fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def plain(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(plain, x))
        return convert(x) if isinstance(x, Operators) else x

    return fn(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})
