"""The contract of a store, which is anything that holds files by name, such as a disk or a bucket.

A `Store` opens, lists and removes files. A `Transaction` adds files to one folder. A `Committer`
adds and removes the numbered version folders of a channel. A path is always complete, as the user
wrote it: it includes any URL scheme. A name inside a folder has "/" as its separator on every
platform, and `join_path` appends it to a path.
"""

import errno
import os
import posixpath
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from float_array._runtime.messages import printable
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system import is_plain_name

T = TypeVar("T")

MANIFEST = ".channel.json"  # the file that makes a numbered folder a version of a channel
LATEST = "latest"  # in a mirrored folder, the symlink to the newest complete model folder

# Builds a shard index, given the new name of each shard that is stored under another name.
IndexBuilder = Callable[[Mapping[str, str]], FileWriter]


def join_path(folder: str, *names: str) -> str:
    """Append names to a URL with "/", or to a local path with the platform's separator."""
    if "://" in folder:
        return posixpath.join(folder, *names)
    return os.path.join(folder, *[name.replace("/", os.sep) for name in names])


def name_inside(folder: str, path: str) -> str:
    """Undo `join_path`: return the part of `path` after `folder`, with "/" as its separator."""
    return path.removeprefix(join_path(folder, "")).replace(os.sep, "/")


class Store:
    """The base class of everything that holds files by name, such as a disk or a bucket.

    A subclass defines `open`, `version` and `names` to support `load`. It adds `transaction` and
    `remove` to support `save`, and `committer` to hold a channel. `LockingStore` provides a
    `committer` for any store that can lock a folder. The other methods have working defaults.
    """

    can_list = True  # False if `names` finds nothing, so that each file must be asked for by name
    holds_runs = False  # True if the store defines `committer`, so that a folder may be a run

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        """Open the file at `path` for reading, or raise FileNotFoundError."""
        raise NotImplementedError

    def version(self, path: str) -> Hashable:
        """Return a value that changes whenever the file is replaced, or None if it is absent.

        Examples are an ETag, or an inode and a modification time. It is not a channel's version.
        """
        raise NotImplementedError

    def names(self, folder: str) -> list[str] | None:
        """List a folder, with "/" after each subfolder. Return None if it is not a folder."""
        raise NotImplementedError

    def transaction(self, folder: str, like: Iterable[str] = ()) -> "Transaction":
        """Return a context manager that adds files to `folder`. It does no I/O until it is entered.

        The new files get the permissions of the first existing file among the paths `like`.
        """
        raise FormatError(f"{printable(folder)} can only be read. Save to another location.")

    def remove(self, *paths: str) -> None:
        """Remove files durably and in the given order, and skip those that do not exist."""
        raise NotImplementedError

    def remove_unique(self, *paths: str) -> None:
        """Remove files whose names will never be used again, in any order and without a lock."""
        self.remove(*paths)

    def locked(self, folder: str) -> AbstractContextManager[object]:
        """Return a reentrant lock that keeps other writers from changing the files in `folder`.

        The default locks nothing, so the user must not run two saves to one folder at once.
        """
        return nullcontext()

    def committer(self, root: str, run: "RunReader") -> "Committer":
        """Return an object that atomically adds and removes versions of the channel at `root`."""
        raise FormatError(
            f"{printable(root)} cannot hold a channel, because its store cannot commit a folder "
            "atomically. Use a local folder or a bucket."
        )

    def seems_folder(self, path: str) -> bool:
        """Guess whether `path` is a folder or a file, without sending any request."""
        return "." not in os.path.basename(path)

    def guess(self, paths: Iterable[str]) -> str | None:
        """Return the first of `paths` that exists, to find a file where folders cannot be listed.

        Return None if none exists. The default, for a store that can list folders, is always None.
        """
        return None

    def using(self, options: Mapping[str, Any], download: bool | None) -> "Store":
        """Return a store that applies the user's `storage_options` and `download` arguments."""
        return self

    def cached_listing(self, path: str, soon: str = "") -> "Store":
        """Return a store for many lookups in the folder `path`, which may answer from one listing.

        The files whose names match the regular expression `soon` are about to be opened.
        """
        return self

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Return `fn(item)` for each item. A remote store runs the calls concurrently."""
        return [fn(item) for item in items]

    def discard_damaged(self) -> bool:
        """Delete the corrupt cached downloads that this store opened. Return True if it had any."""
        return False

    def absolute(self, path: str) -> str:
        """Return a form of `path` that does not depend on the working directory."""
        return path

    def real(self, path: str) -> str:
        """Return the canonical form of `path`, which all paths to the same file have in common."""
        return path.rstrip("/")

    def link_target(self, path: str) -> str | None:
        """Return the text of the symlink at `path`, or None if there is no symlink."""
        return None

    def target(self, path: str) -> str:
        """Return the file that a save to `path` replaces, or raise FormatError if it may not."""
        return path


class StoreWrapper(Store):
    """The base class of stores that read through an inner store and change how files are opened."""

    def __init__(self, inner: Store) -> None:
        self.inner, self.can_list, self.holds_runs = inner, inner.can_list, inner.holds_runs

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
        StoreWrapper.__init__(wrapper, self.inner.cached_listing(path, soon))
        return wrapper

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return self.inner.map_concurrent(fn, items)

    def absolute(self, path: str) -> str:
        return self.inner.absolute(path)

    def real(self, path: str) -> str:
        return self.inner.real(path)

    def link_target(self, path: str) -> str | None:
        return self.inner.link_target(path)


class Location(NamedTuple):
    """The path of a file or folder, together with the store that holds it."""

    store: Store
    path: str

    def child(self, name: str) -> "Location":
        return Location(self.store, join_path(self.path, name))

    def sibling(self, name: str) -> "Location":
        return Location(self.store, join_path(os.path.dirname(self.path), name))

    def exists(self) -> bool:
        return self.store.version(self.path) is not None

    def open(self, mmap: bool | None = False) -> RandomAccessFile:
        file = self.store.open(self.path, mmap)
        file.open_sibling = partial(self._open_sibling, mmap)
        return file

    def _open_sibling(self, mmap: bool | None, name: str) -> RandomAccessFile:
        return self.sibling(name).open(mmap)

    def read(self) -> bytes:
        file = self.open()
        return file.head(file.size)


def temp_name(name: str, tag: str) -> str:
    """Insert a writer's random `tag` in a file name, so that no other writer uses the same name."""
    return f".new-{tag}".join(os.path.splitext(name))


