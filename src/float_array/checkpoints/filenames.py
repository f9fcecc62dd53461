"""The standard file names in a model folder, and the rules that pick its checkpoint.

The names are those of transformers, diffusers, PEFT and similar libraries. A checkpoint's *entry*
is the file that is opened first: either its single weights file, or the index of its shards.
"""

import json
import os
import re
from collections.abc import Collection
from typing import Any

from float_array._runtime.messages import format_list, printable
from float_array.checkpoints.shard_index import INDEX_SUFFIX
from float_array.errors import FormatError
from float_array.formats.registry import suffixes
from float_array.formats.validation import MAX_HEADER_BYTES, over_limit
from float_array.storage.store import Location, is_relative, join_path

MODEL_FILE = "model.safetensors"
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE = "model_index.json"  # of diffusers
MODULES = "modules.json"  # of sentence-transformers
WEIGHTS_KEY = "transformers_weights"  # a config entry that overrides the usual file names
DCP_METADATA = (".metadata", "__0.metadata")  # the entry file of a torch distributed checkpoint
_DCP_FILE = re.compile(r"__\d+(_\d+\.distcp|\.metadata)")

# The safetensors file that each library looks for, and the torch file that it falls back to.
_TORCH_NAMES = {
    MODEL_FILE: "pytorch_model.bin",
    DIFFUSERS_FILE: "diffusion_pytorch_model.bin",
    ADAPTER_FILE: "adapter_model.bin",
    "pytorch_lora_weights.safetensors": "pytorch_lora_weights.bin",
    "learned_embeds.safetensors": "learned_embeds.bin",
    "open_clip_model.safetensors": "open_clip_pytorch_model.bin",
    "consolidated.safetensors": "consolidated.pth",
}
_STANDARD_NAME = {name: pair[0] for pair in _TORCH_NAMES.items() for name in pair}

# In order of preference. A single file is preferred to an index, as in transformers.
USUAL_NAMES = tuple(name + end for name in list(_STANDARD_NAME)[:6] for end in ("", INDEX_SUFFIX))
_PREFERRED_SUFFIXES = (".safetensors" + INDEX_SUFFIX, ".safetensors", ".bin" + INDEX_SUFFIX)

# What a shard adds to its checkpoint's name. Shards that replace others may have a ".new" tag.
SHARD_PATTERN = r"-\d{5,}-of-\d{5,}(\.new-[0-9a-f]{8})?"
RANKS_PATTERN = r"\.ranks-[0-9a-f]{8}"  # the suffix of the file that holds per-rank state
_VARIANT = re.compile(r"(\w+)\.([\w-]+)(\.safetensors|\.bin)")
_VARIANT_INDEX = re.compile(r"(\w+)(\.safetensors|\.bin)\.index\.([\w-]+)\.json")

# Hidden files and a trainer's state files, which must not be mistaken for the weights.
_NOT_WEIGHTS = re.compile(r"\.|(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.")


class AmbiguousFolder(FormatError):
    """Raised when a folder has several checkpoints, so that the user must name one."""


def split_variant(name: str) -> tuple[str, str | None]:
    """Split a name such as "model.fp16.safetensors" into ("model.safetensors", "fp16").

    The second item is the variant. It is None if the name has no variant.
    """
    match = _VARIANT.fullmatch(name)
    if match and match[1] + match[3] in _STANDARD_NAME:
        return match[1] + match[3], match[2]
    return name, None


def index_names(path: str) -> list[str]:
    """Return the possible paths of the shard index for the weights file `path`, best first.

    For example, "model.safetensors" gives ["model.safetensors.index.json"].
    """
    folder, name = os.path.split(path)
    plain, variant = split_variant(name)
    special = [join_path(folder, f"{plain}.index.{variant}.json")] if variant else []
    return [*special, path + INDEX_SUFFIX]


def unsharded_name(name: str) -> str:
    """Turn an index's name into the unsharded file's name. Return any other name unchanged.

    For example, "model.safetensors.index.json" becomes "model.safetensors".
    """
    match = _VARIANT_INDEX.fullmatch(name)
    return f"{match[1]}.{match[3]}{match[2]}" if match else name.removesuffix(INDEX_SUFFIX)


