"""What the files of a model folder are called, and which of them is its checkpoint."""

import errno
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
from float_array.storage.store import Location

MODEL_FILE = "model.safetensors"
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE = "model_index.json"  # of diffusers
MODULES = "modules.json"  # of sentence-transformers
WEIGHTS_KEY = "transformers_weights"  # in a config, names the checkpoint, and wins
DISTRIBUTED = (".metadata", "__0.metadata")  # of torch's ranks, or of the first of them
_OF_RANKS = re.compile(r"__\d+(_\d+\.distcp|\.metadata)")

# What each library looks for, and failing that, its torch file.
_LIBRARIES = {
    MODEL_FILE: "pytorch_model.bin",
    DIFFUSERS_FILE: "diffusion_pytorch_model.bin",
    ADAPTER_FILE: "adapter_model.bin",
    "pytorch_lora_weights.safetensors": "pytorch_lora_weights.bin",
    "learned_embeds.safetensors": "learned_embeds.bin",
    "open_clip_model.safetensors": "open_clip_pytorch_model.bin",
    "consolidated.safetensors": "consolidated.pth",
}
_WRITTEN_AS = {name: pair[0] for pair in _LIBRARIES.items() for name in pair}

# In order of preference. A single file goes before an index, as in transformers.
USUAL_NAMES = tuple(name + end for name in list(_WRITTEN_AS)[:6] for end in ("", INDEX_SUFFIX))
_PREFERRED = (".safetensors" + INDEX_SUFFIX, ".safetensors", ".bin" + INDEX_SUFFIX)

# What a shard adds to its checkpoint's name. While a save replaces shards, the new ones have a tag.
SHARD_MARK = r"-\d{5,}-of-\d{5,}(\.new-[0-9a-f]{8})?"
RANKS_MARK = r"\.ranks-[0-9a-f]{8}"  # in place of the suffix, for what differs by rank
_VARIANT = re.compile(r"(\w+)\.([\w-]+)(\.safetensors|\.bin)")
_VARIANT_INDEX = re.compile(r"(\w+)(\.safetensors|\.bin)\.index\.([\w-]+)\.json")

# What a trainer leaves beside the weights, and must not be taken for them.
_NOT_WEIGHTS = re.compile(r"\.|(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.")


class AmbiguousFolder(FormatError):
    """A folder has several checkpoints."""


def split_variant(name: str) -> tuple[str, str | None]:
    """`model.fp16.safetensors` is the variant "fp16" of `model.safetensors`."""
    match = _VARIANT.fullmatch(name)
    if match and match[1] + match[3] in _WRITTEN_AS:
        return match[1] + match[3], match[2]
    return name, None


def index_names(path: str) -> list[str]:
    """What the index of the single file `path` may be called, in order of preference."""
    folder, name = os.path.split(path)
    plain, variant = split_variant(name)
    special = [os.path.join(folder, f"{plain}.index.{variant}.json")] if variant else []
    return [*special, path + INDEX_SUFFIX]


def single_name(name: str) -> str:
    """The name of the single file that an index stands for. Any other name as it is."""
    match = _VARIANT_INDEX.fullmatch(name)
    return f"{match[1]}.{match[3]}{match[2]}" if match else name.removesuffix(INDEX_SUFFIX)


def checkpoint_of(name: str) -> str:
    """The name of the single file that a shard or an index is a part of."""
    if _OF_RANKS.fullmatch(name):
        return DISTRIBUTED[0]
    return re.sub(SHARD_MARK, "", single_name(name))


def library_name(name: str, *, variant: bool = False) -> str | None:
    """What the library that reads the file `name` calls safetensors. None if it is of none."""
    plain, tag = split_variant(checkpoint_of(name))
    found = _WRITTEN_AS.get(plain)
    return found.replace(".", f".{tag}.") if found and tag and variant else found


def read_json(place: Location) -> Any:
    """A small file's content, or None if it is absent. Raises FormatError, or PermissionError."""
    try:
        file = place.open() if place.exists() else None
    except FileNotFoundError:
        return None
    if file is None:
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


def json_bytes(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def named_entry(config: Any) -> str | None:
    """The checkpoint that a config names, as a single file inside its folder."""
    name = config.get(WEIGHTS_KEY) if isinstance(config, dict) else None
    if not isinstance(name, str) or not name.isprintable() or {"", ".."} & set(name.split("/")):
        return None
    return single_name(name)


def choose_entry(names: Collection[str], folder: str) -> str | None:
    """The file to load among a folder's `names`. Raises FormatError if several would do."""
    for name in USUAL_NAMES:
        if name in names:
            return name
    plainly = {n if single_name(n) == n else single_name(n) + INDEX_SUFFIX for n in names}
    for suffix in (*_PREFERRED, suffixes()):
        if suffix not in _PREFERRED and any(map(_OF_RANKS.fullmatch, names)):
            return _distributed_entry(names, folder)
        found = sorted(n for n in plainly if n.endswith(suffix) and not _NOT_WEIGHTS.match(n))
        shards = [n for n in found if re.search(SHARD_MARK, n) and not n.endswith(".gguf")]
        if shards and len(shards) == len(found):
            raise FormatError(
                f"{printable(folder)} has shards ({format_list(shards, 3)}) but no index. "
                f"Download the *{INDEX_SUFFIX} file too, or name one shard to load just that."
            )
        if len(set(map(checkpoint_of, found))) > 1:
            raise AmbiguousFolder(
                f"{printable(folder)} has several checkpoints: {format_list(found)}. Name just one."
            )
        if found:
            single = single_name(min(found, key=len))
            return next(name for name in (single, *index_names(single)) if name in names)
    return None


def _distributed_entry(names: Collection[str], folder: str) -> str:
    found = [name for name in DISTRIBUTED if name in names]
    if not found:
        raise FormatError(
            f"{printable(folder)} has files of a torch distributed checkpoint, but no "
            f"{DISTRIBUTED[0]}. Its save did not finish, or a copy left out that hidden file."
        )
    if len(found) > 1:
        raise AmbiguousFolder(
            f"{printable(folder)} has several checkpoints: {format_list(found)}. Name just one."
        )
    return found[0]


def no_checkpoint(folder: Location) -> FileNotFoundError:
    """The error for a folder with no weights, which names its parts if it is a pipeline."""
    text = f"No {MODEL_FILE} or other checkpoint in"
    if isinstance(index := read_json(folder.child(PIPELINE)), dict):
        parts = [name for name, kind in index.items() if isinstance(kind, list) and any(kind)]
        text = f"A pipeline's weights are in its parts. Name one of {format_list(parts)} in"
    return FileNotFoundError(errno.ENOENT, text, folder.path)


def weighted_modules(modules: Any) -> list[str]:
    """The subfolders in a sentence transformer's list of modules that have weights."""
    return [
        str(module["path"])
        for module in (modules if isinstance(modules, list) else [])
        if isinstance(module, dict) and module.get("path") and "type" in module
        if not str(module["type"]).endswith((".Pooling", "SpladePooling", "Normalize", "Dropout"))
    ]
