"""Replace one version of a checkpoint by another, so that a reader finds one of them, whole.

A reader takes the single file if there is one, and otherwise the index. The shards that the
current index names are never touched while it is current.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from float_array.checkpoints.folders import SHARD_MARK, index_names
from float_array.checkpoints.index import index_bytes
from float_array.checkpoints.staging import Stage, locked, sync_folder

SPARE_BYTES = len(".new-01234567")  # what a spare name adds to a shard's


def shard_names(name: str, count: int) -> list[str]:
    stem, suffix = os.path.splitext(name)
    return [f"{stem}-{i + 1:05}-of-{count:05}{suffix}" for i in range(count)]


def retire_shards(folder: str, name: str) -> None:
    """Remove the shards and index that the single file `name` has replaced."""
    with locked(folder):
        if os.path.exists(os.path.join(folder, name)):  # or another save has gone back to shards
            remove(folder, *index_names(name))
            _remove_shards(folder, name, keep=set())


def commit_shards(
    stage: Stage,
    name: str,
    index: str,
    shard_of: Mapping[str, str],
    total_size: int,
    like: os.stat_result | None,
) -> None:
    """Publish the staged shards and their index, in place of the checkpoint called `name`."""
    shards = list(dict.fromkeys(shard_of.values()))
    stage.write(index, index_bytes(shard_of, total_size), like)
    with locked(stage.folder):
        if any(os.path.lexists(stage.final(shard)) for shard in shards):
            # The old version may need these names, so the new one goes live under others first.
            spare = _commit_under_spare_names(stage, name, index, shard_of, total_size)
            if spare is not None:
                _remove_shards(stage.folder, name, keep=spare)
                return
        stage.publish(*shards)
        stage.publish(index)
        _remove_rivals(stage.folder, name, index)
        _remove_shards(stage.folder, name, keep=set(shards))


def _commit_under_spare_names(
    stage: Stage,
    name: str,
    index: str,
    shard_of: Mapping[str, str],
    total_size: int,
) -> set[str] | None:
    """Returns the spare names if they must stay, as on a file system without hard links."""
    spare = {
        shard: f".new-{stage.tag}".join(os.path.splitext(shard)) for shard in shard_of.values()
    }
    interim = index_bytes({key: spare[shard] for key, shard in shard_of.items()}, total_size)
    stage.write("interim", interim, os.stat(stage.staged(index)))
    linked = True
    try:
        for shard, other in spare.items():
            try:
                os.link(stage.staged(shard), stage.final(other))
            except OSError:
                linked = False
                os.replace(stage.staged(shard), stage.final(other))
        sync_folder(stage.folder)
        os.replace(stage.staged("interim"), stage.final(index))
    except OSError:
        for other in spare.values():
            with suppress(OSError):
                os.unlink(stage.final(other))
        raise
    sync_folder(stage.folder)
    _remove_rivals(stage.folder, name, index)
    return None if linked else set(spare.values())


def remove(folder: str, *names: str) -> None:
    """Remove those of the files that are there, in order, and durably."""
    for name in names:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
            sync_folder(folder)


def _remove_rivals(folder: str, name: str, index: str) -> None:
    """Remove whatever else a reader might take for the checkpoint, its first choice last."""
    remove(folder, *[other for other in index_names(name) if other != index], name)


def _remove_shards(folder: str, name: str, keep: set[str]) -> None:
    shard = re.compile(SHARD_MARK.join(map(re.escape, os.path.splitext(name))))
    for found in os.listdir(folder):
        if shard.fullmatch(found) and found not in keep:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, found))
