"""Tensors whose values are narrower than a byte, and packed."""

from typing import Any

from float_array._runtime.cell import Cell
from float_array._runtime.text import quoted
from float_array.arrays.base import BaseFloatArray, Handle
from float_array.errors import DTypeError
from float_array.kernels.dtypes import DType, NDArray, Shape


class PackedArray(Handle):
    """Has a shape and a dtype, and is saved again bit for bit, but has no values to give."""

    def __init__(self, packed: BaseFloatArray, shape: Shape, dtype: DType, name: str) -> None:
        self.packed = packed
        self._shape, self._dtype, self._name = shape, dtype, name

    @property
    def frozen(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def materialize(self) -> BaseFloatArray:
        return PackedArray(self.packed.materialize(), self._shape, self._dtype, self._name)

    def _pending(self) -> Cell[Any] | None:
        return self.packed._pending()

    def _read(self) -> NDArray:
        raise DTypeError(
            f"{quoted(self._name)} holds {self._dtype} values packed into bytes, which NumPy "
            "cannot show. It can be saved as it is; to read the rest, leave it out with select()."
        )

    def _state(self) -> str:
        return "packed"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PackedArray, (self.packed, self._shape, self._dtype, self._name)
