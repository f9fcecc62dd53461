"""Reductions such as sum and max, which read a chunked input one block at a time."""

import operator
from collections.abc import Container
from concurrent.futures import Executor
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import DType, NDArray, Shape, is_extended, is_floating
from float_array.base.regions import Region, flat_position, input_region
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.casts import widen
from float_array.ops.elementwise import where
from float_array.ops.execute import Flags, without_warnings
from float_array.ops.indexing import broadcast_to
from float_array.ops.op import Builtin, Function, documented, run
from float_array.ops.promotion import accumulator
from float_array.sources.base import Source, owned, slice_region
from float_array.sources.scan import map_reduce

_BLOCK_SIZE = 1 << 20  # the elements of an in-memory array that one thread reduces at a time

# The ufunc that combines two values, for each reduction except argmax and argmin.
_UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_EXTREMES = ("max", "min", "argmax", "argmin")


class Reduction(Builtin):
    """An op that reduces an array over some axes. `name` is NumPy's, such as "sum" or "argmax"."""

    _attribute_names = ("axis", "keepdims")
    _is_trusted = _reads_sources = True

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
    ) -> BaseFloatArray:
        """Reduce `x` over some or all axes.

        The call does not block for pending inputs, and copies only inputs that are not frozen. A
        chunked input is read one block at a time. Floats with fewer than 32 bits are accumulated in
        float32.

        Args:
            x: The array to reduce.
            axis: An axis, a tuple of axes, or None for all axes.
            keepdims: Whether the reduced axes stay in the result, with size 1.
            allow_inplace: Flags for the inputs that are donated to the op, as for `dispatch`.
            executor: An executor to run the kernel on, or None for the library's threads.

        Returns:
            A new array in memory, which may be pending.

        Raises:
            ShapeError: An axis is out of range or repeated, or a maximum is taken over no values.
            DTypeError: An axis is not an integer.
        """
        axis = None if axis is None else _as_axis_tuple(axis)
        result: BaseFloatArray = run(
            self, (x,), {"axis": axis, "keepdims": bool(keepdims)}, allow_inplace, executor
        )
        return result

    def _saved_positions(self, needs: tuple[bool, ...]) -> Container[int]:
        return (0, -1) if self.name in _EXTREMES else ()


def _as_axis_tuple(axis: Any) -> Shape:
    try:
        return tuple(map(operator.index, axis if isinstance(axis, tuple | list) else [axis]))
    except TypeError:
        raise DTypeError(f"An axis is an integer, or a tuple of them, not {axis!r}.") from None


def _axes(shape: Shape, axis: Any) -> Shape:
    """Return the sorted, non-negative axes that a user's `axis` argument stands for."""
    given = tuple(range(len(shape))) if axis is None else _as_axis_tuple(axis)
    try:
        return tuple(sorted(normalize_axis_tuple(given, len(shape))))
    except ValueError:
        raise ShapeError(f"Axes {given} are not distinct axes of shape {shape}.") from None


def _reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def _result_dtype(name: str, dtype: DType) -> DType:
    if name in ("any", "all", "argmax", "argmin"):
        return np.dtype(bool if name in _UFUNCS else np.intp)
    if name in _EXTREMES or is_floating(dtype) or dtype.kind == "c":
        return dtype
    unsigned = dtype.kind == "u" or (is_extended(dtype) and dtype.name.startswith("u"))
    return np.dtype(np.float64 if name == "mean" else np.uint64 if unsigned else np.int64)


def _infer(name: str, x: Spec, axis: Any = None, keepdims: bool = False) -> Spec:
    axes = _axes(x.shape, axis)
    if name in _EXTREMES and not all(x.shape[i] for i in axes):
        raise ShapeError(
            f"{name}() over axes {axes} of shape {x.shape} has no values to choose from."
        )
    if name not in _UFUNCS and axis is not None and len(axes) != 1:
        raise ShapeError(f"{name}() takes one axis or none, not {axis}.")
    return Spec(_reduced_shape(x.shape, axes, keepdims), _result_dtype(name, x.dtype))


def _reduce(name: str, x: NDArray | Source, axis: Any = None, keepdims: bool = False) -> NDArray:
    axes, dtype = _axes(x.shape, axis), _result_dtype(name, x.dtype)
    if isinstance(x, Source) and 0 in x.shape:
        x = np.empty(x.shape, x.dtype)
    shape = _reduced_shape(x.shape, axes, True)
    if name in _UFUNCS:
        total = _reduce_with_ufunc(x, _UFUNCS[name], axes, shape, accumulator(dtype))
    else:
        total = _arg_extreme(x, getattr(np, name), None if axis is None else axes[0], shape)
    if name == "mean":
        total /= prod(x.shape[i] for i in axes)
    return total.astype(dtype, copy=False).reshape(_reduced_shape(x.shape, axes, keepdims))


