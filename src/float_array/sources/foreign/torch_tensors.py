"""Sources that borrow a torch tensor without a copy. This module never imports torch itself."""

import sys
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from float_array.base.dtypes import DTYPES, DType, NDArray, as_dtype
from float_array.base.regions import Region
from float_array.errors import DTypeError
from float_array.kernels.memory import Memory, as_readonly, copy_of
from float_array.sources.base import Form, Source, owned, slice_region
from float_array.sources.foreign.zero_copy import memory_extent
from float_array.sources.view_ops import INDEX, RESHAPE, ViewOp, shape_proxy

# The dtypes that NumPy and torch both have, under the same name and with the same bits.
_SHARED_DTYPES = {name for name, row in DTYPES.items() if row.torch is not None}
_BITS_DTYPES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


@cache
def numpy_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in _SHARED_DTYPES:
        raise DTypeError(f"NumPy has no dtype like {dtype}. Pass x.view(torch.uint8) for its bits.")
    return as_dtype(name)


@cache
def torch_dtype(dtype: DType) -> Any:
    torch = sys.modules["torch"]
    if dtype.name not in _SHARED_DTYPES or not hasattr(torch, dtype.name):
        raise DTypeError(f"torch has no dtype like {dtype}. Convert it with astype() first.")
    return getattr(torch, dtype.name)


def bits_dtype(itemsize: int) -> DType:
    """Return a dtype of `itemsize` bytes that NumPy accepts and torch always copies bit for bit."""
    return as_dtype(_BITS_DTYPES[itemsize])


def bits_of(tensor: Any) -> Any:
    """Return a view of a torch tensor's raw bits, with a dtype that is copied without conversion.

    The dtype has the same size as the tensor's, such as int16 for bfloat16, and NumPy supports it.
    """
    return tensor.view(torch_dtype(bits_dtype(tensor.element_size())))


def temporary_ndarray(tensor: Any) -> NDArray:
    """Return a writable, zero-copy ndarray on a CPU tensor's memory, for immediate use only.

    Unlike `Tensor.numpy()`, this does not stop torch from resizing or freeing the tensor's storage.
    So the ndarray must not be used after control returns to the user's code.
    """
    dtype, shape = numpy_dtype(tensor.dtype), tuple(tensor.shape)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    return Memory(tensor.data_ptr(), tensor, False).array(shape, dtype, strides, writable=True)


def byte_range(tensor: Any) -> tuple[int, int]:
    """Return the start and end address of the memory of a non-empty tensor."""
    is_contiguous = tensor.is_contiguous()
    count = tensor.numel() if is_contiguous else memory_extent(tensor.shape, tensor.stride(), 1)
    start = tensor.data_ptr()
    return start, start + count * tensor.element_size()


def tensor_identity(tensor: Any) -> Hashable:
    """Return a key for detecting tied weights: a torch tensor's address, layout and dtype.

    Keys can be compared only between non-empty tensors that are both alive.
    """
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def require_plain(tensor: Any) -> None:
    """Raise DTypeError unless a tensor is an ordinary dense one, with memory on a CPU or a GPU."""
    torch, kind = sys.modules["torch"], type(tensor)
    if tensor.is_meta:
        what, advice = "A meta tensor", "Give its module memory first, with to_empty()"
    elif tensor.is_quantized:
        what, advice = "A quantized tensor", "Pass x.dequantize()"
    elif tensor.is_nested:
        what, advice = "A nested tensor", "Pass x.unbind()"
    elif tensor.layout is not torch.strided:
        what, advice = f"A tensor of layout {tensor.layout}", "Pass x.to_dense()"
    elif isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        what, advice = "An uninitialized parameter", "Run its module once first"
    elif kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what = f"A {kind.__name__}"
        advice = "Pass a plain tensor, from full_tensor(), dequantize(), to_tensor() or the like"
    elif not (tensor.is_cpu or tensor.is_cuda):
        what, advice = f"A tensor on {tensor.device}", "Pass x.cpu()"
    else:
        numpy_dtype(tensor.dtype)
        require_storage(tensor)
        return
    raise DTypeError(f"{what} is not supported. {advice}.")


def require_storage(tensor: Any) -> None:
    """Raise DTypeError if a tensor's storage is too small to hold its values.

    torch lets a storage shrink while tensors still use it, which is how sharded training frees it.
    """
    if not tensor.numel():
        return
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:  # as inside torch.vmap
        start = 0
    if not start or byte_range(tensor)[1] > start + storage.nbytes():
        raise DTypeError(
            "The tensor has no memory for its values: its storage was freed, or it is a "
            "placeholder inside a transform such as vmap. Pass it while it holds its values."
        )


class TensorSource(Source):
    """A borrowed torch tensor. The source holds no address, since torch may move the storage."""

    frozen = False

    def __init__(self, tensor: Any) -> None:
        super().__init__(tuple(tensor.shape), numpy_dtype(tensor.dtype))
        self.tensor = tensor  # detached, so other code cannot change its shape or strides

    def with_tensor(self, tensor: Any) -> Source:
        """Return a source of the same kind for `tensor`, a view of this source's tensor."""
        return type(self)(tensor)

    def alias(self) -> Any:
        """Return a tensor on the same memory. Autograd notices a write through either tensor."""
        require_storage(self.tensor)
        return self.tensor.detach()

    def view(self, op: ViewOp, argument: Any) -> Source | None:
        try:
            if op is INDEX:
                view = self.tensor[argument]
            elif op is RESHAPE:
                view = self.tensor.view(op(shape_proxy(self.shape), argument).shape)
            else:
                view = self.tensor.permute(argument or tuple(range(len(self.shape)))[::-1])
            return self.with_tensor(view)
        except (ValueError, RuntimeError):  # a negative step, or a reshape that must copy
            return None

    def identity(self) -> Hashable:
        return id(self) if 0 in self.shape else tensor_identity(self.tensor)

    def pickles_by_reference(self) -> bool:
        return False


class CpuTensor(TensorSource):
    """A borrowed torch tensor on the CPU."""

    form: Form = "borrowed"
    _values: tuple[int, NDArray] | None = None  # the storage's address, and an ndarray on it

    def read(self, region: Region) -> NDArray:
        return slice_region(self.peek(), region)

    def peek(self) -> NDArray:
        cached, address = self._values, self.tensor.data_ptr()
        if cached is None or cached[0] != address:
            require_storage(self.tensor)
            # From here on torch refuses to resize the storage, which keeps the ndarray valid.
            values = bits_of(self.tensor).numpy().view(self.dtype)
            cached = self._values = address, as_readonly(values, False)
        return cached[1]

    def copy(self, on_host: bool) -> Source:
        require_storage(self.tensor)
        return owned(copy_of(temporary_ndarray(self.tensor)))
