"""A model's config and vocabulary, kept true to its weights."""

import json
import re
from typing import Any

from float_array._runtime.caller import warn
from float_array._runtime.text import listed, printable, quoted
from float_array.arrays.origin import TEXT_PARTS, with_corrections
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.folders import CONFIG, json_bytes, read_json
from float_array.checkpoints.side_files import Folder, same_content
from float_array.errors import FormatError, ShapeError
from float_array.kernels.dtypes import DType, as_dtype
from float_array.storage.store import Location

_KEYS = ("dtype", "torch_dtype")  # transformers renamed it, and reads both

# What a model can be built in. With float8 weights, the config's dtype is the one to compute in.
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")

# Entries that say how a model was saved, not what it is.
_INCIDENTAL = {*_KEYS, "_name_or_path", "transformers_version", "_diffusers_version", "__version__"}


def retyped(place: Location, dtype: DType) -> Location | bytes:
    """A config that names `dtype`, or its place if it needs no change.

    transformers casts what it loads to the config's dtype, which would undo a conversion.
    """
    if dtype.name not in _MODEL_DTYPES:
        return place
    changed = False

    def retype(section: Any) -> None:
        nonlocal changed
        for key, value in section.items() if isinstance(section, dict) else ():
            if key in _KEYS and value in _MODEL_DTYPES and value != dtype.name:
                section[key], changed = dtype.name, True
            elif key != "quantization_config":  # a model of several parts has a config for each
                retype(value)

    try:
        config = json.loads(place.read())
        retype(config)
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"{place.path} is not valid JSON ({error}), so its dtype cannot be changed. "
            "Mend it, or convert the weights file alone."
        ) from None
    return json_bytes(config) if changed else place


def setting(weights: WeightMap, key: str) -> Any:
    """An entry of the config that a map knows: of its language model, if it has several parts."""
    config = weights._origin.read_config()
    sections = [*map(config.get, TEXT_PARTS), config] if isinstance(config, dict) else []
    return next((part[key] for part in sections if isinstance(part, dict) and key in part), None)


def model_dtype(weights: WeightMap) -> DType:
    """What the config says that the model computes in; or else bfloat16."""
    named = [name for key in _KEYS if (name := setting(weights, key)) in _MODEL_DTYPES]
    return as_dtype(named[0] if named else "bfloat16")


def corrected(weights: WeightMap, entries: dict[str, Any]) -> WeightMap:
    """`weights`, whose config, and any that is saved with it, now has `entries`. None removes."""
    origin, corrections = weights._origin, tuple(entries.items())
    weights._origin = origin._replace(
        config=with_corrections(origin.config, corrections),
        corrections=origin.corrections + corrections,
    )
    return weights


def differing_keys(a: Any, b: Any) -> list[str]:
    """The entries in which two configs describe different models."""
    if not isinstance(a, dict) or not isinstance(b, dict):
        return []
    keys = [key for key in a | b if key not in _INCIDENTAL]
    return [key for key in keys if _setting(key, a) != _setting(key, b)]


def _setting(key: str, config: dict[str, Any]) -> Any:
    value = config.get(key)
    # PEFT writes this set in any order.
    return sorted(map(str, value)) if key == "target_modules" and isinstance(value, list) else value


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
            found.append(f"{quoted(name)} ({listed(keys, 5)})")
    if not found:
        return
    a, b = _vocabulary(first), _vocabulary(other)
    if moved := [token for token in a if b.get(token, a[token]) != a[token]]:
        raise ShapeError(
            f"{printable(first.label)} and {printable(other.label)} have different vocabularies: "
            f"{listed(moved, 3)} stand at other numbers, so a merge would mix the embeddings of "
            "different tokens. Merge models of one tokenizer, or name their weights files alone."
        )
    warn(
        f"Only the weights are merged, and all else follows {printable(first.label)}. "
        f"{printable(other.label)} differs in {', '.join(found)}."
    )


def _vocabulary(folder: Folder) -> dict[str, Any]:
    """The number of each token, as far as a format that is text shows it."""
    tokens = folder.json("tokenizer.json")
    for key in ("model", "vocab"):
        tokens = tokens.get(key) if isinstance(tokens, dict) else None
    tokens = tokens or folder.json("vocab.json")
    if not tokens and "vocab.txt" in folder.files:
        tokens = re.split(
            r"\r\n?|\n", folder.get("vocab.txt").read().decode("utf-8-sig", "replace")
        )
    if isinstance(tokens, list):  # of tokens, or of tokens and their scores
        return {str(x[0] if isinstance(x, list) else x): i for i, x in enumerate(tokens) if x}
    return tokens if isinstance(tokens, dict) else {}
