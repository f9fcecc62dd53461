"""DLPack."""

from typing import Any

from float_array.arrays.dtypes import NDArray


def export(values: NDArray, **options: Any) -> Any:
    return values.__dlpack__(**options)
