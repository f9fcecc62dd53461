"""`merge` and its methods: linear, SLERP, task arithmetic, TIES and DARE.

A task vector is a fine-tuned model minus its base model. To add a method, write a function that
merges one tensor, and add an entry to `METHODS`.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from math import floor, isfinite
from operator import index
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.messages import format_list, quoted
from float_array.arrays.base import BaseFloatArray, source_of, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray
from float_array.base.regions import chunk_shape_of
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.kernels import merges
from float_array.kernels.casts import floating_dtype
from float_array.kernels.native.bindings import OutKernel, TaskVector
from float_array.kernels.sums import weighted_sum, working_dtype
from float_array.models.merge import common
from float_array.models.merge.average import lazy_sum
from float_array.sources.base import BLOCK_SIZE
from float_array.sources.cached import CachedScalar
from float_array.sources.callback import CallbackSource
from float_array.weights.weight_map import WeightMap, as_weights

Numbers = Iterable[float]


class _Options(NamedTuple):
    """The merge options that apply to one tensor."""

    coefficients: tuple[float, ...] | None
    densities: tuple[float, ...]
    t: float
    scale: float
    seed: int


class _Inputs(NamedTuple):
    """Everything that a merge method needs to merge one tensor."""

    name: str
    arrays: list[BaseFloatArray]  # the frozen tensor of each model, then of the base if any
    dtype: DType  # the dtype of the result
    work_dtype: DType  # the dtype of the arithmetic
    options: _Options


# Returns the threshold or the mask that trims the task vector of one model to a density.
_Sparsifier = Callable[[_Inputs, int, float], BaseFloatArray]


def _linear(x: _Inputs) -> BaseFloatArray:
    return lazy_sum(x.name, x.arrays, x.options.coefficients, x.dtype)


def _slerp(x: _Inputs) -> BaseFloatArray:
    cosine = _cached_scalar(partial(merges.cosine, dtype=x.work_dtype), x.arrays, np.dtype(float))
    interpolate = partial(_slerp_block, x.name, x.options.t, x.dtype)
    return blockwise(interpolate, *x.arrays, cosine, dtype=x.dtype)


def _slerp_block(
    name: str, t: float, dtype: DType, a: NDArray, b: NDArray, cosine: NDArray
) -> NDArray:
    coefficients = merges.slerp_coefficients(cosine.item(), t)
    return weighted_sum(a, b, coefficients=coefficients, dtype=dtype, name=name)


def _add_task_vectors(
    x: _Inputs, sparsify: _Sparsifier | None = None, elect_sign: bool = False
) -> BaseFloatArray:
    """Return one lazy merged tensor: the base model's tensor plus the weighted task vectors.

    A task vector is a fine-tuned tensor minus the base tensor. If its density is below 1,
    `sparsify` first chooses which of its values to keep. `elect_sign` turns on the sign election of
    TIES.
    """
    if elect_sign and x.work_dtype.char not in "fd":
        raise DTypeError(
            f"{quoted(x.name)} is {x.work_dtype}, and only real numbers of up to 64 bits can elect "
            "a sign. Exclude it, or choose another method."
        )
    weights = x.options.coefficients or (1.0,) * (len(x.arrays) - 1)
    densities = {i: density for i, density in enumerate(x.options.densities) if density < 1}
    filters = [sparsify(x, i, density) for i, density in densities.items()] if sparsify else []
    options = {"elect_sign": elect_sign, "scale": x.options.scale, "dtype": x.dtype, "name": x.name}
    fn = OutKernel(_merge_block, weights, densities, **options)
    return blockwise(fn, *x.arrays, *filters, dtype=x.dtype)


def _threshold(x: _Inputs, model: int, density: float) -> BaseFloatArray:
    """Return the lazy magnitude below which TIES drops the values of a model's task vector."""
    count = max(1, floor(density * x.arrays[0].size))
    find_threshold = partial(merges.nth_largest_delta, n=count, dtype=x.work_dtype)
    return _cached_scalar(find_threshold, [x.arrays[model], x.arrays[-1]], x.work_dtype)


