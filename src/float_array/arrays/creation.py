"""The functions that create lazy, chunked arrays."""

import operator
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from float_array.arrays.base import BaseFloatArray, asarray, mark_non_differentiable
from float_array.arrays.chunked import ChunkedFloatArray, check_max_chunk_size
from float_array.base.dtypes import as_dtype
from float_array.base.regions import DEFAULT_CHUNK_BYTES, Region, chunk_shape_of
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.sources.base import Source
from float_array.sources.blockwise import Operand, compute_blockwise, elementwise
from float_array.sources.callback import CallbackSource, from_sliceable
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
    """Return a lazy array whose values a function computes, one region at a time. Never blocks.

    Args:
        fn: A function that takes a region, as a tuple of slices, and returns the values in it. It
            is called from several threads, with a whole chunk or any region inside a chunk. It must
            be pure: the value of an element may depend only on the element's position.
        shape: The shape of the array.
        dtype: The dtype of the values that `fn` returns.
        max_chunk_size: The most elements in one chunk, or None for a default that suits the dtype.

    Returns:
        A chunked array. `fn` is not called until the array is read.

    Raises:
        ShapeError: The shape is invalid, or `max_chunk_size` is less than 1.
        DTypeError: The dtype is unsupported.
    """
    spec = Spec(shape, dtype)
    limit = check_max_chunk_size(max_chunk_size) or DEFAULT_CHUNK_BYTES // spec.dtype.itemsize
    name = f"{getattr(fn, '__name__', 'The function')}()"
    source = CallbackSource(fn, spec, chunk_shape_of(spec.shape, limit), name)
    return ChunkedFloatArray(source, limit)


def chunked(
    source: Any, max_chunk_size: int | None = None, *, frozen: bool | None = None
) -> ChunkedFloatArray:
    """Wrap a sliceable object as a lazy array that reads only the regions you use. Never blocks.

    Args:
        source: An array, or any object with a shape, a dtype and slicing, such as an HDF5 dataset.
            A float-array array that is not frozen is copied now, unless `frozen` is False.
        max_chunk_size: The most elements in one chunk, or None for a default.
        frozen: True promises that `source` will not change. By default, only a memmap or an HDF5
            file that is open read-only counts as frozen. A source that is not frozen is copied by
            any call that would read it later, such as an op or `submit`.

    Returns:
        A chunked array. No gradient passes through it.

    Raises:
        ShapeError: `max_chunk_size` is less than 1.
        DTypeError: `source` does not hold numbers of a supported dtype.
    """
    limit = check_max_chunk_size(max_chunk_size)
    if hasattr(source, "shape") and not is_float_array(source):
        return ChunkedFloatArray(from_sliceable(source, limit, frozen))
    inner = as_source(source)
    inner = (inner if frozen is False else snapshot(inner)).resolve_nowait()
    return mark_non_differentiable(ChunkedFloatArray(inner, limit), "chunked", [source])


def blockwise(fn: Callable[..., Any], *arrays: Any, dtype: Any = None) -> ChunkedFloatArray:
    """Return the lazy array `fn(*arrays)`, for an elementwise function of ndarrays. Never blocks.

    When the result is read, `fn` runs on several threads, one block at a time. If an input is
    itself a `blockwise` result, the two functions are fused, so no full-size intermediate is made.

    Args:
        fn: An elementwise function that takes one block of each input, and returns an ndarray.
        *arrays: The inputs, as arrays or Python numbers, which broadcast against each other. An
            array that is not frozen is copied now.
        dtype: The dtype that the results of `fn` are cast to. If it is None, `fn` is called once
            now, on arrays that hold a single 1, to find the dtype.

    Returns:
        A chunked array. No gradient passes through it.

    Raises:
        ShapeError: No input is an array, or the shapes do not broadcast.
    """
    operands: list[Operand] = []
    sources: dict[int, Source] = {}
    for x in arrays:
        if type(x) in (bool, int, float, complex):
            operands.append(x)
            continue
        if id(x) not in sources:  # an array that is passed twice is copied at most once
            sources[id(x)] = snapshot(as_source(x))
        operands.append(sources[id(x)])
    if not sources:
        raise ShapeError("blockwise() needs at least one array. Without one, use from_chunks().")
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
    """Return a lazy array that joins arrays along an existing axis. Never blocks.

    Args:
        arrays: Arrays of one dtype, whose shapes differ only along `axis`. Only those that are not
            frozen are copied.
        axis: The axis to join along.

    Returns:
        A chunked array. No gradient passes through it.

    Raises:
        ShapeError: There are no arrays, the shapes do not match, or `axis` is out of range.
        DTypeError: The dtypes differ.
    """
    parts = [asarray(array) for array in arrays]
    if not parts:
        raise ShapeError("There are no arrays to join.")
    first = parts[0]
    axis = _checked_axis(axis, first.ndim)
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
    """Return a lazy array that joins arrays along a new axis. Never blocks.

    Args:
        arrays: Arrays of one shape and dtype. Only those that are not frozen are copied.
        axis: The position of the new axis in the result.

    Returns:
        A chunked array. No gradient passes through it.

    Raises:
        ShapeError: There are no arrays, the shapes differ, or `axis` is out of range.
        DTypeError: The dtypes differ.
    """
    parts = [asarray(array) for array in arrays]
    for i, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ShapeError(f"Array {i} has shape {part.shape}, but array 0 has {parts[0].shape}.")
    axis = _checked_axis(axis, parts[0].ndim + 1) if parts else 0
    return concatenate((part[(*[slice(None)] * axis, None)] for part in parts), axis)


def split(array: Any, sections: int | Iterable[int], axis: int = 0) -> list[BaseFloatArray]:
    """Split an array into views along an axis, as `np.split` does. Never blocks or copies.

    Args:
        array: The array to split. An ndarray or a tensor is borrowed zero-copy.
        sections: The number of equal parts, or the indices at which each new part starts.
        axis: The axis to split along.

    Returns:
        A list of slices of `array`. The slices of a lazy array are lazy.

    Raises:
        ShapeError: The axis cannot be divided into that many equal parts, `sections` is not made of
            integers, or `axis` is out of range.
    """
    whole = asarray(array)
    axis = _checked_axis(axis, whole.ndim)
    size = whole.shape[axis]
    given: Any = sections
    try:
        if isinstance(given, Iterable) and getattr(given, "shape", None) != ():
            bounds = [0, *map(operator.index, given), size]
        elif (count := operator.index(given)) > 0 and size % count == 0:
            bounds = [size // count * i for i in range(count + 1)]
        else:
            raise ShapeError(
                f"Axis {axis} has size {size}, which cannot be split into {count} equal parts. "
                "Pass the indices at which to split instead."
            )
    except TypeError:
        raise ShapeError(f"sections must be one or more integers, not {sections!r}.") from None
    return [whole[(*[slice(None)] * axis, slice(*pair))] for pair in pairwise(bounds)]


def _checked_axis(axis: int, rank: int) -> int:
    try:
        return normalize_axis_index(axis, rank)
    except np.exceptions.AxisError:
        raise ShapeError(f"Axis {axis} is out of range for {rank} dimensions.") from None
