"""What the commands share in how they report."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from float_array._runtime.messages import format_list, format_size, printable, quoted
from float_array.storage.local_store import LOCAL
from float_array.storage.store import Store
from float_array.weights.name_patterns import folded
from float_array.weights.weight_map import WeightMap, plain_values


def on_terminal() -> bool:
    """Whether a person is there to watch a progress bar."""
    return sys.stderr.isatty()


def folds(options: Namespace) -> bool:
    """Whether repeated layers share a row: for a person, but not for a program in a pipe."""
    return sys.stdout.isatty() if options.fold is None else bool(options.fold)


def named(names: Sequence[str], fold: bool) -> str:
    """All of them."""
    return format_list(folded(dict.fromkeys(names)) if fold else names, len(names))


def shortened(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"...{text[3 - most :]}"


def selected(maps: list[WeightMap], globs: list[str]) -> list[WeightMap]:
    """What `--select` leaves of each. Every glob must match something in one of them."""
    for glob in globs:
        found = (weights.select(glob) for weights in maps)
        if not any(x or plain_values(x) for x in found):
            names = {name: None for weights in maps for name in weights}
            raise ValueError(f"--select {quoted(glob)} matches none of {format_list(names, 3)}.")
    return [weights.select(*globs) for weights in maps] if globs else maps


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(weights: WeightMap) -> str:
    values = counted(sum(array.size for array in weights.values()), "value")
    return f"{counted(len(weights), 'tensor')}, {values}, {format_size(weights.nbytes)}"


def print_json(report: dict[str, Any]) -> None:
    """JSON has no infinity, so that is the string "Infinity", which most languages can parse."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False))


def _finite(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _finite(value) for key, value in node.items()}
    return json.dumps(node) if isinstance(node, float) and not math.isfinite(node) else node


def refuse_to_overwrite(*paths: str, store: Store = LOCAL) -> None:
    folders = {x: store.cached_listing(os.path.join(x, "")) for x in {*map(os.path.dirname, paths)}}
    for path in paths:
        if os.path.lexists(path) or folders[os.path.dirname(path)].version(path) is not None:
            raise FileExistsError(f"{path} exists. Pass --force to overwrite it.")
