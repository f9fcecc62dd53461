"""Replace one version of a checkpoint by another, so that a reader finds one of them, whole.

A reader takes the single file if there is one, and otherwise the index. The shards that the
current index names are never touched while it is current.
"""

import os
import re
from collections.abc import Mapping

from float_array.checkpoints.folders import SHARD_MARK, index_names
from float_array.checkpoints.index import index_bytes
from float_array.storage.bytes import Held
from float_array.storage.content import Content, Verbatim
from float_array.storage.store import Draft, Location

SPARE_BYTES = len(".new-01234567")  # what a spare name adds to a shard's


def shard_names(name: str, count: int) -> list[str]:
    stem, suffix = os.path.splitext(name)
    return [f"{stem}-{i + 1:05}-of-{count:05}{suffix}" for i in range(count)]


def retire_shards(single: Location) -> None:
    """Remove the shards and index that a single file has replaced."""
    with single.store.locked(os.path.dirname(single.path)):
        if single.exists():  # or another save has gone back to shards
            single.store.remove(*index_names(single.path))
            _remove_shards(single, keep=set())


def commit_shards(
    draft: Draft, name: str, index: str, shard_of: Mapping[str, str], total_size: int
) -> None:
    """Publish the written shards and their index, in place of the checkpoint called `name`."""

    def listing(called: Mapping[str, str]) -> Content:
        shards = {key: called.get(shard, shard) for key, shard in shard_of.items()}
        return Verbatim(Held(index_bytes(shards, total_size)))

    # Whatever else a reader might take for the checkpoint, its first choice last.
    rivals = [draft.final(other) for other in (*index_names(name), name) if other != index]
    draft.write(index, listing({}))
    with draft.store.locked(draft.folder):
        live = draft.commit(list(dict.fromkeys(shard_of.values())), index, listing, rivals)
        _remove_shards(Location(draft.store, draft.final(name)), keep=live)


def _remove_shards(single: Location, keep: set[str]) -> None:
    folder, name = os.path.split(single.path)
    shard = re.compile(SHARD_MARK.join(map(re.escape, os.path.splitext(name))))
    old = [x for x in single.store.names(folder) or () if shard.fullmatch(x) and x not in keep]
    single.store.remove(*[os.path.join(folder, found) for found in old])
