"""Open a checkpoint."""

import errno
import os
from functools import partial
from pathlib import Path

from float_array._runtime.text import printable, quoted
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints import hub
from float_array.checkpoints.folders import MODEL_FILE, choose_entry
from float_array.checkpoints.formats.detect import read_file
from float_array.checkpoints.formats.safetensors import natural_order
from float_array.checkpoints.index import INDEX_SUFFIX, is_index, read_index
from float_array.chunks.files import OpenFile
from float_array.errors import FormatError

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
    path = hub.download(str(path)) if hub.is_hub(path) else os.path.expanduser(path)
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
            weights._origin = weights._origin._replace(replaced=replaced)
            return weights


def _find_entry(path: str) -> str:
    """The single file or the index that `path` stands for now."""
    if not os.path.isdir(path):
        sharded = not os.path.exists(path) and os.path.exists(path + INDEX_SUFFIX)
        return path + INDEX_SUFFIX if sharded else path
    # Only a listing, which is one look, may show that neither is there and an older file counts.
    for usual in MODEL_FILE, MODEL_FILE + INDEX_SUFFIX:
        if os.path.exists(os.path.join(path, usual)):
            return os.path.join(path, usual)
    name = choose_entry(os.listdir(path), path)
    if name is None:
        raise FileNotFoundError(errno.ENOENT, f"No {MODEL_FILE} or other checkpoint in", path)
    return os.path.join(path, name)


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
    return weights
