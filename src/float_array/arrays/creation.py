"""The ways to make a chunked array."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from float_array.arrays.base import asarray, mark_non_differentiable
from float_array.arrays.chunk_layout import check_max_chunk_size
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.base.dtypes import as_dtype
from float_array.base.regions import DEFAULT_CHUNK_BYTES, Region, chunk_shape_of
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.sources.base import Source
from float_array.sources.blockwise import Operand, compute_blockwise, elementwise
from float_array.sources.callback import CallbackSource, sliced
from float_array.sources.concat import Concatenated
from float_array.sources.foreign.convert import as_source
from float_array.sources.foreign.protocol import is_float_array
from float_array.sources.materialize import snapshot


def from_chunks(
    fn: Callable[[Region], Any],
    shape: Any,
    dtype: Any = "float32",
    max_chunk_size: int | None = None,
) -> ChunkedFloatArray:
    """The lazy array whose values in a region are `fn(tuple of slices)`.

    `fn` is called from several threads, with a chunk or any box inside one. It must be pure: an
    element's value depends on its position alone.
    """
    spec = Spec(shape, dtype)
    budget = check_max_chunk_size(max_chunk_size) or DEFAULT_CHUNK_BYTES // spec.dtype.itemsize
    name = f"{getattr(fn, '__name__', 'The function')}()"
    return ChunkedFloatArray(
        CallbackSource(fn, spec, chunk_shape_of(spec.shape, budget), name), budget
    )


def chunked(
    source: Any, max_chunk_size: int | None = None, *, frozen: bool | None = None
) -> ChunkedFloatArray:
    """Anything with a shape, a dtype and slicing, read only where and when it is asked for.

    `frozen=True` promises that the source will not change. Without that, only a memmap or an HDF5
    file that is open for reading is frozen, and whatever would read any other source later copies
    it first. One of our own arrays that is not frozen is copied now, unless `frozen` is False.
    """
    budget = check_max_chunk_size(max_chunk_size)
    if hasattr(source, "shape") and not is_float_array(source):
        return ChunkedFloatArray(sliced(source, budget, frozen))
    found = as_source(source)
    found = (found if frozen is False else snapshot(found)).resolve_nowait()
    return mark_non_differentiable(ChunkedFloatArray(found, budget), "chunked", [source])


def blockwise(fn: Callable[..., Any], *arrays: Any, dtype: Any = None) -> ChunkedFloatArray:
    """The lazy array `fn(*arrays)`, for an elementwise `fn` of ndarrays. The inputs broadcast.

    It snapshots what is not frozen, and never waits. `fn` runs on several threads, a block at a
    time, fused with the `blockwise` calls beneath it. Its results are cast to `dtype`; without
    one, it is called once now on arrays of a single 1, to learn what it gives.
    """
    operands: list[Operand] = []
    sources: dict[int, Source] = {}
    for x in arrays:
        if type(x) in (bool, int, float, complex):
            operands.append(x)
        else:
            if id(x) not in sources:
                sources[id(x)] = snapshot(as_source(x))
            operands.append(sources[id(x)])
    if not sources:
        raise ShapeError("blockwise() needs at least one array. For none, use from_chunks().")
    shapes = [source.shape for source in sources.values()]
    try:
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"Shapes {', '.join(map(str, shapes))} do not broadcast.") from None
    if dtype is None:
        samples = [np.ones((1,), x.dtype) if isinstance(x, Source) else x for x in operands]
        with np.errstate(all="ignore"):
            dtype = elementwise(fn, samples, (1,)).dtype
    source = compute_blockwise(fn, operands, shape, as_dtype(dtype))
    return mark_non_differentiable(ChunkedFloatArray(source), "blockwise", arrays)


def concatenate(arrays: Iterable[Any], axis: int = 0) -> ChunkedFloatArray:
    """Arrays of one dtype, joined along an axis that they have.

    Lazy: it snapshots what is not frozen, and never waits. Raises ShapeError or DTypeError.
    """
    parts = [asarray(array) for array in arrays]
    if not parts:
        raise ShapeError("There are no arrays to join.")
    first = parts[0]
    axis = _axis(axis, first.ndim)
    for i, part in enumerate(parts):
        sizes = zip(part.shape, first.shape, strict=False)
        if part.ndim != first.ndim or any(a != b for k, (a, b) in enumerate(sizes) if k != axis):
            raise ShapeError(
                f"Array {i} has shape {part.shape} and array 0 has {first.shape}. "
                f"They may differ only along axis {axis}."
            )
        if part.dtype != first.dtype:
            raise DTypeError(
                f"Array {i} has dtype {part.dtype} and array 0 has {first.dtype}. "
                "Nothing is converted: use astype() first."
            )
    joined = Concatenated([snapshot(part._fa_source).resolve_nowait() for part in parts], axis)
    return mark_non_differentiable(ChunkedFloatArray(joined), "concatenate", parts)


def stack(arrays: Iterable[Any], axis: int = 0) -> ChunkedFloatArray:
    """Arrays of one shape and dtype, joined along a new axis. Lazy, as `concatenate` is."""
    parts = [asarray(array) for array in arrays]
    for i, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ShapeError(f"Array {i} has shape {part.shape}, but array 0 has {parts[0].shape}.")
    axis = _axis(axis, parts[0].ndim + 1) if parts else 0
    return concatenate((part[(*[slice(None)] * axis, None)] for part in parts), axis)


def _axis(axis: int, rank: int) -> int:
    try:
        return normalize_axis_index(axis, rank)
    except np.exceptions.AxisError:
        raise ShapeError(f"Axis {axis} is out of range for {rank} dimensions.") from None
