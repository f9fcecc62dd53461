"""What the methods of arrays do, by name. Most are a few ops or a view."""

from collections.abc import Callable
from functools import partial
from operator import index
from typing import Any

import numpy as np

from float_array.arrays.base import wrap
from float_array.arrays.grad_graph import is_differentiable
from float_array.base.dtypes import NDArray, as_dtype, is_extended
from float_array.errors import ShapeError
from float_array.kernels.checked_cast import widen
from float_array.ops.elementwise import Elementwise, astype
from float_array.ops.indexing import pick
from float_array.ops.promotion import accumulator
from float_array.ops.reductions import REDUCTIONS
from float_array.sources.materialize import copy_source
from float_array.sources.view_ops import shape_proxy


def _reduce(name: str, x: Any, axis: Any, keepdims: bool, dtype: Any = None) -> Any:
    if dtype is None:
        return REDUCTIONS[name](x, axis, keepdims)
    return astype(REDUCTIONS[name](astype(x, dtype), axis, keepdims), dtype)


def _spread(
    root: bool, x: Any, axis: Any, keepdims: bool, ddof: float = 0, dtype: Any = None
) -> Any:
    """The variance or its root, in two passes, which lose no digits to a large mean."""
    given = as_dtype(x.dtype if dtype is None else dtype)
    narrow = given if is_differentiable(given) else as_dtype("float64")
    x = _copy(x) if x.dtype == accumulator(narrow) else astype(x, accumulator(narrow))
    gaps = x - x.mean(axis, True)
    squares = (np.square(abs(gaps) if given.kind == "c" else gaps)).sum(axis, keepdims)
    found = squares / max(x.size / max(squares.size, 1) - ddof, 0)
    found = np.sqrt(found) if root else found
    return found if given.kind == "c" or found.dtype == narrow else astype(found, narrow)


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x, limits = _copy(x), np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
    # An integer that is beyond the dtype's own limit clips nothing.
    if min is not None and not (limits and type(min) is int and min <= limits.min):
        x = np.maximum(x, min)
    if max is not None and not (limits and type(max) is int and max >= limits.max):
        x = np.minimum(x, max)
    return x


def _rounded(x: NDArray, out: NDArray, decimals: int) -> None:
    out[...] = np.round(widen(x) if is_extended(x.dtype) else x, decimals)


class _Round(Elementwise):
    _attributes = ("decimals",)


_round = _Round("round", _rounded, lambda dtype, decimals: [dtype], 1)


def _copy(x: Any) -> Any:
    copy = wrap(copy_source(x._fa_source))
    copy._fa_node = x._fa_node
    return copy


def _ravel(x: Any, order: str = "C") -> Any:
    if order not in ("C", "F"):
        raise ValueError(f'order is "C" or "F", not {order!r}: an array may lie nowhere yet.')
    return (x if order == "C" else x.T).reshape(x.size)


def _squeeze(x: Any, axis: Any = None) -> Any:
    try:
        return x.reshape(shape_proxy(tuple(x.shape)).squeeze(axis).shape)
    except ValueError:
        raise ShapeError(f"Axes {axis} of shape {x.shape} are not all of size 1.") from None


def _swapaxes(x: Any, axis1: int, axis2: int) -> Any:
    order = list(range(x.ndim))
    try:
        order[axis1], order[axis2] = order[axis2], order[axis1]
    except IndexError:
        raise ShapeError(f"Shape {x.shape} lacks axis {axis1} or {axis2}.") from None
    return x.transpose(order)


METHODS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduce, name) for name in REDUCTIONS},
    "var": partial(_spread, False),
    "std": partial(_spread, True),
    "astype": astype,
    "clip": _clip,
    "round": lambda x, decimals=0: _round(x, decimals=index(decimals)),
    "copy": lambda x, order="C": _copy(x),
    "flatten": lambda x, order="C": _ravel(_copy(x), order),
    "ravel": _ravel,
    "squeeze": _squeeze,
    "swapaxes": _swapaxes,
    "pick": pick,
}
