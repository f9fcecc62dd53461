"""Arrays that you can hand around before they are ready, without copying them."""

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import asarray
from float_array.arrays.deferred import DeferredFloatArray
from float_array.arrays.external import ExternalFloatArray
from float_array.arrays.owned import FloatBuffer, FloatScalar
from float_array.arrays.promise import promise
from float_array.arrays.protocol import FloatArray
from float_array.arrays.shared import SharedFloatArray
from float_array.arrays.spec import Spec
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.load import load
from float_array.checkpoints.save import save, save_async
from float_array.chunks.array import ChunkedFloatArray, StorageLevel
from float_array.chunks.blockwise import blockwise
from float_array.chunks.builders import chunked, from_chunks
from float_array.chunks.joining import concatenate, stack
from float_array.chunks.layout import ChunkLayout
from float_array.errors import DonatedError, DTypeError, FloatArrayError, FormatError, ShapeError
from float_array.workers.prefetch import prefetch
from float_array.workers.sharing import to_shared_memory
from float_array.workers.submit import submit

__all__ = [
    "BaseFloatArray",
    "ChunkLayout",
    "ChunkedFloatArray",
    "DTypeError",
    "DeferredFloatArray",
    "DonatedError",
    "ExternalFloatArray",
    "FloatArray",
    "FloatArrayError",
    "FloatBuffer",
    "FloatScalar",
    "FormatError",
    "ShapeError",
    "SharedFloatArray",
    "Spec",
    "StorageLevel",
    "WeightMap",
    "asarray",
    "blockwise",
    "chunked",
    "concatenate",
    "from_chunks",
    "load",
    "prefetch",
    "promise",
    "save",
    "save_async",
    "stack",
    "submit",
    "to_shared_memory",
]
