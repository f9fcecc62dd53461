"""Tensors with values narrower than a byte, such as float4, stored several to a byte."""

from typing import Any, NoReturn

from float_array._runtime.imports import stable_path
from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, SourceArray, wrap
from float_array.base.dtypes import DType, Shape
from float_array.errors import DTypeError
from float_array.sources.base import Form, Source, WholeSource


class Packed(WholeSource):
    """The source of a tensor that stores several values in a byte, such as float4.

    Its bytes can be saved, but its values cannot be read.
    """

    form: Form = "packed"

    def __init__(self, packed: Source, shape: Shape, dtype: DType, name: str) -> None:
        super().__init__(shape, dtype, [packed])
        self.packed, self.name = packed, name

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def read_whole(self) -> NoReturn:
        raise DTypeError(
            f"{quoted(self.name)} holds {self.dtype} values packed into bytes, which NumPy "
            "cannot show. It can be saved as it is; to read the rest, skip it with select()."
        )


class PackedArray(SourceArray, form="packed"):
    """An array of packed sub-byte values, which NumPy cannot represent but `save` can write."""

    _fa_source: Packed

    def __init__(self, packed: BaseFloatArray, shape: Shape, dtype: DType, name: str) -> None:
        self._fa_source = Packed(packed._fa_source, shape, dtype, name)

    @property
    def packed(self) -> BaseFloatArray:
        """The stored bytes, as a uint8 array. Nothing is read or copied."""
        return wrap(self._fa_source.packed)

    @property
    def nbytes(self) -> int:
        return self._fa_source.nbytes

    def materialize(self) -> BaseFloatArray:
        return PackedArray(self.packed.materialize(), self.shape, self.dtype, self._fa_source.name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restore_packed_array, (self.packed, self.shape, self.dtype, self._fa_source.name)


@stable_path
def _restore_packed_array(*arguments: Any) -> PackedArray:
    return PackedArray(*arguments)


def is_packed(array: BaseFloatArray) -> bool:
    return isinstance(array._fa_source, Packed)


def stored_source(array: BaseFloatArray) -> Source:
    """Return the source of the data that a file would store for `array`.

    That is normally the array's values. For a dtype of less than 8 bits, it is the packed bytes.
    """
    source = array._fa_source
    return (source.packed if isinstance(source, Packed) else source).resolve_nowait()