def _reduce_with_ufunc(
    x: NDArray | Source, ufunc: np.ufunc, axes: Shape, shape: Shape, dtype: DType
) -> NDArray:
    """Reduce `x` over `axes` with `ufunc`, into a result of `shape` that keeps those axes."""
    reduce = partial(ufunc.reduce, axis=axes, dtype=dtype, keepdims=True)
    if not isinstance(x, Source) and x.size <= _BLOCK_SIZE:
        return np.asarray(reduce(x))
    total = np.empty(shape, dtype)

    def combine(_: Region, region: Region, is_first: bool, part: NDArray) -> None:
        target = slice_region(total, region)
        target[...] = part if is_first else ufunc(target, part)

    _reduce_blocks(x, reduce, combine, shape)
    return total


def _arg_extreme(x: NDArray | Source, choose: Function, axis: int | None, shape: Shape) -> NDArray:
    """Compute argmax or argmin in blocks. `choose` is np.argmax or np.argmin."""

    def best_of(values: NDArray) -> tuple[NDArray, NDArray]:
        values = widen(values)
        index = np.asarray(choose(values, axis, keepdims=True))
        found = values.flat[index] if axis is None else np.take_along_axis(values, index, axis)
        return index, found

    indices, best = np.zeros(shape, np.intp), np.empty(shape, accumulator(x.dtype))

    def combine(block: Region, region: Region, is_first: bool, found: tuple[NDArray, ...]) -> None:
        index, values = found
        starts = [part.start for part in block]
        index = index + (flat_position(starts, x.shape) if axis is None else starts[axis])
        # Applying `choose` to the old and the new best value keeps NumPy's rules for ties and NaN.
        wins = is_first or choose(np.stack([slice_region(best, region), values]), 0) == 1
        np.copyto(slice_region(indices, region), index, where=wins)
        np.copyto(slice_region(best, region), values, where=wins)

    _reduce_blocks(x, best_of, combine, shape)
    return indices


def _reduce_blocks(x: NDArray | Source, reduce: Function, combine: Function, shape: Shape) -> None:
    """Reduce each block of `x`, and pass the partial results to `combine` in C order.

    `combine` gets the block's region, its region in a result of `shape`, whether it is the first
    block to reach that part of the result, and what `reduce` returned for it.
    """

    def add(block: Region, part: Any) -> None:
        region = input_region(block, shape)
        is_first = all(a.start == b.start for a, b in zip(block, region, strict=True))
        combine(block, region, is_first, part)

    source, size = (x, x.hints.block_size) if isinstance(x, Source) else (owned(x), _BLOCK_SIZE)
    map_reduce(source, size, partial(without_warnings, reduce), add)


def _keepdims(x: Any, original: Any, axis: Any) -> Any:
    """Reshape `x`, a reduction of `original`, so that the reduced axes are back with size 1."""
    return x.reshape(_reduced_shape(original.shape, _axes(original.shape, axis), True))


def _sum_gradient(grads: Any, inputs: Any, *_: Any, axis: Any = None, **__: Any) -> list[Any]:
    return [broadcast_to(_keepdims(grads[0], inputs[0], axis), shape=inputs[0].shape)]


def _mean_gradient(grads: Any, inputs: Any, *_: Any, axis: Any = None, **__: Any) -> list[Any]:
    count = prod(inputs[0].shape[i] for i in _axes(inputs[0].shape, axis))
    return _sum_gradient([_divided(grads[0], np.int64(count))], inputs, axis=axis)


def _extreme_gradient(
    grads: Any, inputs: Any, outputs: Any, _: Any, axis: Any = None, **__: Any
) -> list[Any]:
    """Return the gradient of max or min, which is split evenly between equal values."""
    x = inputs[0]
    winners = x == _keepdims(outputs[0], x, axis)
    return [where(winners, _divided(_keepdims(grads[0], x, axis), sum(winners, axis, True)), 0)]


def _divided(gradient: Any, count: Any) -> Any:
    """Divide a gradient by a count in float64, since the count may not fit the gradient's dtype."""
    return (gradient / count).astype(gradient.dtype)


sum = documented(Reduction("sum", _sum_gradient), "Return the sum over some or all axes.")
mean = documented(Reduction("mean", _mean_gradient), "Return the mean over some or all axes.")
max = documented(Reduction("max", _extreme_gradient), "Return the maximum over some or all axes.")
REDUCTIONS = {
    **{op.name: op for op in (sum, mean, max, Reduction("min", _extreme_gradient))},
    **{name: Reduction(name) for name in ("argmax", "argmin", "any", "all")},
}
