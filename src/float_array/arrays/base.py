"""What every array can do, given a shape, a dtype and a way to its values."""

import functools
import inspect
from collections.abc import Callable, Generator, Hashable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np

from float_array._runtime.backlog import spawn_paced
from float_array._runtime.cell import Cell, join
from float_array._upward import ops
from float_array.arrays import dlpack
from float_array.arrays.operators import Operators
from float_array.arrays.views import INDEX, RESHAPE, TRANSPOSE, Step, basic_key, outline
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import DType, NDArray, Shape, as_dtype
from float_array.kernels.memory import copy_of, is_usable, seal


class BaseFloatArray(Operators):
    """Gives a subclass that has `shape`, `dtype` and `data()` everything else."""

    _node: Any = None  # where it came from, if it requires a gradient; no alias inherits it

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
        return self._node is not None

    def data(self, *, timeout: float | None = None, contiguous: bool = False) -> NDArray:
        """The values, as a read-only ndarray that stays valid as long as anyone holds it.

        Waits for a pending array, and raises its error or TimeoutError. With `contiguous`, copies
        values that do not lie in C order.
        """
        cell = self._pending()
        array = self if cell is None or cell.done else self._alias()  # it may be donated meanwhile
        values = array.wait(timeout)._read()
        if contiguous and not values.flags.c_contiguous:
            return seal(copy_of(values), True)
        return values.view()  # the caller's own, since an ndarray's shape can be assigned to

    def done(self) -> bool:
        """Whether waiting is over, with a value or with an error. Never waits."""
        cell = self._pending()
        return cell is None or cell.poll()

    def wait(self, timeout: float | None = None) -> Self:
        """Wait for the values. Raises the producer's error, or TimeoutError."""
        cell = self._pending()
        if cell is not None:
            cell.result(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        cell = self._pending()
        if cell is not None:
            yield from cell.__await__()
        return self

    def snapshot(self) -> "BaseFloatArray":
        """A new, frozen handle on the values of now. Copies only what is not frozen.

        It requires no gradient.
        """
        frozen = self.frozen
        if frozen and (alias := self._alias()) is not self:
            return alias
        from float_array.arrays.owned import own
        from float_array.arrays.shared import SharedFloatArray

        return SharedFloatArray(self) if frozen else own(copy_of(self.data()))

    def materialize(self) -> "BaseFloatArray":
        """A pending copy in memory that we own, free of any file, recipe or foreign owner.

        What is not frozen is copied now, and the rest is read in the background. It waits only to
        hold back a loop that runs several of these ahead, each made from the one before.
        """
        from float_array.arrays.deferred import deferred

        array = self.snapshot()
        inputs = join([array._pending()])
        if not self.frozen and inputs is None and array._resident() is not None:
            return array
        cell = spawn_paced(lambda ready: ready._concrete()._owned(), array, after=inputs)
        return deferred(cell, tuple(self.shape), as_dtype(self.dtype))

    def __getitem__(self, key: Any) -> "BaseFloatArray":
        """A view. Never waits or copies; a bad index raises IndexError at once."""
        if type(key) is not slice:
            key = (key, ...) if type(key) is int else basic_key(key)
        return self._view(INDEX, key) if self._node is None else self._tracked_view(INDEX, key)

    def reshape(self, *shape: Any) -> "BaseFloatArray":
        """A view of another shape. If the strides allow none, it copies when it is read."""
        if len(shape) == 1 and hasattr(shape[0], "__len__"):
            shape = tuple(shape[0])
        try:
            if self._node is None:
                return self._view(RESHAPE, shape)
            return self._tracked_view(RESHAPE, shape)
        except ValueError:
            raise ShapeError(
                f"An array of shape {self.shape} has {self.size} elements, "
                f"which do not fit shape {shape}."
            ) from None

    def transpose(self, *axes: Any) -> "BaseFloatArray":
        """A view with the axes in the given order, or reversed. Never waits or copies."""
        order: Any = axes or None
        if len(axes) == 1 and not hasattr(axes[0], "__index__"):
            order = axes[0] and tuple(axes[0])
        try:
            if self._node is None:
                return self._view(TRANSPOSE, order)
            return self._tracked_view(TRANSPOSE, order)
        except ValueError:
            raise ShapeError(
                f"Axes {order} do not name each axis of shape {self.shape} once."
            ) from None

    @property
    def T(self) -> "BaseFloatArray":
        return self._view(TRANSPOSE, None) if self._node is None else self.transpose()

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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(self._implicit_data(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export(self._implicit_data(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)

    def _implicit_data(self) -> NDArray:
        if self._node is not None:
            raise DTypeError(
                "This array requires a gradient, which converting it would drop. "
                "Use x.data() for its values, or ops.stop_gradient(x)."
            )
        return self.data()

    def _tracked_view(self, step: Step, argument: Any) -> "BaseFloatArray":
        view = self._view(step, argument)
        ops().track_view(view, self, step, argument)
        return view

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from float_array.arrays.pickling import by_value

        return by_value(self, int(protocol))

    def __repr__(self) -> str:
        state = self._state()
        note = "" if state == "ready" else f", {state}"
        return f"{type(self).__name__}(shape={self.shape}, dtype={np.dtype(self.dtype)}{note})"

    def __str__(self) -> str:
        return str(self.data())

    # What the kinds of array override, and the upper layers call.

    def _pending(self) -> Cell[Any] | None:
        """The cell that must end before the values can be read; it may have ended already."""
        return None

    def _read(self) -> NDArray:
        """The sealed values, which the caller must not hand out. Call it after the wait."""
        if type(self).data is BaseFloatArray.data:
            raise NotImplementedError(f"{type(self).__name__} must define data().")
        return self.data()

    def _resident(self) -> NDArray | None:
        """What `_read` gives, if that takes no waiting, reading, computing or copying."""
        return None

    def _concrete(self) -> "BaseFloatArray":
        """The array that a mere handle stands for. Waits."""
        return self.wait()

    def _owned(self) -> "BaseFloatArray":
        """The values of a frozen, concrete array, in memory that we own."""
        from float_array.arrays.owned import own

        return own(copy_of(self._read()))

    def _host_snapshot(self) -> "BaseFloatArray":
        """A snapshot that takes no memory on a GPU."""
        return self.snapshot()

    def _alias(self) -> "BaseFloatArray":
        """Another handle on the same values, which outlives whatever happens to this one."""
        return self

    def _identity(self) -> Hashable:
        """Equal for two living arrays only if they are the same values, as tied weights are."""
        return id(self)

    def _view(self, step: Step, argument: Any) -> "BaseFloatArray":
        from float_array.arrays.shared import replay

        return replay(
            self._alias(), None, step, argument, step(outline(tuple(self.shape)), argument)
        )

    def _state(self) -> str:
        """One word for a table or a repr."""
        cell = self._pending()
        if cell is not None and not cell.poll():
            return "pending"
        return "ready" if cell is None or cell.failure is None else "failed"


class Handle(BaseFloatArray):
    """One of our own arrays: all its state is in its attributes, and a copy of them is an alias."""

    _shape: Shape
    _dtype: DType

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    def _alias(self) -> BaseFloatArray:
        alias = object.__new__(type(self))
        alias.__dict__.update(self.__dict__)
        alias.__dict__.pop("_node", None)
        return alias


def checked_values(source: Any, values: Any) -> NDArray:
    """What a third party's `data()` returned, held to the promises of ours."""
    values = np.asarray(values)
    name, shape, dtype = type(source).__name__, tuple(source.shape), as_dtype(source.dtype)
    if values.shape != shape:
        raise ShapeError(f"{name}.data() returned shape {values.shape}, but its shape is {shape}.")
    if not is_usable(values):
        values = copy_of(values)
    if values.dtype != dtype:
        raise DTypeError(f"{name}.data() returned dtype {values.dtype}, but its dtype is {dtype}.")
    return seal(values, False)


def _guarded(read: Callable[..., Any]) -> Callable[..., NDArray]:
    """A subclass's `data`, with our keywords and our promises."""
    takes_timeout = "timeout" in inspect.signature(read).parameters

    @functools.wraps(read)
    def data(self: Any, *, timeout: float | None = None, contiguous: bool = False) -> NDArray:
        values = checked_values(self, read(self, timeout=timeout) if takes_timeout else read(self))
        if contiguous and not values.flags.c_contiguous:
            return seal(copy_of(values), True)
        return values

    return data
