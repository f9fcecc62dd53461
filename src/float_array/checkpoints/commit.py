"""Replace one version of a checkpoint by another, so that a reader finds one of them, whole.

A reader takes the single file if there is one, and otherwise the index. The shards that the
current index names are never touched while it is current. The old shards are listed before the
commit: a writer that is paused afterwards must not find, and delete, those of a later one.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from float_array._runtime.failure import log
from float_array._runtime.messages import printable
from float_array.checkpoints.hf_filenames import RANKS_MARK, SHARD_MARK, index_names
from float_array.checkpoints.shard_index import index_bytes
from float_array.storage.file import MemoryFile
from float_array.storage.store import Location, Transaction
from float_array.storage.writable import CopyWriter, FileWriter

SPARE_BYTES = len(".new-01234567")  # what a spare name adds to a shard's


def shard_names(name: str, count: int) -> list[str]:
    stem, suffix = os.path.splitext(name)
    return [f"{stem}-{i + 1:05}-of-{count:05}{suffix}" for i in range(count)]


def commit_single(
    draft: Transaction, name: str, replaced: Location | None, keep: Collection[str]
) -> None:
    """Publish a written file, and remove the shards and index of the checkpoint `replaced`."""
    with draft.store.locked(draft.folder):
        if replaced is None:
            draft.publish(name)
            return
        with draft.store.locked(os.path.dirname(replaced.path)):
            old, indexes = _old_files(replaced)
            draft.publish(name)
            with _cleaning_up(replaced):
                draft.store.remove(*indexes)
                draft.store.remove_unique(*[old[x] for x in old if x not in keep])


def commit_shards(
    draft: Transaction,
    name: str,
    index: str,
    shard_of: Mapping[str, str],
    total_size: int,
    keep: Collection[str],
) -> None:
    """Publish the written shards and their index, in place of the checkpoint called `name`."""

    def listing(called: Mapping[str, str]) -> FileWriter:
        shards = {key: called.get(shard, shard) for key, shard in shard_of.items()}
        return CopyWriter(MemoryFile(index_bytes(shards, total_size)))

    # Whatever else a reader might take for the checkpoint, its first choice last.
    rivals = [draft.final(other) for other in (*index_names(name), name) if other != index]
    parts, replaced = (
        list(dict.fromkeys(shard_of.values())),
        Location(draft.store, draft.final(name)),
    )
    draft.write(index, listing({}))
    with draft.store.locked(draft.folder):
        old = _old_files(replaced)[0] | {x: draft.final(x) for x in draft.interim_names(parts)}
        live = {*draft.commit(parts, index, listing, rivals), *keep}
        with _cleaning_up(replaced):
            draft.store.remove_unique(*[old[x] for x in old if x not in live])


def _old_files(single: Location) -> tuple[dict[str, str], list[str]]:
    """The paths of a checkpoint's shards and per-rank state by name, and those of its indexes."""
    folder, name = os.path.split(single.path)
    stem, suffix = map(re.escape, os.path.splitext(name))
    part = re.compile(f"{stem}({SHARD_MARK}{suffix}|{RANKS_MARK})")
    store = single.store.cached_listing(os.path.join(folder, ""))
    names = store.names(folder) or ()
    indexes = [x for x in index_names(name) if x in names or not store.can_list]
    old = {x: os.path.join(folder, x) for x in names if part.fullmatch(x)}
    return old, [os.path.join(folder, x) for x in indexes]


@contextmanager
def _cleaning_up(checkpoint: Location) -> Iterator[None]:
    """The save has succeeded by now, and the next one will try this again."""
    try:
        yield
    except OSError as error:
        log.warning("The old files of %s were not removed: %s", printable(checkpoint.path), error)
