"""Python's operators and NumPy's functions, as they apply to our arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from float_array.base.dtypes import is_extended
from float_array.errors import DTypeError
from float_array.kernels.checked_cast import widen
from float_array.sources.view_ops import ViewOp


class Operations:
    """The calls that point from arrays to `ops`, which fills them in when it is imported."""

    load: Callable[[], object]  # imports it
    apply_ufunc: Callable[..., Any]
    methods: dict[str, Callable[..., Any]]
    track_view: Callable[[Any, Any, ViewOp, Any], None]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            vars(self)["load"]()
            return object.__getattribute__(self, name)


operations = Operations()
R = TypeVar("R")  # what the operators give

# They ask for the shape or the dtype alone, which never waits.
_WITHOUT_VALUES = frozenset({np.shape, np.ndim, np.size, np.result_type})

# They add up or multiply many values. In bfloat16's own precision, a sum of ones stops at 256.
_ACCUMULATING = frozenset(
    [
        *("sum", "prod", "mean", "var", "std", "cumsum", "cumprod", "average", "trace"),
        *("cumulative_sum", "cumulative_prod", "trapezoid", "reduce", "accumulate", "reduceat"),
        *("norm", "vector_norm", "matrix_norm", "convolve", "correlate", "einsum", "inner"),
        *("dot", "vdot", "tensordot", "multi_dot", "vecdot", "matvec", "vecmat", "matmul"),
    ]
)


def _unary(ufunc: np.ufunc) -> Callable[["Operators[R]"], R]:
    def method(self: Any) -> Any:
        return operations.apply_ufunc(ufunc, self)

    return method


def _binary(ufunc: np.ufunc) -> Callable[["Operators[R]", Any], R]:
    def method(self: Any, other: Any) -> Any:
        return operations.apply_ufunc(ufunc, self, other)

    return method


def _reflected(ufunc: np.ufunc) -> Callable[["Operators[R]", Any], R]:
    def method(self: Any, other: Any) -> Any:
        return operations.apply_ufunc(ufunc, other, self)

    return method


def _equality(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        try:
            return operations.apply_ufunc(ufunc, self, other)
        except DTypeError:  # what holds no numbers, such as a list of names, is simply unequal
            return NotImplemented

    return method


class Operators(Generic[R]):
    """Each operator dispatches an op and never waits. None works in place: `x += y` rebinds."""

    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.mod), _reflected(np.mod)
    __divmod__, __rdivmod__ = _binary(np.divmod), _reflected(np.divmod)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _binary(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift), _reflected(np.right_shift)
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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain = method == "__call__" and not options
        if plain and (ufunc.signature is None or ufunc is np.matmul):
            return operations.apply_ufunc(ufunc, *inputs)
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Operators) for target in targets):
            raise DTypeError(
                f"{ufunc.__name__}() cannot write to a FloatArray, which is read-only. Use its "
                "result, or give the input up to an op with allow_inplace."
            )
        name = ufunc.__name__ if method == "__call__" else method
        return _call_with(getattr(ufunc, method), name, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Without this, np.sum(x) would call x.sum(), and give one of ours.
        if function in _WITHOUT_VALUES:
            args = [_without_values(x) if isinstance(x, Operators) else x for x in args]
        fn = getattr(function, "_implementation", function)
        return _call_with(fn, function.__name__, args, kwargs)


def _without_values(array: Any) -> Any:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _call_with(fn: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """NumPy's own `fn` of ndarrays. Narrow floats are accumulated in float32, and rounded once."""
    accumulates = name.removeprefix("nan") in _ACCUMULATING
    dtypes = set()

    def plain(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(plain, x))
        if isinstance(x, np.ndarray):
            dtypes.add(x.dtype)
        if not isinstance(x, Operators):
            return x
        values = np.asarray(x)
        dtypes.add(values.dtype)
        return widen(values) if accumulates and is_extended(values.dtype) else values

    result = fn(*map(plain, args), **{key: plain(x) for key, x in kwargs.items()})
    if accumulates and len(dtypes) == 1 and getattr(result, "dtype", None) == np.float32:
        (dtype,) = dtypes
        chosen = kwargs.get("dtype") is not None or any(
            isinstance(x, type | np.dtype) for x in args
        )
        if is_extended(dtype) and not chosen:
            return result.astype(dtype)
    return result
