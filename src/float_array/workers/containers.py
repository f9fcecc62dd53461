"""The containers in which arguments and results are searched for arrays, and copies of buffers."""

import array
import copy
import copyreg
import ctypes
import dataclasses
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.weight_map import WeightMap
from float_array.kernels.memory import Memory
from float_array.sources.foreign.exporters import is_from
from float_array.sources.foreign.reachability import Reachability, is_fresh, is_immutable
from float_array.sources.foreign.torch_tensors import place_of

PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
MAX_DEPTH = 100

_HEAP_TYPE = 1 << 9  # the flag of a class that is defined in Python

# The libraries whose arrays and tables have a `copy()` that takes a snapshot.
_COPYABLE = ("pandas", "xarray", "scipy", "cupy", "PIL")


def is_record(value: Any) -> bool:
    """Whether it is a container that keeps its content in attributes."""
    kind = type(value)
    if isinstance(value, dict | list | tuple | deque | WeightMap | MappingProxyType):
        return False
    # One with a finalizer may own a resource, which the end of a copy would release.
    return not hasattr(kind, "__del__") and (
        isinstance(value, SimpleNamespace | Mapping)
        or dataclasses.is_dataclass(kind)
        or hasattr(kind, "__attrs_attrs__")
        or hasattr(kind, "__pydantic_fields__")
        or is_from(value, "argparse", "Namespace")
    )


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a container holds, by key or by attribute. None for anything else.

    Another kind of mapping is searched by its attributes, since asking it for its items might read
    a whole file, and assigning to a copy of it might change the original.
    """
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, MappingProxyType):
        return value.items()
    if not is_record(value):
        return None
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    in_slots = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return (getattr(value, "__dict__", {}) | in_slots).items()


def replaced(container: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container of the same type, with other items at some keys."""
    if isinstance(container, MappingProxyType):
        return MappingProxyType({**container, **dict(items)})
    if is_record(container):  # not by copy.copy(), whose hooks may need the items that are replaced
        built_in: Any = next(
            kind for kind in type(container).__mro__ if not kind.__flags__ & _HEAP_TYPE
        )
        new = built_in.__new__(type(container))
        for name, item in [*(items_of(container) or ()), *items]:
            object.__setattr__(new, name, item)  # a dataclass may be frozen
        return new
    new = list(container) if isinstance(container, tuple) else copy.copy(container)
    for key, item in items:
        new[key] = item
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(new)
    return new


def snapshot_of(value: Any, copies: dict[Hashable, Any]) -> Any:
    """A copy of the same type, if it is an array or a buffer that can change. Ties stay tied."""
    is_tensor = is_from(value, "torch", "Tensor")
    is_plain = is_tensor and _is_plain_tensor(value) and value.numel() and not value.requires_grad
    key = place_of(value) if is_plain else id(value)
    if key not in copies:
        copies[key] = value, _cloned(value) if is_tensor else _copied(value)
    return copies[key][1]


def _is_plain_tensor(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_dense and not (
        tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def _cloned(tensor: Any) -> Any:
    """A gradient flows through the copy to the original."""
    with sys.modules["torch"].set_grad_enabled(tensor.requires_grad):
        clone = tensor.clone()
        return clone if type(clone) is type(tensor) else clone.as_subclass(type(tensor))


def _copied(value: Any) -> Any:
    if isinstance(value, BaseFloatArray):
        return value if value.frozen else value.copy()
    if isinstance(value, WeightMap):
        return value.snapshot()
    if isinstance(value, np.ndarray | memoryview) and is_immutable(value):
        return value
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if isinstance(value, memoryview):
        view = np.array(value).data
        return view.toreadonly() if value.readonly else view
    if isinstance(value, bytearray | array.array):
        return copy.copy(value)
    if isinstance(value, ctypes.Array):
        return type(value).from_buffer_copy(value)
    is_sized = hasattr(type(value), "shape") or hasattr(type(value), "__array_interface__")
    if (
        is_sized
        and str(type(value).__module__).partition(".")[0] in _COPYABLE
        and hasattr(value, "copy")
    ):
        return value.copy()
    return value


def unshared(box: list[Any], ndarrays: bool = True) -> Any:
    """The value in `box`, with a snapshot of each array in it that something else can reach.

    The caller holds it in `box` alone. Without `ndarrays`, those are left as they are.
    """
    kind = type(box[0])
    if kind in PLAIN or (kind is np.ndarray and (not ndarrays or is_fresh(box))):
        return box[0]
    shared = Reachability(box, _counted_items).shared
    return _Unsharing(shared, ndarrays).of(box[0])


def _counted_items(value: Any) -> list[Any]:
    """The items that it holds one reference to. Those of a proxy belong to another mapping."""
    items = None if isinstance(value, MappingProxyType | Memory) else items_of(value)
    return [item for _, item in items or () if type(item) not in PLAIN]


class _Unsharing:
    def __init__(self, shared: set[int], ndarrays: bool) -> None:
        self._shared, self._ndarrays = shared, ndarrays
        self._copies: dict[Hashable, Any] = {}
        self._inside: set[int] = set()

    def of(self, value: Any, is_shared: bool = False) -> Any:
        is_shared = is_shared or id(value) in self._shared or isinstance(value, MappingProxyType)
        if (items := items_of(value)) is None:
            if isinstance(value, np.ndarray) and (not self._ndarrays or _is_read_only_file(value)):
                return value
            is_ours = isinstance(value, BaseFloatArray | WeightMap)  # which may borrow
            return snapshot_of(value, self._copies) if is_shared or is_ours else value
        if id(value) in self._inside or len(self._inside) >= MAX_DEPTH:
            return value
        self._inside.add(id(value))
        pairs = ((k, x, self.of(x, is_shared)) for k, x in [*items] if type(x) not in PLAIN)
        found = [(key, new) for key, old, new in pairs if new is not old]
        self._inside.remove(id(value))
        return replaced(value, found) if found else value


def _is_read_only_file(values: Any) -> bool:
    return isinstance(values, np.memmap) and values.mode == "r"
