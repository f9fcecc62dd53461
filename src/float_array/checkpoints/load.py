"""`load`: find the checkpoint that a path refers to, and open it as a weight map.

`verified` and `find_damage` check the checksums that `load` skips because they need a full read.
"""

import errno
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

from float_array._runtime.imports import import_lazily
from float_array._runtime.messages import format_list, printable, quoted, warn
from float_array._runtime.parallel import parallel_for
from float_array.checkpoints import filenames
from float_array.checkpoints.distributed.rank_state import restore_own_state
from float_array.checkpoints.filenames import ADAPTER_CONFIG, CONFIG, library_name, read_json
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
from float_array.hf.quantization import settings_in
from float_array.hf.quantization_files import find_quantization_file
from float_array.sources.base import Source
from float_array.sources.file import FileTensor
from float_array.storage.file import RandomAccessFile
from float_array.storage.fileobj import open_file_object
from float_array.storage.registry import locate
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import Location, Store, join_path
from float_array.weights.description import Damage, SkippedEntries, format_skipped
from float_array.weights.weight_map import WeightMap

# While a save replaces a single file by shards, or the reverse, one search can miss both.
_FIND_ATTEMPTS = 3
_OPEN_ATTEMPTS = 100  # concurrent saves may replace the checkpoint this often during one load

# The small JSON files that a load reads. A remote store prefetches them together.
_PREFETCHED = r"((adapter_)?config|modules|.*\.index)\.json"


class _Entry(NamedTuple):
    """The file that a path given to `load` leads to: a single weights file or a shard index."""

    location: Location
    folder: Location | None = None  # set if the path names a model folder
    config: Any = None  # that folder's config.json, or the FormatError from reading it


