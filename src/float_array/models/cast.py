"""A checkpoint in another floating-point type."""

import re
from collections.abc import Collection, Hashable
from typing import Any

from float_array._runtime.messages import warn
from float_array.arrays.base import BaseFloatArray, mark_non_differentiable
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, is_floating
from float_array.formats.packed import is_packed
from float_array.hf.config import with_config
from float_array.hf.precision import kept_in_float32, retyped
from float_array.hf.quantization import refuse_quantized
from float_array.kernels.checked_cast import checked_cast, floating_dtype
from float_array.kernels.native.bindings import OutKernel
from float_array.weights.name_patterns import listed_folded
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap, as_weights

# torch's optimizers count their steps in float32, and bfloat16 cannot count past 256.
_COUNTER = re.compile(r"(^|[._/])(step|steps|count)$")


def dtype_for(name: str, array: BaseFloatArray, target: DType) -> DType:
    """`target`, unless the tensor is a count of steps that it would round."""
    counts = array.size == 1 and target.itemsize < array.dtype.itemsize and _COUNTER.search(name)
    return array.dtype if counts else target


def cast(weights: Any, dtype: Any, *, keep_float32: bool = True) -> WeightMap:
    """A lazy map whose floating-point tensors are rounded to `dtype`; the others stay as they are.

    So does an optimizer's count of steps. With `keep_float32`, so do the tensors that a model's
    release or its library keeps in float32, and a warning names them. Quantized weights raise
    DTypeError.

    It snapshots what is not frozen, and never waits. Whatever reads a tensor raises OverflowError
    at a value that `dtype` cannot hold: one that is too large, or an infinity that it lacks.
    """
    target, given = floating_dtype(dtype, "cast()"), as_weights(weights)
    return cast_except(given, target, kept_in_float32(given, target) if keep_float32 else ())


def cast_except(weights: WeightMap, target: DType, kept: Collection[str]) -> WeightMap:
    refuse_quantized(weights, "cast")
    spared = identities_kept(weights, kept)

    def one(name: str, array: BaseFloatArray) -> BaseFloatArray:
        plain = is_floating(array.dtype) and not is_packed(array)
        plain = plain and array._fa_source.identity() not in spared
        if not plain or dtype_for(name, array, target) == array.dtype:
            return mark_non_differentiable(array.snapshot(), "cast", [array])
        return blockwise(OutKernel(checked_cast, dtype=target, name=name), array, dtype=target)

    return with_dtype(weights._derive(map_distinct(one, weights).items()), target)


def identities_kept(weights: WeightMap, kept: Collection[str]) -> set[Hashable]:
    """Of the tensors that stay in float32, under any of their names. Tells the user of them."""
    if names := [name for name in kept if name in weights]:
        warn(
            f"Kept in float32, as the model's release or its library does: "
            f"{listed_folded(names)}. To cast them too, use cast(keep_float32=False) or --cast-all."
        )
    return {weights[name]._fa_source.identity() for name in names}


def with_dtype(weights: WeightMap, dtype: DType) -> WeightMap:
    """`weights`, whose config now names `dtype`."""
    config = weights.description.config
    return (
        with_config(weights, retyped(config, dtype.name)) if isinstance(config, dict) else weights
    )
