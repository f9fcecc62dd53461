"""Reductions, a box at a time, so that a chunked input is never whole in memory."""

import operator
from collections.abc import Container
from concurrent.futures import Executor
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from float_array.base.dtypes import DType, NDArray, Shape, is_extended, is_floating
from float_array.base.regions import Region, flat_position, part_of
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.checked_cast import widen
from float_array.ops.elementwise import where
from float_array.ops.errstate import quietly
from float_array.ops.execute import Flags
from float_array.ops.op import Builtin, Function, run
from float_array.ops.promotion import accumulator
from float_array.ops.view_vjps import broadcast_to
from float_array.sources.base import Source, owned, slice_region
from float_array.sources.scan import map_reduce

_BOX = 1 << 20  # elements of an array in memory that one thread reduces at a time


# What combines two values. The positions of the extremes are found by NumPy's function of the name.
_UFUNCS = {
    **dict.fromkeys(["sum", "mean"], np.add),
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_CHOOSING = ("max", "min", "argmax", "argmin")


class Reduction(Builtin):
    _attributes = ("axis", "keepdims")
    _streams = True

    def __init__(self, name: str, backward: Function | None = None) -> None:
        super().__init__(name, partial(_reduce, name), partial(_infer, name), backward, 1)

    def __call__(  # type: ignore[override]
        self,
        x: Any,
        axis: Any = None,
        keepdims: bool = False,
        *,
        allow_inplace: Flags = None,
        executor: Executor | None = None,
    ) -> Any:
        """Reduce over an axis, a tuple of them, or all. Never waits."""
        attributes = {"axis": None if axis is None else _listed(axis), "keepdims": bool(keepdims)}
        return run(self, (x,), attributes, allow_inplace, executor)

    def _own_kernel(
        self, kernel: Function, specs: list[Spec], results: tuple[Spec, ...], attributes: Any
    ) -> Function | None:
        return partial(kernel, **attributes) if kernel is self.forward else None

    def _saves(self, needs: tuple[bool, ...]) -> Container[int]:
        return (0, -1) if self.name in _CHOOSING else ()


def _listed(axis: Any) -> Shape:
    try:
        return tuple(map(operator.index, axis if isinstance(axis, tuple | list) else [axis]))
    except TypeError:
        raise DTypeError(f"An axis is an integer, or a tuple of them, not {axis!r}.") from None


def _axes(shape: Shape, axis: Any) -> Shape:
    given = tuple(range(len(shape))) if axis is None else _listed(axis)
    try:
        return tuple(sorted(normalize_axis_tuple(given, len(shape))))
    except ValueError:
        raise ShapeError(f"Axes {given} are not distinct axes of shape {shape}.") from None


def _reduced(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def _result_dtype(name: str, dtype: DType) -> DType:
    if name in ("any", "all", "argmax", "argmin"):
        return np.dtype(bool if name in _UFUNCS else np.intp)
    if name in _CHOOSING or is_floating(dtype) or dtype.kind == "c":
        return dtype
    unsigned = dtype.kind == "u" or (is_extended(dtype) and dtype.name.startswith("u"))
    return np.dtype(np.float64 if name == "mean" else np.uint64 if unsigned else np.int64)


def _infer(name: str, x: Spec, axis: Any = None, keepdims: bool = False) -> Spec:
    axes = _axes(x.shape, axis)
    if name in _CHOOSING and not all(x.shape[i] for i in axes):
        raise ShapeError(
            f"{name}() over axes {axes} of shape {x.shape} has no values to choose from."
        )
    if name not in _UFUNCS and axis is not None and len(axes) != 1:
        raise ShapeError(f"{name}() takes one axis or none, not {axis}.")
    return Spec(_reduced(x.shape, axes, keepdims), _result_dtype(name, x.dtype))


def _reduce(name: str, x: NDArray | Source, axis: Any = None, keepdims: bool = False) -> NDArray:
    axes, dtype = _axes(x.shape, axis), _result_dtype(name, x.dtype)
    if isinstance(x, Source) and 0 in x.shape:
        x = np.empty(x.shape, x.dtype)
    shape = _reduced(x.shape, axes, True)
    if name in _UFUNCS:
        total = _combined(x, _UFUNCS[name], axes, shape, accumulator(dtype))
    else:
        total = _position(x, getattr(np, name), None if axis is None else axes[0], shape)
    if name == "mean":
        total /= prod(x.shape[i] for i in axes)
    return total.astype(dtype, copy=False).reshape(_reduced(x.shape, axes, keepdims))


def _combined(
    x: NDArray | Source, ufunc: np.ufunc, axes: Shape, shape: Shape, dtype: DType
) -> NDArray:
    reduce = partial(ufunc.reduce, axis=axes, dtype=dtype, keepdims=True)
    if not isinstance(x, Source) and x.size <= _BOX:
        return np.asarray(reduce(x))
    total = np.empty(shape, dtype)

    def combine(_: Region, place: Region, is_first: bool, part: NDArray) -> None:
        target = slice_region(total, place)
        target[...] = part if is_first else ufunc(target, part)

    _reduce_blocks(x, reduce, combine, shape)
    return total


def _position(x: NDArray | Source, choose: Function, axis: int | None, shape: Shape) -> NDArray:
    def best_of(values: NDArray) -> tuple[NDArray, NDArray]:
        values = widen(values)
        at = np.asarray(choose(values, axis, keepdims=True))
        return at, values.flat[at] if axis is None else np.take_along_axis(values, at, axis)

    found, best = np.zeros(shape, np.intp), np.empty(shape, accumulator(x.dtype))

    def combine(box: Region, place: Region, is_first: bool, part: tuple[NDArray, NDArray]) -> None:
        at, values = part
        starts = [part.start for part in box]
        at = at + (flat_position(starts, x.shape) if axis is None else starts[axis])
        # Choosing again between the two keeps NumPy's way with ties and NaN.
        wins = is_first or choose(np.stack([slice_region(best, place), values]), 0) == 1
        np.copyto(slice_region(found, place), at, where=wins)
        np.copyto(slice_region(best, place), values, where=wins)

    _reduce_blocks(x, best_of, combine, shape)
    return found


def _reduce_blocks(x: NDArray | Source, reduce: Function, combine: Function, shape: Shape) -> None:
    """Reduce each block of `x`, and pass the partial results to `combine` in C order.

    `combine` gets the block's region, its region in a result of `shape`, whether it is the first
    block to reach that part of the result, and what `reduce` returned for it.
    """

    def add(box: Region, part: Any) -> None:
        place = part_of(box, shape)
        combine(box, place, all(a.start == b.start for a, b in zip(box, place, strict=True)), part)

    source, size = (x, x.hints.block_size) if isinstance(x, Source) else (owned(x), _BOX)
    map_reduce(source, size, partial(quietly, reduce), add)


def _kept(x: Any, like: Any, axis: Any) -> Any:
    """A reduction of `like`, with the reduced axes back in place."""
    return x.reshape(_reduced(like.shape, _axes(like.shape, axis), True))


def _sum_gradient(grads: Any, inputs: Any, *_: Any, axis: Any = None, **__: Any) -> list[Any]:
    return [broadcast_to(_kept(grads[0], inputs[0], axis), shape=inputs[0].shape)]


def _mean_gradient(grads: Any, inputs: Any, *_: Any, axis: Any = None, **__: Any) -> list[Any]:
    count = prod(inputs[0].shape[i] for i in _axes(inputs[0].shape, axis))
    return _sum_gradient([_shared(grads[0], np.int64(count))], inputs, axis=axis)


def _extreme_gradient(
    grads: Any, inputs: Any, outputs: Any, _: Any, axis: Any = None, **__: Any
) -> list[Any]:
    x = inputs[0]
    winners = x == _kept(outputs[0], x, axis)
    return [where(winners, _shared(_kept(grads[0], x, axis), sum(winners, axis, True)), 0)]


def _shared(gradient: Any, count: Any) -> Any:
    """Divided in float64, since a count may not fit the gradient's dtype."""
    return (gradient / count).astype(gradient.dtype)


sum = Reduction("sum", _sum_gradient)
mean = Reduction("mean", _mean_gradient)
max = Reduction("max", _extreme_gradient)
REDUCTIONS = {
    **{op.name: op for op in (sum, mean, max, Reduction("min", _extreme_gradient))},
    **{name: Reduction(name) for name in ("argmax", "argmin", "any", "all")},
}