def _random_mask(x: _Inputs, model: int, density: float) -> BaseFloatArray:
    """Return DARE's lazy random mask, which depends on the seed, the model and the tensor name."""
    shape = x.arrays[0].shape
    key = int.from_bytes(f"{x.options.seed} {model} {x.name}".encode(errors="surrogatepass"))
    make_mask = partial(merges.random_mask, shape=shape, key=key, probability=density)
    chunks = chunk_shape_of(shape, BLOCK_SIZE)
    return wrap(CallbackSource(make_mask, Spec(shape, bool), chunks, "The random mask"))


def _cached_scalar(
    fn: Callable[..., Any], arrays: list[BaseFloatArray], dtype: DType
) -> BaseFloatArray:
    """Return a lazy scalar that `fn` computes from whole arrays, and that is then cached."""
    return wrap(CachedScalar(fn, list(map(source_of, arrays)), dtype))


def _merge_block(
    weights: tuple[float, ...], densities: dict[int, float], *blocks: NDArray, **options: Any
) -> NDArray:
    """Return one block of a merged tensor: the base plus each model's weighted change from it.

    `blocks` has a block of each model, then a block of the base model, then a TIES threshold or a
    DARE mask for each entry of `densities`.
    """
    vectors = list(map(TaskVector, blocks, weights))
    base, *filters = blocks[len(weights) :]
    for (i, density), keep in zip(densities.items(), filters, strict=True):
        if keep.dtype == bool:
            vectors[i] = vectors[i]._replace(mask=keep, density=density)
        else:
            vectors[i] = vectors[i]._replace(threshold=keep.item())
    return merges.add_deltas(vectors, base, **options)


class _Method(NamedTuple):
    """A merge method: its function for one tensor, and the names of the options that it takes."""

    merge_tensor: Callable[[_Inputs], BaseFloatArray]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ("coefficients", "scale")


def _sparse_method(sparsify: _Sparsifier, elect_sign: bool) -> _Method:
    merge_tensor = partial(_add_task_vectors, sparsify=sparsify, elect_sign=elect_sign)
    return _Method(merge_tensor, ("base", "density"))


METHODS = {
    "linear": _Method(_linear, (), ("coefficients",)),
    "slerp": _Method(_slerp, (), ("t",)),
    "task_arithmetic": _Method(_add_task_vectors, ("base",)),
    "ties": _sparse_method(_threshold, elect_sign=True),
    "dare": _sparse_method(_random_mask, elect_sign=False),
    "dare_ties": _sparse_method(_random_mask, elect_sign=True),
}


def merge(
    maps: Iterable[Any],
    method: str,
    *,
    base: Any = None,
    coefficients: Numbers | Callable[[str], Numbers] | None = None,
    density: float | Numbers | Callable[[str], float | Numbers] | None = None,
    t: float | Callable[[str], float] | None = None,
    scale: float = 1.0,
    seed: int = 0,
    dtype: Any = None,
) -> WeightMap:
    """Return a lazy weight map that merges several models with the given method.

    Most methods add task vectors to `base`. A task vector is a fine-tuned model minus the base
    model. Dtypes, integer tensors, plain values and metadata are handled as in `average`.
    `coefficients`, `density` and `t` may be functions of a tensor's name, which this call
    evaluates.

    The call takes a snapshot of any tensor that is not frozen, which copies that tensor. It never
    blocks, not even for pending arrays. The merged tensors are computed each time they are read.
    The first read of any part of a tensor makes extra passes over the whole tensor: one for
    "slerp", and two for "ties" (four in float64).

    Args:
        maps: The models, each a weight map or a nested tree of arrays.
        method: "linear", "slerp", "task_arithmetic", "ties", "dare" or "dare_ties".
        base: The model that the others were fine-tuned from. All methods except "linear" and
            "slerp" require it.
        coefficients: One weight for each model. By default "linear" takes the mean, and each task
            vector has the weight 1.
        density: The fraction of each task vector to keep, over 0 and at most 1. Give one number, or
            one for each model. "ties", "dare" and "dare_ties" require it.
        t: The position of "slerp" between its first model (0) and its second (1). The default is
            0.5.
        scale: The factor for the combined task vector that is added to `base`.
        seed: The seed of the random masks of "dare" and "dare_ties".
        dtype: The dtype of the floating-point results, applied as in `cast`. By default each tensor
            has the dtype that it has in the first model.

    Returns:
        A new `WeightMap`, with the first model's names in the same order.

    Raises:
        ValueError: The method is unknown, or an option is missing, invalid or not used by it.
        ShapeError: The models differ in names or shapes, or the number of models, coefficients or
            densities is wrong.
        DTypeError: A model is quantized, or a tensor has a dtype that the method cannot merge.
    """
    models = common.as_model_list(maps, "merge")
    options = {"coefficients": coefficients, "density": density, "t": t, "scale": scale}
    has_base = base is not None
    settings = merge_settings(method, len(models), has_base, options, seed)
    target = None if dtype is None else floating_dtype(dtype, "merge()")
    models += [as_weights(base)] if has_base else []
    weighted = coefficients is not None
    models = common.prepare_models(models, "merged", weighted=weighted, last_is_base=has_base)

    def merge_tensor(name: str, arrays: list[BaseFloatArray], result: DType) -> BaseFloatArray:
        frozen = [array.snapshot() for array in arrays]
        work = working_dtype([result, *[array.dtype for array in arrays]])
        return METHODS[method].merge_tensor(_Inputs(name, frozen, result, work, settings(name)))

    return common.combine_models(models, merge_tensor, target, settings)


