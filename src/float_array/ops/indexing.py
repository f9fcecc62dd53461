"""Indexing by arrays and lists, as NumPy does it: views around one gather along one axis."""

from collections.abc import Container
from math import prod
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray, asarray, own, source_of
from float_array.base.dtypes import NDArray, Shape
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.ops.execute import OpPlan, is_chunked, is_due
from float_array.ops.op import Op
from float_array.ops.promotion import accumulator
from float_array.sources.base import Source
from float_array.sources.foreign.python_values import is_python_value
from float_array.sources.gather import gather_source
from float_array.sources.scan import read_all
from float_array.sources.view_ops import RESHAPE, basic_key, picks
from float_array.sources.views import apply_view


def pick(x: BaseFloatArray, key: Any) -> BaseFloatArray:
    """`x[key]`, for a key with an array or a list in it."""
    parts = [_as_part(part) for part in (key if type(key) is tuple else (key,))]
    used = sum(_axes_of(part) for part in parts)
    if used > x.ndim:
        raise IndexError(f"Shape {x.shape} has too few axes for {used} indices.")
    view: list[Any] = []
    picked: dict[int, BaseFloatArray] = {}  # by the axis of the view
    axis = added = 0
    for part in parts:
        count = x.ndim - used if part is ... else _axes_of(part)
        if isinstance(part, BaseFloatArray):
            found = _true_places(part, x.shape[axis:][:count]) if part.dtype == bool else [part]
            picked.update(enumerate(found, axis + added))
            view += [slice(None)] * count
        else:
            view.append(part)
        axis, added = axis + count, added + (part is None)
    places = [i for i, part in enumerate(parts) if isinstance(part, BaseFloatArray)]
    if len(places) < len(parts):
        x = x[tuple(view)]
    first = next(iter(picked))
    if places[-1] - places[0] >= len(places):  # with anything between them, their axes go first
        x, first = x.transpose(*picked, *(i for i in range(x.ndim) if i not in picked)), 0
    stop = first + len(picked)
    before, sizes, after = x.shape[:first], x.shape[first:stop], x.shape[stop:]
    indices = list(picked.values())
    ready = all(index._fa_source.peek() is not None for index in indices)
    if ready:
        positions = own(_flat(*[index.data() for index in indices], sizes=sizes))
    else:
        positions = _positions(*indices, sizes=sizes)
    if x.frozen or not ready:
        taken = _take(x, positions.reshape(-1), axis=first, sizes=sizes)
    elif is_chunked(source := source_of(x)):  # read now, so that only these values are copied
        taken = own(read_all(_gathered(source, source_of(positions.reshape(-1)), first, sizes)))
    else:
        taken = own(_taken(x.data(), positions.data().ravel(), first, sizes))
    result: BaseFloatArray = taken.reshape((*before, *positions.shape, *after))
    return result


def _as_part(part: Any) -> Any:
    """Beside an array, an integer counts as one too."""
    if part is None or part is ... or type(part) is slice:
        return part
    if not picks(part):
        part = basic_key(part)[0]
    try:
        array = asarray(part)
    except (DTypeError, ShapeError) as error:
        raise IndexError(f"An index is no array of integers or booleans. {error}") from None
    if not array.size and is_python_value(part):
        return own(np.zeros(array.shape, np.intp))
    if array.dtype.kind not in "iub" or (array.dtype == bool and not array.ndim):
        raise IndexError(f"An index holds integers or is a mask, not {array!r}.")
    return array


def _axes_of(part: Any) -> int:
    if isinstance(part, BaseFloatArray) and part.dtype == bool:
        return part.ndim
    return int(part is not None and part is not ...)


def _true_places(mask: BaseFloatArray, shape: Shape) -> list[BaseFloatArray]:
    if mask.shape != shape:
        raise IndexError(f"A mask of shape {mask.shape} does not fit axes of shape {shape}.")
    return list(map(own, np.nonzero(mask.data())))


def _check(index: NDArray, size: int) -> None:
    for end in (int(index.min()), int(index.max())) if index.size else ():
        if not -size <= end < size:
            raise IndexError(f"Index {end} is outside an axis of size {size}.")


def _flat(*indices: NDArray, sizes: Shape) -> NDArray:
    """Where the picked elements lie in C order, among axes of these sizes."""
    flat = np.zeros(_flat_result(*indices, sizes=sizes).shape, np.intp)
    for index, size in zip(indices, sizes, strict=True):
        _check(index, size)
        flat *= size
        flat += index.astype(np.intp) % max(size, 1)
    return flat


def _flat_result(*indices: Spec | NDArray, sizes: Shape) -> Spec:
    try:
        return Spec(np.broadcast_shapes(*[index.shape for index in indices]), np.intp)
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in indices)
        raise IndexError(f"Indices of shapes {shapes} do not broadcast.") from None


class _Take(Op):
    def _lazy(self, plan: OpPlan, inputs: list[Source]) -> list[Source] | None:
        (x, positions), shape = inputs, plan.results[0].shape
        if not is_chunked(x) or is_due(inputs, shape):
            return None
        keywords = plan.kernel.keywords  # type: ignore[attr-defined]
        return [_gathered(x.resolve_nowait(), positions.resolve_nowait(), **keywords)]

    def _saves(self, needs: tuple[bool, ...]) -> Container[int]:
        return [1]


def _gathered(x: Source, positions: Source, axis: int, sizes: Shape) -> Source:
    """`positions` count in C order through the axes from `axis` on, which have these `sizes`."""
    if len(sizes) > 1:
        x = apply_view(x, RESHAPE, (*x.shape[:axis], prod(sizes), *x.shape[axis + len(sizes) :]))
    return gather_source(x, positions, axis)


def _key(positions: NDArray, axis: int, sizes: Shape) -> Any:
    """A reshape into one axis, like np.take, would copy all of an array that has gaps."""
    if len(sizes) == 1 or not positions.size:
        return (*[slice(None)] * axis, *[positions] * len(sizes))
    return (*[slice(None)] * axis, *np.unravel_index(positions, sizes))


def _taken(x: NDArray, positions: NDArray, axis: int, sizes: Shape) -> NDArray:
    return np.asarray(x[_key(positions, axis, sizes)])


def _take_result(x: Spec, positions: Spec, axis: int, sizes: Shape) -> Spec:
    return Spec((*x.shape[:axis], *positions.shape, *x.shape[axis + len(sizes) :]), x.dtype)


def _take_gradient(grads: Any, inputs: Any, *_: Any, axis: int, sizes: Shape) -> list[Any]:
    return [_spread(grads[0], inputs[1], axis=axis, sizes=sizes, shape=inputs[0].shape), None]


def _added_at(
    values: NDArray, positions: NDArray, axis: int, sizes: Shape, shape: Shape
) -> NDArray:
    total = np.zeros(shape, accumulator(values.dtype))
    np.add.at(total, _key(positions, axis, sizes), values.astype(total.dtype, copy=False))
    return total.astype(values.dtype, copy=False)


_positions = Op("index", _flat, _flat_result)
_take = _Take("take", _taken, _take_result, _take_gradient)
_spread = Op("take_gradient", _added_at, lambda g, _, axis, sizes, shape: Spec(shape, g.dtype))
