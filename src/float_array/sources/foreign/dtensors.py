"""This rank's part of a DTensor. Nothing here runs unless torch has been imported."""

import sys
from collections.abc import Hashable
from typing import Any, NoReturn

from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import DType, Shape
from float_array.kernels.regions import Region, extent
from float_array.sources.foreign.exporters import from_exporter, is_from
from float_array.sources.foreign.torch_tensors import numpy_dtype
from float_array.sources.keeping import snapshot
from float_array.sources.source import Source
from float_array.sources.tiled import box_at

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
    chunks = tensor.__create_chunk_list__()
    box = box_at(chunks[0].offsets, chunks[0].sizes) if len(chunks) == 1 else None
    if box is None or extent(box) != tuple(local.shape) or _is_interleaved(tensor, box):
        raise ShapeError(
            f"This rank's part, of shape {tuple(local.shape)}, is not one box where torch's "
            f"placements {tensor.placements} would put it. Give it plain Shard placements, with "
            "redistribute() or distribute_tensor()."
        )
    return box, local


def _is_interleaved(tensor: Any, box: Region) -> bool:
    """A strided shard is one box under FSDP2. Alone it is several, and torch names a wrong one."""
    torch, library = sys.modules["torch"], sys.modules[DTENSORS]
    for axis in {p.dim for p in tensor.placements if hasattr(p, "split_factor")}:
        along = [
            p if getattr(p, "dim", None) == axis else library.Replicate() for p in tensor.placements
        ]
        shape = [size if i == axis else 1 for i, size in enumerate(tensor.shape)]
        positions = torch.arange(shape[axis]).reshape(shape)
        held = library.distribute_tensor(positions, tensor.device_mesh, along, src_data_rank=None)
        if held.to_local().flatten().tolist() != list(range(box[axis].start, box[axis].stop)):
            return True
    return False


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
