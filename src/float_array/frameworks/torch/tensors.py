"""Turns sources into torch tensors: by copying, by sharing memory, or by filling existing ones."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from float_array._runtime.messages import prefix_errors
from float_array.base.dtypes import NDArray
from float_array.errors import ShapeError
from float_array.frameworks.torch.cuda_upload import upload
from float_array.frameworks.trees import Leaf
from float_array.kernels.memory import address_of
from float_array.sources.base import Source
from float_array.sources.foreign.cuda import (
    GpuTensor,
    check_not_capturing,
    record_event,
    wait_for_event,
)
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    bits_dtype,
    bits_of,
    temporary_ndarray,
    torch_dtype,
)
from float_array.sources.foreign.zero_copy import (
    remap_copy_on_write,
    view_as_dtype,
    why_unsafe_to_share,
    without_write_protection,
)
from float_array.sources.materialize import values_of
from float_array.sources.scan import scan_into

_CPU = torch.device("cpu")


def as_device(device: Any) -> Any:
    """Return the `torch.device` that `device` means on this thread, with an index if it is CUDA."""
    device = torch.device(device)
    if device.type != "cuda":
        return _CPU if device.type == "cpu" else device
    if not torch.cuda.is_available():
        raise RuntimeError(
            f'torch finds no GPU for device="{device}". Check the driver and the build of torch, '
            "or omit device=."
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _device_of(source: Source) -> Any:
    return source.tensor.device if isinstance(source, TensorSource) else _CPU


def _dtype(leaf: Leaf) -> Any:
    with prefix_errors(leaf.name):
        return torch_dtype(leaf.source.dtype)


def _tensor_on(values: NDArray, dtype: Any) -> Any:
    bits = view_as_dtype(values, bits_dtype(values.itemsize), writable=True)
    return torch.from_numpy(bits).view(dtype)


def copy_tensors(leaves: list[Leaf], device: Any) -> list[Any]:
    """Return a torch tensor for each named source in `leaves`, which is safe to write to.

    The values are copied, or memory-mapped copy-on-write. If `device` is None, each tensor is on
    the same device as its source.
    """
    if device is not None and device.type not in ("cpu", "cuda"):
        return [copy_tensors([leaf], _CPU)[0].to(device) for leaf in leaves]
    dtypes = [_dtype(leaf) for leaf in leaves]
    sources = [leaf.source for leaf in leaves]
    on_host = device in (None, _CPU)
    mapped = remap_copy_on_write([x.peek() if on_host and x.frozen else None for x in sources])
    tensors = [
        _tensor_on(mapped[number], dtype)
        if number in mapped
        else torch.empty(source.shape, dtype=dtype, device=device or _device_of(source))
        for number, (source, dtype) in enumerate(zip(sources, dtypes, strict=True))
    ]
    fill((leaf, tensors[number]) for number, leaf in enumerate(leaves) if number not in mapped)
    return tensors


def share_tensors(leaves: list[Leaf], device: Any) -> Iterator[Any]:
    """Yield a zero-copy torch tensor for each named source, or raise ShapeError if impossible."""
    for leaf in leaves:
        dtype, source = _dtype(leaf), leaf.source
        with prefix_errors(leaf.name):
            if device not in (None, _device_of(source)):
                raise _needs_copy(f"it is on {_device_of(source)}, not on {device}")
            yield _alias(source, dtype)


def _alias(source: Source, dtype: Any) -> Any:
    if isinstance(source, TensorSource):
        return source.alias()
    if 0 in source.shape:
        return torch.empty(source.shape, dtype=dtype, device=_CPU)
    values = source.peek()
    if values is None:
        if source.form == "chunked":
            raise _needs_copy("its values are computed, or are in an unmapped or misaligned file")
        values = values_of(source)
        if address_of(values) != address_of(values_of(source)):
            raise _needs_copy("its values are copied for each read")
    values = without_write_protection(values)
    if obstacle := why_unsafe_to_share(values):
        raise _needs_copy(obstacle)
    return _tensor_on(values, dtype)


def _needs_copy(reason: str) -> ShapeError:
    return ShapeError(f"torch cannot share the array, since {reason}. Omit copy=False.")


def fill(pairs: Iterable[tuple[Leaf, Any]]) -> None:
    """Copy the source of each `(leaf, tensor)` pair into its torch tensor. Blocks until done.

    Each tensor must be detached from autograd, and have the shape and dtype of its source.
    """
    by_device: dict[Any, list[tuple[Leaf, Any]]] = {}
    gpu_to_gpu: list[tuple[GpuTensor, Any]] = []
    for leaf, tensor in pairs:
        if isinstance(leaf.source, GpuTensor) and not tensor.is_cpu:
            gpu_to_gpu.append((leaf.source, tensor))
        elif tensor.numel():
            by_device.setdefault(tensor.device, []).append((leaf, tensor))
    _copy_gpu_to_gpu(gpu_to_gpu)
    scan_into((*leaf, temporary_ndarray(tensor)) for leaf, tensor in by_device.pop(_CPU, []))
    for device, device_pairs in by_device.items():
        upload(device_pairs, device)


def _copy_gpu_to_gpu(pairs: list[tuple[GpuTensor, Any]]) -> None:
    """Copy CUDA tensors into others on the caller's current streams, and wait for the copies."""
    start_time, devices = time.perf_counter_ns(), {tensor.device for _, tensor in pairs}
    for device in devices:
        check_not_capturing(device)
    for source, tensor in pairs:
        source.wait_for_writers(start_time)
        with torch.inference_mode():
            bits_of(tensor).copy_(bits_of(source.alias()))
    for device in devices:  # torch makes the target's stream wait for a copy from another device
        wait_for_event(record_event(torch.cuda.current_stream(device)), device)
