"""The operators and computing methods of arrays, and their support for NumPy's functions.

The `ops` package does the computing, but it is in a higher layer and is imported on first use. So
this module reaches it through the table `operations`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from float_array.base.dtypes import is_extended
from float_array.errors import DTypeError
from float_array.kernels.casts import widen
from float_array.sources.view_ops import ViewOp


class Operations:
    """The functions of the `ops` package that arrays call. Importing `ops` fills in this table."""

    load: Callable[[], object]  # imports `ops`
    apply_ufunc: Callable[..., Any]
    methods: dict[str, Callable[..., Any]]
    track_view: Callable[[Any, Any, ViewOp, Any], None]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            vars(self)["load"]()
            return object.__getattribute__(self, name)


operations = Operations()
R = TypeVar("R")  # the array type that operators and methods return
T = TypeVar("T")

# These NumPy functions need only the shape or the dtype, so they must not block.
_METADATA_FUNCTIONS = frozenset({np.shape, np.ndim, np.size, np.result_type})

# These NumPy functions add or multiply many values, so narrow floats are widened for them. In
# bfloat16 arithmetic, a sum of ones stops growing at 256.
_ACCUMULATING_FUNCTIONS = frozenset(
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


def _equality(ufunc: np.ufunc, array: "Operators[R]", other: object) -> R:
    try:
        result: R = operations.apply_ufunc(ufunc, array, other)
    except DTypeError:  # a non-numeric operand, such as a list of names, is simply unequal
        result = NotImplemented
    return result


def _call_method(name: str, array: "Operators[R]", *args: Any, **options: Any) -> R:
    """Call the array method `name`, such as "sum", which the `ops` package implements.

    Raises DTypeError for NumPy's options `out`, `where` and `initial`, which are not supported.
    """
    if options.pop("out", None) is not None:
        raise DTypeError(f"{name}() gives a new array, and fills no out=. Use x.data().{name}().")
    if refused := options.keys() & {"where", "initial"}:
        raise DTypeError(f"{name}() takes no {min(refused)}=. Use x.data().{name}().")
    result: R = operations.methods[name](array, *args, **options)
    return result


def _reduction(name: str, result: str) -> Callable[..., Any]:
    """Build the array method for the reduction `name`, such as "mean".

    `result` is the phrase for the method's docstring, such as "the mean".
    """

    def method(self: Any, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        """Return {result}, along an axis or over the whole array.

        The call does not block for pending values. It copies the array only if the array is not
        frozen.

        Args:
            axis: An axis, a tuple of axes, or None for all axes. `argmax` and `argmin` take at most
                one axis.
            keepdims: Whether the reduced axes stay in the result, with size 1.
            **options: `dtype` converts the values first, and is the dtype of the result. `var` and
                `std` also take `ddof`, which is subtracted from the element count.

        Returns:
            A new array, which may be pending.

        Raises:
            ShapeError: An axis is out of range or repeated, or a maximum or minimum is taken over
                no values.
            DTypeError: NumPy's `out`, `where` or `initial` was passed.
        """
        if isinstance(keepdims, str | type | np.dtype):  # NumPy's second argument is the dtype
            return method(self, axis, dtype=keepdims, **options)
        return _call_method(name, self, axis, keepdims, **options)

    method.__name__, method.__doc__ = name, (method.__doc__ or "").format(result=result)
    return method


class _OverridableProperty(Generic[T]):
    """A computed attribute that, unlike a property, a user's subclass can assign to."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, array: Any, owner: type | None = None) -> T:
        return self if array is None else self._get(array)  # type: ignore[return-value]


