"""`BaseFloatArray`, which gives every array its methods, and the functions that wrap a source."""

import functools
import inspect
import mmap
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from float_array._runtime.imports import stable_path
from float_array.arrays.grad_graph import Node, NonDifferentiable, is_differentiable
from float_array.arrays.operators import Operators, operations
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.errors import DonatedError, DTypeError, ShapeError
from float_array.kernels.memory import Memory, address_of, as_readonly, copy_of, is_frozen
from float_array.sources.base import Form, Source, as_payload, from_payload, owned
from float_array.sources.foreign import dlpack, native
from float_array.sources.foreign.convert import as_source
from float_array.sources.foreign.protocol import ProtocolSource, SupportsData, checked_values
from float_array.sources.materialize import (
    copy_source,
    materialize_source,
    snapshot,
    values_of,
    values_within,
)
from float_array.sources.pending import make_view
from float_array.sources.view_ops import (
    INDEX,
    RESHAPE,
    TRANSPOSE,
    ViewOp,
    as_int_tuple,
    basic_key,
    shape_proxy,
)
from float_array.sources.views import unwrap_views

A = TypeVar("A", bound="BaseFloatArray")
T = TypeVar("T")

# NumPy's annotations say that `ndarray + x` is an ndarray whenever `x.__array__()` may hold
# numbers, although NumPy defers to our operator at run time. `object` is not a NumPy scalar type,
# so a type checker uses `x.__radd__` instead, and `x` is still an `ArrayLike`.
_UnknownValues: TypeAlias = "np.ndarray[Any, np.dtype[object]]"

if TYPE_CHECKING:

    def _attribute(get: Callable[[Any], T]) -> T:
        """Declare an attribute that a subclass may assign to, or for mypy define as a property."""


