"""What differs between the kinds of place: how a version's folder comes and goes, all at once."""

import errno
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from float_array._runtime.text import printable
from float_array.channel.records import RECORD, read_record
from float_array.checkpoints.folders import MODEL_FILE, checkpoint_of
from float_array.checkpoints.formats.delta import DELTA
from float_array.errors import FormatError
from float_array.storage.buckets import BucketStore
from float_array.storage.bytes import Held
from float_array.storage.content import Verbatim
from float_array.storage.leases import LEASE
from float_array.storage.local import LOCAL, LocalStore, make_folder, sync_folder
from float_array.storage.store import Location, Store

_HIDDEN = re.compile(r"\.float-array-([0-9]+)-[0-9a-f]{8}\.(coming|going)")
_NETWORK_DISK = re.compile(r"nfs|cifs|smb|fuse|9p|virtiofs|ceph|lustre|gpfs|beegfs|weka|panfs|afs")


class Rack(Protocol):
    poll_seconds: float  # the longest that a follower sleeps between two looks

    def loses_open_files(self) -> bool:
        """Whether a version must be read at once, since pruning would take it from its holder."""

    def add(self, number: int, fill: Callable[[Location], None], check: Callable[[], None]) -> None:
        """Make a version of the folder that `fill` writes, record last, if `check` then passes.

        Of those who add one number, only one succeeds.
        """

    def remove(self, numbers: list[int], newest: int) -> None:
        """The files that their records name, in order; and what killed publishers have left."""


class FolderRack:
    """Renames hidden folders. It needs no lock, since not all network disks share those."""

    poll_seconds = 0.05

    def __init__(self, place: Location) -> None:
        self._path = path = place.path
        if os.path.exists(path) and not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, "A channel's place is a folder, unlike", path)

    def loses_open_files(self) -> bool:
        # Another machine does not know what this one has open.
        try:
            device, mounts = os.stat(self._path).st_dev, Path("/proc/self/mountinfo").read_bytes()
        except OSError:
            return False
        mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+)"
        kinds = re.findall(mount, os.fsdecode(mounts), re.MULTILINE)
        return any(map(_NETWORK_DISK.match, kinds))

    def _hidden(self, number: int, state: str) -> str:
        return os.path.join(self._path, f".float-array-{number}-{os.urandom(4).hex()}.{state}")

    def add(self, number: int, fill: Callable[[Location], None], check: Callable[[], None]) -> None:
        coming, final = self._hidden(number, "coming"), os.path.join(self._path, str(number))
        LOCAL.target(os.path.join(final, RECORD))
        make_folder(self._path)
        try:
            os.mkdir(coming)
            fill(Location(LOCAL, coming))
            check()  # a number that has been pruned could be claimed again
            os.rename(coming, final)
        except OSError as error:
            shutil.rmtree(coming, ignore_errors=True)
            check()  # if a rival has won, that is the cause
            if os.path.lexists(final):
                text = f"Version {number} cannot be published. Choose another number, or move"
                raise FileExistsError(errno.EEXIST, text, final) from error
            raise
        except BaseException:
            shutil.rmtree(coming, ignore_errors=True)
            raise
        sync_folder(self._path)

    def remove(self, numbers: list[int], newest: int) -> None:
        for number in numbers:
            with suppress(FileNotFoundError):
                os.rename(os.path.join(self._path, str(number)), self._hidden(number, "going"))
                sync_folder(self._path)
        for match in filter(None, map(_HIDDEN.fullmatch, os.listdir(self._path))):
            path, number = os.path.join(self._path, match[0]), int(match[1])
            with suppress(FileNotFoundError):  # another publisher is at it too
                if match[2] == "going":
                    self._empty(path, number)
                elif number <= newest:
                    # It has lost. The rename keeps a writer that still lives from landing half.
                    os.rename(path, path := self._hidden(number, "coming"))
                    shutil.rmtree(path, ignore_errors=True)

    def _empty(self, path: str, number: int) -> None:
        record = None
        with suppress(FormatError):  # then nothing here is known to be ours
            record = read_record(Location(LOCAL, path))
        for name in [*record.files, RECORD] if record else []:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(path, name))
        left = os.listdir(path)
        if not left:
            os.rmdir(path)
        elif not all(name.startswith(".nfs") for name in left):  # which go with their last reader
            os.rename(path, os.path.join(self._path, str(number)))  # somebody's own files


class BucketRack:
    """Publishers take turns. A mark beside a folder says that its files are coming or going."""

    poll_seconds = 1.0  # each look is paid for

    def __init__(self, place: Location) -> None:
        self._place, self._store = place, place.store

    def loses_open_files(self) -> bool:
        return True

    def _mark(self, number: int) -> str:
        with self._store.draft(self._place.path) as draft:
            draft.write(name := f".float-array-{number}-{draft.tag}.coming", Verbatim(Held(b"")))
            draft.publish(name)
            return draft.final(name)

    def _sweep(self) -> None:
        """Whoever left a mark has had its turn."""
        for match in filter(
            None, map(_HIDDEN.fullmatch, self._store.names(self._place.path) or ())
        ):
            folder = self._place.child(match[1])
            if RECORD not in (names := self._store.names(folder.path) or []):
                ours = [name for name in names if checkpoint_of(name) in (MODEL_FILE, DELTA)]
                self._store.remove(*[folder.child(name).path for name in (*ours, LEASE)])
            self._store.remove(self._place.child(match[0]).path)

    def add(self, number: int, fill: Callable[[Location], None], check: Callable[[], None]) -> None:
        folder = self._place.child(str(number))
        with self._store.locked(self._place.path):
            check()
            self._sweep()
            if self._store.names(folder.path):
                text = f"Version {number} cannot be published. Choose another number, or move"
                raise FileExistsError(errno.EEXIST, text, folder.path)
            mark = self._mark(number)
            try:
                fill(folder)
            except BaseException:
                with suppress(OSError), self._store.locked(self._place.path):  # if still ours
                    self._sweep()
                raise
            with suppress(OSError):  # the version is there, and the next sweep sees that
                self._store.remove(mark)

    def remove(self, numbers: list[int], newest: int) -> None:
        if numbers:
            with self._store.locked(self._place.path):
                for number in numbers:
                    self._mark(number)
                    self._store.remove(self._place.child(f"{number}/{RECORD}").path)
                self._sweep()


RACKS: dict[type[Store], Callable[[Location], Rack]] = {
    LocalStore: FolderRack,
    BucketStore: BucketRack,
}


def rack_of(place: Location) -> Rack:
    if type(place.store) not in RACKS:
        raise FormatError(
            f"{printable(place.path)} cannot hold a channel. Use a folder or a bucket."
        )
    return RACKS[type(place.store)](place)
