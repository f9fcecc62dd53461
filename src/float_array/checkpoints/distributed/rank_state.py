"""The values that differ between the ranks of a collective save, such as a random state.

The checkpoint itself holds the first rank's values. Those of the other ranks are stored in one
safetensors file next to it, whose name is in the checkpoint's metadata. In that file, tensor `x` of
rank 3 is called "3/x", and the metadata entry "3" describes that rank's tree.
"""

import os
import re
import sys

from float_array._runtime.messages import quoted, warn
from float_array.checkpoints.filenames import RANKS_PATTERN
from float_array.formats import safetensors
from float_array.storage.file import RandomAccessFile
from float_array.weights.treedef import TREE_KEY
from float_array.weights.weight_map import WeightMap

RANKS_KEY = "float_array.ranks"
WORLD_SIZE_KEY = "world_size"


def new_file_name(checkpoint: str) -> str:
    """Return a new, random name for the file that holds the values that differ between ranks.

    The name is derived from that of the weights file, `checkpoint`, whose metadata refers to it.
    Because each save uses a new name, committing the weights also switches to the new values.
    """
    return f"{os.path.splitext(checkpoint)[0]}.ranks-{os.urandom(4).hex()}"


def restore_own_state(weights: WeightMap, entry: RandomAccessFile) -> None:
    """Give this rank back the values that only it saved, such as its random state.

    A checkpoint holds the first rank's values, which this replaces in `weights`. `entry` is the
    checkpoint's weights file or shard index. Outside a distributed job no value changes.
    """
    name = weights.metadata.pop(RANKS_KEY, None)
    if name is None or not re.fullmatch(f"[^/\0]*{RANKS_PATTERN}", name):
        return
    weights._provenance = weights._provenance._replace(rank_state=name)
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return
    try:
        state = safetensors.read(entry.open_sibling(name))
    except FileNotFoundError:
        warn(
            f"{entry.name} was saved with values that differ by rank, but {quoted(name)} is not "
            "beside it, so every rank gets those of the first. Copy that file too."
        )
        return
    rank, saved_by = str(dist.get_rank()), state.metadata.get(WORLD_SIZE_KEY)
    if saved_by != str(dist.get_world_size()):
        warn(
            f"{entry.name} has values that differ by rank, from a job of {saved_by} ranks. In this "
            f"job of {dist.get_world_size()}, a rank that was not in that one gets the first's."
        )
    for key, array in state.items():
        owner, _, own_name = key.partition("/")
        if owner == rank:
            weights[own_name] = array
    if rank in state.metadata:
        weights.metadata[TREE_KEY] = state.metadata[rank]
