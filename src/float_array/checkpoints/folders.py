"""Which file of a model folder is its checkpoint."""

import re
from collections.abc import Collection

from float_array._runtime.text import listed, printable
from float_array.checkpoints.index import INDEX_SUFFIX
from float_array.errors import FormatError

MODEL_FILE = "model.safetensors"

# What a shard adds to its checkpoint's name. While a save replaces shards, the new ones have a tag.
SHARD_MARK = r"-\d{5,}-of-\d{5,}(\.new-[0-9a-f]{8})?"
_SHARD_NAME = re.compile(rf".*{SHARD_MARK}\.(safetensors|bin)")

# In order of preference. A single file goes before an index, as in transformers.
USUAL_NAMES = tuple(
    name + suffix for name in (MODEL_FILE, "pytorch_model.bin") for suffix in ("", INDEX_SUFFIX)
)
_SUFFIXES = (
    ".safetensors" + INDEX_SUFFIX,
    ".safetensors",
    ".bin" + INDEX_SUFFIX,
    (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npz"),
)

# What a trainer leaves beside the weights, and must not be taken for them.
_NOT_WEIGHTS = re.compile(r"\.|(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.")


def choose_entry(names: Collection[str], folder: str) -> str | None:
    """The file to load among a folder's `names`. Raises FormatError if several would do."""
    for name in USUAL_NAMES:
        if name in names:
            return name
    for suffix in _SUFFIXES:
        found = sorted(n for n in names if n.endswith(suffix) and not _NOT_WEIGHTS.match(n))
        shards = [name for name in found if _SHARD_NAME.fullmatch(name)]
        if shards and len(shards) == len(found):
            raise FormatError(
                f"{printable(folder)} has shards ({listed(shards, 3)}) but no index. "
                f"Download the *{INDEX_SUFFIX} file too, or name one shard to load just that."
            )
        if len(found) > 1:
            raise FormatError(
                f"{printable(folder)} has several checkpoints: {listed(found)}. Name just one."
            )
        if found:
            single = found[0].removesuffix(INDEX_SUFFIX)
            return single if single in names else found[0]
    return None