def checkpoint_of(name: str) -> str:
    """Return the name that a checkpoint would have as one file, given one of its files' names.

    For example, "model-00001-of-00002.safetensors" gives "model.safetensors".
    """
    if _DCP_FILE.fullmatch(name):
        return DCP_METADATA[0]
    return re.sub(SHARD_PATTERN, "", unsharded_name(name))


def library_name(name: str, *, variant: bool = False) -> str | None:
    """Return the standard safetensors file name of the library that uses the file `name`.

    For example, transformers' "pytorch_model.bin" gives "model.safetensors". The result is None if
    `name` is not a standard name of any known library. With `variant`, a tag such as ".fp16" is
    preserved.
    """
    plain, tag = split_variant(checkpoint_of(name))
    found = _STANDARD_NAME.get(plain)
    return found.replace(".", f".{tag}.") if found and tag and variant else found


def read_json(location: Location) -> Any:
    """Return the parsed content of a small JSON file, or None if the file does not exist.

    Raises FormatError if the file is invalid or too large, and PermissionError if it is unreadable.
    """
    try:
        if not location.exists():
            return None
        file = location.open()
    except FileNotFoundError:
        return None
    if file.size > MAX_HEADER_BYTES:
        raise over_limit(file, "bytes of JSON", MAX_HEADER_BYTES)
    content = file.read(0, file.size)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"{file.name} is not valid JSON ({printable(str(error))}). Correct it, or remove it."
        ) from None


def named_entry(config: Any) -> str | None:
    """Return the weights file that a config.json names in "transformers_weights", or None.

    The name of a shard index is returned without its index suffix. A name that leads outside the
    model folder is ignored.
    """
    name = config.get(WEIGHTS_KEY) if isinstance(config, dict) else None
    if not isinstance(name, str) or not name.isprintable() or not _is_inside(name):
        return None
    return unsharded_name(name)


def _is_inside(name: str) -> bool:
    return is_relative("/".join(part for part in name.split("/") if part != "."))


def choose_entry(names: Collection[str], folder: str) -> str | None:
    """Choose the weights file or index to load from the file `names` in a folder.

    Returns None if there is no checkpoint. Raises FormatError if there are several checkpoints, or
    shards without an index.
    """
    for name in USUAL_NAMES:
        if name in names:
            return name
    normalized = {n if unsharded_name(n) == n else unsharded_name(n) + INDEX_SUFFIX for n in names}
    for suffix in (*_PREFERRED_SUFFIXES, suffixes()):
        if suffix not in _PREFERRED_SUFFIXES and any(map(_DCP_FILE.fullmatch, names)):
            return _distributed_entry(names, folder)
        found = sorted(n for n in normalized if n.endswith(suffix) and not _NOT_WEIGHTS.match(n))
        shards = [n for n in found if re.search(SHARD_PATTERN, n) and not n.endswith(".gguf")]
        if shards and len(shards) == len(found):
            raise FormatError(
                f"{printable(folder)} has shards ({format_list(shards, 3)}) but no index. "
                f"Download the *{INDEX_SUFFIX} file too, or name one shard to load just that."
            )
        if len(set(map(checkpoint_of, found))) > 1:
            raise _ambiguous(folder, found)
        if found:
            single = unsharded_name(min(found, key=len))
            return next(name for name in (single, *index_names(single)) if name in names)
    return None


def _distributed_entry(names: Collection[str], folder: str) -> str:
    """Return the name of the metadata file of a torch distributed checkpoint."""
    found = [name for name in DCP_METADATA if name in names]
    if not found:
        raise FormatError(
            f"{printable(folder)} has files of a torch distributed checkpoint, but no "
            f"{DCP_METADATA[0]}. Its save did not finish, or a copy skipped that hidden file."
        )
    if len(found) > 1:
        raise _ambiguous(folder, found)
    return found[0]


def _ambiguous(folder: str, names: list[str]) -> AmbiguousFolder:
    return AmbiguousFolder(
        f"{printable(folder)} has several checkpoints: {format_list(names)}. Name just one."
    )
