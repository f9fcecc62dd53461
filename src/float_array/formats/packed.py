"""Tensors whose values are narrower than a byte, and packed."""

from typing import Any, NoReturn

from float_array._runtime.imports import stable_path
from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, Handle, wrap
from float_array.base.dtypes import DType, Shape
from float_array.errors import DTypeError
from float_array.sources.base import Form, Source, WholeSource


class Packed(WholeSource):
    """Has a shape and a dtype, and is saved again bit for bit, but has no values to give."""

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
            "cannot show. It can be saved as it is; to read the rest, leave it out with select()."
        )


class PackedArray(Handle, form="packed"):
    _fa_source: Packed

    def __init__(self, packed: BaseFloatArray, shape: Shape, dtype: DType, name: str) -> None:
        self._fa_source = Packed(packed._fa_source, shape, dtype, name)

    @property
    def packed(self) -> BaseFloatArray:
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
    """The values of an array, or the bytes of a packed one."""
    source = array._fa_source
    return (source.packed if isinstance(source, Packed) else source).resolve_nowait()
