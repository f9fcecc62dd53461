"""Sources that borrow a torch tensor. Nothing here runs unless torch has been imported."""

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
from float_array.sources.foreign.zero_copy import span
from float_array.sources.view_ops import INDEX, RESHAPE, ViewOp, shape_proxy

# The dtypes that NumPy and torch both have, under the same name and with the same bits.
_COMMON = {name for name, row in DTYPES.items() if row.torch is not None}
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


@cache
def numpy_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in _COMMON:
        raise DTypeError(f"NumPy has no dtype like {dtype}. Pass x.view(torch.uint8) for its bits.")
    return as_dtype(name)


@cache
def torch_dtype(dtype: DType) -> Any:
    torch = sys.modules["torch"]
    if dtype.name not in _COMMON or not hasattr(torch, dtype.name):
        raise DTypeError(f"torch has no dtype like {dtype}. Convert it with astype() first.")
    return getattr(torch, dtype.name)


def carrier(itemsize: int) -> DType:
    """A dtype of that size which every torch kernel moves bit for bit, and NumPy accepts."""
    return as_dtype(_CARRIERS[itemsize])


def bits_of(tensor: Any) -> Any:
    """A view of the tensor as its carrier."""
    return tensor.view(torch_dtype(carrier(tensor.element_size())))


def brief_view(tensor: Any) -> NDArray:
    """A writable ndarray on a CPU tensor, for use before control returns to the tensor's owner.

    Unlike `numpy()`, this does not leave the tensor's storage unable to grow or be freed.
    """
    dtype, shape = numpy_dtype(tensor.dtype), tuple(tensor.shape)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    return Memory(tensor.data_ptr(), tensor, False).array(shape, dtype, strides, writable=True)


def byte_range(tensor: Any) -> tuple[int, int]:
    """The addresses between which a tensor that is not empty lies."""
    count = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride(), 1)
    start = tensor.data_ptr()
    return start, start + count * tensor.element_size()


def place_of(tensor: Any) -> Hashable:
    """Equal for two living tensors, not empty, only if they are tied."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def require_plain(tensor: Any) -> None:
    """Raise DTypeError unless the tensor is strided numbers in the memory of a CPU or a GPU."""
    torch, kind = sys.modules["torch"], type(tensor)
    if tensor.is_meta:
        what, way = "A meta tensor", "Give its module memory first, with to_empty()"
    elif tensor.is_quantized:
        what, way = "A quantized tensor", "Pass x.dequantize()"
    elif tensor.is_nested:
        what, way = "A nested tensor", "Pass x.unbind()"
    elif tensor.layout is not torch.strided:
        what, way = f"A tensor of layout {tensor.layout}", "Pass x.to_dense()"
    elif isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        what, way = "An uninitialized parameter", "Run its module once first"
    elif kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what = f"A {kind.__name__}"
        way = "Pass a plain tensor, from full_tensor(), dequantize(), to_tensor() or the like"
    elif not (tensor.is_cpu or tensor.is_cuda):
        what, way = f"A tensor on {tensor.device}", "Pass x.cpu()"
    else:
        numpy_dtype(tensor.dtype)
        require_storage(tensor)
        return
    raise DTypeError(f"{what} has no faithful form here. {way}.")


def require_storage(tensor: Any) -> None:
    """torch lets a storage shrink beneath its tensors, which is how sharded training frees it."""
    if not tensor.numel():
        return
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:  # as inside torch.vmap
        start = 0
    if not start or byte_range(tensor)[1] > start + storage.nbytes():
        raise DTypeError(
            "The tensor has no memory for its values: its storage was freed, or it is a stand-in "
            "within a transform. Pass it while it holds them."
        )


class TensorSource(Source):
    """Holds a tensor, and not its address, since torch may move a storage."""

    frozen = False

    def __init__(self, tensor: Any) -> None:
        super().__init__(tuple(tensor.shape), numpy_dtype(tensor.dtype))
        self.tensor = tensor  # detached, so nobody else can change its shape or strides

    def like(self, tensor: Any) -> Source:
        """A source like this one, of a view of its tensor."""
        return type(self)(tensor)

    def lend(self) -> Any:
        """The tensor, for the caller to use. Autograd hears of a write through either."""
        require_storage(self.tensor)
        return self.tensor.detach()

    def view(self, step: ViewOp, argument: Any) -> Source | None:
        try:
            if step is INDEX:
                return self.like(self.tensor[argument])
            if step is RESHAPE:
                return self.like(self.tensor.view(step(shape_proxy(self.shape), argument).shape))
            return self.like(self.tensor.permute(argument or tuple(range(len(self.shape)))[::-1]))
        except (ValueError, RuntimeError):  # a negative step, or a reshape that must copy
            return None

    def identity(self) -> Hashable:
        return id(self) if 0 in self.shape else place_of(self.tensor)

    def pickles_by_reference(self) -> bool:
        return False


class CpuTensor(TensorSource):
    """Borrows a tensor on the CPU."""

    form: Form = "borrowed"
    _values: tuple[int, NDArray] | None = None  # and the address at which they were found

    def read(self, region: Region) -> NDArray:
        return slice_region(self.peek(), region)

    def peek(self) -> NDArray:
        known, address = self._values, self.tensor.data_ptr()
        if known is None or known[0] != address:
            require_storage(self.tensor)
            # From here on torch refuses to resize the storage, which keeps the ndarray valid.
            values = bits_of(self.tensor).numpy().view(self.dtype)
            known = self._values = address, as_readonly(values, False)
        return known[1]

    def copy(self, on_host: bool) -> Source:
        require_storage(self.tensor)
        return owned(copy_of(brief_view(self.tensor)))
