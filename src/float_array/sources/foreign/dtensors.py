"""Access to this rank's shard of a torch DTensor. This module never imports torch itself."""

import sys
from collections.abc import Hashable
from typing import Any, NoReturn

from float_array.base.dtypes import DType, Shape
from float_array.base.regions import Region, full_region, region_shape
from float_array.errors import DTypeError, ShapeError
from float_array.sources.base import Source
from float_array.sources.foreign.from_tensor import from_tensor, is_from
from float_array.sources.foreign.torch_tensors import numpy_dtype
from float_array.sources.materialize import snapshot

DTENSOR_MODULE = "torch.distributed.tensor"


def is_dtensor(x: object) -> bool:
    return is_from(x, DTENSOR_MODULE, "DTensor")


def local_shard(tensor: Any) -> tuple[Region, Any]:
    """Return the region of a DTensor that this rank holds, and the local tensor with its values.

    Both are empty on a rank that is not in the DTensor's device mesh.
    """
    if any(placement.is_partial() for placement in tensor.placements):
        raise DTypeError(
            "The DTensor is Partial, so no rank has its values yet. Reduce it with redistribute()."
        )
    with sys.modules["torch"].no_grad():
        local = tensor.to_local()
    if tensor.device_mesh.get_coordinate() is None:
        return (), local.reshape(-1)[:0]
    if hasattr(local, "trigger_wait"):  # the result of a collective that is still under way
        local = local.trigger_wait()
    region = _local_region(tensor)
    if region is None or region_shape(region) != tuple(local.shape):
        raise ShapeError(
            f"This rank's part, of shape {tuple(local.shape)}, is not one rectangular "
            f"region of the DTensor under {tensor.placements}. Give it plain Shard placements, "
            "with redistribute() or distribute_tensor()."
        )
    return region, local


def _local_region(tensor: Any) -> Region | None:
    """Return the region of a DTensor that this rank holds, or None if that is not one region.

    Each axis of the device mesh splits what the earlier axes left, as `torch.chunk` does. The
    exception is a strided shard, which FSDP2 uses with tensor parallelism: its split is applied
    after those of the later axes. torch's own offsets for strided shards are wrong if the rows do
    not divide evenly.
    """
    mesh, region = tensor.device_mesh, list(full_region(tuple(tensor.shape)))
    shards = [(i, p) for i, p in enumerate(tensor.placements) if hasattr(p, "dim")]
    splits = [1] * len(region)
    while shards:
        ready = (x for x in shards if getattr(x[1], "split_factor", 1) in (1, splits[x[1].dim]))
        if (shard := next(ready, None)) is None:
            return None
        shards.remove(shard)
        axis, dim = shard[0], shard[1].dim
        start, stop = region[dim].start, region[dim].stop
        size = -((start - stop) // mesh.size(axis))
        first = min(stop, start + size * mesh.get_coordinate()[axis])
        region[dim] = slice(first, min(stop, first + size))
        splits[dim] *= mesh.size(axis)
    return tuple(region)


class Sharded(Source):
    """A DTensor, of which this process holds at most one shard. It can be saved but not read.

    Attributes:
        region: The region of the whole tensor that this rank holds.
        part: The values of that region, or None if it is empty.
    """

    def __init__(
        self, shape: Shape, dtype: DType, region: Region = (), part: Source | None = None
    ) -> None:
        super().__init__(shape, dtype, [part] if part else [])
        self.region, self.part = region, part

    @classmethod
    def of(cls, tensor: Any) -> "Sharded":
        """Wrap a DTensor, borrowing this rank's shard without a copy."""
        region, local = local_shard(tensor)
        part = from_tensor(local) if local.numel() else None
        return cls(tuple(tensor.shape), numpy_dtype(tensor.dtype), region, part)

    def read(self, region: Region) -> NoReturn:
        raise DTypeError("Other ranks hold parts of this DTensor. Pass x.full_tensor().")

    def copy(self, on_host: bool) -> Source:
        part = self.part and snapshot(self.part, on_host)
        return Sharded(self.shape, self.dtype, self.region, part)

    def identity(self) -> Hashable:
        return (self.shape, str(self.region), self.part.identity()) if self.part else id(self)
