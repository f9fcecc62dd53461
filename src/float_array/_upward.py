"""The few calls that point up the layers. Each layer is imported when it is first needed."""

import importlib
from functools import cache
from typing import Any


@cache
def ops() -> Any:
    """What operators, ufuncs and the gradients of views call."""
    return importlib.import_module("float_array.ops.hooks")


@cache
def frameworks() -> Any:
    """What takes in foreign arrays that are read piece by piece, as those on a GPU are."""
    return importlib.import_module("float_array.frameworks.hooks")
