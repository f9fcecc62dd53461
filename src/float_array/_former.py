"""The modules that stored pickles name, and where their classes live now."""

import importlib
import sys
from types import ModuleType

MOVED = {
    "arrays.pickling": {"restore": "arrays.base"},
    "arrays.spec": {"Spec": "kernels.spec"},
    "chunks": {},
    "chunks.array": {"StorageLevel": "arrays.chunked"},
    "chunks.layout": {"ChunkLayout": "arrays.layout"},
    "checkpoints.compare": {"Comparison": "models.compare"},
    "checkpoints.difference": {"Difference": "kernels.differences"},
    "checkpoints.rounding": {"RangeError": "kernels.rounding"},
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        home = MOVED[self.__name__.removeprefix("float_array.")].get(name)
        if home is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"float_array.{home}"), name)


sys.modules.update({f"float_array.{old}": _FormerModule(f"float_array.{old}") for old in MOVED})
