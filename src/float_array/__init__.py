"""Arrays that you can hand around before they are ready, without copying them."""

from typing import TYPE_CHECKING

from float_array import _former as _former
from float_array._runtime.extras import imported as _imported
from float_array.arrays.base import BaseFloatArray, asarray
from float_array.arrays.buffers import (
    ExternalFloatArray,
    FloatBuffer,
    FloatScalar,
    SharedFloatArray,
)
from float_array.arrays.chunked import ChunkedFloatArray, StorageLevel
from float_array.arrays.deferred import DeferredFloatArray
from float_array.arrays.layout import ChunkLayout
from float_array.arrays.operators import operations as _operations
from float_array.errors import (
    DonatedError,
    DTypeError,
    FloatArrayError,
    FormatError,
    PendingError,
    ShapeError,
)
from float_array.kernels.spec import Spec
from float_array.sources.foreign.protocol import FloatArray

_operations.load = lambda: _imported("float_array.ops")

# All but the kinds of array is imported on first use, so a worker pays only for what it calls.
_HOMES = {
    "promise": "arrays.promise",
    "WeightMap": "arrays.weight_map",
    "apply_lora": "models.lora",
    "average": "models.average",
    "cast": "models.cast",
    "Channel": "channel.channel",
    "Version": "channel.shelf",
    "Comparison": "models.compare",
    "compare": "models.compare",
    "dequantize": "models.dequantize",
    "digest": "models.digest",
    "merge": "models.merge",
    "load": "checkpoints.load",
    "save": "checkpoints.save",
    "save_async": "checkpoints.save",
    "blockwise": "arrays.lazy",
    "chunked": "arrays.lazy",
    "from_chunks": "arrays.lazy",
    "concatenate": "arrays.lazy",
    "stack": "arrays.lazy",
    "to_jax": "frameworks.jax",
    "to_torch": "frameworks.torch",
    "DaskExecutor": "workers.dask",
    "to_dask": "workers.dask_arrays",
    "per_worker": "workers.arguments",
    "prefetch": "workers.prefetch",
    "to_shared_memory": "workers.sharing",
    "submit": "workers.submit",
    "trace": "workers.trace",
}

if TYPE_CHECKING:
    from float_array import ops as ops
    from float_array import training as training
    from float_array.arrays.lazy import blockwise, chunked, concatenate, from_chunks, stack
    from float_array.arrays.promise import promise
    from float_array.arrays.weight_map import WeightMap
    from float_array.channel.channel import Channel
    from float_array.channel.shelf import Version
    from float_array.checkpoints.load import load
    from float_array.checkpoints.save import save, save_async
    from float_array.frameworks.jax import to_jax
    from float_array.frameworks.torch import to_torch
    from float_array.models.average import average
    from float_array.models.cast import cast
    from float_array.models.compare import Comparison, compare
    from float_array.models.dequantize import dequantize
    from float_array.models.digest import digest
    from float_array.models.lora import apply_lora
    from float_array.models.merge import merge
    from float_array.workers.arguments import per_worker
    from float_array.workers.dask import DaskExecutor
    from float_array.workers.dask_arrays import to_dask
    from float_array.workers.prefetch import prefetch
    from float_array.workers.sharing import to_shared_memory
    from float_array.workers.submit import submit
    from float_array.workers.trace import trace
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "training"):
            return _imported(f"float_array.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'float_array' has no attribute {name!r}")
        found = getattr(_imported(f"float_array.{_HOMES[name]}"), name)
        globals()[name] = found
        return found

    def __dir__() -> list[str]:
        return [*__all__, "ops", "training"]


__all__ = [
    "BaseFloatArray",
    "Channel",
    "ChunkLayout",
    "ChunkedFloatArray",
    "Comparison",
    "DTypeError",
    "DaskExecutor",
    "DeferredFloatArray",
    "DonatedError",
    "ExternalFloatArray",
    "FloatArray",
    "FloatArrayError",
    "FloatBuffer",
    "FloatScalar",
    "FormatError",
    "PendingError",
    "ShapeError",
    "SharedFloatArray",
    "Spec",
    "StorageLevel",
    "Version",
    "WeightMap",
    "apply_lora",
    "asarray",
    "average",
    "blockwise",
    "cast",
    "chunked",
    "compare",
    "concatenate",
    "dequantize",
    "digest",
    "from_chunks",
    "load",
    "merge",
    "per_worker",
    "prefetch",
    "promise",
    "save",
    "save_async",
    "stack",
    "submit",
    "to_dask",
    "to_jax",
    "to_shared_memory",
    "to_torch",
    "trace",
]
