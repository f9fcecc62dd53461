"""Arrays that you can hand around before they are ready, without copying them."""

from typing import TYPE_CHECKING

from float_array import _old_pickles as _old_pickles
from float_array._runtime.imports import import_lazily as _imported
from float_array._runtime.imports import stable_path as _stable_path
from float_array.arrays.base import BaseFloatArray, FloatArray, asarray
from float_array.arrays.chunked import ChunkedFloatArray, ChunkLayout, StorageLevel
from float_array.arrays.deferred import DeferredFloatArray
from float_array.arrays.in_memory import (
    ExternalFloatArray,
    FloatBuffer,
    FloatScalar,
    SharedFloatArray,
)
from float_array.arrays.operators import operations as _operations
from float_array.base.spec import Spec
from float_array.errors import (
    DonatedError,
    DTypeError,
    FloatArrayError,
    FormatError,
    PendingError,
    ShapeError,
)

_stable_path(asarray)
_operations.load = lambda: _imported("float_array.ops")

# All but the kinds of array is imported on first use, so a worker pays only for what it calls.
_HOMES = {
    "promise": "arrays.deferred",
    "WeightMap": "weights.weight_map",
    "apply_lora": "models.lora.apply",
    "average": "models.merge.average",
    "cast": "models.cast",
    "Channel": "channel.api",
    "Version": "channel.backend",
    "Comparison": "models.compare",
    "compare": "models.compare",
    "dequantize": "models.quant.dequantize",
    "digest": "models.digest",
    "merge": "models.merge.methods",
    "load": "checkpoints.load",
    "save": "checkpoints.save",
    "save_async": "checkpoints.save",
    "blockwise": "arrays.creation",
    "chunked": "arrays.creation",
    "from_chunks": "arrays.creation",
    "concatenate": "arrays.creation",
    "stack": "arrays.creation",
    "to_jax": "frameworks.jax",
    "to_torch": "frameworks.torch.api",
    "DaskExecutor": "workers.dask.executor",
    "to_dask": "workers.dask.to_dask",
    "per_worker": "workers.arguments",
    "prefetch": "workers.prefetch",
    "to_shared_memory": "workers.to_shared_memory",
    "submit": "workers.submit",
    "TaskGroup": "_runtime.task_group",
    "trace": "_runtime.tracing",
    "BufferPool": "workers.buffer_pool",
    "get_include": "frameworks.native",
    "_c_api": "frameworks.native",  # compiled extension modules call this
    "quantize": "models.quant.quantize",
    "align": "models.align",
    "split": "arrays.creation",
    # Stored pickles name these, so they keep their names and arguments in every release.
    "Difference": "kernels.stats",
    "_restore_array": "arrays.base",
    "_restore_channel": "channel.api",
    "_restore_http_backend": "channel.http.backend",
    "_restore_packed_array": "formats.packed",
    "_restore_store_backend": "channel.store.backend",
}

if TYPE_CHECKING:
    from float_array import ops as ops
    from float_array import training as training
    from float_array._runtime.task_group import TaskGroup
    from float_array._runtime.tracing import trace
    from float_array.arrays.creation import (
        blockwise,
        chunked,
        concatenate,
        from_chunks,
        split,
        stack,
    )
    from float_array.arrays.deferred import promise
    from float_array.channel.api import Channel
    from float_array.channel.backend import Version
    from float_array.checkpoints.load import load
    from float_array.checkpoints.save import save, save_async
    from float_array.frameworks.jax import to_jax
    from float_array.frameworks.native import get_include
    from float_array.frameworks.torch.api import to_torch
    from float_array.models.align import align
    from float_array.models.cast import cast
    from float_array.models.compare import Comparison, compare
    from float_array.models.digest import digest
    from float_array.models.lora.apply import apply_lora
    from float_array.models.merge.average import average
    from float_array.models.merge.methods import merge
    from float_array.models.quant.dequantize import dequantize
    from float_array.models.quant.quantize import quantize
    from float_array.weights.weight_map import WeightMap
    from float_array.workers.arguments import per_worker
    from float_array.workers.buffer_pool import BufferPool
    from float_array.workers.dask.executor import DaskExecutor
    from float_array.workers.dask.to_dask import to_dask
    from float_array.workers.prefetch import prefetch
    from float_array.workers.submit import submit
    from float_array.workers.to_shared_memory import to_shared_memory
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "training"):
            return _imported(f"float_array.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'float_array' has no attribute {name!r}")
        found = getattr(_imported(f"float_array.{_HOMES[name]}"), name)
        globals()[name] = found if isinstance(found, type) else _stable_path(found)
        return found

    def __dir__() -> list[str]:
        return [*__all__, "ops", "training"]


__all__ = [
    "BaseFloatArray",
    "BufferPool",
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
    "TaskGroup",
    "Version",
    "WeightMap",
    "align",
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
    "get_include",
    "load",
    "merge",
    "per_worker",
    "prefetch",
    "promise",
    "quantize",
    "save",
    "save_async",
    "split",
    "stack",
    "submit",
    "to_dask",
    "to_jax",
    "to_shared_memory",
    "to_torch",
    "trace",
]
