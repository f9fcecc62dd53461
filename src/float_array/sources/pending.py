"""Placeholders for sources that are not known yet: pending results, and views not yet applied."""

from typing import Any

from float_array._runtime.cell import Cell
from float_array._runtime.serial_queue import SerialQueue
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region
from float_array.sources.base import Form, ReadGenerator, ReadHints, Source, wait_resolved
from float_array.sources.view_ops import INDEX, ViewOp, shape_proxy
from float_array.sources.views import apply_view

_new = object.__new__


class _Proxy(Source):
    """The base class of placeholders, which forward reads to another source once that is known."""

    def read(self, region: Region) -> ReadGenerator:
        return (yield wait_resolved(self), region)

    def peek(self) -> NDArray | None:
        source = self.resolve_nowait()
        return None if source is self else source.peek()

    @property
    def hints(self) -> ReadHints:  # type: ignore[override]
        """Return the hints of the source behind this placeholder, or the defaults until known."""
        source = self.resolve_nowait()
        return Source.hints if source is self else source.hints


class Pending(_Proxy):
    """The source of a pending array: a placeholder for the source that a cell will deliver.

    The delivered source must be frozen, ready, not itself a placeholder, and of the same shape and
    dtype. Other code must not hold it except through this placeholder, because an in-place op
    counts the references to the placeholder to decide whether it may overwrite the memory.
    """

    form: Form = "pending"
    pending: Cell[Source]

    def __init__(self, cell: Cell[Source], shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.pending = shape, dtype, cell

    def resolve_nowait(self) -> Source:
        cell = self.pending
        return cell.value if cell.done and cell.failure is None else self


class LazyView(_Proxy):
    """A slice, reshape or transpose that has been validated and recorded, but not applied yet.

    Applying a view costs far more than recording it, so that is put off until the view is used.
    """

    link: tuple[Source, ViewOp, Any] | None
    _target: Source

    def resolve_nowait(self) -> Source:
        cell = self.pending
        if self.form == "pending" and cell is not None and (not cell.done or cell.failure):
            return self
        ops = []
        source: Source = self
        while isinstance(source, LazyView) and (link := source.link) is not None:
            ops.append((source, link[1], link[2]))
            source = link[0]
        source = (source._target if isinstance(source, LazyView) else source).resolve_nowait()
        for view, op, argument in reversed(ops):
            source = source if argument is ... else apply_view(source, op, argument)
            view._target, view.link = source, None
        return source


def make_view(source: Source, op: ViewOp, argument: Any) -> LazyView:
    """Return a lazy view of `source`, or raise NumPy's error if the operation is invalid.

    The view keeps `argument`, so the caller must not change it afterwards.
    """
    view = _new(LazyView)
    shape, form = source.shape, source.form  # only `T` has no argument
    view.shape = shape[::-1] if argument is None else op(shape_proxy(shape), argument).shape
    view.form = form if form == "chunked" or form == "pending" else "view"
    view.dtype, view.pending, view.frozen = source.dtype, source.pending, source.frozen
    view.max_chunk_size = source.max_chunk_size
    view.link = (source, op, argument)
    return view


def as_chunked(source: Source, max_chunk_size: int | None) -> Source:
    """Return a source with the same values whose public class is `ChunkedFloatArray`."""
    if source.form == "chunked" and max_chunk_size in (None, source.max_chunk_size):
        return source
    view = make_view(source, INDEX, ...)
    view.form, view.max_chunk_size = "chunked", max_chunk_size
    return view


class FlattenedFuture(Cell[Source]):
    """A cell that waits for another cell to give a source, and then for that source to be ready."""

    def __init__(self, cell: Cell[Source]) -> None:
        super().__init__()
        self._source: Source | None = None
        self._wait_for(cell)

    def stop(self) -> bool:
        # Read first: a later input belongs to other work, and is not cancelled.
        inputs = self.inputs
        return self._source is None and any(cell.cancel() for cell in inputs)

    def poll(self) -> bool:
        if not super().poll() and self._source is None:
            for cell in self.inputs:
                cell.poll()
        return self.done

    def resume(self) -> bool:
        self._wait_for(self.inputs[0])
        return True

    def _wait_for(self, cell: Cell[Any]) -> None:
        self.inputs = (cell,)
        if cell.done:
            self._input_done(cell)
        else:
            cell.subscribe(self._input_done)

    def _input_done(self, cell: Cell[Any]) -> None:
        source, self._source = self._source, None
        if cell.failure is not None:
            self.fail(cell.failure)
        elif source is not None or cell.value.pending is None:
            self.resolve((source or cell.value).resolve_nowait())
        else:
            self._source = cell.value
            self._wait_for(cell.value.pending)


# `run_device_wait(wait, *args)` returns a cell for a blocking call. It is used to wait for the work
# queues of CUDA and JAX, which offer no callback. The calls run one at a time, on one thread.
run_device_wait = SerialQueue().run
