"""A run: a folder of numbered versions, each with a manifest of what its channel wrote there.

docs/channel.md defines the manifest.
"""

import errno
import json
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from float_array._runtime.failure import log
from float_array._runtime.messages import format_list, printable, quoted
from float_array.checkpoints.hf_filenames import MODEL_FILE, index_names
from float_array.errors import FormatError
from float_array.formats.delta.file import DELTA, missing_file
from float_array.formats.validation import MAX_HEADER_BYTES, corrupt, is_count, truncated
from float_array.storage.checksums import Checksums
from float_array.storage.file import RandomAccessFile
from float_array.storage.store import Location, Store, StoreWrapper

MANIFEST = ".channel.json"

# In a bucket, a manifest that starts like this holds the place of a version that is being written
# or deleted. The folder is no version meanwhile.
PLACEHOLDER = b'{"pending":'

_FIRST_FIELDS = 5  # all that the first version of the format has
_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")


class Manifest(NamedTuple):
    files: dict[str, int]  # the size of each
    nbytes: int  # of its tensors
    pin: str | None  # that it was published with
    base: int | None  # of its delta, if it has one
    deltas: bool  # whether the next version may be a delta of it
    id: str  # random, so that a number which is used again names another version
    keep: int | None  # that it was published with
    entry: str | None  # the file or index of its full weights
    delta: str | None  # the file of its delta
    checksums: dict[str, Any]  # by file
    pins: dict[str, int] | None  # the version that had each pin once this one was published

    def encoded(self) -> bytes:
        return json.dumps({**self._asdict(), "xxh3": _checksum(self._asdict())}).encode()


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, separators=(",", ":")).encode())


def is_relative(name: object) -> bool:
    """Whether it is a path that stays inside its folder."""
    return isinstance(name, str) and "\0" not in name and not {"", ".", ".."} & {*name.split("/")}


def parse_manifest(file: RandomAccessFile) -> Manifest | None:
    """None for a placeholder. Raises FormatError."""
    content = file.head(MAX_HEADER_BYTES)
    if content.startswith(PLACEHOLDER):
        return None
    try:
        fields = json.loads(content)
        files = fields["files"]
        if len(fields) > _FIRST_FIELDS and fields.pop("xxh3") != _checksum(fields):
            raise ValueError("It fails its checksum.")
        if len(fields) == _FIRST_FIELDS:
            entries = [name for name in (MODEL_FILE, *index_names(MODEL_FILE)) if name in files]
            fields |= {"id": str(file.version), "keep": None, "checksums": {}, "pins": None}
            fields |= {
                "entry": min(entries, default=None),
                "delta": DELTA if DELTA in files else None,
            }
        found = Manifest(*[fields[name] for name in Manifest._fields])
        if (
            all(map(is_count, [*files.values(), found.nbytes, found.base or 0, found.keep or 0]))
            and all(map(is_relative, files))
            and isinstance(found.pin, str | None)
            and {None} != {found.entry, found.delta} <= {None, *files}
            and found.checksums.keys() in (files.keys(), set())
        ):
            return found
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise FormatError(
        f"{file.name} is damaged: it is not the manifest of a version. Restore it from a copy, "
        "or delete it to load that folder as an ordinary checkpoint."
    )


def read_manifest(folder: Location) -> Manifest | None:
    """None if the folder is no version."""
    try:
        return parse_manifest(folder.child(MANIFEST).open())
    except (FileNotFoundError, NotADirectoryError):
        if _is_broken_link(folder.path):
            raise FormatError(
                f"{printable(folder.path)} is a link to a version that is not there. Mount or "
                "restore its target, or delete the link."
            ) from None
        return None


