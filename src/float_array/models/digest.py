"""A fingerprint of a checkpoint's content.

People store these, so the definition in docs/formats.md can never change.
"""

import struct
import warnings
from typing import Any

from float_array._runtime.messages import call_with_tensor_note, format_list, quoted
from float_array._runtime.parallel import parallel_for
from float_array.errors import DTypeError
from float_array.formats.packed import stored_source
from float_array.sources.base import read_region
from float_array.sources.scan import MAX_THREADS, pieces, read_ahead
from float_array.sources.write import contiguous_bytes
from float_array.system.process import CORES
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

    def record(name: str) -> None:
        array = arrays[name]
        source = stored_source(array)
        values = sha256()
        for box in pieces(source):
            for part in contiguous_bytes(call_with_tensor_note(name, read_region, source, box)):
                values.update(part.data)
        key = name.encode(errors="surrogatepass")
        shape = struct.pack(f"<{array.ndim + 1}Q", array.ndim, *array.shape)
        records[key] = _counted(key) + _counted(array.dtype.name.encode()) + shape + values.digest()

    with read_ahead(map(stored_source, arrays.wait().values())):
        parallel_for(record, arrays, min(CORES, MAX_THREADS))
    return sha256(b"".join(records[key] for key in sorted(records))).hexdigest()


def _counted(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text
