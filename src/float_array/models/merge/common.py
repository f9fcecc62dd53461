"""The steps that `average` and every merge method share.

They check that the models match, combine them tensor by tensor, and warn about the things that are
taken from the first model because they cannot be combined.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np

from float_array._runtime.messages import format_list, warn
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray, is_floating
from float_array.errors import DTypeError, ShapeError
from float_array.formats.packed import is_packed
from float_array.hf.config import differing_keys
from float_array.hf.embeddings import with_explicit_heads
from float_array.hf.precision import kept_in_float32
from float_array.hf.quantization import refuse_quantized
from float_array.models.cast import dtype_for, float32_identities, with_dtype
from float_array.models.compare import compare
from float_array.weights.name_patterns import format_names, format_problems
from float_array.weights.ties import map_distinct
from float_array.weights.treedef import TREE_KEY
from float_array.weights.weight_map import WeightMap, as_weights, plain_values

# The tensors that have a row for each token.
_VOCABULARY_TENSOR = re.compile(
    r"(^|\.)(wte|shared|lm_head|embed_(tokens|in|out)|(word|tok|token)_emb(d|eddings?)?)\.weight$"
)
_LORA_MATRIX = re.compile(r"lora[._](embedding_)?(A|B|a|b|up|down)\b|\b(hada|lokr)_w")

Combine = Callable[[str, list[BaseFloatArray], DType], BaseFloatArray]


def as_model_list(maps: Iterable[Any], function: str) -> list[WeightMap]:
    """Convert the `maps` argument of the named function to a non-empty list of weight maps."""
    if isinstance(maps, Mapping):
        raise DTypeError(f"{function}() takes a list of weight maps: write {function}([a, b]).")
    if not (models := [as_weights(weights) for weights in maps]):
        raise ShapeError(f"There are no weight maps to {function}.")
    return models


def one_per_model(
    numbers: Iterable[float], count: int, what: str = "coefficients"
) -> tuple[float, ...]:
    """Return `numbers` as floats, after checking that there is a finite one for each model."""
    if len(floats := tuple(map(float, numbers))) != count:
        raise ShapeError(f"There are {count} models and {len(floats)} {what}. Give one for each.")
    if not all(map(isfinite, floats)):
        raise ValueError(f"The {what} must be finite numbers, not {list(floats)}.")
    return floats


def combine_models(
    maps: list[WeightMap],
    combine: Combine,
    target: DType | None,
    options_for: Callable[[str], Hashable] = lambda _: None,
) -> WeightMap:
    """Return a weight map with the first model's names, and each tensor combined over all models.

    Args:
        maps: The models. They must come from `prepare_models`.
        combine: Called as `combine(name, arrays, dtype)` to make each lazy tensor. Integer and
            boolean tensors are taken from the first model instead.
        target: The dtype of the floating-point results, or None for the first model's dtypes.
        options_for: Returns the merge options for a tensor's name. Tied weights stay tied unless
            their names get different options.
    """
    float32_names = () if target is None else kept_in_float32(maps[0], target)
    float32_ids = float32_identities(maps[0], float32_names)

    def combine_tensor(name: str, *arrays: BaseFloatArray) -> BaseFloatArray:
        first, kind = arrays[0], _kind(arrays[0])
        if kind == "integer":
            if len({array._fa_source.identity() for array in arrays}) == 1:
                return first.snapshot()
            return blockwise(_TakeFirst(name), *arrays, dtype=first.dtype)
        if target is None or kind == "complex" or first._fa_source.identity() in float32_ids:
            return combine(name, list(arrays), first.dtype)
        return combine(name, list(arrays), dtype_for(name, first, target))

    groups: dict[Hashable, dict[str, BaseFloatArray]] = {}
    for name, array in maps[0].items():
        options = None if _kind(array) == "integer" else options_for(name)
        groups.setdefault(options, {})[name] = array
    tensors: dict[str, BaseFloatArray] = {}
    for group in groups.values():
        tensors |= map_distinct(combine_tensor, group, *maps[1:])
    result = maps[0]._derive((name, tensors[name]) for name in maps[0])
    if skipped := {entry: None for weights in maps for entry in weights.description.skipped}:
        result.description = result.description._replace(skipped=tuple(skipped))
    return result if target is None else with_dtype(result, target)


def prepare_models(
    models: list[WeightMap], verb: str, *, weighted: bool, last_is_base: bool = False
) -> list[WeightMap]:
    """Check that `models` can be merged, and return them with matching output heads.

    Warns about differences that a merge cannot combine, such as in metadata or configs. There is no
    warning for a single model that has no coefficients (`weighted` is false), which is only copied.
    """
    models = with_explicit_heads(models)
    _check_combinable(models, verb, last_is_base)
    if len(models) > 1 or weighted:
        _warn_unmerged(models)
    return models


def _kind(array: BaseFloatArray) -> str:
    if is_packed(array):
        return "packed"
    if is_floating(array.dtype):
        return "floating-point"
    return "complex" if array.dtype.kind == "c" else "integer"


def _check_combinable(maps: list[WeightMap], verb: str, last_is_base: bool) -> None:
    """Raise one error that lists every name, shape and dtype that differs from the first model.

    `verb` names the operation in the message, such as "merged". Quantized models are refused too.
    """
    for weights in maps:
        refuse_quantized(weights, verb)
    first = maps[0]
    labels = _labels(maps, last_is_base)
    vocabularies, shapes, dtypes = {}, [], []
    for label, other in zip(labels, maps, strict=True):
        if missing := [name for name in first if name not in other]:
            shapes.append(f"{label} lacks {format_names(missing, len(missing))}")
        if extra := [name for name in other if name not in first]:
            shapes.append(f"{label} also has {format_names(extra, len(extra))}")
        bad_shapes, bad_dtypes = {}, {}
        for name, array in other.items():
            expected = first.get(name, array)
            if array.shape != expected.shape:
                bad_shapes[name] = f"has shape {array.shape} in {label}, not {expected.shape}"
                if _VOCABULARY_TENSOR.search(name) and array.shape[1:] == expected.shape[1:] != ():
                    vocabularies[label] = (
                        f"{label} has a vocabulary of {array.shape[0]} tokens, not "
                        f"{expected.shape[0]}: resize the embeddings to one shared tokenizer"
                    )
            if is_packed(array):
                bad_dtypes[name] = f"is packed {array.dtype} in {label}: exclude it"
            elif array.dtype != expected.dtype and _kind(array) != _kind(expected):
                bad_dtypes[name] = f"is {array.dtype} in {label}, not {_kind(expected)}"
        shapes += format_problems(bad_shapes)
        dtypes += format_problems(bad_dtypes)
    if shapes or dtypes:
        against = labels[0] if first._provenance.label else "the first"
        subject = f"The checkpoints cannot be {verb}. Against {against}:"
        lines = [subject, *vocabularies.values(), *shapes, *dtypes]
        raise (ShapeError if shapes else DTypeError)("\n  ".join(lines))


def _labels(maps: list[WeightMap], last_is_base: bool) -> list[str]:
    """Return a label for each model in an error: its path if unique, and otherwise its position."""
    paths = [weights._provenance.label for weights in maps]
    labels = [f"number {i + 1}" for i in range(len(maps) - last_is_base)] + ["the base"]
    return [
        label if path is None else path if paths.count(path) == 1 else f"{label} ({path})"
        for path, label in zip(paths, labels, strict=False)
    ]


@dataclass(slots=True)
class _TakeFirst:
    """A blockwise function that returns its first input, and warns once if another one differs."""

    name: str
    warned: bool = False

    def __call__(self, first: NDArray, *others: NDArray) -> NDArray:
        if not self.warned and not all(np.array_equal(first, other) for other in others):
            self.warned = True
            _warn_from_first("integers and booleans", [self.name])
        return first


def with_first_integers(result: WeightMap, maps: list[WeightMap]) -> WeightMap:
    """Put the first model's integer and boolean tensors into `result`, and return `result`.

    This blocks to compare them with those of the other models, so that a single warning can name
    all the tensors that differ.
    """
    first, *others = [
        {name: x for name, x in weights.items() if x.dtype.kind in "iub"} for weights in maps
    ]
    if names := {name: None for other in others for name in compare(first, other).different}:
        _warn_from_first("integers and booleans", list(names))
    result.update(first)
    return result


def _warn_from_first(what: str, names: list[str]) -> None:
    warn(
        f"The {what} are not averaged, but taken from the first checkpoint, "
        f"and another differs in {format_list(names)}."
    )


def _user_metadata(weights: WeightMap) -> dict[str, str]:
    return {key: text for key, text in weights.metadata.items() if key not in (TREE_KEY, "format")}


def _warn_unmerged(maps: list[WeightMap]) -> None:
    """Warn if the models to merge differ in non-tensor values, metadata or config entries.

    Also warns if they contain LoRA matrices, whose average is not the average of the adapters.
    """
    if any(weights.metadata != maps[0].metadata for weights in maps):
        getters = {"plain values": plain_values, "entries of the metadata": _user_metadata}
        for what, entries in getters.items():
            first, *others = [{k: repr(x) for k, x in entries(weights).items()} for weights in maps]
            if names := {k: None for x in others for k in first | x if first.get(k) != x.get(k)}:
                _warn_from_first(what, list(names))
    configs = [weights.description.read_config() for weights in maps]
    if keys := {key: None for other in configs[1:] for key in differing_keys(configs[0], other)}:
        _warn_from_first("entries of config.json", list(keys))
    if factors := [name for name in maps[0] if _LORA_MATRIX.search(name)]:
        warn(
            f"The LoRA matrices ({format_list(factors, 2)}) are averaged separately, which does "
            "not give the mean of the adapters' updates. Merge each adapter into its base first."
        )
