"""`average`, which computes the mean or a weighted sum of several models."""

from collections.abc import Iterable
from typing import Any

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType
from float_array.kernels.casts import floating_dtype
from float_array.kernels.native.bindings import OutKernel
from float_array.kernels.sums import weighted_sum
from float_array.models.merge import common
from float_array.weights.weight_map import WeightMap


def average(
    maps: Iterable[Any], coefficients: Iterable[float] | None = None, *, dtype: Any = None
) -> WeightMap:
    """Return a lazy weight map of the mean of several models, or of their weighted sum.

    Each sum is computed in at least float32, and rounded once. Integer and boolean tensors, plain
    values and metadata are taken from the first model, with a warning if another model differs.

    The call takes a snapshot of any tensor that is not frozen, which copies that tensor. It never
    blocks, not even for pending arrays. The sums are computed each time they are read. Reading
    raises `OverflowError` if a result does not fit its dtype.

    Args:
        maps: The models, each a weight map or a nested tree of arrays.
        coefficients: One factor for each model. They are not normalized, so `[1, -1]` gives the
            difference of two models. By default the result is the mean.
        dtype: The dtype of the floating-point results, applied as in `cast`. By default each tensor
            has the dtype that it has in the first model.

    Returns:
        A new `WeightMap`, with the first model's names in the same order.

    Raises:
        ShapeError: The models differ in names or shapes, there are no models, or the number of
            coefficients is wrong. One error lists all mismatches.
        DTypeError: A model is quantized or has packed tensors, or a tensor is floating-point in
            only some models.
        ValueError: A coefficient is not finite.
    """
    models = common.as_model_list(maps, "average")
    factors = None if coefficients is None else common.one_per_model(coefficients, len(models))
    target = None if dtype is None else floating_dtype(dtype, "average()")
    models = common.prepare_models(models, "averaged", weighted=factors is not None)
    return common.combine_models(models, lambda name, x, to: lazy_sum(name, x, factors, to), target)


def lazy_sum(
    name: str, arrays: list[BaseFloatArray], factors: tuple[float, ...] | None, dtype: DType
) -> BaseFloatArray:
    """Return the lazy weighted sum of `arrays`, or their mean if `factors` is None."""
    total = OutKernel(weighted_sum, coefficients=factors, dtype=dtype, name=name)
    return blockwise(total, *arrays, dtype=dtype)
