"""Sources that stand in for another: one that is on its way, or a view not yet worked out.

Waits for another library's queue of work, which offers no callback.
"""

from typing import Any
from float_array._runtime.cell import Cell
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region
from float_array.sources.base import Form, ReadGenerator, ReadHints, Source, wait_resolved
from float_array.sources.view_ops import INDEX, ViewOp, shape_proxy
from float_array.sources.views import apply_view
from float_array._runtime.serial_queue import SerialQueue

_new = object.__new__


class _Proxy(Source):
    def read(self, region: Region) -> ReadGenerator:
        return (yield wait_resolved(self), region)

    def peek(self) -> NDArray | None:
        source = self.resolve_nowait()
        return None if source is self else source.peek()

    @property
    def hints(self) -> ReadHints:  # type: ignore[override]
        """The hints of the source behind this placeholder, or the defaults until that is known."""
        source = self.resolve_nowait()
        return Source.hints if source is self else source.hints


class Pending(_Proxy):
    """What a cell will hold: a frozen source like this, that has itself arrived and settled.

    Nobody else may read the cell's value: `reclaim` counts the references to this source.
    """

    form: Form = "pending"
    pending: Cell[Source]

    def __init__(self, cell: Cell[Source], shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.pending = shape, dtype, cell

    def resolve_nowait(self) -> Source:
        cell = self.pending
        return cell.value if cell.done and cell.failure is None else self


class LazyView(_Proxy):
    """A step that has been checked and noted. Merging it, which costs far more, waits for a use."""

    link: tuple[Source, ViewOp, Any] | None
    _target: Source

    def resolve_nowait(self) -> Source:
        cell = self.pending
        if self.form == "pending" and cell is not None and (not cell.done or cell.failure):
            return self
        steps = []
        source: Source = self
        while isinstance(source, LazyView) and (link := source.link) is not None:
            steps.append((source, link[1], link[2]))
            source = link[0]
        source = (source._target if isinstance(source, LazyView) else source).resolve_nowait()
        for viewed, step, argument in reversed(steps):
            source = source if argument is ... else apply_view(source, step, argument)
            viewed._target, viewed.link = source, None
        return source


def make_view(source: Source, step: ViewOp, argument: Any) -> LazyView:
    """Raises what NumPy would for a step that does not fit. The argument must not change later."""
    view = _new(LazyView)
    shape, form = source.shape, source.form  # only `T` has no argument
    view.shape = shape[::-1] if argument is None else step(shape_proxy(shape), argument).shape
    view.form = form if form == "chunked" or form == "pending" else "view"
    view.dtype, view.pending, view.frozen = source.dtype, source.pending, source.frozen
    view.max_chunk_size = source.max_chunk_size
    view.link = (source, step, argument)
    return view


def as_chunked(source: Source, budget: int | None) -> Source:
    """The same values, in the form of a chunked array with that budget."""
    if source.form == "chunked" and budget in (None, source.max_chunk_size):
        return source
    view = make_view(source, INDEX, ...)
    view.form, view.max_chunk_size = "chunked", budget
    return view


class FlattenedFuture(Cell[Source]):
    """Ends when its input has, and then the source that the input gave has too."""

    def __init__(self, cell: Cell[Source]) -> None:
        super().__init__()
        self._source: Source | None = None
        self._follow(cell)

    def stop(self) -> bool:
        inputs = self.inputs  # first, since the next input is not ours to cancel
        return self._source is None and any(cell.cancel() for cell in inputs)

    def poll(self) -> bool:
        if not super().poll() and self._source is None:
            for cell in self.inputs:
                cell.poll()
        return self.done

    def resume(self) -> bool:
        self._follow(self.inputs[0])
        return True

    def _follow(self, cell: Cell[Any]) -> None:
        self.inputs = (cell,)
        if cell.done:
            self._arrived(cell)
        else:
            cell.subscribe(self._arrived)

    def _arrived(self, cell: Cell[Any]) -> None:
        source, self._source = self._source, None
        if cell.failure is not None:
            self.fail(cell.failure)
        elif source is not None or cell.value.pending is None:
            self.resolve((source or cell.value).resolve_nowait())
        else:
            self._source = cell.value
            self._follow(cell.value.pending)


# `watch(wait, *args)` is a cell of a call that blocks. They take turns, on one thread.
watch = SerialQueue().run
