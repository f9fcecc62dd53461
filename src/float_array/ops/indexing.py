"""Indexing with arrays and masks, and the gradients of indexing and of views."""

from collections.abc import Container
from math import prod
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray, asarray, source_of, wrap_owned
from float_array.arrays.grad_graph import OpCall
from float_array.base.dtypes import NDArray, Shape
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.ops.execute import OpPlan, is_chunked, must_materialize
from float_array.ops.op import InternalOp, record_results
from float_array.ops.promotion import accumulator
from float_array.sources.base import Source
from float_array.sources.foreign.convert import is_python_value
from float_array.sources.gather import gather_source
from float_array.sources.scan import read_all
from float_array.sources.view_ops import INDEX, RESHAPE, ViewOp, basic_key, is_advanced_index
from float_array.sources.views import apply_view


def advanced_index(x: BaseFloatArray, key: Any) -> BaseFloatArray:
    """Return `x[key]` for a key that contains an array or a list, as NumPy defines it.

    The slices in the key become a view. The index arrays are combined into flat positions, so that
    the rest is a single gather along one axis.
    """
    parts = [_as_index(part) for part in (key if type(key) is tuple else (key,))]
    indexed_axes = sum(_axes_consumed(part) for part in parts)
    if indexed_axes > x.ndim:
        raise IndexError(f"Shape {x.shape} has too few axes for {indexed_axes} indices.")
    view_key: list[Any] = []
    by_axis: dict[int, BaseFloatArray] = {}  # keyed by the axis of `x[view_key]`
    axis = new_axes = 0
    for part in parts:
        count = x.ndim - indexed_axes if part is ... else _axes_consumed(part)
        if isinstance(part, BaseFloatArray):
            arrays = _mask_indices(part, x.shape[axis:][:count]) if part.dtype == bool else [part]
            by_axis.update(enumerate(arrays, axis + new_axes))
            view_key += [slice(None)] * count
        else:
            view_key.append(part)
        axis, new_axes = axis + count, new_axes + (part is None)
    slots = [i for i, part in enumerate(parts) if isinstance(part, BaseFloatArray)]
    if len(slots) < len(parts):
        x = x[tuple(view_key)]
    first = next(iter(by_axis))
    # As in NumPy, if the index arrays are not adjacent in the key, their axes come first.
    if slots[-1] - slots[0] >= len(slots):
        x, first = x.transpose(*by_axis, *(i for i in range(x.ndim) if i not in by_axis)), 0
    stop = first + len(by_axis)
    before, sizes, after = x.shape[:first], x.shape[first:stop], x.shape[stop:]
    indices = list(by_axis.values())
    ready = all(index._fa_source.peek() is not None for index in indices)
    if ready:
        positions = wrap_owned(_flat_positions(*[index.data() for index in indices], sizes=sizes))
    else:
        positions = _positions(*indices, sizes=sizes)
    if x.frozen or not ready:
        taken = _take(x, positions.reshape(-1), axis=first, sizes=sizes)
    elif is_chunked(source := source_of(x)):  # gather now, to avoid a snapshot of all of `x`
        gathered = _lazy_gather(source, source_of(positions.reshape(-1)), first, sizes)
        taken = wrap_owned(read_all(gathered))
    else:
        taken = wrap_owned(_take_kernel(x.data(), positions.data().ravel(), first, sizes))
    result: BaseFloatArray = taken.reshape((*before, *positions.shape, *after))
    return result


def _as_index(part: Any) -> Any:
    """Convert one item of an advanced index, as in `x[0, [1, 2]]`, to an integer or bool array.

    Slices, None and `...` are returned unchanged. Raises IndexError for an invalid item.
    """
    if part is None or part is ... or type(part) is slice:
        return part
    if not is_advanced_index(part):
        part = basic_key(part)[0]
    try:
        array = asarray(part)
    except (DTypeError, ShapeError) as error:
        raise IndexError(f"An index must be an array of integers or booleans. {error}") from None
    if not array.size and is_python_value(part):
        return wrap_owned(np.zeros(array.shape, np.intp))
    if array.dtype.kind not in "iub" or (array.dtype == bool and not array.ndim):
        raise IndexError(f"An index must hold integers or be a boolean mask, not {array!r}.")
    return array


def _axes_consumed(part: Any) -> int:
    """Return how many axes one item of an index selects from. None and `...` count as 0."""
    if isinstance(part, BaseFloatArray) and part.dtype == bool:
        return part.ndim
    return int(part is not None and part is not ...)


def _mask_indices(mask: BaseFloatArray, shape: Shape) -> list[BaseFloatArray]:
    """Return an index array for each axis of a boolean mask. Blocks until the mask is ready."""
    if mask.shape != shape:
        raise IndexError(f"A mask of shape {mask.shape} does not fit axes of shape {shape}.")
    return list(map(wrap_owned, np.nonzero(mask.data())))


