"""A fingerprint of a checkpoint's content.

People store these, so the definition in docs/formats.md can never change.
"""

import struct
import warnings
from collections.abc import Iterator
from typing import Any

from float_array._runtime.messages import format_list, quoted
from float_array.base.dtypes import NDArray
from float_array.errors import DTypeError
from float_array.formats.packed import stored_source
from float_array.sources.scan import ScanItem, scan_in_order
from float_array.sources.write import contiguous_bytes
from float_array.weights.weight_map import as_weights, plain_values


def digest(weights: Any) -> str:
    """64 hex digits, from SHA-256 of the names, shapes, dtypes and bits of the tensors.

    Their order, the metadata and the file format play no part. Waits, and streams.
    """
    from hashlib import sha256  # loads OpenSSL

    arrays = as_weights(weights)
    for name, array in arrays.items():
        if array.dtype.kind in "fc" and array.dtype.char in "gG":
            raise DTypeError(
                f"{quoted(name)} is {array.dtype}, whose bits differ from machine to machine. "
                "Convert it first."
            )
    unseen = [name for name, _ in arrays.description.skipped]
    if unseen := unseen + ([] if arrays else list(plain_values(arrays))):
        warnings.warn(
            f"A digest is of tensors alone, so not of {format_list(unseen)}.", stacklevel=2
        )
    records: dict[bytes, bytes] = {}

    def record(name: str, blocks: Iterator[list[NDArray]]) -> None:
        array, values = arrays[name], sha256()
        for buffer in contiguous_bytes(blocks):
            values.update(buffer)
        key = name.encode(errors="surrogatepass")
        shape = struct.pack(f"<{array.ndim + 1}Q", array.ndim, *array.shape)
        records[key] = _counted(key) + _counted(array.dtype.name.encode()) + shape + values.digest()

    items = (ScanItem(name, [stored_source(x)], name) for name, x in arrays.wait().items())
    scan_in_order(items, record, parallel=True)
    return sha256(b"".join(records[key] for key in sorted(records))).hexdigest()


def _counted(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text
