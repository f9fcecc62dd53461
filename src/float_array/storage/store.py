"""Places that keep files by name. A path is whole, as its user wrote it, with `/` in it."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from float_array._runtime.messages import printable
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.writable import FileWriter, ProgressCallback

T = TypeVar("T")

# The bytes of an index, if some of its parts go under other names.
Listing = Callable[[Mapping[str, str]], FileWriter]


class Store:
    """A kind defines `open`, `version` and `names`; and `draft` and `remove`, to be saved to."""

    can_list = True  # if not, `names` knows nothing, and files must be asked for one by one
    holds_runs = False  # whether a folder of it can be the numbered versions of a channel

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        """The version of now. Raises FileNotFoundError."""
        raise NotImplementedError

    def version(self, path: str) -> Hashable:
        """What changes whenever the file is replaced. None if there is none."""
        raise NotImplementedError

    def names(self, folder: str) -> list[str] | None:
        """Its files, and its folders with a `/` at their end. None if it is no folder."""
        raise NotImplementedError

    def transaction(self, folder: str, like: Iterable[str] = ()) -> "Transaction":
        """Does nothing until it is entered. Its files stand in for those at the paths `like`."""
        raise FormatError(f"{printable(folder)} can only be read. Save to another place.")

    def remove(self, *paths: str) -> None:
        """Those that are there, in order, and durably."""
        raise NotImplementedError

    def remove_unique(self, *paths: str) -> None:
        """The same for names that no later writer uses, so that a late removal is harmless."""
        self.remove(*paths)

    def locked(self, folder: str) -> AbstractContextManager[object]:
        """Keeps other savers from changing its names. With no locks, they must take turns."""
        return nullcontext()

    def seems_folder(self, path: str) -> bool:
        """What to take it for first. This asks no server."""
        return "." not in os.path.basename(path)

    def guess(self, paths: Iterable[str]) -> str | None:
        """The first that is there, from a store that can tell that when it cannot list."""
        return None

    def using(self, options: Mapping[str, Any], download: bool | None) -> "Store":
        """This one, with a user's `storage_options` and `download`, if it has a use for them."""
        return self

    def cached_listing(self, path: str, soon: str = "") -> "Store":
        """One to look round `path` with, which may answer from what it has seen already.

        The files in it whose names match the pattern `soon` are about to be opened.
        """
        return self

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """`fn` of each item, where `fn` asks this store. One that is far has many at work."""
        return [fn(item) for item in items]

    def discard_damaged(self) -> bool:
        """Drop the cached downloads that it has opened and that are damaged. True if any were."""
        return False

    def absolute(self, path: str) -> str:
        """A path that goes on meaning what this one means now."""
        return path

    def real(self, path: str) -> str:
        """The one spelling of all paths that lead there."""
        return path.rstrip("/")

    def target(self, path: str) -> str:
        """The file that a save to `path` replaces. Raises FormatError if none may."""
        return path


class StoreWrapper(Store):
    """Reads through another store. A kind changes how files are opened."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return self.inner.can_list

    @property
    def holds_runs(self) -> bool:  # type: ignore[override]
        return self.inner.holds_runs

    def version(self, path: str) -> Hashable:
        return self.inner.version(path)

    def names(self, folder: str) -> list[str] | None:
        return self.inner.names(folder)

    def seems_folder(self, path: str) -> bool:
        return self.inner.seems_folder(path)

    def guess(self, paths: Iterable[str]) -> str | None:
        return self.inner.guess(paths)

    def cached_listing(self, path: str, soon: str = "") -> Store:
        wrapper = copy(self)
        wrapper.inner = self.inner.cached_listing(path, soon)
        return wrapper

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return self.inner.map_concurrent(fn, items)

    def absolute(self, path: str) -> str:
        return self.inner.absolute(path)

    def real(self, path: str) -> str:
        return self.inner.real(path)


class Location(NamedTuple):
    store: Store
    path: str

    def child(self, name: str) -> "Location":
        return Location(self.store, os.path.join(self.path, name))

    def sibling(self, name: str) -> "Location":
        return Location(self.store, os.path.join(os.path.dirname(self.path), name))

    def exists(self) -> bool:
        return self.store.version(self.path) is not None

    def open(self, mmap: bool | None = False) -> RandomAccessFile:
        file = self.store.open(self.path, mmap)
        file.open_sibling = partial(self._beside, mmap)
        return file

    def _beside(self, mmap: bool | None, name: str) -> RandomAccessFile:
        return self.sibling(name).open(mmap)

    def read(self) -> bytes:
        file = self.open()
        return file.head(file.size)


def temp_name(name: str, tag: str) -> str:
    """A name that no other writer uses."""
    return f".new-{tag}".join(os.path.splitext(name))


class Transaction:
    """New files for one folder. Leaving it drops those that were not published.

    A kind defines `write`, `publish` and `__exit__`.
    """

    def __init__(self, store: Store, folder: str) -> None:
        self.store, self.folder = store, folder
        self.tag = os.urandom(4).hex()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        raise NotImplementedError

    def write(
        self, name: str, content: FileWriter, advance: ProgressCallback = lambda _: None
    ) -> None:
        """A new file, which no reader sees yet."""
        raise NotImplementedError

    def publish(self, *names: str) -> None:
        """Put written files in place, each atomically. They are durable when it returns."""
        raise NotImplementedError

    def reserve(self, name: str) -> str:
        """The local path of a new, empty file, for other processes to fill and sync."""
        raise self._only_here()

    def _only_here(self) -> FormatError:
        return FormatError(
            f"Only this process can write to {printable(self.folder)}. "
            "For others to take part, save to a folder that they all see."
        )

    def delegate(self, name: str) -> Callable[[FileWriter], None] | None:
        """A call that pickles, by which another process writes a new file. None if it must be this.

        It may be made again, and fails once the draft is given up.
        """
        raise self._only_here()

    def final(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def temp_name(self, name: str) -> str:
        return temp_name(name, self.tag)

    def unused_name(self, name: str, delegated: bool = False) -> str:
        """What to call a part, so that it replaces none that another version needs."""
        return name if self.store.version(self.final(name)) is None else self.temp_name(name)

    def interim_names(self, parts: list[str]) -> list[str]:
        """Other names that `commit` may give the parts for a while."""
        return []

    def commit(self, parts: list[str], index: str, listing: Listing, rivals: list[str]) -> set[str]:
        """Make the written index live with all its parts, or none. Returns what they are called.

        Then it removes the `rivals`: the paths that a reader might take instead.
        """
        self.publish(*parts)
        self.publish(index)
        self.store.remove(*rivals)
        return set(parts)
