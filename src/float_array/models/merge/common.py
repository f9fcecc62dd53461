"""What all ways to make one model of several share: the checks, and what is not combined."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from math import isfinite
from typing import Any

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, is_floating
from float_array.errors import DTypeError, ShapeError
from float_array.formats.packed import is_packed
from float_array.hf.precision import kept_in_float32
from float_array.hf.quantization import refuse_quantized
from float_array.models.cast import dtype_for, identities_kept, with_dtype
from float_array.models.merge.unmerged import FromFirst
from float_array.weights.name_patterns import folded_lines, listed_folded
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap, as_weights

# The tensors that have a row for each token.
_OF_TOKENS = re.compile(
    r"(^|\.)(wte|shared|lm_head|embed_(tokens|in|out)|(word|tok|token)_emb(d|eddings?)?)\.weight$"
)

Combine = Callable[[str, list[BaseFloatArray], DType], BaseFloatArray]


def several(maps: Iterable[Any], caller: str) -> list[WeightMap]:
    if isinstance(maps, Mapping):
        raise DTypeError(f"{caller} takes a list of weight maps: write {caller[:-1]}[a, b]).")
    given = [as_weights(weights) for weights in maps]
    if not given:
        raise ShapeError(f"There are no weight maps to {caller[:-2]}.")
    return given


def one_each(numbers: Iterable[float], count: int, what: str = "coefficients") -> tuple[float, ...]:
    found = tuple(map(float, numbers))
    if len(found) != count:
        raise ShapeError(
            f"There are {count} checkpoints and {len(found)} {what}. Give one for each."
        )
    if not all(map(isfinite, found)):
        raise ValueError(
            f"{what.capitalize()} are finite numbers, and {list(found)} are not all so."
        )
    return found


def combined(
    maps: list[WeightMap],
    combine: Combine,
    target: DType | None,
    setting: Callable[[str], Hashable] = lambda _: None,
) -> WeightMap:
    """A map like the first, of `combine(name, arrays, dtype)` for all but the integers.

    Tied weights stay tied, unless their names differ in `setting`.
    """

    kept = () if target is None else kept_in_float32(maps[0], target)
    spared = identities_kept(maps[0], kept)

    def one(name: str, *arrays: BaseFloatArray) -> BaseFloatArray:
        first, kind = arrays[0], _kind(arrays[0])
        if kind == "integer":
            if len({array._fa_source.identity() for array in arrays}) == 1:
                return first.snapshot()
            return blockwise(FromFirst(name), *arrays, dtype=first.dtype)
        if target is None or kind == "complex" or first._fa_source.identity() in spared:
            return combine(name, list(arrays), first.dtype)
        return combine(name, list(arrays), dtype_for(name, first, target))

    groups: dict[Hashable, dict[str, BaseFloatArray]] = {}
    for name, array in maps[0].items():
        groups.setdefault(None if _kind(array) == "integer" else setting(name), {})[name] = array
    made: dict[str, BaseFloatArray] = {}
    for group in groups.values():
        made |= map_distinct(one, group, *maps[1:])
    result = maps[0]._derive((name, made[name]) for name in maps[0])
    if skipped := {thing: None for weights in maps for thing in weights.description.skipped}:
        result.description = result.description._replace(skipped=tuple(skipped))
    return result if target is None else with_dtype(result, target)


def _kind(array: BaseFloatArray) -> str:
    if is_packed(array):
        return "packed"
    if is_floating(array.dtype):
        return "floating-point"
    return "complex" if array.dtype.kind == "c" else "integer"


def check_combinable(maps: list[WeightMap], verb: str, *, last_is_base: bool = False) -> None:
    """Raise one error that lists all that does not match the first."""
    for weights in maps:
        refuse_quantized(weights, verb)
    first = maps[0]
    labels = _labels(maps, last_is_base)
    vocabularies, shapes, dtypes = {}, [], []
    for which, other in zip(labels, maps, strict=True):
        if missing := [name for name in first if name not in other]:
            shapes.append(f"{which} lacks {listed_folded(missing, len(missing))}")
        if extra := [name for name in other if name not in first]:
            shapes.append(f"{which} also has {listed_folded(extra, len(extra))}")
        odd_shapes, odd_dtypes = {}, {}
        for name, array in other.items():
            like = first.get(name, array)
            if array.shape != like.shape:
                odd_shapes[name] = f"has shape {array.shape} in {which}, not {like.shape}"
                if _OF_TOKENS.search(name) and array.shape[1:] == like.shape[1:] != ():
                    vocabularies[which] = (
                        f"{which} has a vocabulary of {array.shape[0]} tokens, not "
                        f"{like.shape[0]}: give them one tokenizer, and resize the embeddings to it"
                    )
            if is_packed(array):
                odd_dtypes[name] = f"is packed {array.dtype} in {which}: leave it out"
            elif array.dtype != like.dtype and _kind(array) != _kind(like):
                odd_dtypes[name] = f"is {array.dtype} in {which}, not {_kind(like)}"
        shapes += folded_lines(odd_shapes)
        dtypes += folded_lines(odd_dtypes)
    if shapes or dtypes:
        against = labels[0] if first._provenance.label else "the first"
        subject = f"The checkpoints cannot be {verb}. Against {against}:"
        lines = [subject, *vocabularies.values(), *shapes, *dtypes]
        raise (ShapeError if shapes else DTypeError)("\n  ".join(lines))


def _labels(maps: list[WeightMap], last_is_base: bool) -> list[str]:
    """The path of each, where that tells it from the others."""
    paths = [weights._provenance.label for weights in maps]
    labels = [f"number {i + 1}" for i in range(len(maps) - last_is_base)] + ["the base"]
    return [
        label if path is None else path if paths.count(path) == 1 else f"{label} ({path})"
        for path, label in zip(paths, labels, strict=False)
    ]
