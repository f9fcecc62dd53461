"""Converts the arrays of torch, JAX, Arrow and any other library with DLPack to sources.

These libraries are slow to import. They are looked up in `sys.modules`, since a library has already
been imported if one of its arrays is passed in.
"""

import sys
from typing import Any

import numpy as np

from float_array._runtime.imports import require_extra
from float_array._runtime.messages import printable
from float_array.base.dtypes import as_dtype
from float_array.errors import DTypeError
from float_array.sources.base import Source, owned
from float_array.sources.concat import Concatenated
from float_array.sources.foreign import dlpack
from float_array.sources.foreign.buffers import borrow, from_buffer, from_memory
from float_array.sources.foreign.protocol import is_float_array
from float_array.sources.foreign.torch_tensors import CpuTensor, require_plain
from float_array.sources.materialize import snapshot
from float_array.sources.pending import Pending, run_device_wait
from float_array.sources.view_ops import RESHAPE, TRANSPOSE
from float_array.sources.views import apply_view

# DLPack's device type codes.
_HOST_DEVICES = (1, 3, 11)  # the CPU, and pinned memory of CUDA and of ROCm
_GPU_DEVICES = (2, 10)  # CUDA and ROCm


def is_from(x: object, module: str, name: str) -> bool:
    """Return whether `x` is an instance of `module.name`, without importing the module."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def from_tensor(x: Any) -> Source:
    """Wrap another library's array as a source, zero-copy where possible. Raises DTypeError."""
    if is_from(x, "torch", "Tensor"):
        return _from_torch(x)
    if is_from(x, "jax", "Array"):
        return _from_jax(x)
    if is_from_arrow(x):
        return _from_arrow(x)
    if is_float_array(x):  # np.asarray refuses to drop a gradient, unlike data()
        return from_buffer(np.asarray(x))
    device = x.__dlpack_device__()[0] if hasattr(x, "__dlpack_device__") else dlpack.CPU[0]
    if device in _GPU_DEVICES:
        torch = require_extra("torch", "torch", f"A {type(x).__name__} on a GPU")
        return _from_torch(torch.from_dlpack(x))
    if device not in _HOST_DEVICES:
        raise DTypeError(
            f"The {type(x).__name__} is on a device of DLPack type {int(device)}. "
            "Copy it to the CPU first."
        )
    return from_buffer(x if isinstance(x, np.ndarray) else dlpack.import_array(x))


def is_from_arrow(x: object) -> bool:
    return type(x).__module__ == "pyarrow.lib" or is_from(x, "pyarrow", "Array")


def _from_torch(tensor: Any) -> Source:
    """Borrow a torch tensor, or copy it if it is misaligned or is a conjugated or negated view."""
    require_plain(tensor)
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        from float_array.sources.foreign.cuda import GpuTensor  # imports torch

        return GpuTensor(tensor)
    source = CpuTensor(tensor)
    return source.copy(True) if tensor.data_ptr() % source.dtype.alignment else source


def _from_jax(x: Any) -> Source:
    """Return a frozen source that stays valid if `x` is donated or deleted. Does not block."""
    jax = sys.modules["jax"]
    if isinstance(x, jax.core.Tracer):
        raise DTypeError("A JAX tracer has no values. Pass the array outside jit, grad and vmap.")
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise DTypeError("A JAX random key is not a numeric array. Pass jax.random.key_data(key).")
    if x.is_deleted():
        raise DTypeError("The JAX array has been deleted or donated. Pass it before that.")
    if not x.is_fully_addressable and not x.is_fully_replicated:
        raise DTypeError("Part of the JAX array is in other processes. Gather it first.")
    dtype, (device, *others) = as_dtype(x.dtype), x.devices()
    if device.platform == "cpu" and not others and x.is_ready():
        return _jax_to_host(x)
    # Only an exported ndarray stops JAX from reusing the memory, but exporting one would block. So
    # queue a copy in JAX, which is used only if `x` is donated or deleted before it is ready.
    with enable_64_bit(jax):
        backup = jax.device_put(x, may_alias=False)
    return Pending(run_device_wait(_wait_for_jax, x, backup), tuple(x.shape), dtype)


def enable_64_bit(jax: Any) -> Any:
    """Return a context manager in which JAX does not narrow 64-bit values to 32 bits."""
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def _jax_to_host(x: Any) -> Source:
    return from_memory(np.asarray(x), frozen=True)


def _wait_for_jax(x: Any, backup: Any) -> Source:
    """Block until JAX has computed `x`, and wrap it, or its copy `backup` if `x` was deleted."""
    backup.block_until_ready()
    try:
        return _jax_to_host(x)
    except RuntimeError:
        return _jax_to_host(backup)


def _from_arrow(x: Any) -> Source:
    """Borrow an Arrow buffer, tensor or array. It is frozen only if Arrow marks it immutable."""
    pa = sys.modules["pyarrow"]
    if not getattr(x, "is_cpu", True):
        raise DTypeError("The Arrow data is on a device. Copy it to the CPU first.")
    if isinstance(x, pa.Buffer):  # untyped bytes, which are read like any other bytes
        values, _ = borrow(memoryview(x).cast("B") if x.size else b"", None, None)
        return from_memory(values, frozen=not x.is_mutable)
    if isinstance(x, pa.Tensor):
        return from_memory(x.to_numpy(), frozen=not x.is_mutable)
    if isinstance(x, pa.Array):
        return _from_arrow_array(pa, x)
    if isinstance(x, pa.ChunkedArray):
        parts = [_from_arrow_array(pa, part) for part in x.chunks or [x.combine_chunks()]]
        return parts[0] if len(parts) == 1 else Concatenated(list(map(snapshot, parts)), 0)
    raise DTypeError(
        f"An Arrow {type(x).__name__} is not supported. "
        "Pass a column, an array, a dense tensor or a buffer."
    )


def _from_arrow_array(pa: Any, x: Any) -> Source:
    if x.null_count:
        raise DTypeError(
            f"The Arrow array has nulls ({x.null_count:,}), which are not supported. "
            "Pass x.fill_null(value) or x.drop_null()."
        )
    kind = x.type
    if isinstance(kind, pa.FixedShapeTensorType):
        stored = apply_view(_from_arrow_array(pa, x.storage), RESHAPE, (len(x), *kind.shape))
        order = kind.permutation or range(len(kind.shape))
        return apply_view(stored, TRANSPOSE, (0, *(axis + 1 for axis in order)))
    if pa.types.is_fixed_size_list(kind):
        # `values` is all of the child array, whatever slice of the lists this is.
        size = kind.list_size
        items = _from_arrow_array(pa, x.values.slice(x.offset * size, len(x) * size))
        return apply_view(items, RESHAPE, (len(x), size, *items.shape[1:]))
    if pa.types.is_boolean(kind):  # packed eight to a byte, so this copies
        return owned(x.to_numpy(zero_copy_only=False))
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise DTypeError(
            f"An Arrow array of {printable(str(kind))} is not supported. "
            "Cast it to numbers, or to lists of a fixed size."
        )
    letter = "f" if pa.types.is_floating(kind) else "iu"[pa.types.is_unsigned_integer(kind)]
    dtype, buffer = as_dtype(f"{letter}{kind.bit_width // 8}"), x.buffers()[1]
    if not len(x):
        return owned(np.empty(0, dtype))
    values = np.frombuffer(buffer, dtype, len(x), x.offset * dtype.itemsize)
    return from_memory(values, frozen=not buffer.is_mutable)
