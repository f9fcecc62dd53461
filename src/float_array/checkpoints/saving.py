"""One save: checked and laid out at the call, then written and committed."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from pathlib import Path

from float_array._runtime.text import printable, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.commit import commit_shards, retire_shards, shard_names
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.formats import safetensors
from float_array.checkpoints.index import INDEX_SUFFIX
from float_array.checkpoints.progress import Advance, progress_bar
from float_array.checkpoints.remote import write_remotely
from float_array.checkpoints.side_files import find_side_files
from float_array.checkpoints.staging import Stage, check_replaceable, locked
from float_array.checkpoints.writing import write_file
from float_array.errors import DTypeError, FormatError


class Saving:
    def __init__(
        self,
        weights: WeightMap,
        destination: Destination,
        metadata: Mapping[str, str] | None,
        max_shard_size: int | str | None,
        side_files_from: str | os.PathLike[str] | None,
        executor: Executor | None,
        progress: bool,
    ) -> None:
        self._weights, self._destination = weights, destination
        self._executor, self._progress = executor, progress
        self._replaces_shards = destination.is_model_folder or max_shard_size is not None
        # Older transformers refuse a model folder whose files do not say this.
        notes = {"format": "pt"} if destination.is_model_folder else {}
        notes |= {**weights.metadata, **(metadata or {})}
        for key, value in notes.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise DTypeError(
                    f"Metadata maps strings to strings, and {quoted(key)} maps "
                    f"{type(key).__name__} to {type(value).__name__}. "
                    "Use str(), or put the value in a nested tree."
                )
        if destination.needs_index and not weights:
            raise FormatError("An index needs at least one array. Save to a single file.")
        groups = _groups(weights, None if max_shard_size is None else parse_size(max_shard_size))
        self._sharded = len(groups) > 1 or destination.needs_index
        names = shard_names(destination.name, len(groups)) if self._sharded else [destination.name]
        self._shard_of = {key: n for n, g in zip(names, groups, strict=True) for key in g}
        self._plans: dict[str, safetensors.Plan] = {}
        self._write_npz: Callable[[int, Advance], None] | None = None
        if not destination.is_npz:
            self._plans = {
                n: safetensors.plan(g, notes) for n, g in zip(names, groups, strict=True)
            }
        elif self._sharded or max_shard_size is not None or executor is not None:
            raise FormatError(
                f"{printable(destination.name)} is an npz file, which is written as one stream. "
                "For shards or an executor, save as safetensors."
            )
        else:
            from float_array.checkpoints.formats import npz  # zipfile is slow to import

            self._write_npz = npz.Writer(weights, notes).write
        self._side_files = {} if side_files_from is None else find_side_files(side_files_from)

    def run(self) -> None:
        """Waits for the arrays."""
        self._weights.wait()
        try:
            with progress_bar(self._progress, self._weights.nbytes, "saving") as advance:
                (self._save_shards if self._sharded else self._save_single)(advance)
        except OSError as error:
            if error.errno is not None and error.filename is None:
                error.filename = self._destination.path
            raise

    def _save_single(self, advance: Advance) -> None:
        destination = self._destination
        folder, name = os.path.split(os.path.realpath(destination.path))  # through any symlink
        with Stage(folder) as stage:
            like = (
                check_replaceable(destination.path + INDEX_SUFFIX)
                if self._replaces_shards
                else None
            )
            if self._write_npz is None:
                self._write(stage, {name: self._plans[destination.name]}, like, advance)
            else:
                file = stage.create(name)
                self._write_npz(file.fd, advance)
                file.close()
            self._copy_side_files()
            with locked(folder):
                stage.publish(name)
        if self._replaces_shards:
            retire_shards(destination.folder, destination.name)

    def _save_shards(self, advance: Advance) -> None:
        destination = self._destination
        with Stage(destination.folder) as stage:
            single = check_replaceable(destination.path)
            like = check_replaceable(destination.path + INDEX_SUFFIX) or single
            self._write(stage, self._plans, like, advance)
            self._copy_side_files()
            commit_shards(stage, destination.name, self._shard_of, self._weights.nbytes, like)

    def _write(
        self,
        stage: Stage,
        plans: dict[str, safetensors.Plan],
        like: os.stat_result | None,
        advance: Advance,
    ) -> None:
        for name, plan in plans.items():
            file = stage.create(name, like)
            if self._executor is None:
                write_file(file.fd, plan, advance)
            file.close()
        if self._executor is not None:
            staged = {stage.staged(name): plan for name, plan in plans.items()}
            write_remotely(self._executor, staged, advance)

    def _copy_side_files(self) -> None:
        if self._side_files:
            with Stage(self._destination.folder) as stage:
                for name, path in self._side_files.items():
                    stage.write(name, Path(path).read_bytes())
                stage.publish(*self._side_files)


def _groups(weights: WeightMap, limit: int | None) -> list[dict[str, BaseFloatArray]]:
    """The tensors of each shard. One that is larger than the limit gets a shard to itself."""
    groups: list[dict[str, BaseFloatArray]] = [{}]
    size = 0
    for name in sorted(weights, key=safetensors.natural_order):
        array = weights[name]
        if limit is not None and groups[-1] and size + array.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = array
        size += array.nbytes
    return groups
