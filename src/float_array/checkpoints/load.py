"""Open a checkpoint."""

import errno
import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from float_array._runtime.caller import warn
from float_array._runtime.text import printable, quoted
from float_array.arrays.origin import Omissions, described
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints import folders
from float_array.checkpoints.formats.safetensors import natural_order
from float_array.checkpoints.formats.table import read_file
from float_array.checkpoints.index import is_index, read_index
from float_array.errors import FormatError
from float_array.storage.bytes import Bytes
from float_array.storage.schemes import locate
from float_array.storage.store import Location

# A save that goes between one file and shards can hide each from one look, but not from several.
_LOOKS = 3


def load(path: str | os.PathLike[str], *, mmap: bool = True) -> WeightMap:
    """The tensors of a file, a shard index, a model folder, or `hf://owner/name[/file]`.

    A file may be safetensors, torch, npz, npy or GGUF, whatever its name. No code in it is run:
    what is neither an array nor a plain value is skipped, with a warning.

    Reads only headers. The map holds on to one whole version, whoever replaces the checkpoint
    later. `mmap=False` uses plain reads, for network disks. Raises FileNotFoundError, or
    FormatError for a file that is damaged or is no checkpoint.
    """
    return load_from(locate(path), mmap)


def load_from(place: Location, mmap: bool) -> WeightMap:
    looks = 0
    while True:
        try:
            found, in_folder, config = _find_entry(place)
            entry = found.open(mmap)
        except (FileNotFoundError, FormatError):
            if (looks := looks + 1) == _LOOKS:
                raise
            continue
        # Its version alone, so that a materialized map does not keep a replaced file on the disk.
        lasting = Location(place.store, place.store.absolute(place.path))
        replaced = partial(_is_replaced, lasting, entry.version)
        weights = _read_shards(entry, replaced) if is_index(entry) else read_file(entry)
        if weights is not None:
            break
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


def _is_replaced(place: Location, then: Hashable) -> bool:
    try:
        return place.store.version(_find_entry(place)[0].path) != then
    except (OSError, FormatError):
        return True


def _read_shards(index: Bytes, replaced: Callable[[], bool]) -> WeightMap | None:
    """None if a save replaced the index before all its shards were open."""
    shard_of = read_index(index)
    files = {}
    for shard in dict.fromkeys(shard_of.values()):
        try:
            files[shard] = index.beside(shard)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                raise
            if replaced():
                return None
            raise FormatError(
                f"{index.name} names the shard {quoted(shard)}, which is missing. Download it too."
            ) from None
    if replaced():
        return None
    shards = {shard: read_file(file) for shard, file in files.items()}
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