def load(
    path: str | os.PathLike[str] | IO[bytes] | bytes | bytearray | memoryview,
    *,
    mmap: bool | None = None,
    download: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> WeightMap:
    """Open a checkpoint, and return its tensors as a weight map of lazy arrays.

    The call blocks while it reads the file headers, or while it downloads with `download`. It
    copies no tensor data: values are memory-mapped or read when they are used. The map always shows
    one complete version of the checkpoint, even if another process saves over it later.

    The format (safetensors, torch, npz, npy or GGUF) is detected from the file's content. No code
    in the file is run. An entry that is neither an array nor a plain value is skipped with a
    warning.

    Args:
        path: A weights file, a shard index, a model folder, a binary file object, or a file's
            bytes. A path is local, or a URL that starts with `s3://`, `gs://`, `az://`,
            `http(s)://` or `hf://owner/name`. A channel's folder means its newest version,
            "runs/a@400" means version 400, and "runs/a@best" the version pinned as "best".
        mmap: Whether to memory-map the files. By default only safetensors files are mapped,
            because the writers of other formats overwrite a file in place, which would change
            or invalidate a mapping. True maps the other formats too, and False maps nothing.
        download: Whether to download remote files once into a local cache, instead of reading
            byte ranges on demand. The default is True for `hf://` and False otherwise.
        storage_options: Settings for a remote store, such as credentials, passed to obstore.

    Returns:
        A `WeightMap` of the tensors, with the checkpoint's metadata and config.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        PermissionError: The checkpoint may not be read.
        ConnectionError: A remote store cannot be reached.
        FormatError: A file is corrupt or truncated, or is not a checkpoint.
    """
    if isinstance(path, str | os.PathLike):
        return load_from(locate(path, storage_options, download), mmap)
    return read_file(open_file_object(path))


def load_from(location: Location, mmap: bool | None, as_base: bool = False) -> WeightMap:
    """Load the checkpoint at `location`, downloading it again if a cached copy is corrupt.

    `as_base` means that a delta file will be applied to these weights, so they must be stored in
    full, and not as another delta.
    """
    import_lazily("float_array.workers.process.reductions").register()
    try:
        return _load(location, mmap, as_base)
    except FormatError:
        if not location.store.discard_damaged():
            raise
    return _load(location, mmap, as_base)


def _load(requested: Location, mmap: bool | None, as_base: bool) -> WeightMap:
    """Open the checkpoint at `requested` as a weight map, with its configs and its origin.

    In a distributed job, this rank also gets back any values that only it saved.
    """
    weights, entry, file = _read_current_version(requested, mmap, as_base)
    restore_own_state(weights, file)
    if entry.folder is not None:
        _record_skipped(weights, file, _modules_with_weights(entry.folder))
    weights._provenance = weights._provenance._replace(
        label=printable(without_secrets(requested.path)),
        folder=entry.location.store.real(os.path.dirname(entry.location.path)),
    )
    config, adapter_config = _configs_of(entry)
    if _has_side_files(entry) and not settings_in(config):
        beside = entry.location.sibling
        found = find_quantization_file(weights, lambda x: _warn_if_error(_json_or_error(beside(x))))
        weights.description = weights.description._replace(quantization_file=found)
    return with_description(weights, config, adapter_config)


def _read_current_version(
    requested: Location, mmap: bool | None, as_base: bool
) -> tuple[WeightMap, _Entry, RandomAccessFile]:
    """Open a checkpoint's files and read their headers, retrying if a save replaces them.

    Returns the weight map, where the weights file or shard index was found, and that open file.
    """
    (store, path), failures = requested, 0
    for _ in range(_OPEN_ATTEMPTS):
        try:
            store = store.cached_listing(path, _PREFETCHED)
            entry = _find_entry(Location(store, path))
            file = entry.location.open(mmap)
        except (FileNotFoundError, FormatError):
            if (failures := failures + 1) == _FIND_ATTEMPTS:
                raise
            continue
        # `replaced` holds no open file, or a materialized map would keep an old file on disk.
        shards: dict[str, Hashable] = {}
        replaced = partial(_is_replaced, store, store.absolute(path), file.version, shards)
        if is_index(file):
            weights = _read_shards(entry.location.store, file, shards, replaced)
        elif as_base:
            weights = read_file(file)
        else:
            weights = _read_single(file, requested.store, entry.location.path, mmap)
        if weights is not None:
            weights._provenance = weights._provenance._replace(replaced=replaced)
            return weights, entry, file
    raise FormatError(
        f"{file.name} seemed to be replaced each time that it was opened. Load it again "
        "when the processes that save to it have finished."
    )


def _modules_with_weights(folder: Location) -> SkippedEntries:
    """Return the subfolders of a sentence-transformers model that have their own weights."""
    modules = _warn_if_error(_json_or_error(folder.child(filenames.MODULES)))
    return tuple(
        (str(module["path"]), "a module")
        for module in (modules if isinstance(modules, list) else [])
        if isinstance(module, dict) and module.get("path") and "type" in module
        if not str(module["type"]).endswith((".Pooling", "SpladePooling", "Normalize", "Dropout"))
    )


def _has_side_files(entry: _Entry) -> bool:
    """Return whether the configs beside a checkpoint are known to describe that checkpoint.

    A file with a nonstandard name may have nothing to do with them, unless its folder was loaded.
    """
    return entry.folder is not None or bool(library_name(os.path.basename(entry.location.path)))


def _configs_of(entry: _Entry) -> tuple[Any, Any]:
    """Return the contents of a checkpoint's config.json and adapter_config.json.

    Each result is None if there is no such config, or a FormatError if it cannot be read.
    """
    name, config, adapter_config = os.path.basename(entry.location.path), entry.config, None
    if entry.folder is None and _has_side_files(entry):
        config = _json_or_error(entry.location.sibling(CONFIG))
    if library_name(name) == filenames.ADAPTER_FILE or name.endswith(".delta"):
        adapter_config = _json_or_error(entry.location.sibling(ADAPTER_CONFIG))
    return config, adapter_config


def with_configs(weights: WeightMap, folder: Location, names: Collection[str]) -> WeightMap:
    """Attach to `weights` the model and adapter configs in the folder of a channel's version.

    `names` lists the files in `folder`. Returns `weights`.
    """
    if CONFIG in names or ADAPTER_CONFIG in names:
        folder = with_checksums(folder)
    configs = {x: _json_or_error(folder.child(x)) for x in (CONFIG, ADAPTER_CONFIG) if x in names}
    return with_description(weights, configs.get(CONFIG), configs.get(ADAPTER_CONFIG))


def with_description(weights: WeightMap, config: Any, adapter_config: Any) -> WeightMap:
    """Attach a model config and an adapter config to `weights` in place, and return `weights`.

    Either config may be None, or the FormatError from reading it, which gives a warning.
    """
    config = config if isinstance(_warn_if_error(config), dict | FormatError) else None
    weights.description = weights.description._replace(
        config=config, loaded_config=config, adapter_config=_warn_if_error(adapter_config)
    )
    if config is not None:
        shapes = {name: array._fa_source.shape for name, array in weights.items()}
        weights._provenance = weights._provenance._replace(shapes=shapes)
    return weights


def _read_single(file: RandomAccessFile, store: Store, path: str, mmap: bool | None) -> WeightMap:
    """Return the tensors of an unsharded checkpoint as lazy arrays.

    If `file` is a delta, which holds only changes, the earlier versions that it needs are opened
    too.
    """
    if (kind := format_of(file)) is None or kind.read_at is None:
        return read_file(file)
    store = store.inner if isinstance(store, CheckedStore) else store
    load_full = partial(load_from, mmap=mmap, as_base=True)
    return kind.read_at(file, Location(store, path), load_full, open_delta)


def _json_or_error(location: Location) -> Any:
    """Return a JSON file's content, None if it is absent, or a FormatError if it is unreadable.

    The error is raised later, and only by code that needs the content.
    """
    try:
        return read_json(location)
    except (ConnectionError, PermissionError, FormatError) as error:
        return FormatError(str(error))


def _warn_if_error(content: Any) -> Any:
    if isinstance(content, FormatError):
        warn(f"{content} The weights are opened without it.")
    return content


def _record_skipped(weights: WeightMap, file: RandomAccessFile, skipped: SkippedEntries) -> None:
    """Warn that the weights in `skipped` were not loaded, and list them in `weights.description`.

    They belong to the model, but the weights file or shard index `file` does not name them.
    """
    if skipped:
        description = weights.description
        weights.description = description._replace(skipped=description.skipped + skipped)
        warn(
            f"The model has weights that {file.name} does not name, so they were skipped: "
            f"{format_skipped(skipped)}. Load them by their own path."
        )


def _find_entry(location: Location) -> _Entry:
    """Find the weights file or index that `location` refers to at this moment.

    A channel's folder refers to its newest version, unless it directly contains a checkpoint.
    """
    try:
        entry = _find_outside_run(location)
        if entry.folder is not None or not location.path or entry.location.exists():
            return entry
        missing = None
    except FileNotFoundError as error:
        missing = error
    if (version := version_in_run(location)) is not None:
        store = location.store.cached_listing(version.path, _PREFETCHED)
        return _find_outside_run(Location(store, version.path))
    if missing is not None:
        raise missing
    return entry


def _find_outside_run(location: Location) -> _Entry:
    """Find the weights file or shard index of a path to a checkpoint or a model folder.

    The path is not searched for the numbered versions of a channel.
    """
    if not location.path:  # an empty path must not mean the working directory
        return _Entry(location)
    store, path = location = with_checksums(location)
    if not store.seems_folder(path) and (found := _single_or_index(location)):
        return _Entry(found)
    config = _json_or_error(location.child(CONFIG))
    if (published := entry_of(location)) is not None:
        return _Entry(location.child(published), location, config)
    # Other names are chosen only from one listing. With separate lookups, a concurrent save could
    # hide both the single file and the index, and an older file would be loaded instead.
    for usual in filter(None, [filenames.named_entry(config), filenames.MODEL_FILE]):
        if found := _single_or_index(location.child(usual)):
            return _Entry(found, location, config)
    if guessed := store.guess(join_path(path, name) for name in filenames.USUAL_NAMES):
        return _Entry(Location(store, guessed), location, config)
    if (names := store.names(path)) is None:
        return _Entry(_single_or_index(location) or location)
    if (chosen := filenames.choose_entry(names, path)) is None:
        raise _no_checkpoint(location)
    return _Entry(location.child(chosen), location, config)


def _no_checkpoint(folder: Location) -> FileNotFoundError:
    """Return the error for a folder that has no weights.

    For a diffusers pipeline, the message lists the subfolders that can be loaded instead.
    """
    text = f"No {filenames.MODEL_FILE} or other checkpoint in this folder"
    if isinstance(index := read_json(folder.child(filenames.PIPELINE)), dict):
        parts = [name for name, kind in index.items() if isinstance(kind, list) and any(kind)]
        names = format_list(parts)
        text = f"A pipeline's weights are in its parts. Name one of {names} in this folder"
    return FileNotFoundError(errno.ENOENT, text, folder.path)


def _single_or_index(location: Location) -> Location | None:
    """Return `location` if that file exists, or else its shard index if one exists, or None.

    The index of a variant such as fp16 has two possible names, and either name finds the other. If
    `location` names an index, the unsharded file is never returned.
    """
    indexes = filenames.index_names(filenames.unsharded_name(os.path.basename(location.path)))
    return next(filter(Location.exists, [location, *map(location.sibling, indexes)]), None)


def _is_replaced(
    store: Store, path: str, version: Hashable, shards: Mapping[str, Hashable]
) -> bool:
    """Return whether the checkpoint at `path` has been overwritten or deleted since it was loaded.

    `version` identifies the weights file or shard index as it was then, for example by its ETag,
    and `shards` does the same for each shard. The shards are compared too, because two different
    checkpoints can have identical indexes, which in a bucket have the same ETag.
    """
    try:
        store = store.cached_listing(path, re.escape(CONFIG))
        entry = _find_entry(Location(store, path)).location
        paths = [entry.path, *(entry.sibling(shard).path for shard in shards)]
        return store.map_concurrent(entry.store.version, paths) != [version, *shards.values()]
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
    """Open all the shards that the shard index `index` lists, and return one weight map.

    Each shard's file version, such as its ETag, is recorded in `versions`. Returns None if another
    save replaced the checkpoint before all the shards were open.
    """
    shard_of = read_index(index)

    def open_shard(shard: str) -> RandomAccessFile | None:
        try:
            return index.open_sibling(shard)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                raise
            return None

    names = list(dict.fromkeys(shard_of.values()))
    found = zip(names, store.map_concurrent(open_shard, names), strict=True)
    files = {shard: file for shard, file in found if file is not None}
    versions.update({shard: file.version for shard, file in files.items()})
    if replaced():
        return None
    if missing := [shard for shard in names if shard not in files]:
        if Location(store.cached_listing(index.path), index.path).sibling(missing[0]).exists():
            return None  # a save has just written that shard, and an identical index
        raise FormatError(
            f"{index.name} names the shard {quoted(missing[0])}, which is missing. Download it too."
        )
    shards = dict(zip(files, store.map_concurrent(read_file, files.values()), strict=True))
    return _join_shards(index, shard_of, shards)


def _join_shards(
    index: RandomAccessFile, shard_of: Mapping[str, str], shards: Mapping[str, WeightMap]
) -> WeightMap:
    """Build one weight map that takes each tensor from the shard that the index names for it."""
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
    skipped = [x for contents in shards.values() for x in contents.description.skipped]
    checks = [x for contents in shards.values() for x in contents._provenance.unverified]
    weights.description = weights.description._replace(skipped=tuple(skipped))
    weights._provenance = weights._provenance._replace(unverified=tuple(checks))
    extra = [(n, f"in {shard}") for shard in shards for n in shards[shard] if n not in weights]
    _record_skipped(weights, index, tuple(extra))
    return weights


def verified(weights: WeightMap) -> WeightMap:
    """Verify the checksums in the files that `weights` was loaded from, and return `weights`.

    This reads the data that `load` left unverified. Raises FormatError if a checksum is wrong.
    """
    for _, error in find_damage(weights):
        raise error
    return weights


def find_damage(weights: WeightMap) -> Iterator[tuple[list[str], FormatError]]:
    """Verify the checksums in the files that `weights` was loaded from, and yield each failure.

    A failure is a pair: the names of the corrupt tensors, and an error that describes it.
    """
    found: list[Damage | None] = []
    parallel_for(lambda check: found.append(check()), weights._provenance.unverified)
    for damage in sorted(filter(None, found), key=lambda each: str(each.error)):
        names = [name for name, x in weights.items() if _is_stored_in(x._fa_source, damage)]
        affected = f" It holds {format_list(names, 5)}." if names else ""
        yield names, FormatError(f"{damage.error}{affected}")


def _is_stored_in(source: Source, damage: Damage) -> bool:
    """Return whether the tensor of `source` starts in the corrupt byte range `damage` of a file."""
    while not isinstance(source := source.resolve_nowait(), FileTensor):
        # A view or a decoder has a `source`, and a packed tensor has its `packed` bytes.
        inner = getattr(source, "source", None) or getattr(source, "packed", None)
        if inner is None:
            return False
        source = inner
    return source.file is damage.file and damage.start <= source.offset < damage.stop
