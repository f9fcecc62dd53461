"""Lets the pickles of releases 0.1 and 0.2 load, although the modules that they name have moved.

Newer pickles name only public paths (see `stable_path`), so these tables do not grow.
"""

import importlib
import sys
from functools import partial
from types import ModuleType

from float_array.arrays import base

_REMOVED_MODULES = """
    arrays.layout arrays.lazy arrays.pickling arrays.spec arrays.weight_map
    channel.channel channel.place channel.shelf
    checkpoints.average checkpoints.cast checkpoints.compare checkpoints.difference
    checkpoints.digest checkpoints.packed checkpoints.rounding
    chunks chunks.array chunks.layout
    kernels.differences kernels.rounding kernels.spec
    models.average models.dequantize ops.gradients training.solvers workers.sharing
"""
_PUBLIC_MODULES = ("float_array", "float_array.errors", "float_array.ops", "float_array.training")
_RENAMED = {
    "restore": "_restore_array",
    "PackedArray": "_restore_packed_array",
    "PlaceShelf": "_restore_store_backend",
    "_arrive": "_restore_channel",
}


def _find(old_module: str, name: str) -> object:
    """Return the object that a pickle calls `name`, from the public module that has it."""
    for module in () if name.startswith("__") else map(importlib.import_module, _PUBLIC_MODULES):
        if found := getattr(module, _RENAMED.get(name, name), None):
            return found
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


for _name in (f"float_array.{name}" for name in _REMOVED_MODULES.split()):
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name])["__getattr__"] = partial(_find, _name)
vars(base)["restore"] = base._restore_array
