"""Open a checkpoint."""

import errno
import os
import re
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import IO, Any

from float_array._runtime.caller import warn
from float_array._runtime.text import printable, quoted
from float_array.arrays.origin import Omissions, described
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints import folders
from float_array.checkpoints.formats.safetensors import natural_order
from float_array.checkpoints.formats.table import format_of, read_file
from float_array.checkpoints.index import is_index, read_index
from float_array.errors import FormatError
from float_array.storage.bytes import Bytes
from float_array.storage.schemes import locate
from float_array.storage.store import Location, Store
from float_array.storage.streams import bytes_in

# A save that goes between one file and shards can hide each from one look, but not from several.
_LOOKS = 3
_MOST_SAVES = 100  # that may overtake one load

# The small files of a folder that a load reads, which a far store fetches together.
_OPENED_FIRST = r"((adapter_)?config|modules|.*\.index)\.json"


def load(
    path: str | os.PathLike[str] | IO[bytes],
    *,
    mmap: bool = True,
    download: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> WeightMap:
    """The tensors of a file, a shard index or a model folder, or of a binary file object.

    `path` is local, or starts with `s3://`, `gs://`, `az://`, `http(s)://` or `hf://owner/name`.
    What is remote is read by ranges; or with `download`, which is the default for `hf://`, fetched
    once into a cache. `storage_options` goes to obstore.

    A file may be safetensors, torch, npz, npy or GGUF, whatever its name. No code in it is run:
    what is neither an array nor a plain value is skipped, with a warning.

    Reads only headers. The map holds on to one whole version, whoever replaces the checkpoint
    later. `mmap=False` uses plain reads, for network disks. Raises FileNotFoundError,
    PermissionError, ConnectionError, or FormatError for a file that is damaged or is no checkpoint.
    """
    if isinstance(path, str | bytes | os.PathLike):
        return load_from(locate(path, storage_options, download), mmap)
    return read_file(bytes_in(path))


def load_from(place: Location, mmap: bool, as_base: bool = False) -> WeightMap:
    looks, store = 0, place.store
    for _ in range(_MOST_SAVES):
        try:
            place = Location(store.glance(place.path, _OPENED_FIRST), place.path)
            found, in_folder, config = _find_entry(place)
            entry = found.open(mmap)
        except (FileNotFoundError, FormatError):
            if (looks := looks + 1) == _LOOKS:
                raise
            continue
        # Its version alone, so that a materialized map does not keep a replaced file on the disk.
        lasting = Location(place.store, place.store.absolute(place.path))
        shards: dict[str, Hashable] = {}
        replaced = partial(_is_replaced, lasting, entry.version, shards)
        if not is_index(entry):
            weights = read_file(entry) if as_base else _read(entry, store, found.path, mmap)
            break
        if (whole := _read_shards(place.store, entry, shards, replaced)) is not None:
            weights = whole
            break
    else:
        raise FormatError(
            f"{entry.name} seemed to be replaced each time that it was opened. Load it again "
            "when its savers are done."
        )
    if in_folder:
        modules = _notes(place.child(folders.MODULES))
        _lacks(weights, entry, tuple((at, "a module") for at in folders.weighted_modules(modules)))
    elif folders.library_name(os.path.basename(found.path)):
        config = _notes(found.sibling(folders.CONFIG))
    weights._origin = weights._origin._replace(replaced=replaced, config=config)
    if folders.library_name(os.path.basename(found.path)) == folders.ADAPTER_FILE:
        options = _notes(found.sibling(folders.ADAPTER_CONFIG))
        weights._origin = weights._origin._replace(adapter_config=options)
    return weights


def _read(file: Bytes, store: Store, path: str, mmap: bool) -> WeightMap:
    if (kind := format_of(file)) is None or kind.read_at is None:
        return read_file(file)
    return kind.read_at(file, Location(store, path), partial(load_from, mmap=mmap, as_base=True))


def _notes(place: Location) -> Any:
    try:
        return folders.read_json(place)
    except ConnectionError as error:  # the weights may be in a cache all the same
        warn(f"{error} The weights are opened without it.")
        return None


def _lacks(weights: WeightMap, entry: Bytes, things: Omissions) -> None:
    if things:
        weights._origin = weights._origin._replace(skipped=weights._origin.skipped + things)
        warn(
            f"The model has weights that {entry.name} does not name, so they were skipped: "
            f"{described(things)}. Load them by their own path."
        )


def _find_entry(place: Location) -> tuple[Location, bool, Any]:
    """The single file or index that `place` means now, whether it is a folder, and its config."""
    store, path = place
    if not path:  # its children would be those of the working directory
        return place, False, None
    if not store.seems_folder(path) and (found := _single_or_index(place)):
        return found, False, None
    config = _notes(place.child(folders.CONFIG))
    # Only a listing, which is one look, may show that neither is there and an older file counts.
    for usual in filter(None, [folders.named_entry(config), folders.MODEL_FILE]):
        if found := _single_or_index(place.child(usual)):
            return found, True, config
    if guessed := store.guess(os.path.join(path, name) for name in folders.USUAL_NAMES):
        return Location(store, guessed), True, config
    if (names := store.names(path)) is None:
        return _single_or_index(place) or place, False, None
    if (chosen := folders.choose_entry(names, path)) is None:
        raise folders.no_checkpoint(place)
    return place.child(chosen), True, config


def _single_or_index(place: Location) -> Location | None:
    # An index is found under either of a variant's names, but does not stand for a single file.
    indexes = folders.index_names(folders.single_name(os.path.basename(place.path)))
    return next(filter(Location.exists, [place, *map(place.sibling, indexes)]), None)


def _is_replaced(place: Location, then: Hashable, shards: Mapping[str, Hashable]) -> bool:
    """The shards count too: a bucket tells versions apart by content, and indexes may be alike."""
    try:
        store = place.store.glance(place.path, re.escape(folders.CONFIG))
        entry = _find_entry(Location(store, place.path))[0]
        paths = [entry.path, *(entry.sibling(shard).path for shard in shards)]
        return store.each(store.version, paths) != [then, *shards.values()]
    except ConnectionError:
        raise
    except (OSError, FormatError):
        return True


def _read_shards(
    store: Store, index: Bytes, versions: dict[str, Hashable], replaced: Callable[[], bool]
) -> WeightMap | None:
    """None if a save replaced the index before all its shards were open. Notes their `versions`."""
    shard_of = read_index(index)

    def opened(shard: str) -> Bytes | None:
        try:
            return index.beside(shard)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                raise
            return None

    names = list(dict.fromkeys(shard_of.values()))
    found = zip(names, store.each(opened, names), strict=True)
    files = {shard: file for shard, file in found if file is not None}
    versions.update({shard: file.version for shard, file in files.items()})
    if replaced():
        return None
    if missing := [shard for shard in names if shard not in files]:
        if store.glance(index.path).version(os.path.join(os.path.dirname(index.path), missing[0])):
            return None  # it has come since, with an index just like this one
        raise FormatError(
            f"{index.name} names the shard {quoted(missing[0])}, which is missing. Download it too."
        )
    shards = dict(zip(files, store.each(read_file, files.values()), strict=True))
    weights = WeightMap()
    for contents in shards.values():
        weights.metadata.update(contents.metadata)
    for name in sorted(shard_of, key=natural_order):
        shard = shard_of[name]
        if name not in shards[shard]:
            raise FormatError(
                f"{index.name} puts {quoted(name)} in {printable(shard)}, which lacks it. "
                "They are from different versions: download both again."
            )
        weights[name] = shards[shard][name]
    skipped = [thing for contents in shards.values() for thing in contents._origin.skipped]
    weights._origin = weights._origin._replace(skipped=tuple(skipped))
    stray = [(n, f"in {shard}") for shard, held in shards.items() for n in held if n not in weights]
    _lacks(weights, index, tuple(stray))
    return weights
