"""Sources that share the memory of a JAX array. Nothing here runs unless JAX has been imported."""

import sys
from typing import Any

import numpy as np

from float_array.base.dtypes import as_dtype
from float_array.errors import DTypeError
from float_array.sources.base import Source
from float_array.sources.foreign.buffers import from_memory
from float_array.sources.foreign.device_waits import watch
from float_array.sources.pending import Pending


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
