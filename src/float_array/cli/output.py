"""What the commands share in how they report."""

import json
import math
import os
import sys
from typing import Any

from float_array._runtime.text import size_text
from float_array.arrays.weight_map import WeightMap
from float_array.storage.local import LOCAL
from float_array.storage.store import Store


def on_terminal() -> bool:
    """Whether a person is there to watch a progress bar."""
    return sys.stderr.isatty()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(weights: WeightMap) -> str:
    values = counted(sum(array.size for array in weights.values()), "value")
    return f"{counted(len(weights), 'tensor')}, {values}, {size_text(weights.nbytes)}"


def print_json(report: dict[str, Any]) -> None:
    """JSON has no infinity, so that is the string "Infinity", which most languages can parse."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False))


def _finite(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _finite(value) for key, value in node.items()}
    return json.dumps(node) if isinstance(node, float) and not math.isfinite(node) else node


def refuse_to_overwrite(*paths: str, store: Store = LOCAL) -> None:
    for path in paths:
        if os.path.lexists(path) or store.version(path) is not None:
            raise FileExistsError(f"{path} exists. Pass --force to overwrite it.")
