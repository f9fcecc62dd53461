"""One save: checked and laid out at the call, then written and committed."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import format_size, printable, quoted, warn
from float_array.arrays.base import BaseFloatArray
from float_array.checkpoints.commit import SPARE_BYTES, commit_shards, commit_single, shard_names
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.distributed.rank_state import RANKS_KEY, new_file_name
from float_array.checkpoints.distributed.save import Collective
from float_array.checkpoints.executor_write import write_remotely
from float_array.checkpoints.hf_filenames import ADAPTER_FILE, index_names
from float_array.checkpoints.model_dir import SideFiles
from float_array.checkpoints.model_dir_write import (
    naming_entry,
    place,
    remove_stale,
    stage_side_files,
)
from float_array.checkpoints.model_files import agreeing_files, checked_entries
from float_array.checkpoints.progress import progress_bar
from float_array.checkpoints.shard_index import index_bytes
from float_array.errors import DTypeError, FormatError
from float_array.formats import safetensors
from float_array.formats.registry import FORMATS, written_as
from float_array.formats.safetensors import natural_order
from float_array.formats.validation import MAX_HEADER_BYTES
from float_array.storage.file import MemoryFile
from float_array.storage.store import Location, Transaction, temp_name
from float_array.storage.writable import CopyWriter, FileWriter, ProgressCallback
from float_array.system.mounts import suggesting_url
from float_array.weights.weight_map import WeightMap


class SaveOptions(NamedTuple):
    metadata: Mapping[str, str] | None = None
    max_shard_size: int | str | None = None
    # A model to take them from. Or the files themselves, and then the destination's name is final.
    side_files: str | os.PathLike[str] | SideFiles | None = None
    config: Mapping[str, Any] | None = None  # entries to set in config.json
    executor: Executor | None = None
    progress: bool = False


class SavePlan:
    def __init__(
        self,
        weights: WeightMap,
        destination: Destination,
        options: SaveOptions,
        ranks: Collective | None = None,
    ) -> None:
        metadata, max_shard_size, side_files, config, executor, progress = options
        self._entries = checked_entries(config)
        if self._entries and not destination.folder:
            raise FormatError("A config cannot go into a file object. Save to a folder.")
        if ranks and executor:
            raise ValueError("Each rank writes its own part of the files. Leave out executor=.")
        if not isinstance(side_files, dict):
            destination, side_files = place(destination, side_files)
        self._weights, self._destination = weights, destination
        self._executor, self._progress, self._ranks = executor, progress, ranks
        self._replaces_shards = destination.is_model_folder or bool(max_shard_size or ranks)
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
        self._rank_state: dict[str, FileWriter] = {}
        if ranks is not None and ranks.state is not None:
            notes[RANKS_KEY] = new_file_name(destination.name)
            self._rank_state[notes[RANKS_KEY]] = safetensors.plan(ranks.state, ranks.state.metadata)
        self._kept = [notes.get(RANKS_KEY, "")]
        if destination.index_name and not weights:
            raise FormatError("An index needs at least one array. Save to a single file.")
        groups = _groups(weights, None if max_shard_size is None else parse_size(max_shard_size))
        if len(groups) > 1 and destination.is_model_folder and destination.name == ADAPTER_FILE:
            warn("PEFT reads no shards, so the adapter is saved as one file.")
            groups = _groups(weights, None)
        self._sharded = len(groups) > 1 or destination.index_name is not None
        self._index = destination.index_name or index_names(destination.name)[0]
        names = shard_names(destination.name, len(groups)) if self._sharded else [destination.name]
        self._shard_of = {key: n for n, g in zip(names, groups, strict=True) for key in g}
        kind = written_as(destination.name) or FORMATS[0]
        if not kind.shards and (
            self._sharded or max_shard_size is not None or executor is not None or ranks
        ):
            raise FormatError(
                f"{printable(destination.name)} is a file of {kind.name}, which is written as one "
                f"stream. For shards, ranks or an executor, save as {FORMATS[0].name}."
            )
        assert kind.write is not None
        self._plans = {n: kind.write(g, notes) for n, g in zip(names, groups, strict=True)}
        self._counts = [sum(array.nbytes for array in group.values()) for group in groups]
        # With room for the spare names that shards go under while they replace others.
        size = len(index_bytes(self._shard_of, weights.nbytes)) if self._sharded else 0
        if self._sharded and size + SPARE_BYTES * len(weights) > MAX_HEADER_BYTES:
            raise FormatError(
                f"The index would take {size} bytes, and load() reads one of {MAX_HEADER_BYTES} "
                "at most. Use shorter names, or save the tensors as several checkpoints."
            )
        self._size = size + sum(plan.size for plan in self._plans.values())
        self._side_files = side_files
        self._files_agree = False

    def side_files(self, *others: "SavePlan") -> SideFiles:
        """What goes beside the weights, made to agree with them. It may read them, so it waits.

        `others` are further parts of the model, which share these files.
        """
        for saving in () if self._files_agree else (self, *others):
            weights, destination = saving._weights.wait(), saving._destination
            self._side_files = agreeing_files(
                weights, destination, self._side_files, saving._entries, saving._ranks is None
            )
            if destination.is_model_folder:
                folder = Location(destination.store, destination.folder)
                entry = saving._index if saving._sharded else destination.name
                self._side_files |= naming_entry(self._side_files, folder, entry)
        self._files_agree = True
        return self._side_files

    def run(self, *others: "SavePlan") -> None:
        """Waits for the arrays. With `others`, it writes them all before it commits any."""
        self.side_files(*others)
        savings = [self, *others]
        total = sum(saving._weights.nbytes for saving in savings)
        sizes = [new.open().size for new in self._side_files.values() if isinstance(new, Location)]
        with (
            naming_file(self._destination.path, sum(sizes) + sum(each._size for each in savings)),
            progress_bar(self._progress, total, "saving") as advance,
            ExitStack() as stack,
        ):
            commits = [saving._stage(stack, advance) for saving in savings]
            commits.insert(0, stage_side_files(stack, self._destination.store, self._side_files))
            check_cancelled()
            if self._side_files:  # or they might end up beside another saver's weights
                stack.enter_context(self._destination.store.locked(self._destination.folder))
            for commit in commits:
                commit()
            remove_stale(self._destination.store, self._side_files)

    def contents(self, tag: str | None) -> tuple[str, dict[str, FileWriter]]:
        """For a new folder: the file to load, and all files by name. Shards get the `tag`."""
        names = {n: n if tag is None else temp_name(n, tag) for n in self._plans}
        files = {names[name]: plan for name, plan in self._plans.items()} | self._rank_state
        if not self._sharded:
            return self._destination.name, files
        shards = {key: names[name] for key, name in self._shard_of.items()}
        index = CopyWriter(MemoryFile(index_bytes(shards, self._weights.nbytes)))
        return self._index, files | {self._index: index}

    def _stage(self, stack: ExitStack, advance: ProgressCallback) -> Callable[[], None]:
        """Write the weights out of sight, and return the call that commits them."""
        destination, store = self._destination, self._destination.store
        index = os.path.join(destination.folder, self._index)
        if self._sharded:
            draft = stack.enter_context(
                store.transaction(destination.folder, [index, destination.path])
            )
            called = {
                name: draft.unused_name(name, self._executor is not None) for name in self._plans
            }
            self._write(draft, called.values(), advance)
            shard_of = {key: called[name] for key, name in self._shard_of.items()}
            return lambda: commit_shards(
                draft, destination.name, self._index, shard_of, self._weights.nbytes, self._kept
            )
        folder, name = os.path.split(store.target(destination.path))
        draft = stack.enter_context(
            store.transaction(folder, [index] if self._replaces_shards else [])
        )
        self._write(draft, [name], advance)
        replaced = destination.place if self._replaces_shards else None
        return lambda: commit_single(draft, name, replaced, self._kept)

    def _write(self, draft: Transaction, names: Iterable[str], advance: ProgressCallback) -> None:
        plans = zip(names, self._plans.values(), strict=True)
        if self._ranks is not None:
            files = dict(plans) | self._rank_state
            self._ranks.write({draft.reserve(n): plan for n, plan in files.items()}, advance)
            draft.publish(*self._rank_state)
        elif self._executor is None:
            for name, plan in plans:
                draft.write(name, plan, advance)
        else:
            jobs = ((*each, count) for each, count in zip(plans, self._counts, strict=True))
            write_remotely(self._executor, draft, jobs, advance)


@contextmanager
def naming_file(path: str, size: int) -> Iterator[None]:
    """Have the system's errors name the file, and a lack of space the bytes that it takes."""
    try:
        with suggesting_url():
            yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = path
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.strerror = (
                f"{error.strerror}. The save needs {size} bytes ({format_size(size)}), beside any "
                "version that it replaces. Make room, or choose another place than this"
            )
        raise


def _groups(weights: WeightMap, limit: int | None) -> list[dict[str, BaseFloatArray]]:
    """The tensors of each shard. One that is larger than the limit gets a shard to itself."""
    groups: list[dict[str, BaseFloatArray]] = [{}]
    size = 0
    for name in sorted(weights, key=natural_order):
        array = weights[name]
        if limit is not None and groups[-1] and size + array.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = array
        size += array.nbytes
    return groups
