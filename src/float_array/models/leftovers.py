"""What a combination of models takes from the first alone, or cannot combine exactly."""

import re
from dataclasses import dataclass

import numpy as np

from float_array._runtime.caller import warn
from float_array._runtime.text import listed
from float_array.arrays.structure import TREE_KEY
from float_array.arrays.weight_map import WeightMap, plain_values
from float_array.hf.config import differing_keys
from float_array.kernels.dtypes import NDArray
from float_array.models.compare import compare

_FACTOR = re.compile(r"lora[._](embedding_)?(A|B|a|b|up|down)\b|\b(hada|lokr)_w")


@dataclass(slots=True)
class FromFirst:
    """Gives the first of its blocks, and warns once if another is not the same."""

    name: str
    warned: bool = False

    def __call__(self, first: NDArray, *others: NDArray) -> NDArray:
        if not self.warned and not all(np.array_equal(first, other) for other in others):
            self.warned = True
            _warn_from_first("integers and booleans", [self.name])
        return first


def with_first_integers(result: WeightMap, maps: list[WeightMap]) -> WeightMap:
    """`result`, with its integers compared now, for one warning that names them all. Waits."""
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
        f"and another differs in {listed(names)}."
    )


def _notes(weights: WeightMap) -> dict[str, str]:
    return {key: text for key, text in weights.metadata.items() if key not in (TREE_KEY, "format")}


def warn_leftovers(maps: list[WeightMap]) -> None:
    """Name the plain values, metadata and config that differ, and any factors of an adapter."""
    if any(weights.metadata != maps[0].metadata for weights in maps):
        for what, entries in ("plain values", plain_values), ("entries of the metadata", _notes):
            first, *others = [{k: repr(x) for k, x in entries(weights).items()} for weights in maps]
            if names := {k: None for x in others for k in first | x if first.get(k) != x.get(k)}:
                _warn_from_first(what, list(names))
    configs = [weights.description.read_config() for weights in maps]
    if keys := {key: None for other in configs[1:] for key in differing_keys(configs[0], other)}:
        _warn_from_first("entries of config.json", list(keys))
    if factors := [name for name in maps[0] if _FACTOR.search(name)]:
        warn(
            f"The factors of a LoRA adapter ({listed(factors, 2)}) are averaged one by one, and "
            "the product of their means is not the mean of the adapters' updates. For that, fold "
            "each adapter into its base first."
        )