class Operators(Generic[R]):
    """The operators and computing methods of an array, which mean the same as those of an ndarray.

    Each operator dispatches an op, and does not block for pending inputs. Arrays are read-only, so
    `x += y` binds `x` to a new array.
    """

    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.mod), _reflected(np.mod)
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
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> R:  # type: ignore[override]
        return _equality(np.equal, self, other)

    def __ne__(self, other: object) -> R:  # type: ignore[override]
        return _equality(np.not_equal, self, other)

    def __divmod__(self, other: Any) -> tuple[R, R]:
        result: tuple[R, R] = operations.apply_ufunc(np.divmod, self, other)
        return result

    def __rdivmod__(self, other: Any) -> tuple[R, R]:
        result: tuple[R, R] = operations.apply_ufunc(np.divmod, other, self)
        return result

    sum: Callable[..., R] = _reduction("sum", "the sum")
    mean: Callable[..., R] = _reduction("mean", "the mean")
    var: Callable[..., R] = _reduction("var", "the variance")
    std: Callable[..., R] = _reduction("std", "the standard deviation")
    max: Callable[..., R] = _reduction("max", "the maximum")
    min: Callable[..., R] = _reduction("min", "the minimum")
    argmax: Callable[..., R] = _reduction("argmax", "the index of the first maximum")
    argmin: Callable[..., R] = _reduction("argmin", "the index of the first minimum")
    any: Callable[..., R] = _reduction("any", "whether any value is true")
    all: Callable[..., R] = _reduction("all", "whether all values are true")

    @_OverridableProperty
    def mT(self: Any) -> R:
        """A zero-copy view with the last two axes exchanged."""
        view: R = self.swapaxes(-1, -2)
        return view

    @_OverridableProperty
    def itemsize(self: Any) -> int:
        """The size of one element in bytes."""
        return int(np.dtype(self.dtype).itemsize)

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> R:
        """Return the values limited to a range. The call does not block for pending values.

        Only an array that is not frozen is copied first.

        Args:
            min: The lower bound, as a number or an array, or None for no lower bound.
            max: The upper bound, as a number or an array, or None for no upper bound.
            **options: Only `out=None`, which NumPy's functions pass.

        Returns:
            A new array, which may be pending.

        Raises:
            ShapeError: A bound does not broadcast with the array.
        """
        return _call_method("clip", self, min, max, **options)

    def round(self, decimals: int = 0, **options: Any) -> R:
        """Return the rounded values. A value that is exactly halfway rounds to the even neighbor.

        The call does not block for pending values, and copies only an array that is not frozen.

        Args:
            decimals: The number of decimal places to keep.
            **options: Only `out=None`, which NumPy's functions pass.

        Returns:
            A new array of the same dtype, which may be pending.
        """
        return _call_method("round", self, decimals, **options)

    def astype(self, dtype: Any, *, copy: bool = True) -> R:
        """Return the values converted to another dtype. The call does not block for pending values.

        Args:
            dtype: The new dtype, or its name.
            copy: Ignored, and accepted for compatibility with NumPy. Arrays are read-only, so it
                does not matter whether the result shares memory.

        Returns:
            A new array, which may be pending. It is lazy if this array is chunked.

        Raises:
            DTypeError: The dtype is unsupported, or the conversion would drop imaginary parts.
        """
        result: R = operations.methods["astype"](self, dtype)
        return result

    def tolist(self: Any) -> Any:
        """Return the values as new nested lists of Python numbers. Blocks until they are ready."""
        return self.data().tolist()

    def tobytes(self: Any, order: Any = "C") -> bytes:
        """Return a copy of the values as bytes. Blocks until the values are ready.

        Args:
            order: "C" for row-major order, or "F" for column-major order.
        """
        return bytes(self.data().tobytes(order))

    def __format__(self: Any, spec: str) -> str:
        if spec and self.shape:
            raise DTypeError(f"Formatting takes one value, not shape {self.shape}. Index it first.")
        return format(self.item(), spec) if spec else str(self)

    def __round__(self: Any, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __contains__(self, value: Any) -> bool:
        """Return whether any element equals `value`. Blocks until the values are ready."""
        equal: Any = self == value
        return hasattr(equal, "max") and bool(equal.size and equal.max())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_simple_call = method == "__call__" and not options
        if is_simple_call and (ufunc.signature is None or ufunc is np.matmul):
            return operations.apply_ufunc(ufunc, *inputs)
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Operators) for target in targets):
            raise DTypeError(
                f"{ufunc.__name__}() cannot write to a FloatArray, which is read-only. Use its "
                "result, or donate the input to an op with allow_inplace."
            )
        name = ufunc.__name__ if method == "__call__" else method
        return _call_numpy(getattr(ufunc, method), name, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Without this, np.sum(x) would call x.sum(), and would not return a NumPy result.
        if function in _METADATA_FUNCTIONS:
            args = [_placeholder(x) if isinstance(x, Operators) else x for x in args]
        fn = getattr(function, "_implementation", function)
        return _call_numpy(fn, function.__name__, args, kwargs)


def _placeholder(array: Any) -> Any:
    """Return an ndarray with the shape and dtype of `array`, which takes no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _call_numpy(fn: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the NumPy function `fn`, with each float-array argument converted to an ndarray.

    If `fn` accumulates values, as a sum does, narrow floats such as bfloat16 are widened to
    float32, and the result is rounded back once.
    """
    accumulates = name.removeprefix("nan") in _ACCUMULATING_FUNCTIONS
    dtypes = set()

    def to_ndarray(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(to_ndarray, x))
        if isinstance(x, np.ndarray):
            dtypes.add(x.dtype)
        if not isinstance(x, Operators):
            return x
        values = np.asarray(x)
        dtypes.add(values.dtype)
        return widen(values) if accumulates and is_extended(values.dtype) else values

    result = fn(*map(to_ndarray, args), **{key: to_ndarray(x) for key, x in kwargs.items()})
    if accumulates and len(dtypes) == 1 and getattr(result, "dtype", None) == np.float32:
        (dtype,) = dtypes
        has_dtype_argument = any(isinstance(x, type | np.dtype) for x in args)
        if is_extended(dtype) and kwargs.get("dtype") is None and not has_dtype_argument:
            return result.astype(dtype)
    return result
