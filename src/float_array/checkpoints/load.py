"""Open a checkpoint."""

import errno
import os
import re
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import IO, Any

from float_array._runtime.imports import import_lazily
from float_array._runtime.messages import printable, quoted, warn
from float_array.checkpoints import hf_filenames
from float_array.checkpoints.distributed.rank_state import restore_own_state
from float_array.checkpoints.runs import (
    CheckedStore,
    entry_of,
    open_delta,
    version_in_run,
    with_checksums,
)
from float_array.checkpoints.shard_index import is_index, read_index
from float_array.errors import FormatError
from float_array.formats.registry import format_of, read_file
from float_array.formats.safetensors import natural_order
from float_array.storage.file import RandomAccessFile
from float_array.storage.fileobj import bytes_in
from float_array.storage.registry import locate
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import Location, Store
from float_array.weights.description import SkippedEntries, described
from float_array.weights.weight_map import WeightMap

# A save that goes between one file and shards can hide each from one look, but not from several.
_LOOKS = 3
_MOST_SAVES = 100  # that may overtake one load

# The small files of a folder that a load reads, which a far store fetches together.
_OPENED_FIRST = r"((adapter_)?config|modules|.*\.index)\.json"


def load(
    path: str | os.PathLike[str] | IO[bytes] | bytes | bytearray | memoryview,
    *,
    mmap: bool | None = None,
    download: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> WeightMap:
    """The tensors of a file, a shard index or a model folder, or of a file object or bytes.

    The folder of a run means its newest version, and "runs/a@best" or "runs/a@400" another.
    `path` is local, or starts with `s3://`, `gs://`, `az://`, `http(s)://` or `hf://owner/name`.
    What is remote is read by ranges; or with `download`, which is the default for `hf://`, fetched
    once into a cache. `storage_options` goes to obstore.

    A file may be safetensors, torch, npz, npy or GGUF, whatever its name. No code in it is run:
    what is neither an array nor a plain value is skipped, with a warning.

    Reads only headers. The map holds on to one whole version, whoever replaces the checkpoint
    later. Safetensors files are mapped, and the other formats are read, since their own writers
    rewrite a file in place. `mmap=True` maps those too, and `mmap=False` maps nothing.

    Raises FileNotFoundError, PermissionError, ConnectionError, or FormatError for a file that is
    damaged or is no checkpoint.
    """
    if isinstance(path, str | os.PathLike):
        return load_from(locate(path, storage_options, download), mmap)
    return read_file(bytes_in(path))


def load_from(place: Location, mmap: bool | None, as_base: bool = False) -> WeightMap:
    import_lazily("float_array.workers.process.reductions").register()
    try:
        return _load(place, mmap, as_base)
    except FormatError:
        if not place.store.discard_damaged():
            raise
    return _load(place, mmap, as_base)


def _load(given: Location, mmap: bool | None, as_base: bool) -> WeightMap:
    looks, seen = 0, given
    for _ in range(_MOST_SAVES):
        try:
            seen = Location(seen.store.cached_listing(given.path, _OPENED_FIRST), given.path)
            found, folder, config = _find_entry(seen)
            entry = found.open(mmap)
        except (FileNotFoundError, FormatError):
            if (looks := looks + 1) == _LOOKS:
                raise
            continue
        # Its version alone, so that a materialized map does not keep a replaced file on the disk.
        shards: dict[str, Hashable] = {}
        lasting = Location(seen.store, seen.store.absolute(seen.path))
        replaced = partial(_is_replaced, lasting, entry.version, shards)
        if not is_index(entry):
            store = given.store.inner if isinstance(given.store, CheckedStore) else given.store
            weights = read_file(entry) if as_base else _read(entry, store, found.path, mmap)
            break
        if (whole := _read_shards(found.store, entry, shards, replaced)) is not None:
            weights = whole
            break
    else:
        raise FormatError(
            f"{entry.name} seemed to be replaced each time that it was opened. Load it again "
            "when its savers are done."
        )
    restore_own_state(weights, entry)
    if folder is not None:
        modules = _warning(_notes(folder.child(hf_filenames.MODULES)))
        _lacks(
            weights, entry, tuple((at, "a module") for at in hf_filenames.weighted_modules(modules))
        )
    elif hf_filenames.library_name(os.path.basename(found.path)):
        config = _notes(found.sibling(hf_filenames.CONFIG))
    label = printable(without_secrets(given.path))
    home = found.store.real(os.path.dirname(found.path))
    weights._provenance = weights._provenance._replace(label=label, folder=home, replaced=replaced)
    name, options = os.path.basename(found.path), None
    if hf_filenames.library_name(name) == hf_filenames.ADAPTER_FILE or name.endswith(".delta"):
        options = _notes(found.sibling(hf_filenames.ADAPTER_CONFIG))
    return with_description(weights, config, options)


def with_configs(weights: WeightMap, folder: Location, names: Collection[str]) -> WeightMap:
    """`weights`, with the configs of a version's folder, which has the files `names`."""
    folder = (
        with_checksums(folder)
        if {hf_filenames.CONFIG, hf_filenames.ADAPTER_CONFIG} & {*names}
        else folder
    )
    config, options = (
        _notes(folder.child(name)) if name in names else None
        for name in (hf_filenames.CONFIG, hf_filenames.ADAPTER_CONFIG)
    )
    return with_description(weights, config, options)


def with_description(weights: WeightMap, config: Any, adapter_config: Any) -> WeightMap:
    config = config if isinstance(_warning(config), dict | FormatError) else None
    weights.description = weights.description._replace(
        config=config, loaded_config=config, adapter_config=_warning(adapter_config)
    )
    if config is not None:
        shapes = {name: array._fa_source.shape for name, array in weights.items()}
        weights._provenance = weights._provenance._replace(shapes=shapes)
    return weights


def _read(file: RandomAccessFile, store: Store, path: str, mmap: bool | None) -> WeightMap:
    if (kind := format_of(file)) is None or kind.read_at is None:
        return read_file(file)
    load_full = partial(load_from, mmap=mmap, as_base=True)
    return kind.read_at(file, Location(store, path), load_full, open_delta)


def _notes(place: Location) -> Any:
    """A JSON file's content, or the error that whoever needs that content must raise."""
    try:
        return hf_filenames.read_json(place)
    except (ConnectionError, PermissionError, FormatError) as error:
        return FormatError(str(error))


def _warning(notes: Any) -> Any:
    if isinstance(notes, FormatError):
        warn(f"{notes} The weights are opened without it.")
    return notes


def _lacks(weights: WeightMap, entry: RandomAccessFile, things: SkippedEntries) -> None:
    if things:
        weights.description = weights.description._replace(
            skipped=weights.description.skipped + things
        )
        warn(
            f"The model has weights that {entry.name} does not name, so they were skipped: "
            f"{described(things)}. Load them by their own path."
        )


def _find_entry(place: Location) -> tuple[Location, Location | None, Any]:
    """The single file or index that `place` means now, the folder if it means one, and its config.

    A run means its newest version, unless the folder has a checkpoint of its own.
    """
    try:
        found = _find_in(place)
        if found[1] is not None or not place.path or found[0].exists():
            return found
        missing = None
    except FileNotFoundError as error:
        missing = error
    if (version := version_in_run(place)) is not None:
        return _find_in(
            Location(place.store.cached_listing(version.path, _OPENED_FIRST), version.path)
        )
    if missing is not None:
        raise missing
    return found


def _find_in(place: Location) -> tuple[Location, Location | None, Any]:
    if not place.path:  # its children would be those of the working directory
        return place, None, None
    store, path = place = with_checksums(place)
    if not store.seems_folder(path) and (found := _single_or_index(place)):
        return found, None, None
    config = _notes(place.child(hf_filenames.CONFIG))
    if (published := entry_of(place)) is not None:
        return place.child(published), place, config
    # Only a listing, which is one look, may show that neither is there and an older file counts.
    for usual in filter(None, [hf_filenames.named_entry(config), hf_filenames.MODEL_FILE]):
        if found := _single_or_index(place.child(usual)):
            return found, place, config
    if guessed := store.guess(os.path.join(path, name) for name in hf_filenames.USUAL_NAMES):
        return Location(store, guessed), place, config
    if (names := store.names(path)) is None:
        return _single_or_index(place) or place, None, None
    if (chosen := hf_filenames.choose_entry(names, path)) is None:
        raise hf_filenames.no_checkpoint(place)
    return place.child(chosen), place, config


def _single_or_index(place: Location) -> Location | None:
    # An index is found under either of a variant's names, but does not stand for a single file.
    indexes = hf_filenames.index_names(hf_filenames.single_name(os.path.basename(place.path)))
    return next(filter(Location.exists, [place, *map(place.sibling, indexes)]), None)


def _is_replaced(place: Location, then: Hashable, shards: Mapping[str, Hashable]) -> bool:
    """The shards count too: a bucket tells versions apart by content, and indexes may be alike."""
    try:
        store = place.store.cached_listing(place.path, re.escape(hf_filenames.CONFIG))
        entry = _find_entry(Location(store, place.path))[0]
        paths = [entry.path, *(entry.sibling(shard).path for shard in shards)]
        return store.map_concurrent(entry.store.version, paths) != [then, *shards.values()]
    except ConnectionError:
        raise
    except (OSError, FormatError):
        return True


def _read_shards(
    store: Store,
    index: RandomAccessFile,
    versions: dict[str, Hashable],
    replaced: Callable[[], bool],
) -> WeightMap | None:
    """None if a save replaced the index before all its shards were open. Notes their `versions`."""
    shard_of = read_index(index)

    def opened(shard: str) -> RandomAccessFile | None:
        try:
            return index.open_sibling(shard)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                raise
            return None

    names = list(dict.fromkeys(shard_of.values()))
    found = zip(names, store.map_concurrent(opened, names), strict=True)
    files = {shard: file for shard, file in found if file is not None}
    versions.update({shard: file.version for shard, file in files.items()})
    if replaced():
        return None
    if missing := [shard for shard in names if shard not in files]:
        if store.cached_listing(index.path).version(
            os.path.join(os.path.dirname(index.path), missing[0])
        ):
            return None  # it has come since, with an index just like this one
        raise FormatError(
            f"{index.name} names the shard {quoted(missing[0])}, which is missing. Download it too."
        )
    shards = dict(zip(files, store.map_concurrent(read_file, files.values()), strict=True))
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
    skipped = [thing for contents in shards.values() for thing in contents.description.skipped]
    tests = [test for contents in shards.values() for test in contents._provenance.unverified]
    weights.description = weights.description._replace(skipped=tuple(skipped))
    weights._provenance = weights._provenance._replace(unverified=tuple(tests))
    stray = [(n, f"in {shard}") for shard, held in shards.items() for n in held if n not in weights]
    _lacks(weights, index, tuple(stray))
    return weights
