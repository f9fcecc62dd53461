"""Lets the pickles of releases 0.1 and 0.2 load, although the modules that they name have moved.

Newer pickles of arrays, weight maps and other values name only public paths (see `stable_path`).
"""

import importlib
import sys
from functools import partial
from types import ModuleType

from float_array.arrays import base
from float_array.sources.foreign import protocol

_REMOVED_MODULES = """
    _runtime.turns
    arrays.buffers arrays.layout arrays.lazy arrays.pickling arrays.promise arrays.spec
    arrays.weight_map
    channel.channel channel.following channel.place channel.shelf
    checkpoints.average checkpoints.cast checkpoints.compare checkpoints.difference
    checkpoints.digest checkpoints.packed checkpoints.rounding
    chunks chunks.array chunks.layout
    kernels.differences kernels.rounding kernels.spec
    models.average models.dequantize ops.gradients
    training.run training.solvers training.stages
    workers.dask_arrays workers.sharing workers.trace
"""
_PUBLIC_MODULES = ("", ".errors", ".ops", ".training", ".typing")
_RENAMED = {
    "restore": "_restore_array",
    "PackedArray": "_restore_packed_array",
    "PlaceShelf": "_restore_store_backend",
    "_arrive": "_restore_channel",
}
# The private classes inside a pickled Network or Schedule: their modules and names today.
_MOVED = {
    "Graph": (".training.schedule", "_Graph"),
    "LayerStage": (".training.network", "_LayerStage"),
    "LossStage": (".training.network", "_LossStage"),
    "Parameter": (".training.optimizers", "Parameter"),
    "Turns": ("._runtime.serial_queue", "SerialQueue"),
    "_Lines": ("._runtime.serial_queue", "_QueueState"),
}


def _find(old_module: str, name: str) -> object:
    """Return the object that an old pickle calls `name`, from the module that has it today."""
    public = [(module, _RENAMED.get(name, name)) for module in _PUBLIC_MODULES]
    candidates = [_MOVED[name]] if name in _MOVED else public
    for module, new_name in () if name.startswith("__") else candidates:
        if found := getattr(importlib.import_module(f"float_array{module}"), new_name, None):
            return found
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


for _name in (f"float_array.{name}" for name in _REMOVED_MODULES.split()):
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name])["__getattr__"] = partial(_find, _name)
vars(base)["restore"] = base._restore_array
vars(protocol)["FloatArray"] = protocol.SupportsData
