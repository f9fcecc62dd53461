"""Concrete arrays as torch tensors: new ones, aliases, or the contents of existing ones."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.strides import obstacle_to_sharing, relabelled
from float_array.arrays.torch_tensors import (
    CpuTensor,
    TensorArray,
    bits_of,
    brief_view,
    carrier,
    require_storage,
    torch_dtype,
)
from float_array.chunks.array import ChunkedFloatArray
from float_array.chunks.source import box_of
from float_array.errors import ShapeError
from float_array.frameworks.gpu import GpuTensor
from float_array.frameworks.pieces import for_each_piece, read_box
from float_array.frameworks.remapping import remap
from float_array.frameworks.trees import Leaf, naming
from float_array.frameworks.upload import upload
from float_array.kernels.dtypes import NDArray, as_dtype
from float_array.kernels.memory import address_of

_CPU = torch.device("cpu")


def as_device(device: Any) -> Any:
    """The one device that `device` means on this thread."""
    device = torch.device(device)
    if device.type != "cuda":
        return _CPU if device.type == "cpu" else device
    if not torch.cuda.is_available():
        raise RuntimeError(
            f'torch finds no GPU for device="{device}". Check the driver and the build of torch, '
            "or leave the device out."
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _home(array: BaseFloatArray) -> Any:
    return array.tensor.device if isinstance(array, TensorArray) else _CPU


def _dtype(leaf: Leaf) -> Any:
    with naming(leaf.name):
        return torch_dtype(as_dtype(leaf.array.dtype))


def _on_memory(values: NDArray, dtype: Any) -> Any:
    bits = relabelled(values, carrier(values.itemsize), writable=True)
    return torch.from_numpy(bits).view(dtype)


def copies(leaves: list[Leaf], device: Any) -> list[Any]:
    """A tensor for each, that shares writes with nothing. A device of None is the array's own."""
    if device is not None and device.type not in ("cpu", "cuda"):
        return [copies([leaf], _CPU)[0].to(device) for leaf in leaves]
    dtypes = [_dtype(leaf) for leaf in leaves]
    arrays = [leaf.array for leaf in leaves]
    on_host = device in (None, _CPU)
    mapped = remap([array._resident() if on_host and array.frozen else None for array in arrays])
    tensors = [
        _on_memory(mapped[number], dtype)
        if number in mapped
        else torch.empty(array.shape, dtype=dtype, device=device or _home(array))
        for number, (array, dtype) in enumerate(zip(arrays, dtypes, strict=True))
    ]
    fill((arrays[number], tensors[number]) for number in range(len(arrays)) if number not in mapped)
    return tensors


def aliases(leaves: list[Leaf], device: Any) -> Iterator[Any]:
    """A tensor on the very memory of each. Raises ShapeError where there can be none."""
    for leaf in leaves:
        dtype, array = _dtype(leaf), leaf.array
        with naming(leaf.name):
            if device not in (None, _home(array)):
                raise _needs_copy(f"it is on {_home(array)}, not on {device}")
            yield _alias(array, dtype)


def _alias(array: BaseFloatArray, dtype: Any) -> Any:
    if isinstance(array, GpuTensor):
        return array.lend()
    if isinstance(array, CpuTensor):  # autograd then hears of a write through either
        require_storage(array.tensor)
        return array.tensor.detach()
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=_CPU)
    values = array._resident()
    if values is None:
        if isinstance(array, ChunkedFloatArray):
            raise _needs_copy("its values are computed, or lie in a file unmapped or misaligned")
        values = array._read()
        if address_of(values) != address_of(array._read()):
            raise _needs_copy("its values are made anew for each read")
    if obstacle := obstacle_to_sharing(values):
        raise _needs_copy(obstacle)
    return _on_memory(values, dtype)


def _needs_copy(reason: str) -> ShapeError:
    return ShapeError(f"torch cannot alias the array, since {reason}. Leave out copy=False.")


def fill(pairs: Iterable[tuple[BaseFloatArray, Any]]) -> None:
    """Write each concrete array into its detached tensor, of the same shape and dtype."""
    by_device: dict[Any, list[tuple[BaseFloatArray, Any]]] = {}
    for array, tensor in pairs:
        if isinstance(array, GpuTensor) and not tensor.is_cpu:
            with torch.inference_mode():
                bits_of(tensor).copy_(bits_of(array.lend()))
        elif array.size:
            by_device.setdefault(tensor.device, []).append((array, tensor))
    on_host = ((array, brief_view(tensor)) for array, tensor in by_device.pop(_CPU, []))
    for_each_piece(lambda source, box, out: read_box(source, box, box_of(out, box)), on_host)
    for device, bound in by_device.items():
        upload(bound, device)
