"""The public `Channel` class, which checks arguments and keeps publishes in order.

Where the versions are stored is up to a `ChannelBackend`.
"""

import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from operator import index
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.cell import Cell, Failure
from float_array._runtime.futures import CellFuture
from float_array._runtime.imports import import_lazily, stable_path
from float_array._runtime.messages import call_with_tensor_note, log, quoted
from float_array._runtime.process_hooks import after_fork
from float_array._runtime.serial_queue import SerialQueue
from float_array._runtime.task_group import add_save
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.channel import follower
from float_array.channel.backend import (
    DEFAULT_KEEP,
    ChannelBackend,
    Commit,
    Version,
    is_url,
    next_number,
)
from float_array.channel.shm.backend import ShmBackend
from float_array.channel.store.backend import StoreBackend
from float_array.checkpoints.distributed.save import Collective, is_collective
from float_array.checkpoints.save import wait_at_exit
from float_array.errors import DTypeError
from float_array.sources.base import InMemory
from float_array.sources.foreign.torch_tensors import CpuTensor, require_storage, temporary_ndarray
from float_array.sources.materialize import snapshot
from float_array.weights.ties import join_pending, map_distinct
from float_array.weights.weight_map import WeightMap, as_weights

if TYPE_CHECKING:
    from ssl import SSLContext

    from float_array.channel.http.server import Server

_MAX_IN_FLIGHT = 2
_MAX_FAILURES = 100  # how many unread failures are remembered for `close` to raise
# A server's URL without its scheme: ":TOKEN@host", "user:TOKEN@host:port" or "10.0.0.1:7000".
# Other text such as "run:2" may be meant as a folder, and one letter before a colon is a drive.
_ADDRESS = re.compile(
    r":[^/\\]+@[^/\\@]+(/.*)?"
    r"|(\w{2,}:[^/\\]+@[^/\\@]+|localhost|[0-9]+(\.[0-9]+){3}|\[[0-9a-f:]+\]):[0-9]{1,5}(/.*)?"
)


