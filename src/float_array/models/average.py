"""Weighted sums of checkpoints."""

from collections.abc import Iterable, Mapping
from math import isfinite
from typing import Any

from float_array._runtime.text import listed, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.lazy import blockwise
from float_array.arrays.weight_map import WeightMap, as_weights, map_distinct
from float_array.checkpoints.packed import is_packed
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import is_floating
from float_array.kernels.floats import Filling
from float_array.kernels.rounding import floating_dtype
from float_array.kernels.sums import weighted_sum
from float_array.models.cast import dtype_for
from float_array.models.leftovers import FromFirst, warn_leftovers
from float_array.models.quantization import refuse_quantized


def average(
    maps: Iterable[Any], coefficients: Iterable[float] | None = None, *, dtype: Any = None
) -> WeightMap:
    """The lazy sum of `maps` times `coefficients`, which are used as given; or else their mean.

    It sums in at least float32, and rounds once: to `dtype`, or to the dtype in the first map.
    Integers, booleans, plain values and metadata come from the first map, with a warning where
    another differs. It snapshots what is not frozen, and never waits. One ShapeError or DTypeError
    lists all that does not match, and quantized weights raise DTypeError. Whatever reads a tensor
    raises OverflowError at a result that its dtype cannot hold.
    """
    if isinstance(maps, Mapping):
        raise DTypeError("average() takes a list of weight maps: write average([a, b]).")
    given = [as_weights(weights) for weights in maps]
    if not given:
        raise ShapeError("There are no weight maps to average.")
    factors = None if coefficients is None else _checked(coefficients, len(given))
    target = None if dtype is None else floating_dtype(dtype, "average()")
    for weights in given:
        refuse_quantized(weights, "averaged")
    _check_match(given)
    if len(given) > 1 or factors is not None:
        warn_leftovers(given)

    def one(name: str, *arrays: BaseFloatArray) -> BaseFloatArray:
        first, kind = arrays[0], _kind(arrays[0])
        if kind == "integer":
            if len({array._fa_source.identity() for array in arrays}) == 1:
                return first.snapshot()
            return blockwise(FromFirst(name), *arrays, dtype=first.dtype)
        result = (
            first.dtype if target is None or kind == "complex" else dtype_for(name, first, target)
        )
        total = Filling(weighted_sum, coefficients=factors, dtype=result, name=name)
        return blockwise(total, *arrays, dtype=result)

    mean = given[0]._derive(map_distinct(one, *given).items())
    if skipped := {thing: None for weights in given for thing in weights._origin.skipped}:
        mean._origin = mean._origin._replace(skipped=tuple(skipped))
    return mean


def _checked(coefficients: Iterable[float], count: int) -> tuple[float, ...]:
    factors = tuple(map(float, coefficients))
    if len(factors) != count:
        raise ShapeError(
            f"There are {count} checkpoints and {len(factors)} coefficients. Give one for each."
        )
    if not all(map(isfinite, factors)):
        raise ValueError(f"Coefficients are finite numbers, and {list(factors)} are not all so.")
    return factors


def _kind(array: BaseFloatArray) -> str:
    if is_packed(array):
        return "packed"
    if is_floating(array.dtype):
        return "floating-point"
    return "complex" if array.dtype.kind == "c" else "integer"


def _check_match(maps: list[WeightMap]) -> None:
    first = maps[0]
    shapes, dtypes = [], []
    for i, other in enumerate(maps):
        which = f"number {i + 1}"
        if missing := [name for name in first if name not in other]:
            shapes.append(f"{which} lacks {listed(missing, len(missing))}")
        if extra := [name for name in other if name not in first]:
            shapes.append(f"{which} also has {listed(extra, len(extra))}")
        for name, array in other.items():
            like = first.get(name, array)
            if array.shape != like.shape:
                shapes.append(
                    f"{quoted(name)} has shape {array.shape} in {which}, not {like.shape}"
                )
            if is_packed(array):
                dtypes.append(f"{quoted(name)} is packed {array.dtype} in {which}: leave it out")
            elif array.dtype != like.dtype and _kind(array) != _kind(like):
                dtypes.append(f"{quoted(name)} is {array.dtype} in {which}, not {_kind(like)}")
    if shapes or dtypes:
        subject = "The checkpoints cannot be averaged. Against the first:"
        raise (ShapeError if shapes else DTypeError)("\n  ".join([subject, *shapes, *dtypes]))
