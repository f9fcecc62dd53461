"""Weighted sums of checkpoints."""

from collections.abc import Iterable
from typing import Any

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType
from float_array.hf.embeddings import with_heads_alike
from float_array.kernels.checked_cast import floating_dtype
from float_array.kernels.native.bindings import OutKernel
from float_array.kernels.sums import weighted_sum
from float_array.models.merge.common import check_combinable, combined, one_each, several
from float_array.models.merge.unmerged import warn_leftovers
from float_array.weights.weight_map import WeightMap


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
    given = with_heads_alike(several(maps, "average()"))
    factors = None if coefficients is None else one_each(coefficients, len(given))
    target = None if dtype is None else floating_dtype(dtype, "average()")
    check_combinable(given, "averaged")
    if len(given) > 1 or factors is not None:
        warn_leftovers(given)

    def total(name: str, arrays: list[BaseFloatArray], result: DType) -> BaseFloatArray:
        return summed(name, arrays, factors, result)

    return combined(given, total, target)


def summed(
    name: str, arrays: list[BaseFloatArray], factors: tuple[float, ...] | None, dtype: DType
) -> BaseFloatArray:
    total = OutKernel(weighted_sum, coefficients=factors, dtype=dtype, name=name)
    return blockwise(total, *arrays, dtype=dtype)
