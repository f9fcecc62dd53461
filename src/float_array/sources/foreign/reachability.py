"""Uses reference counts to find out whether other code can still reach an object or its memory.

Memory that no other code can reach can never change, so it can be used without a defensive copy.
"""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from mmap import mmap
from sys import getrefcount
from typing import Any

import numpy as np

from float_array._runtime.process_hooks import HAS_GIL
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import Memory

# Without the GIL, a reference count is the sum of two fields that are read one after the other, so
# it can miss a reference that moves between threads. There, every object counts as reachable.
COUNTS_ARE_EXACT = HAS_GIL

# What getrefcount() returns for a list item or an attribute that nothing else refers to.
_probe = [object()]
UNSHARED_REFCOUNT = getrefcount(_probe[0])


def is_unshared(holder: list[Any], known: int = 0) -> bool:
    """Return whether no other code refers to the ndarray `holder[0]` or to its memory.

    The ndarray is passed in a one-item list so that the call adds no reference to it. `known` is
    the number of references that the caller has besides that list, which are not counted.
    """
    if not COUNTS_ARE_EXACT:
        return False
    if holder[0].base is None:
        return getrefcount(holder[0]) <= UNSHARED_REFCOUNT + known and holder[0].flags.owndata
    return id(holder[0]) not in Reachability(holder, lambda _: (), known).shared


def is_only_view(view: NDArray) -> bool:
    """Return whether no other code refers to the array or buffer that `view` is a view of.

    That is so for `arange(6).reshape(2, 3)`. The result is False if `view` is not a view, or if it
    is a view of a memory-mapped file.
    """
    holder = [view.base]
    if holder[0] is None or isinstance(holder[0], mmap | np.memmap):
        return False
    return id(holder[0]) not in Reachability(holder, lambda _: (), known=1, is_owner=True).shared


def is_immutable(owner: Any) -> bool:
    """Return whether an ndarray or memoryview is backed by memory that can never change.

    That is true of `bytes`, of this library's frozen memory, and of Ray's object store.
    """
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_readonly = type(owner) is bytes or type(owner).__module__ == "ray._raylet"
    return is_readonly or (isinstance(owner, Memory) and owner.frozen)


class Reachability:
    """Finds which arrays in a value, such as a dict of tensors, other code could still modify.

    The others need no defensive copy. An object counts as shared if its reference count is higher
    than the references from inside the value explain, or if its container or its memory is shared.

    The value is passed as the one-item list `holder`, so that the call adds no reference to it.
    `known` is the number of references that the caller has besides that list. `items_of(x)` returns
    the objects that a container `x` holds. Set `is_owner` if the value is the `base` of an ndarray.

    Attributes:
        shared: The ids of the objects that can be reached from outside, or whose memory can.
        types: The types of all the objects in the tree.
    """

    def __init__(
        self,
        holder: list[Any],
        items_of: Callable[[Any], Iterable[Any]],
        known: int = 0,
        is_owner: bool = False,
    ) -> None:
        self._objects = {id(holder[0]): holder[0]}
        self._internal_refs = Counter({id(holder[0]): 1 + known})
        self._items: dict[int, list[int]] = {}
        self._owners: dict[int, int] = {}  # maps an object's id to the id of its memory's owner
        self.shared = self._walk(items_of, {id(holder[0])} if is_owner else set())
        for key in self._objects:
            expected = UNSHARED_REFCOUNT + self._internal_refs[key]
            if not COUNTS_ARE_EXACT or getrefcount(self._objects[key]) > expected:
                self.shared.add(key)
        todo = list(self.shared)
        while todo:  # what a shared object holds is shared too
            key = todo.pop()
            inner = {*self._items[key], self._owners.get(key, key)} - self.shared
            self.shared |= inner
            todo += inner
        for key in self._owners:
            owner = key
            while owner in self._owners:
                owner = self._owners[owner]
            # Other processes may write to a mapped file. A memmap tells its user so, but a plain
            # ndarray does not.
            in_file = isinstance(self._objects[owner], mmap)
            if owner in self.shared or (in_file and not isinstance(self._objects[key], np.memmap)):
                self.shared.add(key)
        self.types = {*map(type, self._objects.values())}
        self._objects.clear()

    def _walk(self, items_of: Callable[[Any], Iterable[Any]], owners: set[int]) -> set[int]:
        """Visit every object in the examined value, and count the references among them.

        Returns the ids of the objects that may share memory in a way that Python's reference counts
        do not show. `owners` collects the ids of the objects whose memory another object views.
        """
        todo, unknown = list(self._objects.values()), set()
        while todo:
            key = id(value := todo.pop())
            items = [*items_of(value)]
            if isinstance(value, np.memmap) and vars(value).get("_mmap") is not None:
                items.append(vars(value)["_mmap"])
            self._items[key] = [*map(id, items)]
            if (owner := _owner_of(value)) is not None:
                self._owners[key] = id(owner)
                owners.add(id(owner))
                items.append(owner)
            elif not _has_unshared_memory(value, key in owners):
                unknown.add(key)
            for item in items:
                self._internal_refs[id(item)] += 1
                if id(item) not in self._objects:
                    todo.append(self._objects.setdefault(id(item), item))
        return unknown


def _owner_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.base
    # Memoryviews of one buffer share a hidden object, which only the garbage collector can list.
    if type(value).__name__ in ("memoryview", "managedbuffer"):
        return next(iter(gc.get_referents(value)), None)
    return None


def _has_unshared_memory(value: Any, is_owner: bool) -> bool:
    """Return whether no other object is known to use the memory of `value`, which is not a view.

    `is_owner` says that the caller reached `value` as the base of an ndarray or of a memoryview. In
    that case, an object of an unknown type counts as shared.
    """
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        return bool(value.flags.owndata)
    if torch is None or not isinstance(value, torch.Tensor):
        return not is_owner or type(value) in (bytearray, mmap)
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    storage, reference = value.untyped_storage(), torch.empty(0)
    count = torch._C._storage_Use_Count
    baseline = reference.untyped_storage()
    return bool(
        storage.resizable()  # false for memory that came from NumPy or was exported to it
        and value._use_count() <= reference._use_count()
        and count(storage._cdata) <= count(baseline._cdata)
    )
