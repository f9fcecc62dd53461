"""The plan of one save: which files it writes, and the steps that write and commit them."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.cell import join
from float_array._runtime.futures import follow
from float_array._runtime.messages import format_size, printable, quoted, warn
from float_array.arrays.base import BaseFloatArray
from float_array.checkpoints.commit import (
    TEMP_NAME_EXTRA_BYTES,
    commit_shards,
    commit_single,
    shard_names,
)
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.distributed.rank_state import RANKS_KEY, new_file_name
from float_array.checkpoints.distributed.save import Collective
from float_array.checkpoints.filenames import ADAPTER_FILE, index_names
from float_array.checkpoints.model_folder import SideFiles
from float_array.checkpoints.progress import progress_bar
from float_array.checkpoints.shard_index import index_bytes
from float_array.checkpoints.side_files import (
    checked_config_entries,
    correct_side_files,
    plan_side_files,
    remove_stale,
    stage_side_files,
)
from float_array.errors import DTypeError, FormatError
from float_array.formats import safetensors
from float_array.formats.registry import FORMATS, writable_format_for
from float_array.formats.safetensors import natural_order
from float_array.formats.validation import MAX_HEADER_BYTES
from float_array.storage.file import MemoryFile
from float_array.storage.mounts import suggesting_url
from float_array.storage.store import Location, Transaction, join_path, temp_name
from float_array.storage.writable import CopyWriter, FileWriter, ProgressCallback
from float_array.weights.weight_map import WeightMap
from float_array.workers.lazy_pickle import LazyPickle
from float_array.workers.submit import submit

_Tensors = dict[str, BaseFloatArray]


class SaveOptions(NamedTuple):
    """The arguments of `save` that affect what is written and how."""

    metadata: Mapping[str, str] | None = None
    max_shard_size: int | str | None = None
    # The model folder to copy side files from. Or else the already planned side files, in which
    # case the name of the weights file is not changed.
    side_files: str | os.PathLike[str] | SideFiles | None = None
    config: Mapping[str, Any] | None = None  # entries to set in config.json
    executor: Executor | None = None
    progress: bool = False


class SavePlan:
    """One save, checked and laid out but not yet written.

    The constructor reads no tensor values and writes nothing, so a bad call fails at once, even for
    a background save. `run` writes and commits the files.
    """

    def __init__(
        self,
        weights: WeightMap,
        destination: Destination,
        options: SaveOptions,
        ranks: Collective | None = None,
    ) -> None:
        self._config_entries = checked_config_entries(options.config)
        if self._config_entries and not destination.folder:
            raise FormatError("A config cannot go into a file object. Save to a folder.")
        if ranks and options.executor:
            raise ValueError("Each rank writes its own part of the files. Leave out executor=.")
        if not isinstance(side_files := options.side_files, dict):
            destination, side_files = plan_side_files(destination, side_files)
        self._weights, self._destination = weights, destination
        self._options, self._ranks = options, ranks
        self._side_files, self._are_files_corrected = side_files, False

        metadata = _metadata_for(weights, destination, options)
        self._rank_state = self._plan_rank_state(metadata)
        self._keep = [metadata.get(RANKS_KEY, "")]  # not to be removed with the old checkpoint

        self._shards = _plan_shards(weights, destination, options)
        self._is_sharded = destination.name not in self._shards
        self._index = destination.index_name or index_names(destination.name)[0]
        self._entry = self._index if self._is_sharded else destination.name
        self._writers = self._plan_writers(metadata)
        self._size = self._checked_index_size() + sum(x.size for x in self._writers.values())

    def _plan_rank_state(self, metadata: dict[str, str]) -> dict[str, FileWriter]:
        """Return the writer, by file name, for the values that differ between the ranks of a save.

        The file's name is added to `metadata`. The result is empty if no values differ.
        """
        if self._ranks is None or (state := self._ranks.state) is None:
            return {}
        name = metadata[RANKS_KEY] = new_file_name(self._destination.name)
        return {name: safetensors.plan(state, state.metadata)}

    def _plan_writers(self, metadata: dict[str, str]) -> dict[str, FileWriter]:
        """Return a writer for each weights file, in the format that the file's suffix selects."""
        name, options = self._destination.name, self._options
        kind = writable_format_for(name) or FORMATS[0]
        may_split = options.max_shard_size is not None or options.executor is not None
        if not kind.shards and (self._is_sharded or may_split or self._ranks):
            raise FormatError(
                f"{printable(name)} is a file of {kind.name}, which is written as one "
                f"stream. For shards, ranks or an executor, save as {FORMATS[0].name}."
            )
        assert kind.write is not None
        return {shard: kind.write(tensors, metadata) for shard, tensors in self._shards.items()}

    def _checked_index_size(self) -> int:
        """Return the size in bytes of the shard index, or 0 if the save is not sharded.

        Raises FormatError if the index would be too large for `load` to read.
        """
        if not self._is_sharded:
            return 0
        size = len(index_bytes(self._shard_of({}), self._weights.nbytes))
        # While shards replace others, the index lists them under longer, temporary names.
        if size + TEMP_NAME_EXTRA_BYTES * len(self._weights) > MAX_HEADER_BYTES:
            raise FormatError(
                f"The index would take {size} bytes, and load() reads one of {MAX_HEADER_BYTES} "
                "at most. Use shorter names, or save the tensors as several checkpoints."
            )
        return size

    def _shard_of(self, renamed: Mapping[str, str]) -> dict[str, str]:
        """Map each tensor's name to the name of the shard file that will hold it.

        A shard that is a key of `renamed` is listed under the name given there.
        """
        return {key: renamed.get(x, x) for x, tensors in self._shards.items() for key in tensors}

    def side_files(self, *others: "SavePlan") -> SideFiles:
        """Return the side files to write, with the configs corrected to match the saved tensors.

        This blocks until the arrays are ready, because a correction may read them. `others` are the
        plans for the model's other components, as in a diffusers pipeline, which share the result.
        """
        for plan in () if self._are_files_corrected else (self, *others):
            weights, entries = plan._weights.wait(), plan._config_entries
            can_read = plan._ranks is None  # in a collective save, other ranks hold the values
            self._side_files = correct_side_files(
                weights, plan._destination, self._side_files, entries, can_read, plan._entry
            )
        self._are_files_corrected = True
        return self._side_files

    def run(self, *others: "SavePlan") -> None:
        """Carry out the save: wait for pending arrays, write all files, and commit them.

        `others` are the plans for the model's other components, as in a diffusers pipeline. All
        components are written before any is committed.
        """
        self.side_files(*others)
        plans, store = [self, *others], self._destination.store
        total = sum(plan._weights.nbytes for plan in plans)
        sizes = [new.open().size for new in self._side_files.values() if isinstance(new, Location)]
        needed = sum(sizes) + sum(plan._size for plan in plans)
        with (
            explain_os_errors(self._destination.path, needed),
            progress_bar(self._options.progress, total, "saving") as advance,
            ExitStack() as stack,
        ):
            commits = [plan._stage(stack, advance) for plan in plans]
            commits.insert(0, stage_side_files(stack, store, self._side_files))
            check_cancelled()
            # Without the lock, the side files could end up beside another save's weights.
            if self._side_files:
                stack.enter_context(store.locked(self._destination.folder))
            for commit in commits:
                commit()
            remove_stale(store, self._side_files)

    def contents(self, tag: str | None) -> tuple[str, dict[str, FileWriter]]:
        """Return the weights files of this save without writing them, so that a channel can.

        The result is the name of the file or shard index that `load` opens, and a writer for each
        file by name. If `tag` is given, it is added to the names of the weights files to make them
        unique.
        """
        names = {n: n if tag is None else temp_name(n, tag) for n in self._writers}
        files = {names[name]: writer for name, writer in self._writers.items()} | self._rank_state
        if self._is_sharded:
            index = index_bytes(self._shard_of(names), self._weights.nbytes)
            files[self._index] = CopyWriter(MemoryFile(index))
        return self._entry, files

    def _stage(self, stack: ExitStack, advance: ProgressCallback) -> Callable[[], None]:
        """Write the weights where no reader sees them, and return a function that commits them."""
        destination, store = self._destination, self._destination.store
        index = join_path(destination.folder, self._index)
        if self._is_sharded:
            old = [index, destination.path]
            transaction = stack.enter_context(store.transaction(destination.folder, old))
            is_delegated = self._options.executor is not None
            names = {name: transaction.unused_name(name, is_delegated) for name in self._writers}
            self._write(transaction, names, advance)
            contents = self._index, self._shard_of(names), self._weights.nbytes
            return lambda: commit_shards(transaction, destination.name, *contents, self._keep)
        # A plain save to a file leaves any shards of that name alone.
        replaces_shards = destination.is_model_folder or self._options.max_shard_size or self._ranks
        folder, name = os.path.split(store.target(destination.path))
        transaction = store.transaction(folder, [index] if replaces_shards else [])
        self._write(stack.enter_context(transaction), {destination.name: name}, advance)
        replaced = destination.location if replaces_shards else None
        return lambda: commit_single(transaction, name, replaced, self._keep)

    def _write(
        self, transaction: Transaction, names: Mapping[str, str], advance: ProgressCallback
    ) -> None:
        """Write the weights files into `transaction`, using the ranks or the executor if any.

        `names` maps each file's planned name to the name that it is written under.
        """
        writers = {names[shard]: writer for shard, writer in self._writers.items()}
        if self._ranks is not None:
            writers |= self._rank_state
            self._ranks.write({transaction.reserve(n): x for n, x in writers.items()}, advance)
            transaction.publish(*self._rank_state)
        elif (executor := self._options.executor) is not None:
            sizes = {names[n]: sum(x.nbytes for x in xs.values()) for n, xs in self._shards.items()}
            _write_on_executor(executor, transaction, writers, sizes, advance)
        else:
            for name, writer in writers.items():
                transaction.write(name, writer, advance)