def merge_settings(
    method: str, count: int, has_base: bool, options: dict[str, Any], seed: int
) -> Callable[[str], _Options]:
    """Check a merge's options, and return a function from a tensor's name to its options.

    An option that is itself a function of the name is checked when it is evaluated.
    """
    if method not in METHODS:
        raise ValueError(f"There is no method {quoted(method)}. Use one of {format_list(METHODS)}.")
    _, required, optional = METHODS[method]
    given = [k for k, x in options.items() if x is not None and not (k == "scale" and x == 1)]
    given += ["base"] * has_base
    if missing := [option for option in required if option not in given]:
        raise ValueError(f"The method {quoted(method)} needs a {' and a '.join(missing)}.")
    if unused := [option for option in given if option not in required + optional]:
        raise ValueError(
            f"The method {quoted(method)} has no use for {format_list(unused)}. "
            f"It takes {format_list(required + optional)}."
        )
    if method == "slerp" and count != 2:
        raise ShapeError(f'"slerp" interpolates between models, so it takes two, not {count}.')
    checked = partial(_check_options, method, count, index(seed))
    fixed = {k: tuple(x) if np.iterable(x) else x for k, x in options.items() if not callable(x)}
    constant = checked(**fixed)

    @cache
    def options_for(name: str) -> _Options:
        try:
            return checked(**fixed, **{k: fn(name) for k, fn in options.items() if k not in fixed})
        except Exception as error:
            error.add_note(f"Raised for {quoted(name)}.")
            raise

    return options_for if len(fixed) < len(options) else lambda _: constant


def _check_options(
    method: str,
    count: int,
    seed: int,
    coefficients: Any = None,
    density: Any = ...,
    t: Any = None,
    scale: Any = 1.0,
) -> _Options:
    factors = None if coefficients is None else common.one_per_model(coefficients, count)
    if factors and method.endswith("ties") and min(factors) < 0:
        raise ValueError(
            f"{quoted(method)} takes a weighted mean, so no coefficient may be negative. "
            'To subtract a task vector, use a negative scale, or "task_arithmetic".'
        )
    densities: tuple[float, ...] = ()
    if density is not ... and "density" in METHODS[method].required:
        per_model = density if np.iterable(density) else [density] * count
        densities = common.one_per_model(per_model, count, "densities")
    if not all(0 < fraction <= 1 for fraction in densities):
        raise ValueError(f"A density must be over 0 and at most 1, not {density}.")
    t, scale = 0.5 if t is None else float(t), float(scale)
    if not (isfinite(t) and isfinite(scale)):
        raise ValueError(f"t and scale must be finite numbers, not {t} and {scale}.")
    return _Options(factors, densities, t, scale, seed)
