"""`save` and `save_async`, which commit the saves to one path in call order.

When the interpreter exits, it waits a limited time for background saves whose arrays are still
pending, and logs an error for each save that it has to cancel.
"""

import os
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from functools import partial
from operator import index
from typing import IO, Any, Literal

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.cell import Cell
from float_array._runtime.futures import CellFuture
from float_array._runtime.messages import call_with_tensor_note, format_list, log, printable
from float_array._runtime.pool import wait_for_unfinished, was_interrupted
from float_array._runtime.process_hooks import after_fork, last_at_exit
from float_array._runtime.serial_queue import SerialQueue
from float_array._runtime.task_group import add_save
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.distributed.save import Collective, is_collective
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.checkpoints.side_files import checked_config_entries
from float_array.sources.materialize import snapshot
from float_array.weights.ties import join_pending, map_distinct
from float_array.weights.weight_map import WeightMap, as_weights

_saves = SerialQueue()  # one queue for each path

# Held while a background save takes its snapshot. It is reentrant for a save in a signal handler.
_snapshot_lock = threading.RLock()


@after_fork
def _reset_lock_after_fork() -> None:
    global _snapshot_lock
    _snapshot_lock = threading.RLock()


def save(
    weights: Any,
    path: str | os.PathLike[str] | IO[bytes],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    side_files_from: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    group: Any = None,
) -> None:
    """Write a weight map or a nested tree to a model folder or to a single file.

    The call blocks until all pending arrays are ready and the checkpoint is on disk. It takes no
    snapshot and makes no full copy, so do not write to the arrays until it returns. Lazy arrays are
    computed and written block by block. The save is atomic: until it is committed, and after an
    error or a crash, readers find the complete previous checkpoint.

    Args:
        weights: A `WeightMap`, a state dict, or a nested tree of arrays and plain values.
        path: A model folder, a file whose suffix selects safetensors, torch or npz, or a binary
            file object. A path is local, or a URL that starts with `s3://`, `gs://` or `az://`.
        metadata: Strings to store in the checkpoint, in addition to the map's own metadata.
        max_shard_size: The most tensor data in one file, in bytes or as text such as "5GB". A
            larger tensor gets a shard to itself. By default the weights are not sharded.
        side_files_from: A model folder whose config, tokenizer and licence are copied too.
        config: Entries to set in config.json, where None removes an entry. They are applied
            after the config has been corrected to agree with the tensors.
        executor: An executor whose workers compute and write the shards.
        progress: Whether to show a progress bar on standard error.
        storage_options: Settings for a bucket, such as credentials, passed to obstore.
        group: A torch process group. If it is given, or if `weights` contains DTensors, every
            rank of the group must make this call, and each rank writes its own part.

    Raises:
        FormatError: The format cannot hold the weights, or `path` cannot be saved to.
        DTypeError: A dtype, a metadata entry or a config entry cannot be stored.
        ValueError: An option is invalid.
        OSError: Writing failed, for example because the disk is full.
        Exception: Whatever error a pending or lazy array fails with.
    """
    options = SaveOptions(metadata, max_shard_size, side_files_from, config, executor, progress)
    if is_collective(weights, group):
        with Collective(group) as ranks:
            destination = Destination.of(path, storage_options)
            live = ranks.stage(weights, destination.location)
            run = partial(_save_on_ranks, ranks, live, destination, options)
            return run_shielded(_saves.run_inline, run, None, destination.queue_key)
    destination, live = Destination.of(path, storage_options), as_weights(weights)
    if (inputs := join_pending(live)) is not None:
        with suppress(TimeoutError):
            inputs.block(0)  # raises if waiting would deadlock this thread's event loop

    def plan_and_run() -> None:
        _saves.run_inline(SavePlan(live, destination, options).run, inputs, destination.queue_key)

    run_shielded(plan_and_run)