class BaseFloatArray(Operators["BaseFloatArray"]):
    """The base class of all arrays: a read-only array whose values may not be available yet.

    The shape and dtype are always known. The values may be in memory, in a file, computed on demand
    (lazy), or still being produced (pending). Call `data()` to get them as an ndarray.

    To add your own kind of array, subclass this class and define `shape`, `dtype` and `data()`. The
    subclass inherits views, operators, pickling and conversion to other libraries.
    """

    # The prefix "_fa_" avoids clashes with a user's subclass, on which the library sets nothing.
    _fa_node: Node | NonDifferentiable | None = None  # the array's node in the gradient graph

    @property
    def _fa_source(self) -> Source:
        if type(self).data is BaseFloatArray.data:
            raise NotImplementedError(f"{type(self).__name__} must define data().")
        return ProtocolSource(self, self.frozen)

    if TYPE_CHECKING:  # at run time a subclass may use attributes or properties

        @_attribute
        def shape(self) -> Shape: ...

        @_attribute
        def dtype(self) -> DType: ...

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "data" in cls.__dict__:
            cls.data = _checked_data(cls.__dict__["data"])  # type: ignore[method-assign]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the values take as an ndarray."""
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def frozen(self) -> bool:
        """Whether the values can never change. A borrowed array is usually not frozen."""
        return False

    @property
    def requires_grad(self) -> bool:
        """Whether this array was made by `ops.variable`, or computed by ops from such an array."""
        return type(self._fa_node) is Node

    def data(self, *, timeout: float | None = None, contiguous: bool = False) -> NDArray:
        """Return the values as a read-only ndarray. Blocks until they are ready.

        The call is zero-copy if the values are in memory. A lazy array is read or computed. If the
        producer of a pending array failed, this call raises the producer's error.

        Args:
            timeout: The most seconds to spend waiting, reading and computing, or None for no limit.
            contiguous: Whether to copy the values if they are not contiguous in C order.

        Returns:
            A read-only ndarray, which stays valid even after this array is deleted.

        Raises:
            TimeoutError: The values were not available within `timeout` seconds.
            DonatedError: The array was donated to an op with `allow_inplace`.
        """
        source = self._fa_source  # stays valid if another thread donates this array
        values = values_of(source) if timeout is None else values_within(source, timeout)
        if contiguous and not values.flags.c_contiguous:
            return as_readonly(copy_of(values), True)
        return values.view()  # a new view, because the caller could assign to its `shape`

    def done(self) -> bool:
        """Return whether the array is ready or has failed, and so is not pending. Never blocks."""
        cell = self._fa_source.pending
        return cell is None or cell.poll()

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the array is no longer pending, and raise its producer's error if it failed.

        Nothing is read or copied, so a lazy array stays lazy. In a coroutine, use `await array`.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            This array.

        Raises:
            TimeoutError: The array was still pending after `timeout` seconds.
        """
        if (cell := self._fa_source.pending) is not None:
            cell.result(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        if (cell := self._fa_source.pending) is not None:
            yield from cell.__await__()
        return self

    def snapshot(self) -> "BaseFloatArray":
        """Return a frozen array with the current values, which later writes cannot change.

        The call is zero-copy if this array is frozen already, and copies the values otherwise. It
        does not block for pending values. The snapshot does not require a gradient.
        """
        return wrap(snapshot(self._fa_source))

    def materialize(self) -> "BaseFloatArray":
        """Start loading the values into memory that the library owns, and return the new array.

        An array that is not frozen is copied during the call. Other values are read or computed in
        the background. The call blocks only as backpressure, when a loop has started several
        materializations that each depend on the previous one.

        Returns:
            A frozen array, which may be pending. It does not depend on any file, lazy expression or
            foreign buffer, and no gradient passes through it.
        """
        result = wrap(materialize_source(self._fa_source))
        return mark_non_differentiable(result, "materialize", [self])

    def __getitem__(self, key: Any) -> "BaseFloatArray":
        """Index the array as NumPy does. Only a boolean mask makes the call block.

        Args:
            key: Integers, slices, `...` and None give a zero-copy view. An array or list of
                integers, or a boolean mask, gives a new array of the selected values.

        Raises:
            IndexError: The key is invalid or out of range. If an index array is pending, reading
                the result raises this error.
        """
        fast = type(key) is slice and type(key.start) is type(key.stop) is int and key.step is None
        basic = key if fast else basic_key(key)
        if basic is None:
            gathered: BaseFloatArray = operations.methods["advanced_index"](self, key)
            return gathered
        return _view(self, INDEX, basic)

    def reshape(self, *shape: Any) -> "BaseFloatArray":
        """Return a view with another shape. Never blocks.

        The view is zero-copy if the strides allow it. Otherwise reading the view copies the values.

        Args:
            *shape: The new sizes, as separate integers or as one sequence. One size may be -1.

        Raises:
            ShapeError: The new shape has a different number of elements.
        """
        for size in shape:
            if type(size) is not int:
                shape = as_int_tuple(shape)
                break
        try:
            return _view(self, RESHAPE, shape)
        except ValueError:
            raise ShapeError(
                f"An array of shape {self.shape} has {self.size} elements, "
                f"which do not fit shape {shape}."
            ) from None

    def transpose(self, *axes: Any) -> "BaseFloatArray":
        """Return a zero-copy view with the axes in another order. Never blocks.

        Args:
            *axes: The new order, as separate integers or as one sequence. By default, the axes are
                reversed.

        Raises:
            ShapeError: `axes` does not name each axis exactly once.
        """
        order = as_int_tuple(axes) if axes and axes[0] is not None else None
        try:
            return _view(self, TRANSPOSE, order)
        except ValueError:
            raise ShapeError(
                f"Axes {order} do not name each axis of shape {self.shape} once."
            ) from None

    @property
    def T(self) -> "BaseFloatArray":
        """A zero-copy view with the axes reversed."""
        return _view(self, TRANSPOSE, None)

    def ravel(self, order: str = "C") -> "BaseFloatArray":
        """Return a one-dimensional view. Never blocks.

        The view is zero-copy if the strides allow it. Otherwise reading the view copies the values.

        Args:
            order: "C" for row-major order, or "F" for column-major order.

        Raises:
            ValueError: `order` is anything else. NumPy's "A" and "K" depend on strides, which a
                pending or lazy array does not have.
        """
        if order not in ("C", "F"):
            raise ValueError(f'order is "C" or "F", not {order!r}: an array may have no strides.')
        return (self if order == "C" else self.T).reshape(self.size)

    def squeeze(self, axis: Any = None) -> "BaseFloatArray":
        """Return a zero-copy view without axes of size 1. Never blocks.

        Args:
            axis: The axis or tuple of axes to remove, or None to remove all axes of size 1.

        Raises:
            ShapeError: A given axis is out of range, or its size is not 1.
        """
        try:
            return self.reshape(shape_proxy(tuple(self.shape)).squeeze(axis).shape)
        except ValueError:
            raise ShapeError(f"Axes {axis} of shape {self.shape} are not all of size 1.") from None

    def swapaxes(self, axis1: int, axis2: int) -> "BaseFloatArray":
        """Return a zero-copy view with two axes exchanged. Never blocks.

        Args:
            axis1: The first axis.
            axis2: The second axis.

        Raises:
            ShapeError: An axis is out of range.
        """
        order = list(range(self.ndim))
        try:
            order[axis1], order[axis2] = order[axis2], order[axis1]
        except IndexError:
            raise ShapeError(f"Shape {self.shape} lacks axis {axis1} or {axis2}.") from None
        return self.transpose(order)

    def copy(self, order: str = "C") -> "BaseFloatArray":
        """Return a frozen array with the current values, without blocking for pending values.

        Unlike `snapshot()`, the result still passes gradients, and a small view is copied so that
        it does not keep a larger array alive.

        Args:
            order: Ignored, and accepted for compatibility with NumPy.
        """
        copy = wrap(copy_source(self._fa_source))
        copy._fa_node = self._fa_node
        return copy

    def flatten(self, order: str = "C") -> "BaseFloatArray":
        """Return `copy()` reshaped to one dimension. The call does not block for pending values.

        Args:
            order: "C" for row-major order, or "F" for column-major order.

        Raises:
            ValueError: `order` is anything else.
        """
        return BaseFloatArray.copy(self).ravel(order)  # a subclass may use the name `copy`

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length. Use item() for its value.")
        return self.shape[0]

    def __iter__(self) -> Iterator["BaseFloatArray"]:
        return map(self.__getitem__, range(len(self)))

    def item(self) -> Any:
        """Return the array's only element as a Python number. Blocks until the value is ready.

        Raises:
            ShapeError: The array does not have exactly one element.
        """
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _UnknownValues:
        return np.array(_constant_values(self), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        consumer = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return dlpack.export(_constant_values(self), consumer=consumer, **options)

    def __float_array__(self) -> Any:
        """Return a capsule of the C protocol. Copies only if not frozen, and does not wait."""
        return native.export(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """NumPy's array interface, which Pillow needs. It blocks until the values are ready.

        Only arrays with the shape and dtype of an image have this attribute. Many libraries probe
        for it with `hasattr`, which would otherwise block on every pending array.
        """
        if len(self.shape) not in (2, 3) or np.dtype(self.dtype).char not in "?BH" or not self.size:
            raise AttributeError("Only an image has the array interface. Use x.data().")
        buffer = values = self.data()
        if not values.flags.c_contiguous:  # NumPy needs "data" to be one buffer, and keeps it alive
            low, high = byte_bounds(values)
            buffer = Memory(low, values, is_frozen(values)).array((high - low,), np.dtype(np.uint8))
        location = {"data": buffer, "offset": address_of(values) - address_of(buffer)}
        return {**values.__array_interface__, **location, "strides": values.strides}

    def __arrow_array__(self, type: Any = None) -> Any:
        return sys.modules["pyarrow"].array(np.asarray(self), type)

    def __getitems__(self, positions: list[int]) -> list[Any]:
        """Return a batch of rows for torch's DataLoader, read in one gather. Blocks, and copies."""
        return list(sys.modules["torch"].from_dlpack(self[positions], copy=True))

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _restore_array, as_payload(self.data(), self.frozen, int(protocol))

    def __repr__(self) -> str:
        state = state_of(self)
        note = "" if state == "ready" else f", {state}"
        return f"{type(self).__name__}(shape={self.shape}, dtype={np.dtype(self.dtype)}{note})"

    def __str__(self) -> str:
        return str(self.data())


