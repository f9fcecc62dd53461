"""`save` and `save_async`, and the order in which saves land."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from functools import partial
from operator import index
from typing import IO, Any, Literal

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.futures import CellFuture
from float_array._runtime.messages import call_with_tensor_note, printable
from float_array._runtime.process_hooks import after_fork
from float_array._runtime.serial_queue import SerialQueue
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.checkpoints.at_exit import expect_before_exit
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.distributed.save import Collective, is_collective
from float_array.checkpoints.model_files import checked_entries
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.sources.materialize import snapshot
from float_array.weights.ties import map_distinct, pending_of
from float_array.weights.weight_map import WeightMap, as_weights

_saves = SerialQueue()  # a line for each path

# Held while a background save takes its copy. A signal handler's save may take it again.
_copying = threading.RLock()


@after_fork
def _unlock() -> None:
    global _copying
    _copying = threading.RLock()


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
    """Write a weight map or a nested tree to a model folder, or a safetensors, torch or npz file.

    Waits for pending arrays, and streams lazy ones. When it returns, the checkpoint is on the
    disk; until then, and after any error or crash, a reader finds the old one whole.

    `metadata` is added to the map's own. `max_shard_size` is bytes, or text such as "5GB".
    `side_files_from` names a model whose config and tokenizer come along. A model folder's config
    is corrected to agree with the tensors, and then gets the entries of `config`, in which None
    removes one. With an `executor`, its workers compute and write the shards. `path` may be in a
    bucket (`s3://`, `gs://`, `az://`), whose `storage_options` go to obstore, or be a binary file
    object.

    With DTensors or a `group`, every rank of the group makes this call, and writes its own part.
    """
    options = SaveOptions(metadata, max_shard_size, side_files_from, config, executor, progress)
    if is_collective(weights, group):
        with Collective(group) as ranks:
            destination = Destination.of(path, storage_options)
            own = ranks.stage(weights, destination.place)
            run = partial(_together, ranks, own, destination, options)
            return run_shielded(
                _saves.run_here, run, None, destination.store.real(destination.path)
            )
    destination, live = Destination.of(path, storage_options), as_weights(weights)
    inputs = pending_of(live)
    if inputs is not None:
        with suppress(TimeoutError):
            inputs.block(0)  # raises if they need this thread's event loop

    def in_turn() -> None:
        saving = SavePlan(live, destination, options)
        _saves.run_here(saving.run, inputs, destination.store.real(destination.path))

    run_shielded(in_turn)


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
    """`save` in the background. Returns an awaitable Future, once it has the values of now.

    It copies what is not frozen, after waiting until fewer than `max_pending` saves are in
    flight. Saves to one path land in the order of their calls, and finish before the interpreter
    exits. `staging` says where tensors on a GPU are copied to.
    """
    if index(max_pending) < 1:
        raise ValueError(f"max_pending is at least 1, not {max_pending}.")
    if staging not in ("device", "host"):
        raise ValueError(f'staging is "device" or "host", not {staging!r}.')

    def taken(name: str, array: BaseFloatArray) -> BaseFloatArray:
        return wrap(call_with_tensor_note(name, snapshot, array._fa_source, staging == "host"))

    with Collective(group) if is_collective(weights, group) else nullcontext() as ranks:
        destination = Destination.of(path, storage_options)
        live = ranks.stage(weights, destination.place) if ranks else as_weights(weights)
        key, metadata = destination.store.real(destination.path), dict(metadata or {})
        config = checked_entries(config)
        options = SaveOptions(metadata, max_shard_size, side_files_from, config, executor, progress)
        while True:
            _saves.wait_for_capacity(max_pending)
            with _copying:
                if not _saves.has_capacity(max_pending):
                    continue
                frozen = live._derive(map_distinct(taken, live).items())
                if ranks:
                    cell = _saves.run(_together, ranks, frozen, destination, options, key=key)
                    return CellFuture(cell, cancellable=False)  # the others count on it
                saving = run_shielded(SavePlan, frozen, destination, options)
                cell = _saves.run(SavePlan.run, saving, after=pending_of(frozen), key=key)
                expect_before_exit(cell, frozen, printable(key))
                return CellFuture(cell)


def _together(
    ranks: Collective, weights: WeightMap, destination: Destination, options: SaveOptions
) -> None:
    ranks.run(weights, lambda whole: SavePlan(whole, destination, options, ranks).run())
