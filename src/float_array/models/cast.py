"""`cast`, which converts a model's tensors to another floating-point dtype."""

import re
from collections.abc import Collection, Hashable
from typing import Any

from float_array._runtime.messages import warn
from float_array.arrays.base import BaseFloatArray, mark_non_differentiable
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, is_floating
from float_array.formats.packed import is_packed
from float_array.hf.config import with_config
from float_array.hf.precision import kept_in_float32, with_config_dtype
from float_array.hf.quantization import refuse_quantized
from float_array.kernels.casts import checked_cast, floating_dtype
from float_array.kernels.native.bindings import OutKernel
from float_array.weights.name_patterns import format_names
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap, as_weights

# torch's optimizers count their steps in float32, and bfloat16 cannot count past 256.
_COUNTER = re.compile(r"(^|[._/])(step|steps|count)$")


def dtype_for(name: str, array: BaseFloatArray, target: DType) -> DType:
    """Return the dtype that the tensor `name` gets when its model is cast to `target`.

    That is `target`, except for an optimizer's step counter, which is never made narrower.
    """
    narrows_scalar = array.size == 1 and target.itemsize < array.dtype.itemsize
    return array.dtype if narrows_scalar and _COUNTER.search(name) else target


def cast(weights: Any, dtype: Any, *, keep_float32: bool = True) -> WeightMap:
    """Return a lazy weight map whose floating-point tensors are converted to `dtype`.

    Integer, boolean, complex and packed tensors are unchanged, and an optimizer's step counter is
    never narrowed. Tied weights stay tied.

    The call takes a snapshot of any tensor that is not frozen, which copies that tensor. It never
    blocks, not even for pending arrays. The values are converted each time they are read. Reading
    raises `OverflowError` for a value that is too large for `dtype`, and for an infinity or NaN
    that `dtype` cannot represent.

    Args:
        weights: A weight map, or a nested tree of arrays.
        dtype: The floating-point dtype to convert to, such as "bfloat16".
        keep_float32: Whether to leave in float32 the tensors that the model's authors or its
            library keep in float32, such as some router weights. A warning names them.

    Returns:
        A new `WeightMap`. If it has a config, the config names the new dtype.

    Raises:
        DTypeError: `dtype` is not a floating-point dtype, or the weights are quantized.
    """
    target, model = floating_dtype(dtype, "cast()"), as_weights(weights)
    return cast_except(model, target, kept_in_float32(model, target) if keep_float32 else ())


def cast_except(weights: WeightMap, target: DType, float32_names: Collection[str]) -> WeightMap:
    """Return a lazy cast of `weights` to `target` that skips the tensors in `float32_names`."""
    refuse_quantized(weights, "cast")
    float32_ids = float32_identities(weights, float32_names)

    def cast_tensor(name: str, array: BaseFloatArray) -> BaseFloatArray:
        castable = is_floating(array.dtype) and not is_packed(array)
        castable = castable and array._fa_source.identity() not in float32_ids
        if not castable or dtype_for(name, array, target) == array.dtype:
            return mark_non_differentiable(array.snapshot(), "cast", [array])
        return blockwise(OutKernel(checked_cast, dtype=target, name=name), array, dtype=target)

    return with_dtype(weights._derive(map_distinct(cast_tensor, weights).items()), target)


def float32_identities(weights: WeightMap, float32_names: Collection[str]) -> set[Hashable]:
    """Warn that a cast leaves the named tensors in float32, and return a key for each tensor.

    The keys come from `Source.identity`, so they also match the same tensors under tied names.
    """
    if names := [name for name in float32_names if name in weights]:
        warn(
            f"Kept in float32, as in the original model or in its library: "
            f"{format_names(names)}. To cast them too, use cast(keep_float32=False) or --cast-all."
        )
    return {weights[name]._fa_source.identity() for name in names}


def with_dtype(weights: WeightMap, dtype: DType) -> WeightMap:
    """Return `weights` with a config that names `dtype`, if the weight map has a config."""
    if not isinstance(config := weights.description.config, dict):
        return weights
    return with_config(weights, with_config_dtype(config, dtype.name))
