"""The implementations of the arrays' operators and computing methods.

Importing this module fills in the table `operations`, through which arrays call them.
"""

from functools import partial
from operator import index
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.grad_graph import is_differentiable
from float_array.arrays.operators import operations
from float_array.base.dtypes import NDArray, as_dtype, is_extended
from float_array.kernels.casts import widen
from float_array.ops.elementwise import Elementwise, astype, mod, op_for
from float_array.ops.indexing import advanced_index, track_view
from float_array.ops.matmul import matmul
from float_array.ops.op import run
from float_array.ops.promotion import accumulator
from float_array.ops.reductions import REDUCTIONS
from float_array.sources.foreign.convert import is_python_value
from float_array.sources.foreign.protocol import is_array


def _reduce(name: str, x: Any, axis: Any, keepdims: bool, dtype: Any = None) -> Any:
    if dtype is None:
        return REDUCTIONS[name](x, axis, keepdims)
    return astype(REDUCTIONS[name](astype(x, dtype), axis, keepdims), dtype)


def _variance(
    take_root: bool, x: Any, axis: Any, keepdims: bool, ddof: float = 0, dtype: Any = None
) -> Any:
    """Return the variance, or with `take_root` the standard deviation.

    It subtracts the mean in a separate pass, so that a large mean causes no loss of precision.
    """
    requested = as_dtype(x.dtype if dtype is None else dtype)
    is_complex = requested.kind == "c"
    result_dtype = requested if is_differentiable(requested) else as_dtype("float64")
    wide = accumulator(result_dtype)
    x = BaseFloatArray.copy(x) if x.dtype == wide else astype(x, wide)  # snapshot: it is read twice
    deviations = x - x.mean(axis, True)
    squares = np.square(abs(deviations) if is_complex else deviations).sum(axis, keepdims)
    result = squares / max(x.size / max(squares.size, 1) - ddof, 0)
    result = np.sqrt(result) if take_root else result
    return result if is_complex or result.dtype == result_dtype else astype(result, result_dtype)


def _clip(x: Any, min: Any, max: Any) -> Any:
    x, limits = BaseFloatArray.copy(x), np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
    # An integer bound outside the dtype's range clips nothing, and would overflow if it were used.
    if min is not None and not (limits and type(min) is int and min <= limits.min):
        x = np.maximum(x, min)
    if max is not None and not (limits and type(max) is int and max >= limits.max):
        x = np.minimum(x, max)
    return x


def _round_kernel(x: NDArray, out: NDArray, decimals: int) -> None:
    out[...] = np.round(widen(x) if is_extended(x.dtype) else x, decimals)


class _Round(Elementwise):
    _attribute_names = ("decimals",)


_round = _Round("round", _round_kernel, lambda dtype, decimals: [dtype], 1)


_SPECIAL_UFUNCS: dict[np.ufunc, Any] = {
    np.matmul: (matmul, {}),
    np.mod: (mod, {"fmod": False}),
    np.fmod: (mod, {"fmod": True}),
}


def _apply_ufunc(ufunc: np.ufunc, *inputs: Any) -> Any:
    """Run `ufunc` as an op. Returns NotImplemented if an input is not a supported operand."""
    for x in inputs:
        if not isinstance(x, BaseFloatArray) and not _is_operand(x):
            return NotImplemented
    if type(ufunc) is not np.ufunc:  # a Numba ufunc compiles loops on call, so dtypes are unknown
        return ufunc(*[np.asarray(x) if isinstance(x, BaseFloatArray) else x for x in inputs])
    op, attributes = _SPECIAL_UFUNCS.get(ufunc) or (op_for(ufunc), {})
    return run(op, inputs, attributes)


def _is_operand(x: Any) -> bool:
    """Return whether `x` is a number, list or array whose type has not opted out of ufuncs."""
    return is_python_value(x) or (getattr(x, "__array_ufunc__", True) is not None and is_array(x))


operations.apply_ufunc = _apply_ufunc
operations.methods = {
    **{name: partial(_reduce, name) for name in REDUCTIONS},
    "var": partial(_variance, False),
    "std": partial(_variance, True),
    "astype": astype,
    "clip": _clip,
    "round": lambda x, decimals: _round(x, decimals=index(decimals)),
    "advanced_index": advanced_index,
}
operations.track_view = track_view
