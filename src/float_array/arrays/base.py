"""What every array can do, given its source."""

import functools
import inspect
import mmap
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar

import numpy as np

from float_array._runtime.imports import stable_path
from float_array.arrays.grad_graph import Node, NonDifferentiable, is_differentiable
from float_array.arrays.interop import InteropMixin
from float_array.arrays.methods import Methods
from float_array.arrays.operators import operations
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.errors import DonatedError, DTypeError, ShapeError
from float_array.kernels.memory import as_readonly, copy_of
from float_array.sources.base import Form, Source, as_payload, from_payload, owned
from float_array.sources.foreign import dlpack
from float_array.sources.foreign.convert import as_source
from float_array.sources.foreign.protocol import ProtocolSource, checked_values
from float_array.sources.materialize import materialize_source, snapshot, values_of, values_within
from float_array.sources.pending import make_view
from float_array.sources.view_ops import INDEX, RESHAPE, TRANSPOSE, ViewOp, basic_key, whole_numbers
from float_array.sources.views import unwrap_views

H = TypeVar("H", bound="BaseFloatArray")


class BaseFloatArray(Methods["BaseFloatArray"], InteropMixin):
    """Gives a subclass that has `shape`, `dtype` and `data()` everything else."""

    # The two have names that no subclass would choose, and are set on our own handles alone.
    _fa_node: Node | NonDifferentiable | None = None  # its place in a gradient's graph

    @property
    def _fa_source(self) -> Source:
        if type(self).data is BaseFloatArray.data:
            raise NotImplementedError(f"{type(self).__name__} must define data().")
        return ProtocolSource(self, self.frozen)

    if TYPE_CHECKING:  # at run time a subclass may use attributes or properties

        @property
        def shape(self) -> Shape: ...

        @property
        def dtype(self) -> DType: ...

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "data" in cls.__dict__:
            cls.data = _guarded(cls.__dict__["data"])  # type: ignore[method-assign]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def frozen(self) -> bool:
        """Whether the values can never change."""
        return False

    @property
    def requires_grad(self) -> bool:
        """Whether it is an `ops.variable`, or was computed from one."""
        return type(self._fa_node) is Node

    def data(self, *, timeout: float | None = None, contiguous: bool = False) -> NDArray:
        """The values, as a read-only ndarray that stays valid as long as anyone holds it.

        Waits for a pending array, and raises its error. After `timeout` seconds of waiting, reading
        or computing it raises TimeoutError. With `contiguous`, copies values not in C order.
        """
        source = self._fa_source  # which outlasts a donation meanwhile
        values = values_of(source) if timeout is None else values_within(source, timeout)
        if contiguous and not values.flags.c_contiguous:
            return as_readonly(copy_of(values), True)
        return values.view()  # the caller's own, since an ndarray's shape can be assigned to

    def done(self) -> bool:
        """Whether waiting is over, with a value or with an error. Never waits."""
        cell = self._fa_source.pending
        return cell is None or cell.poll()

    def wait(self, timeout: float | None = None) -> Self:
        """Wait for the values. Raises the producer's error, or TimeoutError."""
        if (cell := self._fa_source.pending) is not None:
            cell.result(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        if (cell := self._fa_source.pending) is not None:
            yield from cell.__await__()
        return self

    def snapshot(self) -> "BaseFloatArray":
        """A new, frozen handle on the values of now. Copies only what is not frozen.

        It requires no gradient.
        """
        return wrap(snapshot(self._fa_source))

    def materialize(self) -> "BaseFloatArray":
        """A pending copy in memory that we own, free of any file, recipe or foreign owner.

        What is not frozen is copied now, and the rest is read in the background. It waits only to
        hold back a loop that runs several of these ahead, each made from the one before.
        """
        return mark_non_differentiable(
            wrap(materialize_source(self._fa_source)), "materialize", [self]
        )

    def __getitem__(self, key: Any) -> "BaseFloatArray":
        """A view, or for arrays and lists of integers the values that they pick.

        Only a boolean mask waits. A bad index raises IndexError, at once unless it is pending.
        """
        plain = type(key) is slice and type(key.start) is type(key.stop) is int and key.step is None
        basic = key if plain else basic_key(key)
        if basic is None:
            picked: BaseFloatArray = operations.methods["pick"](self, key)
            return picked
        return _view(self, INDEX, basic)

    def reshape(self, *shape: Any) -> "BaseFloatArray":
        """A view of another shape. If the strides allow none, it copies when it is read."""
        for size in shape:
            if type(size) is not int:
                shape = whole_numbers(shape)
                break
        try:
            return _view(self, RESHAPE, shape)
        except ValueError:
            raise ShapeError(
                f"An array of shape {self.shape} has {self.size} elements, "
                f"which do not fit shape {shape}."
            ) from None

    def transpose(self, *axes: Any) -> "BaseFloatArray":
        """A view with the axes in the given order, or reversed. Never waits or copies."""
        order = whole_numbers(axes) if axes and axes[0] is not None else None
        try:
            return _view(self, TRANSPOSE, order)
        except ValueError:
            raise ShapeError(
                f"Axes {order} do not name each axis of shape {self.shape} once."
            ) from None

    @property
    def T(self) -> "BaseFloatArray":
        return _view(self, TRANSPOSE, None)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length. Use item() for its value.")
        return self.shape[0]

    def __iter__(self) -> Iterator["BaseFloatArray"]:
        return map(self.__getitem__, range(len(self)))

    def item(self) -> Any:
        """The only element, as a Python number. Waits; raises ShapeError unless the size is 1."""
        if self.size != 1:
            raise ShapeError(
                f"An array of shape {self.shape} is not a single value. "
                "Index it first, or use data() with any() or all()."
            )
        return self.data().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __index__(self) -> int:
        if self.shape or np.dtype(self.dtype).kind not in "iu":
            raise DTypeError(
                f"An index is one integer, not {self.dtype} values of shape {self.shape}."
            )
        return int(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(_constant_values(self), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        consumer = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return dlpack.export(_constant_values(self), consumer=consumer, **options)

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _restore_array, as_payload(self.data(), self.frozen, int(protocol))

    def __repr__(self) -> str:
        state = state_of(self)
        note = "" if state == "ready" else f", {state}"
        return f"{type(self).__name__}(shape={self.shape}, dtype={np.dtype(self.dtype)}{note})"

    def __str__(self) -> str:
        return str(self.data())


_classes: "dict[Form, type[Handle]]" = {}
_new = object.__new__


class Handle(BaseFloatArray):
    """One of our own arrays: a source, and its place in a gradient's graph.

    Its subclasses are ways to make a source. Each names the form of source that it stands for.
    """

    _fa_source: Source = None  # type: ignore[assignment]  # no longer a property

    def __init_subclass__(cls, form: Form | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if form is not None:
            _classes[form] = cls

    @property
    def shape(self) -> Shape:
        return self._fa_source.shape

    @property
    def dtype(self) -> DType:
        return self._fa_source.dtype

    @property
    def frozen(self) -> bool:
        return self._fa_source.frozen


def wrap(source: Source) -> Handle:
    """A new handle."""
    handle = _new(_classes[source.form])
    handle._fa_source = source
    return handle


def own(values: NDArray) -> Handle:
    """A handle on a usable ndarray that nobody will write to again. Checks nothing."""
    return wrap(owned(values))


def source_of(array: BaseFloatArray) -> Source:
    """What to read for an array, as far as that is known. Never waits, and takes no snapshot."""
    return array._fa_source.resolve_nowait()


def asarray(x: Any) -> BaseFloatArray:
    """`x` as one of our arrays. Never waits.

    Borrows the memory of ndarrays, buffers, torch tensors (on a GPU too), JAX and Arrow arrays,
    and whatever has DLPack or the array interface. Copies Python values, and memory that is
    misaligned or byte-swapped. Python floats become float32. Raises DTypeError for what has no
    faithful form: sparse, meta, quantized, masked, with nulls, or of objects.
    """
    return x if isinstance(x, BaseFloatArray) else wrap(as_source(x))


@stable_path
def _restore_array(payload: Any, shape: Shape, dtype: str) -> BaseFloatArray:
    """Stored pickles call this with these arguments, so they may not change."""
    source = from_payload(payload, shape, dtype)
    owner = memoryview(payload).obj
    # Out of band, it may lie in a buffer that its receiver uses again.
    if isinstance(owner, bytearray | np.ndarray | mmap.mmap) and not memoryview(owner).readonly:
        source.form, source.frozen = "borrowed", False
    return wrap(source)


def state_of(array: BaseFloatArray) -> str:
    """One word for a table or a repr."""
    try:
        cell = array._fa_source.pending
    except DonatedError:
        return "donated"
    if cell is not None and not cell.poll():
        return "pending"
    if cell is not None and cell.failure is not None:
        return "failed"
    root = unwrap_views(source_of(array))[0].resolve_nowait()
    if root.hints.device != "cpu":
        return f"on {root.hints.device}"
    if root.cached is not None or root.form != "chunked":
        return "packed" if root.form == "packed" else "ready"
    return "on disk" if root.hints.is_stored else "lazy"


def mark_non_differentiable(result: H, name: str, inputs: Iterable[Any]) -> H:
    """A new handle that `name` made of `inputs`, noted as one that no gradient can pass."""
    nodes = [x._fa_node for x in inputs if isinstance(x, BaseFloatArray) and x._fa_node]
    if nodes and is_differentiable(result.dtype):
        result._fa_node = NonDifferentiable(nodes, name)
    return result


def _view(array: BaseFloatArray, step: ViewOp, argument: Any) -> BaseFloatArray:
    source = array._fa_source
    at_once = source.cached is not None and source.view(step, argument)
    source = at_once or make_view(source, step, argument)
    view = _new(_classes[source.form])  # wrap(), written out: the call is a tenth of the cost
    view._fa_source = source
    if array._fa_node is not None:
        operations.track_view(view, array, step, argument)
    return view


def _constant_values(array: BaseFloatArray) -> NDArray:
    if array.requires_grad:
        raise DTypeError(
            "This array requires a gradient, which converting it would drop. "
            "Use x.data() for its values, or ops.stop_gradient(x)."
        )
    return array.data()


def _guarded(read: Callable[..., Any]) -> Callable[..., NDArray]:
    """A subclass's `data`, with our keywords and our promises."""
    takes_timeout = "timeout" in inspect.signature(read).parameters

    @functools.wraps(read)
    def data(self: Any, *, timeout: float | None = None, contiguous: bool = False) -> NDArray:
        values = checked_values(self, read(self, timeout=timeout) if takes_timeout else read(self))
        if contiguous and not values.flags.c_contiguous:
            return as_readonly(copy_of(values), True)
        return values

    return data