class Channel:
    """A sequence of numbered versions of a model's weights, with a publisher and many followers.

    By default the versions are stored in shared memory. Pickle the channel to send it to any
    process of the same user on this machine. With a `place`, version 12 is stored as the model
    folder `place/12`, which any process that can read the files can follow. `serve` offers any
    channel to other machines, which follow it by its URL. Creating a channel writes no files and
    sends no request. Leaving a `with` block closes the channel.

    Args:
        place: The path of a folder, the URL of a bucket folder, or None for shared memory. An
            `http(s)://` URL names a served channel, which can be followed but not published to.
        keep: How many of the newest versions to keep, in addition to pinned versions. None keeps
            all. By default it is the value that the run was last published with, or 2 for a new
            run.
        deltas: Whether to store only the bits that changed since the previous version. The
            publisher then holds one extra copy of the weights.
        max_shard_size: The largest size of a shard, in bytes or as a string such as "5GB".
        storage_options: The credentials and other settings for a bucket or a server.

    Raises:
        ValueError: `keep` is less than 1, or `deltas`, `max_shard_size` or `storage_options` is
            given without a `place`, or a publisher's setting is given with an `http(s)://` URL,
            or `place` is a server's address without its scheme.
        FormatError: The store of `place` cannot hold a channel, as the Hugging Face Hub cannot.
        NotADirectoryError: `place` is a file.
    """

    def __init__(
        self,
        place: str | os.PathLike[str] | None = None,
        *,
        keep: int | EllipsisType | None = ...,
        deltas: bool = False,
        max_shard_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if keep is not None and not isinstance(keep, EllipsisType):
            keep = _checked_int("keep", keep, minimum=1)
        if is_url(place):
            if deltas or max_shard_size is not None or not isinstance(keep, EllipsisType):
                raise ValueError(
                    "keep, deltas and max_shard_size are the publisher's settings. Omit them to "
                    "follow a channel on a server."
                )
            module = import_lazily("float_array.channel.http.backend")
            self._open(module.HttpBackend(place, storage_options or {}))
        elif isinstance(place, str) and _ADDRESS.fullmatch(place) and not os.path.isdir(place):
            raise ValueError(  # without the text, which may contain a token
                "The channel's location looks like the address of a server. Put http:// or "
                'https:// before it. For a folder of that name, start the path with "./".'
            )
        elif place is not None:
            self._open(StoreBackend(place, keep, deltas, max_shard_size, storage_options))
        elif deltas or max_shard_size is not None or storage_options is not None:
            raise ValueError(
                "deltas, max_shard_size and storage_options apply only to a channel in a folder or "
                'a bucket, such as Channel("runs/a"). Omit them for a channel in shared memory.'
            )
        else:
            self._open(ShmBackend.new(DEFAULT_KEEP if isinstance(keep, EllipsisType) else keep))

    def _open(self, backend: ChannelBackend) -> None:
        self._backend, self._queue, self._closed = backend, SerialQueue(), False
        # The main thread never takes this lock, so a signal handler that publishes cannot deadlock.
        self._staging_lock = threading.Lock()
        self._has_ended = False  # True once the channel is closed and its publishes are done
        self._failures: list[Failure] = []  # failed publishes that were logged but not yet read
        self._unlogged: list[Failure] = []
        self._on_commit: list[Callable[[], object]] = []  # the hooks of this process's servers
        _channels.add(self)

    def publish(
        self,
        weights: Any,
        *,
        version: int | None = None,
        metadata: Mapping[str, str] | None = None,
        pin: str | None = None,
        group: Any = None,
        side_files_from: str | os.PathLike[str] | None = None,
    ) -> CellFuture[int]:
        """Take a snapshot of the weights, and commit it as a new version in the background.

        The call copies every array that is not frozen, so you may change your tensors as soon as it
        returns. Apart from that copy, it blocks only while two earlier publishes are still in
        flight. Versions are committed in call order. With DTensors or a `group`, every rank must
        make this call.

        Args:
            weights: A weight map, or a nested tree of arrays and plain values.
            version: The number of the new version, which must be greater than the latest number.
                By default it is the latest number plus one, or 0 in an empty channel.
            metadata: Strings to store with the version, by key.
            pin: A name, such as "best", that protects this version from pruning until a later
                version is published with the same name.
            group: The `torch.distributed` process group whose ranks publish together.
            side_files_from: A model whose config and tokenizer files are copied into the version.

        Returns:
            An awaitable future of the version's number. It fails if the commit fails.

        Raises:
            ValueError: The channel is closed, `version` or `pin` is not valid, or several ranks
                publish to a channel that is in shared memory or has deltas.
            DTypeError: A key or value of `metadata` is not a string.
        """
        if not is_collective(weights, group):
            cell = self._publish(as_weights(weights), version, metadata, pin, side_files_from, None)
            return CellFuture(cell)
        with Collective(group) as ranks:
            if not isinstance(self._backend, StoreBackend) or self._backend.has_deltas:
                raise ValueError(
                    "Ranks publish together only to a channel in a folder that they all see, with "
                    "no deltas. For this one, gather the weights, and publish from one rank."
                )
            shards = ranks.stage(weights, self._backend.location)
            cell = self._publish(shards, version, metadata, pin, side_files_from, ranks)
            return CellFuture(cell, cancellable=False)

    def _publish(
        self,
        weights: WeightMap,
        version: int | None,
        metadata: Mapping[str, str] | None,
        pin: str | None,
        side_files: str | os.PathLike[str] | None,
        ranks: Collective | None,
    ) -> Cell[int]:
        requested = None if version is None else _checked_int("version", version, minimum=0)
        if pin is not None and not (isinstance(pin, str) and pin):
            raise ValueError(f'A pin is a name, such as "best", not {pin!r}.')
        weights.metadata.update(metadata or {})
        for key, value in weights.metadata.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise DTypeError(
                    f"Metadata maps strings to strings, and {quoted(key)} does not. "
                    "Use str(), or put the value in a nested tree."
                )
        self._queue.wait_for_capacity(_MAX_IN_FLIGHT)
        self._log_failures()
        weights = weights._derive(map_distinct(_frozen_or_in_memory, weights).items())
        enqueue = partial(self._stage_and_enqueue, weights, requested, pin, side_files, ranks)
        while (cell := run_shielded(enqueue)) is None:
            self._queue.wait_for_capacity(_MAX_IN_FLIGHT)
        add_save(cell, None if ranks else join_pending(weights))
        return cell

    def _stage_and_enqueue(
        self,
        weights: WeightMap,
        requested: int | None,
        pin: str | None,
        side_files: str | os.PathLike[str] | None,
        ranks: Collective | None,
    ) -> Cell[int] | None:
        """Snapshot the weights and queue their commit, or return None if the queue is full."""
        with self._staging_lock:
            self._require_open()
            if not self._queue.has_capacity(_MAX_IN_FLIGHT):
                return None
            if requested is not None:
                next_number(requested, self._backend.newest())  # raises if the number is too low
            if ranks is not None:  # each rank waits for its own arrays, to report any failure
                assert isinstance(self._backend, StoreBackend)
                commit, inputs = self._backend.stage_collective(weights, side_files, ranks), None
            else:
                commit, inputs = self._backend.stage(weights, side_files), join_pending(weights)
            cell = self._queue.run(_commit, commit, requested, pin, self._on_commit, after=inputs)
            wait_at_exit(cell, weights, f"the channel in {self._backend}")
            # Urgent, so that it has run before the next call in the queue, which may be `close`.
            cell.subscribe(partial(_note_failure, self._unlogged), urgent=True)
            return cell

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("The channel is closed, so nothing more can be published to it.")

    def _log_failures(self) -> None:
        """Log the publishes that have failed, so that the user sees them before `close`."""
        new = [self._unlogged.pop(0) for _ in self._unlogged[:]]
        for failure in new:
            if not failure.seen:
                log.error("A publish to %s failed: %r", self._backend, failure.error)
        self._failures = [x for x in self._failures + new if not x.seen][:_MAX_FAILURES]

    def rollback(self, version: int) -> None:
        """Delete all versions that are newer than `version`, so that their numbers can be reused.

        The call blocks until the publishes in flight are done and the versions are deleted. The
        next item that a follower receives is then `version`.

        Args:
            version: The number of the version that becomes the newest.

        Raises:
            KeyError: The channel has no such version.
            ValueError: The channel is closed, or another writer published during the rollback.
        """
        number = _checked_int("version", version, minimum=0)

        def enqueue() -> Cell[None]:
            with self._staging_lock:
                self._require_open()
                return self._queue.run(self._backend.rollback, number)

        run_shielded(enqueue).result()

    def get(
        self,
        version: int | str | None = None,
        *,
        timeout: float | None = None,
        pending: bool = False,
    ) -> Version:
        """Return one version of the weights, and block if it has not been published yet.

        A version in shared memory or on a local disk is memory-mapped, with no copy. A version in a
        bucket, on a network disk, on a server, or in a channel with deltas is read into memory.

        Args:
            version: A version number, the name of a pin, or None for the newest version.
            timeout: The longest time to wait, in seconds, or None to wait without limit. A
                download that is making progress is not interrupted.
            pending: Whether to return a served version as soon as its names, shapes and dtypes are
                known. Each array then resolves when its bytes have arrived and are verified, in
                the order of the map. Other channels return ready arrays in either case.

        Returns:
            A `Version`, which holds the number and the frozen weights.

        Raises:
            KeyError: The version was pruned or skipped, no version has the pin, or a channel in
                shared memory was closed before the version was published.
            TimeoutError: The version was not published within `timeout` seconds.
            FormatError: A file of the version is corrupt or missing.
            PendingError: The publisher of a channel in shared memory has died.
            PermissionError: The version may not be read, or a server refuses the token.
            ConnectionError: The channel's server has been unreachable for two minutes.
        """
        wanted = version if version is None or isinstance(version, str) else index(version)
        return follower.get(self._backend, wanted, timeout, pending)

    def versions(self) -> list[int]:
        """List the versions that the channel holds now, without waiting for new ones.

        Returns:
            The version numbers, oldest first.
        """
        return self._backend.numbers()

    def follow(
        self, *, after: int | None = None, timeout: float | None = None, pending: bool = False
    ) -> follower.Following:
        """Iterate over new versions as they are published, with `for` or `async for`.

        This call does not wait for a version, but each step of the iterator does. A step returns
        the newest version, as `get` would, so a slow follower skips versions. After a rollback or a
        restart of the run, the number may be lower than the previous one. The iteration ends when
        this object is closed, or when the publisher closes a channel in shared memory.

        Args:
            after: A version number. The first item is a version that is newer than this number.
            timeout: The longest time that each step waits, in seconds, or None for no limit.
            pending: Whether a served version's arrays may still be pending, as for `get`.

        Returns:
            A `Following`, which is an iterator and an asynchronous iterator of `Version` objects.
        """
        start = None if after is None else index(after)
        return follower.Following(self._backend, start, timeout, pending, lambda: self._has_ended)

    def serve(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        token: str | None = None,
        ssl_context: "SSLContext | None" = None,
    ) -> "Server":
        """Start an HTTP server through which other machines can follow this channel.

        The call returns once the server listens, and the server runs on a background thread. It
        only reads the channel, and makes no copy of a version. It needs the "serve" extra.

        Args:
            host: The address to listen on. The default accepts only this machine, and "0.0.0.0"
                accepts all machines.
            port: The TCP port, or 0 for any free port.
            token: The secret that every request must contain. By default it is random.
            ssl_context: A server's TLS settings with its certificate, to serve HTTPS. Without
                them, the token and the weights cross the network unencrypted.

        Returns:
            A `Server`, whose `url` contains the token and is the `place` for a follower's
            `Channel`. Call its `close`, or use it in a `with` block.

        Raises:
            ValueError: An argument is not valid, or this channel is itself on a server.
            OSError: The server cannot listen on that address and port.
            ModuleNotFoundError: The "serve" extra is not installed.
        """
        if not isinstance(self._backend, ShmBackend | StoreBackend):
            raise ValueError(
                f"The channel at {self._backend} is already served. To relay it, copy it with "
                "`float-array mirror`, and serve the copy."
            )
        module = import_lazily("float_array.channel.http.server")
        is_idle = partial(self._queue.has_capacity, 1)
        server: Server = module.Server(
            self._backend, self._on_commit, is_idle, host, port, token, ssl_context
        )
        return server

    def close(self) -> None:
        """Block until the publishes in flight are done, and refuse any further publishes.

        This also ends the `follow` loops of this object. The versions that the channel still holds
        can be read afterwards.

        Raises:
            Exception: The error of the first failed publish whose future nobody has read.
        """
        self._close()
        failures, self._failures = self._failures + self._unlogged, []
        del self._unlogged[:]
        if unread := [failure for failure in failures if not failure.seen]:
            raise unread[0].read()

    def _close(self) -> None:
        run_shielded(self._enqueue_close).result()
        self._has_ended = True

    def _enqueue_close(self) -> Cell[None]:
        with self._staging_lock:
            self._closed = True
            return self._queue.run(self._backend.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close() if error is None else self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_channel, (self._backend,)

    def __repr__(self) -> str:
        return f"<Channel in {self._backend}>"


def _commit(
    commit: Commit, requested: int | None, pin: str | None, hooks: list[Callable[[], object]]
) -> int:
    number = commit(requested, pin)
    for hook in hooks[:]:
        hook()
    return number


def _note_failure(failures: list[Failure], cell: Cell[int]) -> None:
    if cell.failure is not None:
        failures.append(cell.failure)


def _checked_int(name: str, value: int, minimum: int) -> int:
    if isinstance(value, bool) or not minimum <= index(value) < 1 << 63:
        raise ValueError(
            f"{name} must be an integer of at least {minimum}, or None, not {value!r}."
        )
    return index(value)


def _frozen_or_in_memory(name: str, array: BaseFloatArray) -> BaseFloatArray:
    """Return the array unchanged if it is frozen or in host memory, and otherwise a snapshot.

    The snapshot is taken on the caller's thread, so that it follows that thread's GPU stream.
    """
    source = array._fa_source
    if source.frozen:
        return wrap(source)
    if isinstance(resolved := source.resolve_nowait(), CpuTensor):
        call_with_tensor_note(name, require_storage, resolved.tensor)
        return wrap(InMemory(temporary_ndarray(resolved.tensor), frozen=False))
    if source.pending is None and (values := source.peek()) is not None:
        return wrap(InMemory(values, frozen=False))
    return wrap(call_with_tensor_note(name, snapshot, source, True))


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


@stable_path
def _restore_channel(backend: ChannelBackend) -> Channel:
    for channel in list(_channels):
        if channel._backend is backend:  # in the original process, publishes must share one queue
            return channel
    channel = object.__new__(Channel)
    channel._open(backend)
    return channel


@after_fork
def _reset_locks() -> None:
    for channel in list(_channels):
        channel._staging_lock, channel._on_commit = threading.Lock(), []
