"""Replaces one version of a checkpoint with another, so that a reader always finds a complete one.

A reader loads the single file if there is one, and otherwise the shard index. The shards that the
current index lists are never changed. The old shards are listed before the commit, because a writer
that is paused after its commit must not find, and then delete, the shards of a later save.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from float_array._runtime.messages import log, printable
from float_array.checkpoints.filenames import RANKS_PATTERN, SHARD_PATTERN, index_names
from float_array.checkpoints.shard_index import index_bytes
from float_array.storage.file import MemoryFile
from float_array.storage.store import Location, Transaction, join_path
from float_array.storage.writable import CopyWriter, FileWriter

TEMP_NAME_EXTRA_BYTES = len(".new-01234567")  # how much longer a shard's temporary name is


def shard_names(name: str, count: int) -> list[str]:
    stem, suffix = os.path.splitext(name)
    return [f"{stem}-{i + 1:05}-of-{count:05}{suffix}" for i in range(count)]


def commit_single(
    transaction: Transaction, name: str, replaced: Location | None, keep: Collection[str]
) -> None:
    """Commit a save that consists of one file, which `transaction` has staged as `name`.

    If `replaced` is given, the shards and shard indexes of the old checkpoint at that location are
    then deleted, except for the file names in `keep`.
    """
    with transaction.store.locked(transaction.folder):
        if replaced is None:
            transaction.publish(name)
            return
        with transaction.store.locked(os.path.dirname(replaced.path)):
            old, indexes = _old_files(replaced)
            transaction.publish(name)
            with _logging_errors(replaced):
                transaction.store.remove(*indexes)
                transaction.store.remove_unique(*[old[x] for x in old if x not in keep])


def commit_shards(
    transaction: Transaction,
    name: str,
    index: str,
    shard_of: Mapping[str, str],
    total_size: int,
    keep: Collection[str],
) -> None:
    """Commit a sharded save, and delete the old files of the checkpoint called `name`.

    `transaction` has already staged the shards. This writes the shard index `index` from
    `shard_of`, which gives each tensor's shard. The file names in `keep` are not deleted.
    """

    def build_index(renamed: Mapping[str, str]) -> FileWriter:
        weight_map = {key: renamed.get(shard, shard) for key, shard in shard_of.items()}
        return CopyWriter(MemoryFile(index_bytes(weight_map, total_size)))

    # The other files that a reader might load instead. The one that it prefers is removed last.
    superseded = [transaction.final(x) for x in (*index_names(name), name) if x != index]
    shards = list(dict.fromkeys(shard_of.values()))
    replaced = Location(transaction.store, transaction.final(name))
    transaction.write(index, build_index({}))
    with transaction.store.locked(transaction.folder):
        old, _ = _old_files(replaced)
        old |= {x: transaction.final(x) for x in transaction.interim_names(shards)}
        current = {*transaction.commit(shards, index, build_index, superseded), *keep}
        with _logging_errors(replaced):
            transaction.store.remove_unique(*[old[x] for x in old if x not in current])


def _old_files(single: Location) -> tuple[dict[str, str], list[str]]:
    """List the files that may be obsolete once a save has replaced the checkpoint `single`.

    `single` is the checkpoint's path as an unsharded file. Returns the paths of its shards and
    per-rank state files by file name, and a list of the paths of its shard indexes.
    """
    folder, name = os.path.split(single.path)
    stem, suffix = os.path.splitext(name)
    shard = f"(?P<shard>{SHARD_PATTERN})(?i:{re.escape(suffix)})"
    pattern = f"(?i:{re.escape(stem)})(?:{shard}|(?P<ranks>{RANKS_PATTERN}))"
    store = single.store.cached_listing(join_path(folder, ""))
    names = {*(store.names(folder) or ())}
    lowercase = {x.lower() for x in names}

    def exists(x: str) -> bool:  # many file systems find a file whose name differs only in case
        return x in names or (x.lower() in lowercase and Location(store, folder).child(x).exists())

    matches = filter(None, map(re.compile(pattern).fullmatch, sorted(names)))
    spelled = [stem + (x["ranks"] or x["shard"] + suffix) for x in matches]
    indexes = [x for x in index_names(name) if exists(x) or not store.can_list]
    old = {x: join_path(folder, x) for x in spelled if exists(x)}
    return old, [join_path(folder, x) for x in indexes]


@contextmanager
def _logging_errors(checkpoint: Location) -> Iterator[None]:
    """Log, instead of raising, an OSError from deleting the old files of a checkpoint.

    The save has already succeeded, and the next save will try to delete those files again.
    """
    try:
        yield
    except OSError as error:
        log.warning("The old files of %s were not removed: %s", printable(checkpoint.path), error)
