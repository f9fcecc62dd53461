"""This rank's part of a DTensor. Nothing here runs unless torch has been imported."""

import sys
from collections.abc import Hashable
from typing import Any, NoReturn

from float_array.base.dtypes import DType, Shape
from float_array.base.regions import Region, full_region, region_shape
from float_array.errors import DTypeError, ShapeError
from float_array.sources.base import Source
from float_array.sources.foreign.from_tensor import from_exporter, is_from
from float_array.sources.foreign.torch_tensors import numpy_dtype
from float_array.sources.materialize import snapshot

DTENSORS = "torch.distributed.tensor"


def is_dtensor(x: object) -> bool:
    return is_from(x, DTENSORS, "DTensor")


def local_part(tensor: Any) -> tuple[Region, Any]:
    """The box that this rank holds, and a tensor on its memory. Both are empty outside the mesh."""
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
    box = _box_of(tensor)
    if box is None or region_shape(box) != tuple(local.shape):
        raise ShapeError(
            f"This rank's part, of shape {tuple(local.shape)}, is not one box where torch's "
            f"placements {tensor.placements} would put it. Give it plain Shard placements, with "
            "redistribute() or distribute_tensor()."
        )
    return box, local


def _box_of(tensor: Any) -> Region | None:
    """Each mesh axis cuts what the ones before it left, as `torch.chunk` does.

    FSDP2 over tensor parallel cuts after the later axes, and calls that a strided shard. torch's
    own offsets for those are wrong where the rows do not divide evenly.
    """
    mesh, box = tensor.device_mesh, list(full_region(tuple(tensor.shape)))
    shards = [(i, p) for i, p in enumerate(tensor.placements) if hasattr(p, "dim")]
    cut_into = [1] * len(box)
    while shards:
        due = (x for x in shards if getattr(x[1], "split_factor", 1) in (1, cut_into[x[1].dim]))
        if (shard := next(due, None)) is None:
            return None
        shards.remove(shard)
        axis, dim = shard[0], shard[1].dim
        start, stop = box[dim].start, box[dim].stop
        size = -((start - stop) // mesh.size(axis))
        first = min(stop, start + size * mesh.get_coordinate()[axis])
        box[dim] = slice(first, min(stop, first + size))
        cut_into[dim] *= mesh.size(axis)
    return tuple(box)


class Sharded(Source):
    """A tensor of which this process has one box at most. Only the ranks together can save it."""

    def __init__(
        self, shape: Shape, dtype: DType, box: Region = (), part: Source | None = None
    ) -> None:
        super().__init__(shape, dtype, [part] if part else [])
        self.box, self.part = box, part

    @classmethod
    def of(cls, tensor: Any) -> "Sharded":
        """Borrows."""
        box, local = local_part(tensor)
        part = from_exporter(local) if local.numel() else None
        return cls(tuple(tensor.shape), numpy_dtype(tensor.dtype), box, part)

    def read(self, region: Region) -> NoReturn:
        raise DTypeError("Other ranks hold parts of this DTensor. Pass x.full_tensor().")

    def copy(self, on_host: bool) -> Source:
        return Sharded(self.shape, self.dtype, self.box, self.part and snapshot(self.part, on_host))

    def identity(self) -> Hashable:
        return (self.shape, str(self.box), self.part.identity()) if self.part else id(self)