def _is_broken_link(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def checksums_of(folder: Location, manifest: Manifest, name: str) -> Checksums | None:
    try:
        fields = manifest.checksums.get(name)
        checksums = None if fields is None else Checksums.from_json(fields)
        if checksums is None or checksums.size == manifest.files[name]:
            return checksums
    except (ValueError, TypeError, KeyError):
        pass
    cause = f"its checksums of {quoted(name)} are not valid"
    raise corrupt(folder.child(MANIFEST).open(), cause)


def check_size(file: RandomAccessFile, size: int) -> None:
    if file.size < size:
        raise truncated(file, "its content", size)
    if file.size > size:
        raise FormatError(
            f"{file.name} is damaged, or was edited: it has {file.size} bytes, and was published "
            f"with {size}. Restore the file from a copy, or use another version."
        )


class CheckedStore(StoreWrapper):
    """Opens the files of one version so that they are tested against its manifest when read."""

    def __init__(self, store: Store, folder: str, manifest: Manifest) -> None:
        super().__init__(store)
        self.folder, self.manifest = os.path.join(folder, ""), manifest

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        name = path.removeprefix(self.folder)
        if name not in self.manifest.checksums:
            return self.inner.open(path, mmap)
        try:
            file = self.inner.open(path, mmap)
        except FileNotFoundError:
            raise missing_file(path) from None
        check_size(file, self.manifest.files[name])
        folder = Location(self.inner, self.folder)
        file.unwrap(0)[0].use_checksums(checksums_of(folder, self.manifest, name))
        return file


def with_checksums(place: Location) -> Location:
    """If `place` is a version's folder, or a file in one, the same with a `CheckedStore`.

    A copy of such a folder under another name is an ordinary one, which its owner may change.
    """
    store, path = place
    if isinstance(store, CheckedStore):
        return place
    if store.seems_folder(path) or (os.path.basename(path).isdigit() and _is_broken_link(path)):
        path = folder = path.rstrip("/")
        names = [folder, store.real(folder)]
    else:
        names = [folder := os.path.dirname(path), real := os.path.dirname(store.real(path))]
        if _NUMBER.fullmatch(os.path.basename(real)) and os.path.islink(path):
            folder, path = real, store.real(path)
    if not any(_NUMBER.fullmatch(os.path.basename(name)) for name in names):
        return place
    try:
        manifest = read_manifest(Location(store, folder))
    except PermissionError:  # also what S3 says of a missing key, to those who may not list
        if store.cached_listing(folder).version(os.path.join(folder, MANIFEST)) is not None:
            raise
        return place
    if manifest is None or not manifest.checksums:
        return place
    return Location(CheckedStore(store, folder, manifest), path)


def entry_of(place: Location) -> str | None:
    """The file to load, if `place` is a version's folder that `with_checksums` gave."""
    store, path = place
    if isinstance(store, CheckedStore) and os.path.join(path, "") == store.folder:
        return store.manifest.entry or store.manifest.delta
    return None


def open_delta(folder: Location) -> RandomAccessFile:
    store = (folder := with_checksums(folder)).store
    return folder.child((isinstance(store, CheckedStore) and store.manifest.delta) or DELTA).open()


class VersionId(NamedTuple):
    number: int
    token: Hashable  # differs when the number is used again


class Run:
    """Reads the versions in a folder. A version that cannot be read is still a version."""

    def __init__(self, place: Location) -> None:
        self.place = place
        self._latest: tuple[Hashable, VersionId | None] = None, None

    def folder(self, number: int) -> Location:
        return self.place.child(str(number))

    def numbered(self) -> list[int]:
        """The folders that may be versions, in order."""
        names = self.place.store.names(self.place.path) or ()
        links = [x for x in names if x.isdigit() and _is_broken_link(self.place.child(x).path)]
        folders = [*links, *(x[:-1] for x in names if x[-1:] == "/")]
        return sorted(map(int, filter(_NUMBER.fullmatch, folders)))

    def identify(self, number: int) -> VersionId | None:
        """None if it is no version. Asking again for the same one reads no manifest."""
        folder, (then, known) = self.folder(number), self._latest
        try:
            now = number, folder.store.version(folder.child(MANIFEST).path)
            if now[1] is not None and now == then:
                return known
            if now[1] is None and not _is_broken_link(folder.path):
                return None
            manifest = read_manifest(folder)
        except (FormatError, PermissionError):
            return VersionId(number, None)
        found = manifest and VersionId(number, manifest.id)
        self._latest = now, found
        return found

    def numbers(self) -> list[int]:
        return sorted(self.read(self.numbered()))

    def read(self, numbers: list[int]) -> dict[int, Manifest | Exception]:
        """The manifests of those that are versions, or the error of each that cannot be read."""
        found = zip(numbers, self.place.store.map_concurrent(self._read, numbers), strict=True)
        return {number: manifest for number, manifest in found if manifest is not None}

    def _read(self, number: int) -> Manifest | Exception | None:
        try:
            return read_manifest(self.folder(number))
        except (FormatError, PermissionError) as error:
            return error

    def newest(self) -> VersionId | None:
        numbers = self.numbered()
        while True:
            found = next(filter(None, map(self.identify, reversed(numbers))), None)
            # One that went after the listing gave way to one that was not listed.
            is_last = (found and found.number) == max(numbers, default=None)
            if is_last or numbers == (numbers := self.numbered()):
                return found

    def manifests(self) -> Iterator[tuple[int, Manifest | Exception]]:
        """Newest first, with the error in place of each that cannot be read."""
        for number in reversed(self.numbered()):
            if (manifest := self._read(number)) is not None:
                yield number, manifest

    def pins(self, skip_damaged: bool = False) -> dict[str, int]:
        """The version that has each pin. Raises the error of a manifest that may have taken one."""
        pins: dict[str, int] = {}
        for number, manifest in self.manifests():
            if isinstance(manifest, Exception):
                if not skip_damaged:
                    raise manifest
                log.warning("The pin of version %d, if it has one, is lost: %s", number, manifest)
            elif manifest.pins is not None:
                return manifest.pins | pins
            elif manifest.pin is not None:
                pins.setdefault(manifest.pin, number)
        return pins

    def pinned(self, pin: str) -> int:
        """Raises KeyError."""
        while True:
            newest, pins = self.newest(), self.pins()
            if pin in pins and self.identify(pins[pin]):
                return pins[pin]
            if newest == self.newest():  # or the pin may have moved to one that was not listed
                raise unknown_pin(pin, sorted(pins.keys() - {pin}))


def unknown_pin(pin: str, pins: list[str]) -> KeyError:
    return KeyError(f"No version has the pin {quoted(pin)}. Pins: {format_list(pins) or 'none'}.")


def version_in_run(place: Location) -> Location | None:
    """The version that a run's path means, as `runs/a`, `runs/a@best` and `runs/a@400` do.

    None if it names no run. Call it only for a path that is not a checkpoint itself.
    """
    store, path = place.store, place.path.rstrip("/")
    if not store.holds_runs:
        return None
    with suppress(PermissionError):
        if newest := Run(place).newest():
            return place.child(str(newest.number))
    folder, name = os.path.split(path)
    if "@" not in name[1:] or place.exists() or store.names(path) is not None:
        return None
    for at in re.finditer("(?<=.)@", name):  # a run's name and a pin may both have one
        run, wanted = (
            Run(Location(store, os.path.join(folder, name[: at.start()]))),
            name[at.end() :],
        )
        if run.newest() is not None:
            return run.folder(_number_for(run, wanted))
    return None


def _number_for(run: Run, wanted: str) -> int:
    if _NUMBER.fullmatch(wanted) and run.identify(int(wanted)):
        return int(wanted)
    try:
        return run.pinned(wanted)
    except KeyError as error:
        cause = f"There is no version {wanted}." if wanted.isdigit() else error.args[0]
        text = f"{printable(cause)} The newest versions are {run.numbers()[-20:]}, in"
        raise FileNotFoundError(errno.ENOENT, text, run.place.path) from None