def save_async(
    weights: Any,
    path: str | os.PathLike[str] | IO[bytes],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    side_files_from: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    group: Any = None,
    max_pending: int = 2,
    staging: Literal["device", "host"] = "device",
) -> CellFuture[None]:
    """Take a snapshot of the weights, and save it in the background as `save` would.

    The call blocks while `max_pending` saves are unfinished (backpressure), and then while it
    copies the arrays that are not frozen. Frozen arrays are not copied. When it returns, the caller
    may write to its arrays again. Saves to one path are committed in call order, and the
    interpreter waits for them before it exits.

    Args:
        weights: A `WeightMap`, a state dict, or a nested tree of arrays and plain values.
        path: A model folder, a file or a binary file object, as for `save`.
        metadata: Strings to store in the checkpoint, in addition to the map's own metadata.
        max_shard_size: The most tensor data in one file, in bytes or as text such as "5GB".
        side_files_from: A model folder whose config, tokenizer and licence are copied too.
        config: Entries to set in config.json, where None removes an entry.
        executor: An executor whose workers compute and write the shards.
        progress: Whether to show a progress bar on standard error.
        storage_options: Settings for a bucket, such as credentials, passed to obstore.
        group: A torch process group whose ranks all make this call, as for `save`.
        max_pending: The most unfinished saves, which limits the memory that snapshots take.
        staging: Where the snapshot of a GPU tensor is held: "device" (GPU memory) or "host".

    Returns:
        A `concurrent.futures.Future` that can also be awaited. It resolves to None when the
        checkpoint is on disk, or fails with the error that stopped the save.

    Raises:
        FormatError: The format cannot hold the weights, or `path` cannot be saved to.
        DTypeError: A dtype, a metadata entry or a config entry cannot be stored.
        ValueError: An option is invalid.
    """
    if index(max_pending) < 1:
        raise ValueError(f"max_pending is at least 1, not {max_pending}.")
    if staging not in ("device", "host"):
        raise ValueError(f'staging is "device" or "host", not {staging!r}.')

    def snapshot_of(name: str, array: BaseFloatArray) -> BaseFloatArray:
        return wrap(call_with_tensor_note(name, snapshot, array._fa_source, staging == "host"))

    with Collective(group) if is_collective(weights, group) else nullcontext() as ranks:
        destination = Destination.of(path, storage_options)
        live = ranks.stage(weights, destination.location) if ranks else as_weights(weights)
        key, metadata = destination.queue_key, dict(metadata or {})
        config = checked_config_entries(config)
        options = SaveOptions(metadata, max_shard_size, side_files_from, config, executor, progress)
        while True:
            _saves.wait_for_capacity(max_pending)
            with _snapshot_lock:
                if not _saves.has_capacity(max_pending):
                    continue
                frozen = live._derive(map_distinct(snapshot_of, live).items())
                if ranks:
                    cell = _saves.run(_save_on_ranks, ranks, frozen, destination, options, key=key)
                    add_save(cell, None)
                    return CellFuture(cell, cancellable=False)  # the other ranks wait for this one
                plan = run_shielded(SavePlan, frozen, destination, options)
                inputs = join_pending(frozen)
                cell = _saves.run(SavePlan.run, plan, after=inputs, key=key)
                add_save(cell, inputs)
                wait_at_exit(cell, frozen, printable(key))
                return CellFuture(cell)


def _save_on_ranks(
    ranks: Collective, weights: WeightMap, destination: Destination, options: SaveOptions
) -> None:
    ranks.run(weights, lambda whole: SavePlan(whole, destination, options, ranks).run())


# How long the exit waits for a producer that the library cannot observe, such as a native thread.
EXIT_WAIT_SECONDS = 10.0

_unsaved: dict[Cell[Any], tuple[str, dict[str, Cell[Any]]]] = {}
after_fork(_unsaved.clear)


def wait_at_exit(save: Cell[Any], weights: WeightMap, destination: str) -> None:
    """Make the interpreter wait at exit for the pending arrays that a background `save` needs.

    If they are still pending after `EXIT_WAIT_SECONDS`, the save is cancelled and an error is
    logged.
    """
    inputs = {name: cell for name, x in weights.items() if (cell := x._fa_source.pending)}
    if inputs:
        _unsaved[save] = destination, inputs
        save.subscribe(_unsaved.pop)


@last_at_exit
def _wait_and_report() -> None:
    """At exit, wait for the background saves to finish.

    A save whose arrays stay pending for too long is cancelled, and an error is logged.
    """
    wait_for_unfinished()
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    try:
        while _unsaved and time.monotonic() < deadline and not was_interrupted():
            time.sleep(0.01)
            wait_for_unfinished()
    finally:
        for save, (destination, inputs) in _unsaved.copy().items():
            if names := [name for name, cell in inputs.items() if not cell.poll()]:
                log.error(
                    "Nothing was saved to %s, since %s stayed pending until the program exited. "
                    "Wait for the future of the save before the program ends.",
                    destination,
                    format_list(names, 5),
                )
                save.cancel()  # so that the saves queued after it can run
    wait_for_unfinished()


def _wait_in_child_process() -> None:
    """Wait for saves in a forked `multiprocessing` child, which skips `atexit` handlers."""
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        _wait_and_report()


with suppress(RuntimeError):  # raised if the interpreter is already exiting
    threading._register_atexit(_wait_in_child_process)  # type: ignore[attr-defined]