class Transaction:
    """A context manager that stages new files for one folder, and then makes them visible.

    A subclass defines `write`, `publish`, and an `__exit__` that discards the unpublished files.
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
        """Stage a new file, which no reader sees until it is published."""
        raise NotImplementedError

    def publish(self, *names: str) -> None:
        """Make staged files visible, each one atomically, and block until they are durable."""
        raise NotImplementedError

    def reserve(self, name: str) -> str:
        """Stage an empty file for other processes to fill and sync, and return its local path."""
        raise self._not_shared_error()

    def delegate(self, name: str) -> Callable[[FileWriter], None] | None:
        """Return a picklable function with which another process stages the file `name`.

        The function may be retried, and it fails once the transaction has ended. The result is None
        if this process must write the file itself.
        """
        raise self._not_shared_error()

    def _not_shared_error(self) -> FormatError:
        return FormatError(
            f"Only this process can write to {printable(self.folder)}. "
            "For other processes to take part, save to a folder that they all see."
        )

    def final(self, name: str) -> str:
        """Return the path that the file `name` has once it is published."""
        return join_path(self.folder, name)

    def temp_name(self, name: str) -> str:
        return temp_name(name, self.tag)

    def unused_name(self, name: str, delegated: bool = False) -> str:
        """Return a file name for a new shard that no shard of the existing checkpoint has.

        This is `name`, with a random tag if needed. `delegated` says that another process will
        write the shard.
        """
        return name if self.store.version(self.final(name)) is None else self.temp_name(name)

    def interim_names(self, shards: list[str]) -> list[str]:
        """Return the temporary names that new shards may get while they replace the old shards."""
        return []

    def commit(
        self, shards: list[str], index: str, build_index: IndexBuilder, superseded: list[str]
    ) -> set[str]:
        """Publish staged shards and their index, so that a reader finds all of them or none.

        Then remove the `superseded` paths, which a reader might load in place of this index. Return
        the names that the shards have in the end.
        """
        self.publish(*shards)
        self.publish(index)
        self.store.remove(*superseded)
        return set(shards)


class VersionFiles(NamedTuple):
    """The files to write into the folder of a channel's new version."""

    contents: Mapping[str, FileWriter]  # by relative path
    manifest: Callable[[], bytes]  # call it after writing the contents: it has their checksums
    delegated: Collection[str] = ()  # the files that several ranks write, only on a file system
    # Fills the delegated files, given the path of an empty staged file for each name.
    write_delegated: Callable[[dict[str, str]], object] = lambda _: None
    explain_errors: Callable[[], AbstractContextManager[object]] = nullcontext


