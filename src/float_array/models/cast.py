"""A checkpoint in another floating-point type."""

import re
from typing import Any

from float_array.arrays.base import BaseFloatArray, cut_off
from float_array.arrays.lazy import blockwise
from float_array.arrays.named import map_distinct
from float_array.arrays.weight_map import WeightMap, as_weights
from float_array.checkpoints.packed import is_packed
from float_array.kernels.dtypes import DType, is_floating
from float_array.kernels.floats import Filling
from float_array.kernels.rounding import floating_dtype, rounded
from float_array.models.quantization import refuse_quantized

# torch's optimizers count their steps in float32, and bfloat16 cannot count past 256.
_COUNTER = re.compile(r"(^|[._/])(step|steps|count)$")


def dtype_for(name: str, array: BaseFloatArray, target: DType) -> DType:
    """`target`, unless the tensor is a count of steps that it would round."""
    counts = array.size == 1 and target.itemsize < array.dtype.itemsize and _COUNTER.search(name)
    return array.dtype if counts else target


def cast(weights: Any, dtype: Any) -> WeightMap:
    """A lazy map whose floating-point tensors are rounded to `dtype`; the others stay as they are.

    So does an optimizer's count of steps. Quantized weights raise DTypeError.

    It snapshots what is not frozen, and never waits. Whatever reads a tensor raises OverflowError
    at a value that `dtype` cannot hold: one that is too large, or an infinity that it lacks.
    """
    target = floating_dtype(dtype, "cast()")
    given = as_weights(weights)
    refuse_quantized(given, "cast")

    def one(name: str, array: BaseFloatArray) -> BaseFloatArray:
        plain = is_floating(array.dtype) and not is_packed(array)
        if not plain or dtype_for(name, array, target) == array.dtype:
            return cut_off(array.snapshot(), "cast", [array])
        return blockwise(Filling(rounded, dtype=target, name=name), array, dtype=target)

    return given._derive(map_distinct(one, given).items())
