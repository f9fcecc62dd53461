"""Finds the arrays inside the containers of arguments and results, and takes snapshots of them."""

import array
import copy
import copyreg
import ctypes
import dataclasses
import gc
import sys
from collections import UserList, deque
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from itertools import compress
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.kernels.memory import Memory
from float_array.sources.foreign.from_tensor import is_from
from float_array.sources.foreign.reachability import Reachability, is_immutable, is_unshared
from float_array.sources.foreign.torch_tensors import tensor_identity
from float_array.weights.weight_map import WeightMap

PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
MAX_DEPTH = 100

_BUILT_IN = frozenset({list, tuple, dict, set, deque})
_MANY_ITEMS = 64  # in a longer container, a quick check for plain data saves time
_PLAIN_LEVELS = 8

_HEAP_TYPE = 1 << 9  # the flag of a class that is defined in Python

# The libraries whose arrays and tables have a `copy()` that takes a snapshot.
_COPYABLE = ("pandas", "xarray", "scipy", "cupy", "PIL")


def is_record(value: Any) -> bool:
    """Return whether a value is a container that stores its items in attributes, as a dataclass."""
    kind = type(value)
    if isinstance(value, dict | list | tuple | deque | WeightMap | MappingProxyType):
        return False
    if _is_copyable(value):
        return False
    # An object with a finalizer may own a resource, which dropping a copy would release.
    return not hasattr(kind, "__del__") and (
        isinstance(value, SimpleNamespace | Mapping | UserList)
        or dataclasses.is_dataclass(kind)
        or hasattr(kind, "__attrs_attrs__")
        or hasattr(kind, "__pydantic_fields__")
        or is_from(value, "argparse", "Namespace")
    )


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the (key or attribute name, item) pairs of a container that may hold arrays.

    Return None for any other value, and for a long container of only numbers and text. A custom
    mapping is searched by its attributes, because asking for its items might read a whole file, and
    assigning to a copy of it might change the original.
    """
    if type(value) in _BUILT_IN and len(value) > _MANY_ITEMS and _is_all_plain(value):
        return None
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, MappingProxyType):
        return value.items()
    if not is_record(value):
        return None
    found: dict[str, Any] = {}
    for name in ("__dict__", *copyreg._slotnames(type(value))):  # type: ignore[attr-defined]
        with suppress(AttributeError):  # bypass __getattr__, which may need the other attributes
            item = object.__getattribute__(value, name)
            found.update(item if name == "__dict__" else {name: item})
    return found.items()


def _is_all_plain(container: Any) -> bool:
    """Return whether a container holds only numbers, text and built-in containers of those."""
    level = [container]
    for _ in range(_PLAIN_LEVELS):
        if not (items := gc.get_referents(*level)):
            return True
        if not {*map(type, items)} <= PLAIN | _BUILT_IN:
            return False
        level = [*compress(items, map(_BUILT_IN.__contains__, map(type, items)))]
        level = [*dict(zip(map(id, level), level, strict=True)).values()]
    return False


def _plain_copy(value: Any, copies: dict[Hashable, Any], depth: int = 0) -> Any:
    """Copy nested lists, dicts, sets and deques, but not the other objects inside them."""
    if type(value) not in _BUILT_IN or type(value) is tuple or depth >= MAX_DEPTH:
        return value
    if (key := ("plain", id(value))) not in copies:
        copies[key] = value, (new := value.copy())
        for at, item in [*(new.items() if type(new) is dict else enumerate(new))]:
            if type(item) in _BUILT_IN and type(new) is not set:
                new[at] = _plain_copy(item, copies, depth + 1)
    return copies[key][1]


def with_items(container: Any, items: list[tuple[Any, Any]]) -> Any:
    """Return a shallow copy of a container, in which the given (key, item) pairs are replaced."""
    if isinstance(container, MappingProxyType):
        return MappingProxyType({**container, **dict(items)})
    if is_record(container):  # avoid copy.copy(), whose hooks may need the replaced items
        built_in: Any = next(x for x in type(container).__mro__ if not x.__flags__ & _HEAP_TYPE)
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


def snapshot_of(value: Any, copies: dict[Hashable, Any], detach: bool = False) -> Any:
    """Return a copy of an array or buffer that can change, or else the value itself.

    The copy has the same type. `copies` records the copies made so far, so tied weights stay tied.
    Gradients flow through the copy of a torch tensor to the original, unless `detach` is true.
    """
    is_tensor = is_from(value, "torch", "Tensor")
    is_plain = is_tensor and _is_plain_tensor(value) and value.numel() and not value.requires_grad
    key = tensor_identity(value) if is_plain else id(value)
    if key not in copies:
        copies[key] = value, _cloned(value, detach) if is_tensor else _copied(value, copies)
    return copies[key][1]


def _is_plain_tensor(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_dense and not (
        tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def _cloned(tensor: Any, detach: bool) -> Any:
    torch = sys.modules["torch"]
    with torch.set_grad_enabled(tensor.requires_grad and not detach):
        clone = tensor.clone()
        clone = clone if type(clone) is type(tensor) else clone.as_subclass(type(tensor))
    if tensor.requires_grad and detach:
        clone.requires_grad_()
    if tensor.is_leaf and tensor.grad is not None:
        clone.grad = tensor.grad.detach().clone()
    return clone


def _is_copyable(value: Any) -> bool:
    """Return whether a value is an array, table or image whose `copy()` takes a snapshot."""
    kind = type(value)
    if str(kind.__module__).partition(".")[0] not in _COPYABLE or not hasattr(kind, "copy"):
        return False
    return any(hasattr(kind, name) for name in ("shape", "sizes", "__array_interface__"))


def _copied(value: Any, copies: dict[Hashable, Any]) -> Any:
    if isinstance(value, BaseFloatArray):
        return value if value.frozen else value.copy()
    if isinstance(value, WeightMap):
        return value.snapshot()
    if isinstance(value, np.ndarray | memoryview) and is_immutable(value):
        return value
    if isinstance(value, np.ndarray | np.void):
        new: Any = np.array(value) if isinstance(value, np.memmap) else value.copy(order="K")
        if new.dtype == object:  # such as an array of rows of different lengths
            for at, item in np.ndenumerate(new):
                new[at] = item if type(item) in PLAIN else snapshot_of(item, copies)
        return new
    if isinstance(value, memoryview):
        view = np.array(value).data
        return view.toreadonly() if value.readonly else view
    if isinstance(value, bytearray | array.array):
        return copy.copy(value)
    if isinstance(value, ctypes.Array):
        return type(value).from_buffer_copy(value)
    if (cffi := sys.modules.get("_cffi_backend")) and isinstance(value, cffi.FFI.CData):
        return _copied_cdata(cffi, value)
    if _is_copyable(value):
        return value.copy(deep=True) if is_from(value, "xarray", "Dataset") else value.copy()
    return value


def _copied_cdata(cffi: Any, value: Any) -> Any:
    """Copy a cffi array. Return any other cffi value unchanged, since a pointer has no length."""
    if (kind := cffi.typeof(value)).kind != "array":
        return value
    new = cffi.newp(kind, len(value) if kind.length is None else None)
    cffi.memmove(new, value, cffi.sizeof(value))
    return new


def with_private_arrays(box: list[Any], ndarrays: bool = True) -> Any:
    """Return `box[0]`, with a snapshot in place of each array in it that other code can reach.

    Reachability is found by counting references, so the list `box` must hold the caller's only
    reference to the value. With `ndarrays=False`, NumPy arrays are never copied.
    """
    kind = type(box[0])
    if kind in PLAIN or (kind is np.ndarray and (not ndarrays or is_unshared(box))):
        return box[0]
    if kind in _BUILT_IN and _is_all_plain(box[0]):
        return box[0]
    return _Copier(Reachability(box, _counted_items), ndarrays).visit(box[0])[0]


def _counted_items(value: Any) -> list[Any]:
    """Return the items that a container holds a reference to. A mapping proxy holds none itself."""
    items = None if isinstance(value, MappingProxyType | Memory) else items_of(value)
    return [item for _, item in items or () if type(item) not in PLAIN]


class _Copier:
    """Copies the arrays and containers in a function's result that other code can still change."""

    def __init__(self, found: Reachability, ndarrays: bool) -> None:
        self._shared, self._ndarrays = found.shared, ndarrays
        # A torch module is not copied, so parameters beside it must remain the same objects.
        module = getattr(sys.modules.get("torch.nn"), "Module", ())
        self._has_module = any(issubclass(kind, module) for kind in found.types)
        self._copies: dict[Hashable, Any] = {}
        self._visited: dict[tuple[int, bool], tuple[Any, bool]] = {}

    def visit(self, value: Any, is_shared: bool = False, depth: int = 0) -> tuple[Any, bool]:
        """Return the value or a copy of it, and whether the value contains an array."""
        is_shared = is_shared or id(value) in self._shared or isinstance(value, MappingProxyType)
        if (items := items_of(value)) is None:
            return self._leaf(value, is_shared)
        if (key := (id(value), is_shared)) in self._visited or depth >= MAX_DEPTH:
            return self._visited.get(key, (value, False))
        self._visited[key] = value, False  # ends the recursion if it contains itself
        items = [(at, x) for at, x in items if type(x) not in PLAIN]
        found = [(at, x, *self.visit(x, is_shared, depth + 1)) for at, x in items]
        changed = [(at, new) for at, old, new, _ in found if new is not old]
        has_arrays = any(has_one for *_, has_one in found)
        if is_shared and has_arrays:  # the owner may also overwrite the plain items later
            changed += [(at, _plain_copy(x, self._copies)) for at, x, _, has in found if not has]
        is_copied = changed or (is_shared and has_arrays)
        self._visited[key] = with_items(value, changed) if is_copied else value, has_arrays
        return self._visited[key]

    def _leaf(self, value: Any, is_shared: bool) -> tuple[Any, bool]:
        is_float_array = isinstance(value, BaseFloatArray | WeightMap)  # these may be borrowed
        if isinstance(value, np.ndarray) and (not self._ndarrays or _is_read_only_file(value)):
            return value, True
        if self._has_module and is_from(value, "torch.nn", "Parameter"):
            return value, False
        # A table or an image may wrap a reused buffer, and there is no way to find out.
        may_change = is_shared or is_float_array or _is_copyable(value)
        new = snapshot_of(value, self._copies) if may_change else value
        return new, is_float_array or new is not value or isinstance(value, np.ndarray)


def _is_read_only_file(values: Any) -> bool:
    return isinstance(values, np.memmap) and values.mode == "r"