# A function that takes a `FloatArray` must be able to index it and await it, which the protocol's
# five members do not allow. At run time the name is the protocol, so that `isinstance` accepts any
# class that implements it.
if TYPE_CHECKING:
    FloatArray: TypeAlias = BaseFloatArray
else:
    FloatArray = SupportsData

_class_by_form: "dict[Form, type[SourceArray]]" = {}
_new = object.__new__


class SourceArray(BaseFloatArray):
    """The base class of the library's own arrays, which get their values from a `Source`.

    The subclasses differ mainly in how they are constructed. Each names a `form`, such as "owned"
    or "pending", in its class definition, and is the class of the arrays whose source has that
    form.
    """

    _fa_source: Source = None  # type: ignore[assignment]  # replaces the base class's property

    def __init_subclass__(cls, form: Form | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if form is not None:
            _class_by_form[form] = cls

    @property
    def shape(self) -> Shape:
        """The size of each axis. It is known even while the array is pending."""
        return self._fa_source.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the values. It is known even while the array is pending."""
        return self._fa_source.dtype

    @property
    def frozen(self) -> bool:
        """Whether the values can never change. A borrowed array is usually not frozen."""
        return self._fa_source.frozen


def wrap(source: Source) -> SourceArray:
    """Return a new array whose values come from `source`, without copying or blocking.

    `source.form` decides the array's class, such as `FloatBuffer` for "owned".
    """
    array = _new(_class_by_form[source.form])
    array._fa_source = source
    return array


def wrap_owned(values: NDArray) -> SourceArray:
    """Return an array that owns `values`, without copying or checking them.

    The ndarray must be aligned and native-endian, and nothing may write to it again.
    """
    return wrap(owned(values))


def source_of(array: BaseFloatArray) -> Source:
    """Return the source that supplies the values of `array`, without blocking or copying.

    For a pending array, that is a placeholder until the result is ready. Raises DonatedError if the
    array was donated to an op with `allow_inplace`.
    """
    return array._fa_source.resolve_nowait()


def asarray(x: Any) -> BaseFloatArray:
    """Return `x` as a float-array array, zero-copy where possible. Never blocks.

    The result borrows the memory of an ndarray, a buffer, a torch tensor (also on a GPU), a JAX or
    Arrow array, or any object that supports DLPack or the array interface. It sees the owner's
    later writes. Python numbers and lists are copied, and so is misaligned or byte-swapped memory.
    Python floats become float32. An object with the method `__float_array__`, which is the C
    protocol for native code, gives a frozen array that may be pending.

    Args:
        x: The value to convert. A float-array array is returned as it is.

    Raises:
        DTypeError: `x` cannot be represented as a dense array of numbers. Examples are sparse, meta
            and quantized tensors, masked arrays, and arrays of nulls or objects.
    """
    return x if isinstance(x, BaseFloatArray) else wrap(as_source(x))


@stable_path
def _restore_array(payload: Any, shape: Shape, dtype: str) -> BaseFloatArray:
    """Rebuild a pickled array. Stored pickles call this function, so its signature is fixed."""
    source = from_payload(payload, shape, dtype)
    owner = memoryview(payload).obj
    # An out-of-band payload may be in a writable buffer that the receiver reuses.
    if isinstance(owner, bytearray | np.ndarray | mmap.mmap) and not memoryview(owner).readonly:
        source.form, source.frozen = "borrowed", False
    return wrap(source)


def state_of(array: BaseFloatArray) -> str:
    """Return an array's state for a repr or a table, such as "ready", "pending" or "on disk"."""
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


def mark_non_differentiable(result: A, name: str, inputs: Iterable[Any]) -> A:
    """Record that the function `name` computed `result` from `inputs` and has no gradient rule.

    `ops.grad` then raises an error instead of returning a wrong zero. `result` must be a new array,
    and is returned.
    """
    nodes = [x._fa_node for x in inputs if isinstance(x, BaseFloatArray) and x._fa_node]
    if nodes and is_differentiable(result.dtype):
        result._fa_node = NonDifferentiable(nodes, name)
    return result


def _view(array: BaseFloatArray, view_op: ViewOp, argument: Any) -> BaseFloatArray:
    source = array._fa_source
    memory_view = source.cached is not None and source.view(view_op, argument)
    source = memory_view or make_view(source, view_op, argument)
    view = _new(_class_by_form[source.form])  # wrap() inlined: calling it would add a tenth
    view._fa_source = source
    if array._fa_node is not None:
        operations.track_view(view, array, view_op, argument)
    return view


def _constant_values(array: BaseFloatArray) -> NDArray:
    """Return an array's values for export to another library, blocking until they are ready.

    Raises DTypeError if the array requires a gradient, which the export would silently drop.
    """
    if array.requires_grad:
        raise DTypeError(
            "This array requires a gradient, which converting it would drop. "
            "Use x.data() for its values, or ops.stop_gradient(x)."
        )
    return array.data()


def _checked_data(read: Callable[..., Any]) -> Callable[..., NDArray]:
    """Wrap `read`, the `data` method of a user's array subclass, to behave like our own.

    The wrapper accepts `timeout` and `contiguous`, checks the result's shape and dtype, and returns
    it read-only.
    """
    takes_timeout = "timeout" in inspect.signature(read).parameters

    @functools.wraps(read)
    def data(self: Any, *, timeout: float | None = None, contiguous: bool = False) -> NDArray:
        values = checked_values(self, read(self, timeout=timeout) if takes_timeout else read(self))
        if contiguous and not values.flags.c_contiguous:
            return as_readonly(copy_of(values), True)
        return values

    return data
