"""Tensors and whatever else has DLPack: which way each one comes in.

Sources that share the memory of a JAX array. Nothing here runs unless JAX has been imported.

Sources that borrow Arrow's memory. Nothing here runs unless pyarrow has been imported.
"""

import sys
from typing import Any
import numpy as np
from float_array._runtime.imports import require_extra
from float_array.errors import DTypeError
from float_array.sources.base import Source
from float_array.sources.foreign import dlpack
from float_array.sources.foreign.buffers import from_buffer
from float_array.sources.foreign.protocol import is_float_array
from float_array.sources.foreign.torch_tensors import CpuTensor, require_plain
from float_array.base.dtypes import as_dtype
from float_array.sources.foreign.buffers import from_memory
from float_array.sources.pending import watch
from float_array.sources.pending import Pending
from float_array._runtime.messages import printable
from float_array.sources.base import Source, owned
from float_array.sources.concat import Concatenated
from float_array.sources.foreign.buffers import borrow, from_memory
from float_array.sources.materialize import snapshot
from float_array.sources.view_ops import RESHAPE, TRANSPOSE
from float_array.sources.views import apply_view

# DLPack's numbers for devices: the CPU with CUDA's and ROCm's pinned memory; CUDA and ROCm.
_HOSTS = (1, 3, 11)
_GPUS = (2, 10)


def is_from(x: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that is never imported just to ask."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def from_exporter(x: Any) -> Source:
    """Borrows. Raises DTypeError."""
    if is_from(x, "torch", "Tensor"):
        return _from_torch(x)
    if is_from(x, "jax", "Array"):
        return from_jax(x)
    if is_from_arrow(x):
        return from_arrow(x)
    if is_float_array(x):  # not through data(), which would drop a gradient of ours in silence
        return from_buffer(np.asarray(x))
    device = x.__dlpack_device__()[0] if hasattr(x, "__dlpack_device__") else dlpack.CPU[0]
    if device in _GPUS:
        torch = require_extra("torch", "torch", f"A {type(x).__name__} on a GPU")
        return _from_torch(torch.from_dlpack(x))
    if device not in _HOSTS:
        raise DTypeError(
            f"The {type(x).__name__} is on a device of DLPack type {int(device)}. "
            "Copy it to the CPU first."
        )
    return from_buffer(x if isinstance(x, np.ndarray) else dlpack.take(x))


def is_from_arrow(x: object) -> bool:
    return type(x).__module__ == "pyarrow.lib" or is_from(x, "pyarrow", "Array")


def _from_torch(tensor: Any) -> Source:
    """Copies a tensor that is misaligned, or whose sign torch has yet to apply."""
    require_plain(tensor)
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        from float_array.sources.foreign.cuda import GpuTensor  # imports torch

        return GpuTensor(tensor)
    source = CpuTensor(tensor)
    return source.copy(True) if tensor.data_ptr() % source.dtype.alignment else source



def from_jax(x: Any) -> Source:
    """A frozen source, which outlives the donation or deletion of `x`. Never waits."""
    jax = sys.modules["jax"]
    if isinstance(x, jax.core.Tracer):
        raise DTypeError("A JAX tracer has no values. Pass the array outside jit, grad and vmap.")
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise DTypeError("A JAX random key is not numbers. Pass jax.random.key_data(key).")
    if x.is_deleted():
        raise DTypeError("The JAX array has been deleted or donated. Pass it before that.")
    if not x.is_fully_addressable and not x.is_fully_replicated:
        raise DTypeError("Part of the JAX array is in other processes. Gather it first.")
    dtype, (device, *others) = as_dtype(x.dtype), x.devices()
    if device.platform == "cpu" and not others and x.is_ready():
        return _on_host(x)
    # Only an ndarray keeps JAX from reusing the memory, and asking for one would wait. So JAX
    # queues a copy, which is dropped unless `x` is donated or deleted in the meantime.
    with keeping_widths(jax):
        spare = jax.device_put(x, may_alias=False)
    return Pending(watch(_arrival, x, spare), tuple(x.shape), dtype)


def keeping_widths(jax: Any) -> Any:
    """A context in which JAX leaves 64-bit values as they are."""
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def _on_host(x: Any) -> Source:
    return from_memory(np.asarray(x), frozen=True)


def _arrival(x: Any, spare: Any) -> Source:
    spare.block_until_ready()
    try:
        return _on_host(x)
    except RuntimeError:
        return _on_host(spare)



def from_arrow(x: Any) -> Source:
    """Borrows a buffer, a tensor or an array. It is frozen only if Arrow calls it immutable."""
    pa = sys.modules["pyarrow"]
    if not getattr(x, "is_cpu", True):
        raise DTypeError("The Arrow data is on a device. Copy it to the CPU first.")
    if isinstance(x, pa.Buffer):  # bytes of no stated type, read as any others are
        values, _ = borrow(memoryview(x).cast("B") if x.size else b"", None, None)
        return from_memory(values, frozen=not x.is_mutable)
    if isinstance(x, pa.Tensor):
        return from_memory(x.to_numpy(), frozen=not x.is_mutable)
    if isinstance(x, pa.Array):
        return _from_array(pa, x)
    if isinstance(x, pa.ChunkedArray):
        parts = [_from_array(pa, part) for part in x.chunks or [x.combine_chunks()]]
        return parts[0] if len(parts) == 1 else Concatenated(list(map(snapshot, parts)), 0)
    raise DTypeError(
        f"An Arrow {type(x).__name__} has no faithful form here. "
        "Pass a column, an array, a dense tensor or a buffer."
    )


def _from_array(pa: Any, x: Any) -> Source:
    if x.null_count:
        raise DTypeError(
            f"The Arrow array has nulls ({x.null_count:,}), which have no faithful form here. "
            "Pass x.fill_null(value) or x.drop_null()."
        )
    kind = x.type
    if isinstance(kind, pa.FixedShapeTensorType):
        stored = apply_view(_from_array(pa, x.storage), RESHAPE, (len(x), *kind.shape))
        order = kind.permutation or range(len(kind.shape))
        return apply_view(stored, TRANSPOSE, (0, *(axis + 1 for axis in order)))
    if pa.types.is_fixed_size_list(kind):
        # `values` is all of the child array, whatever slice of the lists this is.
        size = kind.list_size
        items = _from_array(pa, x.values.slice(x.offset * size, len(x) * size))
        return apply_view(items, RESHAPE, (len(x), size, *items.shape[1:]))
    if pa.types.is_boolean(kind):  # packed eight to a byte, so this copies
        return owned(x.to_numpy(zero_copy_only=False))
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise DTypeError(
            f"An Arrow array of {printable(str(kind))} has no faithful form here. "
            "Cast it to numbers, or to lists of a fixed size."
        )
    letter = "f" if pa.types.is_floating(kind) else "iu"[pa.types.is_unsigned_integer(kind)]
    dtype, buffer = as_dtype(f"{letter}{kind.bit_width // 8}"), x.buffers()[1]
    if not len(x):
        return owned(np.empty(0, dtype))
    values = np.frombuffer(buffer, dtype, len(x), x.offset * dtype.itemsize)
    return from_memory(values, frozen=not buffer.is_mutable)
