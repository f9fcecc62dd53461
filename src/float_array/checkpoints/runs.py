"""Reads a run, which is the folder of numbered versions that a channel writes in a store.

Each version is a model folder with a manifest. docs/channel.md defines the manifest's format.
"""

import errno
import json
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from float_array._runtime.messages import format_list, log, printable, quoted
from float_array.checkpoints.filenames import MODEL_FILE, RANKS_PATTERN, checkpoint_of, index_names
from float_array.checkpoints.shard_index import INDEX_SUFFIX
from float_array.checkpoints.version_list import listed_version
from float_array.errors import FormatError
from float_array.formats.delta import DELTA, missing_file_error
from float_array.formats.validation import MAX_HEADER_BYTES, corrupt, is_count, truncated
from float_array.storage.checksums import Checksums
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_commit import latest_target
from float_array.storage.local_store import LocalStore
from float_array.storage.manifest_commit import PLACEHOLDER
from float_array.storage.store import (
    LATEST,
    MANIFEST,
    Location,
    Store,
    StoreWrapper,
    is_relative,
    join_path,
)
from float_array.system import long_path

_LEGACY_FIELDS = 5  # a manifest from float-array 0.2.0 has only this many fields
_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")
_UNIQUE_NAME = re.compile(rf".*(\.safetensors|\.delta|{RANKS_PATTERN})")


class Manifest(NamedTuple):
    """The description of one version of a channel, as stored in its `.channel.json` file."""

    files: dict[str, int]  # the size of each file that the channel wrote
    nbytes: int  # the total size of the tensors
    pin: str | None  # the pin that the version was published with
    base: int | None  # the version that the delta applies to, if there is a delta
    deltas: bool  # whether the next version may be a delta of this one
    id: str  # a random string, which tells apart versions that have had the same number
    keep: int | None  # the `keep` setting that the version was published with
    entry: str | None  # the name of the file or shard index that holds the full weights
    delta: str | None  # the name of the delta file
    checksums: dict[str, Any]  # by file name
    pins: dict[str, int] | None  # the version that had each pin just after this one was published
    mirror_of: str | None = None  # the path or URL of the channel that a mirror copied it from
    linked: bool = False  # whether the symlink `latest` in the run's folder follows this version

    def encoded(self) -> bytes:
        unset = {name for name, x in self._field_defaults.items() if getattr(self, name) == x}
        fields = {name: x for name, x in self._asdict().items() if name not in unset}
        return json.dumps({**fields, "xxh3": _checksum(fields)}).encode()


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, separators=(",", ":")).encode())


