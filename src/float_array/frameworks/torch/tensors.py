"""Sources as torch tensors: new ones, aliases, or the contents of existing ones."""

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
from float_array.sources.foreign.cuda import mark, refuse_capture, wait_for_mark
from float_array.sources.foreign.cuda import GpuTensor
from float_array.sources.foreign.zero_copy import remap
from float_array.sources.foreign.zero_copy import obstacle_to_sharing, relabelled
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    bits_of,
    brief_view,
    carrier,
    torch_dtype,
)
from float_array.sources.materialize import values_of
from float_array.sources.scan import scan_into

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


def _home(source: Source) -> Any:
    return source.tensor.device if isinstance(source, TensorSource) else _CPU


def _dtype(leaf: Leaf) -> Any:
    with prefix_errors(leaf.name):
        return torch_dtype(leaf.source.dtype)


def _on_memory(values: NDArray, dtype: Any) -> Any:
    bits = relabelled(values, carrier(values.itemsize), writable=True)
    return torch.from_numpy(bits).view(dtype)


def copies(leaves: list[Leaf], device: Any) -> list[Any]:
    """A tensor for each, that shares writes with nothing. A device of None is the array's own."""
    if device is not None and device.type not in ("cpu", "cuda"):
        return [copies([leaf], _CPU)[0].to(device) for leaf in leaves]
    dtypes = [_dtype(leaf) for leaf in leaves]
    sources = [leaf.source for leaf in leaves]
    on_host = device in (None, _CPU)
    mapped = remap([x.peek() if on_host and x.frozen else None for x in sources])
    tensors = [
        _on_memory(mapped[number], dtype)
        if number in mapped
        else torch.empty(source.shape, dtype=dtype, device=device or _home(source))
        for number, (source, dtype) in enumerate(zip(sources, dtypes, strict=True))
    ]
    fill((leaf, tensors[number]) for number, leaf in enumerate(leaves) if number not in mapped)
    return tensors


def aliases(leaves: list[Leaf], device: Any) -> Iterator[Any]:
    """A tensor on the very memory of each. Raises ShapeError where there can be none."""
    for leaf in leaves:
        dtype, source = _dtype(leaf), leaf.source
        with prefix_errors(leaf.name):
            if device not in (None, _home(source)):
                raise _needs_copy(f"it is on {_home(source)}, not on {device}")
            yield _alias(source, dtype)


def _alias(source: Source, dtype: Any) -> Any:
    if isinstance(source, TensorSource):
        return source.lend()
    if 0 in source.shape:
        return torch.empty(source.shape, dtype=dtype, device=_CPU)
    values = source.peek()
    if values is None:
        if source.form == "chunked":
            raise _needs_copy("its values are computed, or lie in a file unmapped or misaligned")
        values = values_of(source)
        if address_of(values) != address_of(values_of(source)):
            raise _needs_copy("its values are made anew for each read")
    if obstacle := obstacle_to_sharing(values):
        raise _needs_copy(obstacle)
    return _on_memory(values, dtype)


def _needs_copy(reason: str) -> ShapeError:
    return ShapeError(f"torch cannot alias the array, since {reason}. Leave out copy=False.")


def fill(pairs: Iterable[tuple[Leaf, Any]]) -> None:
    """Write each source into its detached tensor, of the same shape and dtype. Waits."""
    by_device: dict[Any, list[tuple[Leaf, Any]]] = {}
    across: list[tuple[GpuTensor, Any]] = []
    for leaf, tensor in pairs:
        if isinstance(leaf.source, GpuTensor) and not tensor.is_cpu:
            across.append((leaf.source, tensor))
        elif tensor.numel():
            by_device.setdefault(tensor.device, []).append((leaf, tensor))
    _copy_across(across)
    scan_into((*leaf, brief_view(tensor)) for leaf, tensor in by_device.pop(_CPU, []))
    for device, bound in by_device.items():
        upload(bound, device)


def _copy_across(pairs: list[tuple[GpuTensor, Any]]) -> None:
    """From GPU to GPU, on the caller's streams."""
    began, devices = time.monotonic_ns(), {tensor.device for _, tensor in pairs}
    for device in devices:
        refuse_capture(device)
    for source, tensor in pairs:
        source.wait_for_writers(began)
        with torch.inference_mode():
            bits_of(tensor).copy_(bits_of(source.lend()))
    for device in devices:  # torch makes the target's stream wait for a copy from another device
        wait_for_mark(mark(torch.cuda.current_stream(device)), device)