def _write_on_executor(
    executor: Executor,
    transaction: Transaction,
    writers: Mapping[str, FileWriter],
    sizes: Mapping[str, int],
    advance: ProgressCallback,
) -> None:
    """Have the executor's workers compute and write a checkpoint's shards, and wait for them.

    When a shard is complete, the progress callback `advance` is called with its size in `sizes`.
    """
    cells = []
    try:
        for name, writer in writers.items():
            if (write := transaction.delegate(name)) is None:
                transaction.write(name, writer, advance)
                continue
            cell = follow(submit(_write_on_worker, write, LazyPickle(writer), executor=executor))
            cells.append(cell)
            cell.subscribe(lambda done, n=sizes[name]: done.failure or advance(n))  # type: ignore[misc]
        if (everything := join(cells)) is not None:
            everything.result()
    except BaseException:
        for cell in cells:
            cell.cancel()
            # A running job fails when its file is removed. Reading that error keeps it unlogged.
            cell.subscribe(lambda done: done.failure and done.failure.read())
        raise


def _write_on_worker(write: Callable[[FileWriter], None], writer: LazyPickle) -> None:
    """Write one file of a checkpoint, on a worker of an executor.

    It is safe to run this again after a worker was killed, because it writes the same bytes.
    """
    write(writer.open())