def parse_manifest(file: RandomAccessFile) -> Manifest | None:
    """Parse the manifest of a channel's version, and raise FormatError if it is corrupt.

    Returns None if the file is only a placeholder for a version that is being written or deleted.
    """
    content = file.head(MAX_HEADER_BYTES)
    if content.startswith(PLACEHOLDER):
        return None
    try:
        fields = json.loads(content)
        files = fields["files"]
        if len(fields) > _LEGACY_FIELDS and fields.pop("xxh3") != _checksum(fields):
            raise ValueError("It fails its checksum.")
        if len(fields) == _LEGACY_FIELDS:
            entries = [name for name in (MODEL_FILE, *index_names(MODEL_FILE)) if name in files]
            fields |= {"id": str(file.version), "keep": None, "checksums": {}, "pins": None}
            fields["entry"] = min(entries, default=None)
            fields["delta"] = DELTA if DELTA in files else None
        fields = Manifest._field_defaults | fields
        found = Manifest(*[fields[name] for name in Manifest._fields])
        if (
            all(map(is_count, [*files.values(), found.nbytes, found.base or 0, found.keep or 0]))
            and all(map(is_relative, files))
            and all(isinstance(text, str | None) for text in (found.pin, found.mirror_of))
            and isinstance(found.id, str)
            and (found.pins is None or all(map(is_count, found.pins.values())))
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
    """Return the manifest in `folder`, or None if the folder is not a version of a channel."""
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
    if "://" in path:
        return False
    return os.path.islink(path := long_path(path)) and not os.path.exists(path)


def checksums_of(folder: Location, manifest: Manifest, name: str) -> Checksums | None:
    """Return the checksums of the file `name` from a manifest, or None if it has none."""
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
    """Raise FormatError unless `file` has `size` bytes, the size that it was published with."""
    if file.size < size:
        raise truncated(file, "its content", size)
    if file.size > size:
        raise FormatError(
            f"{file.name} is damaged, or was edited: it has {file.size} bytes, and was published "
            f"with {size}. Restore the file from a copy, or use another version."
        )


class CheckedStore(StoreWrapper):
    """A wrapper of a store that detects corruption in one published version of a channel.

    Each file in the version's folder is verified as it is read, against the size and the checksums
    in the version's manifest.
    """

    def __init__(self, store: Store, folder: str, manifest: Manifest) -> None:
        super().__init__(store)
        self.folder, self.manifest = join_path(folder, ""), manifest

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        name = _with_slashes(path).removeprefix(_with_slashes(self.folder))
        if name not in self.manifest.checksums:
            return self.inner.open(path, mmap)
        try:
            file = self.inner.open(path, mmap)
        except FileNotFoundError:
            raise missing_file_error(path) from None
        check_size(file, self.manifest.files[name])
        folder = Location(self.inner, self.folder)
        file.unwrap(0)[0].use_checksums(checksums_of(folder, self.manifest, name))
        return file


def _with_slashes(path: str) -> str:
    """Return a path with the separator of a manifest's names. Windows accepts either separator."""
    return path.replace(os.sep, "/")


def with_checksums(location: Location) -> Location:
    """Return `location` in a form whose reads are verified, if it is in a channel's version.

    `location` may be the version's folder or a file in it, and the checksums come from the
    version's manifest. Any other location is returned unchanged. That includes a copy of a
    version's folder under a name that is not a number, because its owner may edit it.
    """
    store, path = location
    if isinstance(store, CheckedStore):
        return location
    if store.seems_folder(path) or (os.path.basename(path).isdigit() and _is_broken_link(path)):
        path = folder = path.rstrip("/" + os.sep)
        names = [folder, store.real(folder)]
    else:
        names = [folder := os.path.dirname(path), real := os.path.dirname(store.real(path))]
        if _NUMBER.fullmatch(os.path.basename(real)) and store.link_target(path):
            folder, path = real, store.real(path)
    if not any(_NUMBER.fullmatch(os.path.basename(name)) for name in names):
        return location
    if not _NUMBER.fullmatch(os.path.basename(folder)) and store.link_target(folder):
        # A link such as `latest` may be switched between the reads of the manifest and the files.
        folder, path = names[1], names[1] + path.removeprefix(folder)
    try:
        manifest = read_manifest(Location(store, folder))
    except PermissionError:  # S3 also says this of a missing key, if listing is not allowed
        if store.cached_listing(folder).version(join_path(folder, MANIFEST)) is not None:
            raise
        return location
    if manifest is None or not manifest.checksums:
        return location
    return Location(CheckedStore(store, folder, manifest), path)


def entry_of(location: Location) -> str | None:
    """Return the name of the weights file, shard index or delta in a channel version's folder.

    `location` must come from `with_checksums`. Returns None if it is not such a folder.
    """
    store, path = location
    if isinstance(store, CheckedStore) and join_path(path, "") == store.folder:
        return store.manifest.entry or store.manifest.delta
    return None


def open_delta(folder: Location) -> RandomAccessFile:
    """Open the delta file in the folder of a channel's version, verifying it as it is read."""
    store = (folder := with_checksums(folder)).store
    return folder.child((isinstance(store, CheckedStore) and store.manifest.delta) or DELTA).open()


class VersionId(NamedTuple):
    """Identifies one version of a channel, even if its number is later used for another."""

    number: int
    token: Hashable  # changes when the same number is used again, as after a rollback


class Run:
    """Lists the numbered versions in a channel's folder, and reads their manifests.

    A version whose manifest is corrupt or unreadable still counts as a version.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self._cached: tuple[Hashable, VersionId | None] = None, None

    def folder(self, number: int) -> Location:
        return self.location.child(str(number))

    def numbered(self) -> list[int]:
        """Return the numbers that name subfolders of the run, in increasing order.

        A subfolder is included even if it has no manifest, and so is not a published version.
        """
        names = self.location.store.names(self.location.path) or ()
        links = [x for x in names if x.isdigit() and _is_broken_link(self.location.child(x).path)]
        folders = [*links, *(x[:-1] for x in names if x[-1:] == "/")]
        return sorted(map(int, filter(_NUMBER.fullmatch, folders)))

    def identify(self, number: int) -> VersionId | None:
        """Return a unique ID for the channel's version `number`, or None if it does not exist.

        The ID changes if the number is used again after a rollback. The last answer is cached, so
        polling an unchanged version does not read its manifest.
        """
        folder, (cached_key, cached) = self.folder(number), self._cached
        try:
            key = number, folder.store.version(folder.child(MANIFEST).path)
            if key[1] is not None and key == cached_key:
                return cached
            if key[1] is None and not _is_broken_link(folder.path):
                return None
            manifest = read_manifest(folder)
        except (FormatError, PermissionError):
            return VersionId(number, None)
        found = manifest and VersionId(number, manifest.id)
        self._cached = key, found
        return found

    def numbers(self) -> list[int]:
        return sorted(self.read(self.numbered()))

    def read(self, numbers: list[int]) -> dict[int, Manifest | Exception]:
        """Map each of the version `numbers` to its manifest, or to the error from reading that.

        A number whose folder has no manifest is omitted.
        """
        found = zip(numbers, self.location.store.map_concurrent(self._read, numbers), strict=True)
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
            # If a listed version has been pruned, a newer one was published after the listing.
            is_last = (found and found.number) == max(numbers, default=None)
            if is_last or numbers == (numbers := self.numbered()):
                return found

    def newest_number(self) -> int:
        newest = self.newest()
        return -1 if newest is None else newest.number

    def manifests(self) -> Iterator[tuple[int, Manifest | Exception]]:
        """Yield each version's number and manifest (or the error from reading it), newest first."""
        for number in reversed(self.numbered()):
            if (manifest := self._read(number)) is not None:
                yield number, manifest

    def pins(self, skip_damaged: bool = False) -> dict[str, int]:
        """Map each pin, which is a label such as "best", to the number of the version that has it.

        If an unreadable manifest might hold a pin, its error is raised, or with `skip_damaged`
        logged.
        """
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
        """Return the number of the version labelled `pin`, such as "best", or raise KeyError."""
        while True:
            newest, pins = self.newest(), self.pins()
            if pin in pins and self.identify(pins[pin]):
                return pins[pin]
            if newest == self.newest():  # otherwise the pin may just have moved to a new version
                raise unknown_pin_error(pin, sorted(pins.keys() - {pin}))

    def linked(self) -> int | None:
        """Return the number that the run's `latest` points to, or None if it has none."""
        store, path = self.location
        target = (isinstance(store, LocalStore) and latest_target(store, path)) or ""
        return int(target) if _NUMBER.fullmatch(target) else None

    def published_files(self, folder: Location) -> list[str]:
        with suppress(FormatError):  # with a corrupt manifest, no file is known to be the channel's
            if manifest := read_manifest(folder):
                return [*manifest.files, MANIFEST]
        return []

    def is_weights_file(self, name: str) -> bool:
        return checkpoint_of(name) in (MODEL_FILE, DELTA)

    def is_shard_index(self, name: str) -> bool:
        return name.endswith(INDEX_SUFFIX)

    def is_unique_name(self, name: str) -> bool:
        return bool(_UNIQUE_NAME.fullmatch(name))


def unknown_pin_error(pin: str, pins: list[str]) -> KeyError:
    return KeyError(f"No version has the pin {quoted(pin)}. Pins: {format_list(pins) or 'none'}.")


def version_in_run(location: Location) -> Location | None:
    """Return the version folder that a path such as `runs/a`, `runs/a@best` or `runs/a@400` means.

    Return None if the path names no run. Call this only for a path that is not itself a checkpoint.
    """
    store, path = location.store, location.path.rstrip("/" + os.sep)
    if not store.holds_runs:
        return None if store.can_list else listed_version(location)
    with suppress(PermissionError):
        if newest := Run(location).newest():
            return location.child(str(newest.number))
    if (latest := _behind_latest(location)) is not None:
        return latest
    folder, name = os.path.split(path)
    if "@" not in name[1:] or location.exists() or store.names(path) is not None:
        return None
    for at in re.finditer("(?<=.)@", name):  # a run's name and a pin may both contain "@"
        run = Run(Location(store, join_path(folder, name[: at.start()])))
        if run.newest() is not None:
            return run.folder(_number_for(run, name[at.end() :]))
    return None


def _behind_latest(location: Location) -> Location | None:
    """Resolve `run/latest`, or a file in it, in a run that has no symlink of that name."""
    store, parts = location.store, Path(location.path).parts
    if not isinstance(store, LocalStore) or LATEST not in parts:
        return None
    at = len(parts) - 1 - parts[::-1].index(LATEST)
    run = str(Path(*parts[:at]))
    if os.path.lexists(long_path(os.path.join(run, LATEST))):
        return None
    target = latest_target(store, run)
    return None if target is None else Location(store, os.path.join(run, target, *parts[at + 1 :]))


def _number_for(run: Run, wanted: str) -> int:
    """Return the version number that `wanted` means, as "400" or "best" in "runs/a@best".

    Raises FileNotFoundError if the run has no version with that number or label.
    """
    if _NUMBER.fullmatch(wanted) and run.identify(int(wanted)):
        return int(wanted)
    try:
        return run.pinned(wanted)
    except KeyError as error:
        cause = f"There is no version {wanted}." if wanted.isdigit() else error.args[0]
        text = f"{printable(cause)} The newest versions are {run.numbers()[-20:]} in this run"
        raise FileNotFoundError(errno.ENOENT, text, run.location.path) from None
