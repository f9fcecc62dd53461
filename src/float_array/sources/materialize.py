"""All the values of a source: at hand, as they are now, or kept for good."""

import os
import time
import weakref
from math import prod
from typing import Any

import numpy as np

from float_array._runtime.backpressure import spawn_with_backpressure
from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.cell import Cell, join
from float_array._runtime.jobs import Job
from float_array._runtime.pool import shield_pool
from float_array.base.dtypes import NDArray
from float_array.base.regions import DEFAULT_MAX_CHUNK_SIZE
from float_array.kernels.memory import ALIGNMENT, Memory, as_readonly, copy_of
from float_array.sources.base import InMemory, Source, WholeSource, owned, wait_resolved
from float_array.sources.file import FileTensor
from float_array.sources.pending import LazyView, Pending, as_chunked
from float_array.sources.scan import prefetch_whole, read_all
from float_array.sources.views import View, apply_views, unwrap_views
from float_array.sources.write import Placement, write_all
from float_array.storage.file import MemoryFile
from float_array.storage.local_file import LocalFile, checking_each_file_once

_LEAST_READ_SECONDS = 0.02  # so that timeout=0 gives a small array that is not in memory
_FEW_ARRAYS = 8

_late_reads: weakref.WeakKeyDictionary[Source, Cell[NDArray]] = weakref.WeakKeyDictionary()


def values_of(source: Source) -> NDArray:
    """Sealed, and not to be handed out, since an ndarray's shape can be assigned to. Waits."""
    source = source.resolve_nowait() if source.pending is None else wait_resolved(source)
    values = source.peek()
    if values is None and (values := _read_if_whole(source)) is None:
        values = as_readonly(read_all(source), True)
        if source.hints.is_stored and source.frozen:
            values = vars(source).setdefault("cached", values)
    return values


def _read_if_whole(source: Source) -> NDArray | None:
    """Return the values of a `WholeSource`, or of a view of one, without copying them."""
    root, views = unwrap_views(source)
    if (resolved := wait_resolved(root)) is not root:
        values = resolved.peek()
        return apply_views(views, _read_if_whole(resolved) if values is None else values)
    return apply_views(views, root.read_whole()) if isinstance(root, WholeSource) else None


def values_within(source: Source, timeout: float) -> NDArray:
    """`values_of`, or TimeoutError. A late read goes on, and the next such call joins it."""
    deadline = time.monotonic() + timeout
    source = wait_resolved(source, timeout)
    if (values := source.peek()) is not None:
        return values
    reading = _late_reads.pop(source, None) if source.frozen else None
    reading = reading or _TimedRead(values_of, (source,)).repeat_after_fork().after(None)
    try:
        return reading.result(max(deadline - time.monotonic(), _LEAST_READ_SECONDS))
    except TimeoutError:
        if reading.done:
            return reading.result()
        _late_reads[source] = reading
        raise TimeoutError(f"The values were not read or computed within {timeout} s.") from None


class _TimedRead(Job[NDArray]):
    _pool = shield_pool  # which the exit does not wait for


def values_of_all(sources: list[Source]) -> list[NDArray]:
    """Those of each, as ndarrays of the caller's own. What is far is fetched together."""
    far = [source for source in sources if source.hints.is_remote]
    if not far and len(sources) <= _FEW_ARRAYS:  # even an empty plan slows a small call
        return [values_of(source).view() for source in sources]
    with prefetch_whole(far), checking_each_file_once():
        return [values_of(source).view() for source in sources]


def snapshot(source: Source, on_host: bool = False) -> Source:
    """The values of now, frozen. With `on_host`, a copy takes no memory on a GPU."""
    if source.frozen:
        return source
    if (copy := source.resolve_nowait().copy(on_host)) is not None:
        return copy
    if source.form == "chunked":
        return as_chunked(persist_source(source), source.max_chunk_size)
    return owned(copy_of(values_of(source)))


def materialize_source(source: Source) -> Source:
    """A pending copy in memory that we own."""
    frozen = snapshot(source)
    inputs = join([frozen.pending])
    if not source.frozen and inputs is None and frozen.peek() is not None:
        return frozen
    cell = spawn_with_backpressure(_in_own_memory, frozen, after=inputs)
    return Pending(cell, source.shape, source.dtype)


def _in_own_memory(source: Source) -> Source:
    source = source.resolve_nowait()
    if source.form == "chunked":
        return owned(read_all(source))
    is_alone = source.form == "owned" and _holds_only_itself(source.cached)
    return source if is_alone else owned(copy_of(values_of(source)))


def _holds_only_itself(values: NDArray | None) -> bool:
    """Whether it is in our own memory, and no window on a larger array, a file or a buffer."""
    base: Any = values
    while type(base) is Memory or getattr(base, "base", None) is not None:
        base = base.owner if type(base) is Memory else base.base
    if values is None or not isinstance(base, np.ndarray):
        return False
    return base.nbytes <= values.nbytes + ALIGNMENT


def copy_source(source: Source) -> Source:
    """A snapshot that holds on to no larger array and no foreign buffer, like NumPy's copy.

    What is stored in a file, or is too large for memory, stays lazy.
    """
    if not source.frozen:
        return snapshot(source)
    settled = source.resolve_nowait()
    if settled.cached is not None:
        is_alone = settled.form != "borrowed" and _holds_only_itself(settled.cached)
        return source if is_alone else owned(copy_of(settled.cached))
    root = unwrap_views(settled)[0]
    in_memory_file = isinstance(root, FileTensor) and isinstance(root.file, MemoryFile)
    in_file = settled.hints.is_stored and not in_memory_file
    if not isinstance(settled, View | LazyView) or in_file:
        return source
    return materialize_source(source) if prod(source.shape) <= DEFAULT_MAX_CHUNK_SIZE else source


def persist_source(
    source: Source, on_disk: bool | None = None, folder: str | os.PathLike[str] | None = None
) -> Source:
    """A copy in memory or in a file with no name; by default, whichever suits its size. Waits."""
    source = wait_resolved(source)
    if not (prod(source.shape) > DEFAULT_MAX_CHUNK_SIZE if on_disk is None else on_disk):
        return InMemory(read_all(source))
    return run_shielded(_spill, source, folder)


def _spill(source: Source, folder: str | os.PathLike[str] | None) -> Source:
    file = LocalFile.temporary(folder)
    try:
        # Written, not mapped: a full disk is then an error, not a bus error.
        write_all(file.descriptor.fd, [Placement(source, 0)])
    except OSError as error:
        file.descriptor.close()  # the traceback would keep the disk full
        error.add_note(f"persist() was writing {source.nbytes:,} bytes to {file.name}.")
        raise
    return FileTensor(file.completed(mmap=True), 0, source.shape, source.dtype, "a persisted array")
