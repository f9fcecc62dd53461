"""What a combination of models takes from the first alone, or cannot combine exactly.

The side files of the models of a merge, compared.
"""

import re
from dataclasses import dataclass

import numpy as np

from float_array._runtime.messages import format_list, printable, quoted, warn
from float_array.base.dtypes import NDArray
from float_array.checkpoints.hf_filenames import CONFIG, read_json
from float_array.checkpoints.model_dir import Folder, same_content
from float_array.errors import FormatError, ShapeError
from float_array.hf.config import differing_keys
from float_array.hf.tokenizer import token_numbers
from float_array.models.compare import compare
from float_array.weights.treedef import TREE_KEY
from float_array.weights.weight_map import WeightMap, plain_values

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
        f"and another differs in {format_list(names)}."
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
            f"The factors of a LoRA adapter ({format_list(factors, 2)}) are "
            "averaged one by one, and "
            "the product of their means is not the mean of the adapters' updates. For that, fold "
            "each adapter into its base first."
        )


def check_side_files(first: Folder, other: Folder) -> None:
    """Before a merge: refuse vocabularies that clash, and name all else that differs."""
    ours, theirs = (folder.survey(folder.entry)[0] for folder in (first, other))
    found = [f"{quoted(name)} (in only one)" for name in sorted({*ours} ^ {*theirs})]
    for name in filter(theirs.__contains__, ours):
        paths = first.get(name), other.get(name)
        if same_content(*paths):
            continue
        try:
            a, b = map(read_json, paths)
        except FormatError:  # it is some other kind of file
            a = b = None
        if not isinstance(a, dict) or not isinstance(b, dict):
            found += [quoted(name)] if a is None or a != b else []
        elif name == CONFIG and first.entry:
            continue  # the maps know it, and `average` says how it differs
        elif keys := differing_keys(a, b):
            found.append(f"{quoted(name)} ({format_list(keys, 5)})")
    if not found:
        return
    a, b = token_numbers(first.read), token_numbers(other.read)
    if moved := [token for token in a if b.get(token, a[token]) != a[token]]:
        raise ShapeError(
            f"{printable(first.label)} and {printable(other.label)} have different vocabularies: "
            f"{format_list(moved, 3)} stand at other numbers, so a merge would "
            "mix the embeddings of "
            "different tokens. Merge models of one tokenizer, or name their weights files alone."
        )
    warn(
        f"Only the weights are merged, and all else follows {printable(first.label)}. "
        f"{printable(other.label)} differs in {', '.join(found)}."
    )
