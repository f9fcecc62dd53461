"""Helpers that the commands share, for selecting tensors and printing reports."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from float_array._runtime.messages import format_list, format_size, quoted
from float_array.storage.local_store import LOCAL
from float_array.storage.store import Store, join_path
from float_array.system import long_path
from float_array.weights.name_patterns import group_layers
from float_array.weights.weight_map import WeightMap, plain_values


def on_terminal() -> bool:
    """Return whether stderr is a terminal, on which a progress bar can be shown."""
    return sys.stderr.isatty()


def should_fold(options: Namespace) -> bool:
    """Return whether a report should group repeated layers into one row, as `--fold` asks.

    Without `--fold` or `--no-fold`, they are grouped only if stdout is a terminal.
    """
    return sys.stdout.isatty() if options.fold is None else bool(options.fold)


def format_names(names: Sequence[str], fold: bool) -> str:
    """Join tensor names into one line of text. With `fold`, repeated layers share one entry."""
    return format_list(group_layers(dict.fromkeys(names)) if fold else names, len(names))


def selected(maps: list[WeightMap], globs: list[str]) -> list[WeightMap]:
    """Apply the `--select` globs to each weight map. Each glob must match in at least one map."""
    for glob in globs:
        found = (weights.select(glob) for weights in maps)
        if not any(x or plain_values(x) for x in found):
            names = {name: None for weights in maps for name in weights}
            raise ValueError(f"--select {quoted(glob)} matches none of {format_list(names, 3)}.")
    return [weights.select(*globs) for weights in maps] if globs else maps


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 tensor" or "1,024 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(weights: WeightMap, nbytes: int | None = None) -> str:
    """Format the number of tensors, the number of values and the size of a weight map.

    `nbytes` is the size to show, if that is not the size of the arrays.
    """
    size = format_size(weights.nbytes if nbytes is None else nbytes)
    values = counted(sum(array.size for array in weights.values()), "value")
    return f"{counted(len(weights), 'tensor')}, {values}, {size}"


def print_json(report: dict[str, Any]) -> None:
    """Print a report as strict JSON, in which an infinite number is the string "Infinity"."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False))


def _finite(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _finite(value) for key, value in node.items()}
    return json.dumps(node) if isinstance(node, float) and not math.isfinite(node) else node


def refuse_to_overwrite(*paths: str, store: Store = LOCAL) -> None:
    """Raise FileExistsError if any of `paths` exists."""
    folders = {x: store.cached_listing(join_path(x, "")) for x in {*map(os.path.dirname, paths)}}
    for path in paths:
        listing = folders[os.path.dirname(path)]
        if os.path.lexists(long_path(path)) or listing.version(path) is not None:
            raise FileExistsError(f"{path} exists. Pass --force to overwrite it.")