def _flat_positions(*indices: NDArray, sizes: Shape) -> NDArray:
    """Combine one index array for each axis into positions in C order within the shape `sizes`."""
    flat = np.zeros(_flat_positions_spec(*indices, sizes=sizes).shape, np.intp)
    for index, size in zip(indices, sizes, strict=True):
        for extreme in (int(index.min()), int(index.max())) if index.size else ():
            if not -size <= extreme < size:
                raise IndexError(f"Index {extreme} is outside an axis of size {size}.")
        flat *= size
        flat += index.astype(np.intp) % max(size, 1)
    return flat


def _flat_positions_spec(*indices: Spec | NDArray, sizes: Shape) -> Spec:
    try:
        return Spec(np.broadcast_shapes(*[index.shape for index in indices]), np.intp)
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in indices)
        raise IndexError(f"Indices of shapes {shapes} do not broadcast.") from None


class _Take(InternalOp):
    """The op behind indexing with integer arrays. Its result is lazy if the input is chunked."""

    def _lazy_results(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        (x, positions), shape = inputs, plan.results[0].shape
        if not is_chunked(x) or must_materialize(inputs, shape):
            return None
        keywords = plan.kernel.keywords  # type: ignore[attr-defined]
        return [_lazy_gather(x.resolve_nowait(), positions.resolve_nowait(), **keywords)]

    def _saved_positions(self, needs: tuple[bool, ...]) -> Container[int]:
        return [1]


def _lazy_gather(x: Source, positions: Source, axis: int, sizes: Shape) -> Source:
    """Return a lazy source that takes the elements at `positions` from `x`, like `numpy.take`.

    The axes that start at `axis` and have the shape `sizes` count as one flattened axis.
    """
    if len(sizes) > 1:
        x = apply_view(x, RESHAPE, (*x.shape[:axis], prod(sizes), *x.shape[axis + len(sizes) :]))
    return gather_source(x, positions, axis)


def _gather_key(positions: NDArray, axis: int, sizes: Shape) -> Any:
    """Return the NumPy key that selects flat `positions` from the axes that start at `axis`.

    Reshaping those axes into one, or calling np.take, would copy all of a non-contiguous array.
    """
    if len(sizes) == 1 or not positions.size:
        return (*[slice(None)] * axis, *[positions] * len(sizes))
    return (*[slice(None)] * axis, *np.unravel_index(positions, sizes))


def _take_kernel(x: NDArray, positions: NDArray, axis: int, sizes: Shape) -> NDArray:
    return np.asarray(x[_gather_key(positions, axis, sizes)])


def _take_spec(x: Spec, positions: Spec, axis: int, sizes: Shape) -> Spec:
    return Spec((*x.shape[:axis], *positions.shape, *x.shape[axis + len(sizes) :]), x.dtype)


def _take_gradient(grads: Any, inputs: Any, *_: Any, axis: int, sizes: Shape) -> list[Any]:
    return [_scatter_add(grads[0], inputs[1], axis=axis, sizes=sizes, shape=inputs[0].shape), None]


def _scatter_add_kernel(
    values: NDArray, positions: NDArray, axis: int, sizes: Shape, shape: Shape
) -> NDArray:
    """Return zeros of `shape` with `values` added at `positions`, which may repeat."""
    total = np.zeros(shape, accumulator(values.dtype))
    np.add.at(total, _gather_key(positions, axis, sizes), values.astype(total.dtype, copy=False))
    return total.astype(values.dtype, copy=False)


def track_view(view: BaseFloatArray, base: BaseFloatArray, view_op: ViewOp, argument: Any) -> None:
    """Record the new array `view` in the gradient graph, so that its gradient reaches `base`."""
    attributes = {"shape": base.shape, "view_op": view_op, "argument": argument}
    call = OpCall(view_op.__name__, _view_gradient, [base._fa_node], [], attributes)
    record_results(call, [view])


def _view_gradient(grads: Any, *_: Any, shape: Shape, view_op: ViewOp, argument: Any) -> list[Any]:
    if view_op is RESHAPE:
        return [grads[0].reshape(shape)]
    if view_op is INDEX:
        return [_scatter(grads[0], shape=shape, key=argument)]
    inverse = argument and sorted(range(len(shape)), key=lambda i: argument[i] % len(shape))
    return [grads[0].transpose(inverse or None)]


def _scatter_kernel(values: NDArray, shape: Shape, key: Any) -> NDArray:
    """Return zeros of `shape` with `values` assigned to the basic index `key`."""
    out = np.zeros(shape, values.dtype)
    out[key] = values
    return out


def _with_shape(x: Spec, *_: Spec, shape: Shape, **__: Any) -> Spec:
    return Spec(shape, x.dtype)


_positions = InternalOp("index", _flat_positions, _flat_positions_spec)
_take = _Take("take", _take_kernel, _take_spec, _take_gradient)
_scatter_add = InternalOp("take_gradient", _scatter_add_kernel, _with_shape)
_scatter = InternalOp("index_gradient", _scatter_kernel, _with_shape)
broadcast_to = InternalOp("broadcast", np.broadcast_to, _with_shape)
