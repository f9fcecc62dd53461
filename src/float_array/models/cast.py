"""A checkpoint in another floating-point type."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.weight_map import WeightMap, as_weights
from float_array.checkpoints.packed import PackedArray
from float_array.chunks.blockwise import blockwise
from float_array.kernels.dtypes import is_floating
from float_array.kernels.rounding import floating_dtype, rounded


def cast(weights: Any, dtype: Any) -> WeightMap:
    """A lazy map whose floating-point tensors are rounded to `dtype`; the others stay as they are.

    It snapshots what is not frozen, and never waits. Whatever reads a tensor raises OverflowError
    at a value that `dtype` cannot hold: one that is too large, or an infinity that it lacks.
    """
    target = floating_dtype(dtype, "cast()")
    done: dict[Hashable, BaseFloatArray] = {}

    def one(name: str, array: BaseFloatArray) -> BaseFloatArray:
        if array.dtype == target or not is_floating(array.dtype) or isinstance(array, PackedArray):
            return array
        key = array._identity()  # tied weights stay tied
        if key not in done:
            done[key] = blockwise(partial(rounded, dtype=target, name=name), array, dtype=target)
        return done[key]

    return as_weights(weights).snapshot().map(one)