class NewVersion(NamedTuple):
    """A request to a store to create the folder of a channel's new version."""

    number: int
    id: str  # a random string that the manifest contains
    base: int | None  # the version that must still be the newest, if this one is only a delta
    files: Callable[[str | None], VersionFiles]  # takes a tag to put in the weights' file names
    check: Callable[[], None]  # raises ValueError if another version was committed in the meantime


class Links(Protocol):
    """The changes to a channel's folder that need symlinks or hard links, which a bucket lacks."""

    def point_latest_to(self, number: int) -> None:
        """Switch the symlink `latest` to a version, atomically."""

    def detach_latest(self, number: int) -> None:
        """Switch `latest` to a hidden copy of a version, so that the version can be removed."""

    def set_aside(self, number: int) -> str:
        """Copy a version to a folder that is not part of the channel, and return its name."""


class Removal(NamedTuple):
    """The functions that change a channel's folder while its other writers are excluded.

    Each raises TimeoutError if another writer has changed the channel in the meantime.
    """

    remove: Callable[[int], None]  # deletes the version with this number
    replace_manifest: Callable[[int, bytes], None]
    # Replaces a small file next to the versions, given its name and a function that computes the
    # new content from the old content, which is None if there is no such file.
    update_file: Callable[[str, Callable[[bytes | None], bytes]], None]
    links: Links | None = None


class Committer(Protocol):
    """Commits and removes the numbered version folders of one channel, each one atomically.

    A writer may be killed, or paused for any length of time, between any two of its steps. Readers
    must still see only complete versions, and a later writer must clean up what was left.
    """

    poll_seconds: float  # the longest time that a follower sleeps between two polls

    def loses_open_files(self) -> bool:
        """Return whether removing a version breaks the readers that have its files open."""

    def commit(self, version: NewVersion) -> None:
        """Create the folder of a new version atomically, or raise if its number is taken."""

    def removing(self, is_rollback: bool) -> AbstractContextManager[Removal]:
        """Return a context in which to decide which versions to remove, and to remove them."""


class RunReader(Protocol):
    """Read-only questions about a channel's folder, such as which version is the newest.

    A store asks them while it commits or deletes versions, because the storage layer does not know
    the formats or file names of weights.
    """

    def newest_number(self) -> int:
        """Return the number of the newest version, or -1 if there is no version."""

    def published_files(self, folder: Location) -> list[str]:
        """List what the channel wrote in a version's folder, with the manifest last."""

    def is_weights_file(self, name: str) -> bool:
        """Return whether a publisher uses this name for weights, a shard index or a delta."""

    def is_shard_index(self, name: str) -> bool: ...

    def is_unique_name(self, name: str) -> bool:
        """Return whether a file name is safe from reuse by a later version with the same number.

        That holds for shards and deltas, whose names get a random tag when a number is reused.
        """


def is_relative(name: object) -> bool:
    """Return whether `name` is a relative path that stays inside its folder."""
    return isinstance(name, str) and all(map(is_plain_name, name.split("/")))


def folder_taken_error(number: int, path: str) -> FileExistsError:
    text = f"Version {number} cannot be published. Choose another number, or move this folder"
    return FileExistsError(errno.EEXIST, text, path)


def conflict_message(path: str) -> str:
    return (
        f"Another writer changed {printable(path)} during this call. Retry, and use only one "
        "writer at a time."
    )
