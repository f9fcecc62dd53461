"""Whether anything else can still reach an object or its memory, as reference counts tell."""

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

# Without the GIL a count is the sum of two fields, read in turn, and misses a reference that passes
# from one thread to another meanwhile. Everything counts as reachable there.
COUNTS_ARE_EXACT = HAS_GIL

# What getrefcount() says of an item or an attribute that nothing else refers to.
_holder = [object()]
ALONE = getrefcount(_holder[0])


def is_fresh(box: list[Any], known: int = 0) -> bool:
    """Whether the ndarray in `box` and its memory have no other holders, but `known` references."""
    if not COUNTS_ARE_EXACT:
        return False
    if box[0].base is None:
        return getrefcount(box[0]) <= ALONE + known and box[0].flags.owndata
    return id(box[0]) not in Reachability(box, lambda _: (), known).shared


def is_only_view(view: NDArray) -> bool:
    """Whether only this view leads to its memory, as after `arange(6).reshape(2, 3)`."""
    box = [view.base]
    if box[0] is None or isinstance(box[0], mmap | np.memmap):
        return False
    return id(box[0]) not in Reachability(box, lambda _: (), known=1, is_owner=True).shared


def is_immutable(owner: Any) -> bool:
    """Whether an ndarray or a memoryview lies in bytes, frozen memory or Ray's object store."""
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_sealed = type(owner) is bytes or type(owner).__module__ == "ray._raylet"
    return is_sealed or (isinstance(owner, Memory) and owner.frozen)


class Reachability:
    """Finds the objects in a tree that can also be reached from outside it.

    An array counts as `shared` if its memory is. The caller holds the tree in the list `box`, and
    by `known` more references. With `is_owner`, the root is the owner of some array's memory.
    """

    def __init__(
        self,
        box: list[Any],
        items_of: Callable[[Any], Iterable[Any]],
        known: int = 0,
        is_owner: bool = False,
    ) -> None:
        self._objects = {id(box[0]): box[0]}
        self._inside = Counter({id(box[0]): 1 + known})
        self._items: dict[int, list[int]] = {}
        self._owners: dict[int, int] = {}  # of the memory of each
        self.shared = self._walk(items_of, {id(box[0])} if is_owner else set())
        for key in self._objects:
            if not COUNTS_ARE_EXACT or getrefcount(self._objects[key]) > ALONE + self._inside[key]:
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
            # Only a memmap says that it is a file, which others may write to.
            in_file = isinstance(self._objects[owner], mmap)
            if owner in self.shared or (in_file and not isinstance(self._objects[key], np.memmap)):
                self.shared.add(key)
        self.types = {*map(type, self._objects.values())}
        self._objects.clear()

    def _walk(self, items_of: Callable[[Any], Iterable[Any]], owners: set[int]) -> set[int]:
        """Count the references within the tree. Returns the objects whose memory is not known."""
        todo, unknown = list(self._objects.values()), set()
        while todo:
            key = id(each := todo.pop())
            items = [*items_of(each)]
            if isinstance(each, np.memmap) and vars(each).get("_mmap") is not None:
                items.append(vars(each)["_mmap"])
            self._items[key] = [*map(id, items)]
            if (owner := _owner_of(each)) is not None:
                self._owners[key] = id(owner)
                owners.add(id(owner))
                items.append(owner)
            elif not _is_alone_with_its_memory(each, key in owners):
                unknown.add(key)
            for item in items:
                self._inside[id(item)] += 1
                if id(item) not in self._objects:
                    todo.append(self._objects.setdefault(id(item), item))
        return unknown


def _owner_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.base
    # Memoryviews of one buffer share an object that holds it, which only the collector shows.
    if type(value).__name__ in ("memoryview", "managedbuffer"):
        return next(iter(gc.get_referents(value)), None)
    return None


def _is_alone_with_its_memory(value: Any, is_owner: bool) -> bool:
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        return bool(value.flags.owndata)
    if torch is None or not isinstance(value, torch.Tensor):
        return not is_owner or type(value) in (bytearray, mmap)
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    storage, usual = value.untyped_storage(), torch.empty(0)
    count = torch._C._storage_Use_Count
    baseline = usual.untyped_storage()
    return bool(
        storage.resizable()  # unlike memory that is NumPy's, or has been shown to it
        and value._use_count() <= usual._use_count()
        and count(storage._cdata) <= count(baseline._cdata)
    )
