"""Merges of models: along a line or an arc, or by what each has learned since their base."""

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
from float_array.hf.embeddings import with_heads_alike
from float_array.kernels import merges
from float_array.kernels.checked_cast import floating_dtype
from float_array.kernels.native.bindings import OutKernel, TaskVector
from float_array.kernels.sums import weighted_sum, working_dtype
from float_array.models.merge.average import summed
from float_array.models.merge.common import check_combinable, combined, one_each, several
from float_array.models.merge.unmerged import warn_leftovers
from float_array.sources.base import BLOCK_SIZE
from float_array.sources.cached import CachedScalar
from float_array.sources.callback import CallbackSource
from float_array.weights.weight_map import WeightMap, as_weights

Numbers = Iterable[float]


class _Setting(NamedTuple):
    """The options for one tensor."""

    coefficients: tuple[float, ...] | None
    densities: tuple[float, ...]
    t: float
    scale: float
    seed: int


class _Merging(NamedTuple):
    name: str
    arrays: list[BaseFloatArray]  # frozen: of each model, and then of any base
    dtype: DType  # of the result
    kind: DType  # that it is worked out in
    setting: _Setting


def _linear(x: _Merging) -> BaseFloatArray:
    return summed(x.name, x.arrays, x.setting.coefficients, x.dtype)


def _slerp(x: _Merging) -> BaseFloatArray:
    cosine = _measured(partial(merges.cosine, kind=x.kind), x.arrays, np.dtype(np.float64))
    return blockwise(
        partial(_on_arc, x.name, x.setting.t, x.dtype), *x.arrays, cosine, dtype=x.dtype
    )


def _on_arc(name: str, t: float, dtype: DType, a: NDArray, b: NDArray, cosine: NDArray) -> NDArray:
    return weighted_sum(
        a, b, coefficients=merges.arc_factors(cosine.item(), t), dtype=dtype, name=name
    )


def _from_base(
    x: _Merging, thin: "_Thinning | None" = None, elects: bool = False
) -> BaseFloatArray:
    """The base and its deltas, each thinned out if its density is under 1."""
    if elects and x.kind.char not in "fd":
        raise DTypeError(
            f"{quoted(x.name)} is {x.kind}, and only real numbers of up to 64 bits can elect a "
            "sign. Leave it out, or choose another method."
        )
    weights = x.setting.coefficients or (1.0,) * (len(x.arrays) - 1)
    thinned = {i: thin(x, i, d) for i, d in enumerate(x.setting.densities) if thin and d < 1}
    densities = {i: x.setting.densities[i] for i in thinned}
    options = {"elects": elects, "scale": x.setting.scale, "dtype": x.dtype, "name": x.name}
    fn = OutKernel(_with_deltas, weights, densities, **options)
    return blockwise(fn, *x.arrays, *thinned.values(), dtype=x.dtype)


_Thinning = Callable[[_Merging, int, float], BaseFloatArray]


def _threshold(x: _Merging, model: int, density: float) -> BaseFloatArray:
    kept = max(1, floor(density * x.arrays[0].size))
    nth = partial(merges.nth_largest_delta, n=kept, kind=x.kind)
    return _measured(nth, [x.arrays[model], x.arrays[-1]], x.kind)


def _draws(x: _Merging, model: int, density: float) -> BaseFloatArray:
    shape = x.arrays[0].shape
    key = int.from_bytes(f"{x.setting.seed} {model} {x.name}".encode(errors="surrogatepass"))
    draw = partial(merges.draws, shape=shape, key=key, chance=density)
    return wrap(
        CallbackSource(draw, Spec(shape, bool), chunk_shape_of(shape, BLOCK_SIZE), "The draw")
    )


def _measured(fn: Callable[..., Any], arrays: list[BaseFloatArray], dtype: DType) -> BaseFloatArray:
    return wrap(CachedScalar(fn, list(map(source_of, arrays)), dtype))


def _with_deltas(
    weights: tuple[float, ...],
    densities: dict[int, float],
    *blocks: NDArray,
    **options: Any,
) -> NDArray:
    """Takes a block of each model and of the base, then a threshold or draws for each density."""
    models = list(map(TaskVector, blocks, weights))
    base, *thinning = blocks[len(weights) :]
    for (i, density), by in zip(densities.items(), thinning, strict=True):
        kept = {"drawn": by, "density": density} if by.dtype == bool else {"least": by.item()}
        models[i] = models[i]._replace(**kept)
    return merges.add_deltas(models, base, **options)


class _Method(NamedTuple):
    tensor: Callable[[_Merging], BaseFloatArray]
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ("coefficients", "scale")


