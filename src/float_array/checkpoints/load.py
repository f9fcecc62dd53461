"""Open a checkpoint."""

import errno
import os
from functools import partial
from pathlib import Path
from typing import Any

from float_array._runtime.caller import warn
from float_array._runtime.text import printable, quoted
from float_array.arrays.origin import Omissions, described
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints import folders, hub
from float_array.checkpoints.destination import local_path
from float_array.checkpoints.formats.safetensors import natural_order
from float_array.checkpoints.formats.table import read_file
from float_array.checkpoints.index import is_index, read_index
from float_array.errors import FormatError
from float_array.storage.files import OpenFile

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
    if hub.is_hub(path):
        path, folder = hub.download(str(path))
    else:
        path = local_path(path)
        folder = path if os.path.isdir(path) else None
    looks = 0
    while True:
        try:
            entry = OpenFile.open(_find_entry(path), mmap)
        except (FileNotFoundError, FormatError):
            if (looks := looks + 1) == _LOOKS:
                raise
            continue
        # Its status alone, so that a materialized map does not keep a replaced file on the disk.
        replaced = partial(_is_replaced, str(Path(path).absolute()), entry.descriptor.status)
        weights = _read_shards(entry, replaced) if is_index(entry) else read_file(entry)
        if weights is not None:
            break
    beside, name = os.path.split(entry.path)
    config = _config(folder or beside) if folder or folders.library_name(name) else None
    weights._origin = weights._origin._replace(replaced=replaced, config=config)
    if folder:
        modules = folders.read_json(os.path.join(folder, folders.MODULES))
        _lacks(weights, entry, tuple((at, "a module") for at in folders.weighted_modules(modules)))
    return weights


def _config(folder: str) -> Any:
    return folders.read_json(os.path.join(folder, folders.CONFIG))


def _lacks(weights: WeightMap, entry: OpenFile, things: Omissions) -> None:
    if things:
        weights._origin = weights._origin._replace(skipped=weights._origin.skipped + things)
        warn(
            f"The model has weights that {entry.name} does not name, so they were skipped: "
            f"{described(things)}. Load them by their own path."
        )


def _find_entry(path: str) -> str:
    """The single file or the index that `path` stands for now."""
    if not os.path.isdir(path):
        beside, name = os.path.split(path)
        # An index is found under either of a variant's names, but does not stand for a single file.
        single = os.path.join(beside, folders.single_name(name))
        return next(filter(os.path.exists, [path, *folders.index_names(single)]), path)
    # Only a listing, which is one look, may show that neither is there and an older file counts.
    for usual in filter(None, [folders.named_entry(_config(path)), folders.MODEL_FILE]):
        single = os.path.join(path, usual)
        if found := next(filter(os.path.exists, [single, *folders.index_names(single)]), None):
            return found
    if (chosen := folders.choose_entry(os.listdir(path), path)) is None:
        raise folders.no_checkpoint(path, os.path.join(path, folders.PIPELINE))
    return os.path.join(path, chosen)


def _is_replaced(path: str, then: os.stat_result) -> bool:
    try:
        now = os.stat(_find_entry(path))
    except (OSError, FormatError):
        return True
    same = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
    return not (same and os.path.samestat(now, then))


def _read_shards(index: OpenFile, replaced: partial[bool]) -> WeightMap | None:
    """None if a save replaced the index before all its shards were open."""
    shard_of = read_index(index)
    files = {}
    for shard in dict.fromkeys(shard_of.values()):
        try:
            files[shard] = OpenFile.open(
                os.path.join(os.path.dirname(index.path), shard), index.mmap
            )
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
