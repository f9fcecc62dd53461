"""`digest`, which computes a fingerprint of a model's tensors.

Users store digests, so the definition in docs/formats.md must never change.
"""

import struct
from collections.abc import Iterator
from typing import Any

from float_array._runtime.messages import format_list, quoted, warn
from float_array.base.dtypes import NDArray
from float_array.errors import DTypeError
from float_array.formats.packed import stored_source
from float_array.sources.scan import ScanItem, scan_in_order
from float_array.sources.write import contiguous_bytes
from float_array.weights.weight_map import as_weights, plain_values


def digest(weights: Any) -> str:
    """Return a SHA-256 fingerprint of the names, shapes, dtypes and bits of a model's tensors.

    The digest does not depend on the order of the tensors, the metadata, the plain values or the
    file format. A warning is issued if `load` skipped an entry, or if there are only plain values.

    The call blocks until all tensors are ready and have been read. It reads them block by block,
    and never copies a whole model into memory.

    Args:
        weights: A weight map, or a nested tree of arrays.

    Returns:
        A string of 64 hexadecimal digits.

    Raises:
        DTypeError: A tensor is a long double, whose bits differ between machines.
    """
    from hashlib import sha256  # imported late, because it loads OpenSSL

    arrays = as_weights(weights)
    for name, array in arrays.items():
        if array.dtype.kind in "fc" and array.dtype.char in "gG":
            raise DTypeError(
                f"{quoted(name)} is {array.dtype}, whose bits differ from machine to machine. "
                "Convert it first."
            )
    ignored = [name for name, _ in arrays.description.skipped]
    if ignored := ignored + ([] if arrays else list(plain_values(arrays))):
        warn(f"A digest covers only tensors, so it ignores {format_list(ignored)}.")
    records: dict[bytes, bytes] = {}

    def record(name: str, blocks: Iterator[list[NDArray]]) -> None:
        array, values = arrays[name], sha256()
        for buffer in contiguous_bytes(blocks):
            values.update(buffer)
        key = name.encode(errors="surrogatepass")
        shape = struct.pack(f"<{array.ndim + 1}Q", array.ndim, *array.shape)
        dtype = array.dtype.name.encode()
        records[key] = _length_prefixed(key) + _length_prefixed(dtype) + shape + values.digest()

    items = (ScanItem(name, [stored_source(x)], name) for name, x in arrays.wait().items())
    scan_in_order(items, record, parallel=True)
    return sha256(b"".join(records[key] for key in sorted(records))).hexdigest()


def _length_prefixed(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text
