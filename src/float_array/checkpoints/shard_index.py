"""The index of a sharded checkpoint: JSON that says which file holds each tensor."""

import json
import posixpath
import re
from collections.abc import Mapping

from float_array._runtime.messages import quoted
from float_array.errors import FormatError
from float_array.formats.registry import format_of
from float_array.formats.safetensors import unique_keys
from float_array.formats.validation import MAX_HEADER_BYTES
from float_array.storage.file import RandomAccessFile
from float_array.storage.store import is_relative

INDEX_SUFFIX = ".index.json"


def is_index(file: RandomAccessFile) -> bool:
    """Return whether the file is a shard index (JSON, valid or not) rather than a tensor file."""
    if format_of(file) is not None:
        return False
    start = file.head(64)
    return file.path.endswith(".json") or re.match(rb'\s*\{\s*"', start) is not None


def read_index(file: RandomAccessFile) -> dict[str, str]:
    """Parse a shard index. Return each tensor's shard, as a path inside the index's folder."""

    def invalid(cause: str) -> FormatError:
        return FormatError(
            f"{file.name} is not a valid shard index: {cause}. Correct it, or download it again."
        )

    format_of(file)  # raises a specific error for a Git LFS pointer, a web page and so on
    if not file.size:
        raise invalid("it is empty")
    if file.size > MAX_HEADER_BYTES:
        raise invalid(f"it has {file.size} bytes, and the limit is {MAX_HEADER_BYTES}")
    try:
        index = json.loads(file.read(0, file.size), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise invalid(f"it is not valid JSON ({error})") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict):
        raise invalid('it has no "weight_map" object')
    checked: dict[str, str] = {}
    for name, shard in shards.items():
        if not isinstance(shard, str) or not shard.isprintable() or not shard:
            raise invalid(f"the shard of {quoted(name)} is not a file name")
        if shard not in checked:
            # Symlinks are not resolved, since those in a Hugging Face cache lead outside.
            checked[shard] = path = posixpath.normpath(shard)
            if path != "." and not is_relative(path):
                raise FormatError(
                    f"{file.name} puts {quoted(name)} in {quoted(shard)}, outside its own folder. "
                    "Move the shard beside the index, and name it there."
                )
    return {name: checked[shard] for name, shard in shards.items()}


def index_bytes(shards: Mapping[str, str], total_size: int) -> bytes:
    """Return the content of an index file, given the name of each tensor's shard."""
    index = {"metadata": {"total_size": total_size}, "weight_map": shards}
    return json.dumps(index, indent=2).encode() + b"\n"