@contextmanager
def explain_os_errors(path: str, size: int) -> Iterator[None]:
    """Add `path` to an OSError that names no file, and the needed `size` to a full-disk error."""
    try:
        with suggesting_url():
            yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = path
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.strerror = (
                f"{error.strerror}. The save needs {size} bytes ({format_size(size)}), beside any "
                "version that it replaces. Free some space, or change this destination"
            )
        raise


def _metadata_for(
    weights: WeightMap, destination: Destination, options: SaveOptions
) -> dict[str, str]:
    """Return the metadata to store in each file. Raise DTypeError unless it is all strings."""
    # Older versions of transformers refuse a model folder whose files lack this entry.
    metadata = {"format": "pt"} if destination.is_model_folder else {}
    metadata |= {**weights.metadata, **(options.metadata or {})}
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise DTypeError(
                f"Metadata maps strings to strings, and {quoted(key)} maps "
                f"{type(key).__name__} to {type(value).__name__}. "
                "Use str(), or put the value in a nested tree."
            )
    return metadata


def _plan_shards(
    weights: WeightMap, destination: Destination, options: SaveOptions
) -> dict[str, _Tensors]:
    """Return the name of each weights file, with the tensors that go into it."""
    if destination.index_name and not weights:
        raise FormatError("An index needs at least one array. Save to a single file.")
    limit = options.max_shard_size
    shards = _split_by_size(weights, None if limit is None else parse_size(limit))
    if len(shards) > 1 and destination.is_model_folder and destination.name == ADAPTER_FILE:
        warn("PEFT reads no shards, so the adapter is saved as one file.")
        shards = _split_by_size(weights, None)
    if len(shards) == 1 and destination.index_name is None:
        return {destination.name: shards[0]}
    return dict(zip(shard_names(destination.name, len(shards)), shards, strict=True))


def _split_by_size(weights: WeightMap, limit: int | None) -> list[_Tensors]:
    """Split the tensors into shards of at most `limit` bytes. A larger tensor gets its own."""
    shards: list[_Tensors] = [{}]
    size = 0
    for name in sorted(weights, key=natural_order):
        array = weights[name]
        if limit is not None and shards[-1] and size + array.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = array
        size += array.nbytes
    return shards