METHODS = {
    "linear": _Method(_linear, (), ("coefficients",)),
    "slerp": _Method(_slerp, (), ("t",)),
    "task_arithmetic": _Method(_from_base, ("base",)),
    "ties": _Method(partial(_from_base, thin=_threshold, elects=True), ("base", "density")),
    "dare": _Method(partial(_from_base, thin=_draws), ("base", "density")),
    "dare_ties": _Method(partial(_from_base, thin=_draws, elects=True), ("base", "density")),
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
    """The lazy merge of `maps`: "linear", "slerp", "task_arithmetic", "ties", "dare", "dare_ties".

    The last four add `scale` times the models' deltas to `base`, and the last three keep only the
    share `density` of each: one number, or one for each model. "slerp" goes the share `t`, by
    default a half, from one model to another. `coefficients`, `density` and `t` may be functions of
    a tensor's name, which are called now. An option that the method has no use for is a ValueError.

    All else is as in `average`: it snapshots what is not frozen, and never waits. The first read of
    any part of a tensor goes over all of it, once for "slerp" and twice for "ties".
    """
    given = several(maps, "merge()")
    options = {"coefficients": coefficients, "density": density, "t": t, "scale": scale}
    settings = merge_settings(method, len(given), base is not None, options, seed)
    target = None if dtype is None else floating_dtype(dtype, "merge()")
    given = with_heads_alike(given + ([] if base is None else [as_weights(base)]))
    check_combinable(given, "merged", last_is_base=base is not None)
    if len(given) > 1 or coefficients is not None:
        warn_leftovers(given)

    def one(name: str, arrays: list[BaseFloatArray], result: DType) -> BaseFloatArray:
        frozen = [array.snapshot() for array in arrays]
        kind = working_dtype([result, *[array.dtype for array in arrays]])
        return METHODS[method].tensor(_Merging(name, frozen, result, kind, settings(name)))

    return combined(given, one, target, settings)


def merge_settings(
    method: str, count: int, has_base: bool, options: dict[str, Any], seed: int
) -> Callable[[str], _Setting]:
    """The options by a tensor's name. All that does not depend on that is checked now."""
    if method not in METHODS:
        raise ValueError(
            f"{quoted(method)} is no method of merging. There are {format_list(METHODS)}."
        )
    _, needs, takes = METHODS[method]
    given = [k for k, x in options.items() if x is not None and not (k == "scale" and x == 1)]
    given += ["base"] * has_base
    if lacking := [option for option in needs if option not in given]:
        raise ValueError(f"The method {quoted(method)} needs a {' and a '.join(lacking)}.")
    if idle := [option for option in given if option not in needs + takes]:
        raise ValueError(
            f"The method {quoted(method)} has no use for {format_list(idle)}. "
            f"It takes {format_list(needs + takes)}."
        )
    if method == "slerp" and count != 2:
        raise ShapeError(f'"slerp" goes from one model to another, so it takes two, not {count}.')
    checked = partial(_checked, method, count, index(seed))
    fixed = {k: tuple(x) if np.iterable(x) else x for k, x in options.items() if not callable(x)}
    plain = checked(**fixed)

    @cache
    def of(name: str) -> _Setting:
        try:
            return checked(**fixed, **{k: fn(name) for k, fn in options.items() if k not in fixed})
        except Exception as error:
            error.add_note(f"Raised for {quoted(name)}.")
            raise

    return of if len(fixed) < len(options) else lambda _: plain


def _checked(
    method: str,
    count: int,
    seed: int,
    coefficients: Any = None,
    density: Any = ...,
    t: Any = None,
    scale: Any = 1.0,
) -> _Setting:
    factors = None if coefficients is None else one_each(coefficients, count)
    if factors and method.endswith("ties") and min(factors) < 0:
        raise ValueError(
            f"{quoted(method)} takes a weighted mean, so no coefficient may be negative. "
            'To take a delta away, use a negative scale, or "task_arithmetic".'
        )
    densities: tuple[float, ...] = ()
    if density is not ... and "density" in METHODS[method].needs:
        densities = one_each(
            density if np.iterable(density) else [density] * count, count, "densities"
        )
    if not all(0 < share <= 1 for share in densities):
        raise ValueError(
            f"A density is the share that is kept: over 0, and 1 at most. Not {density}."
        )
    t, scale = 0.5 if t is None else float(t), float(scale)
    if not (isfinite(t) and isfinite(scale)):
        raise ValueError(f"t and scale are finite numbers, not {t} and {scale}.")
    return _Setting(factors, densities, t, scale, seed)
