"""`to_torch`."""

from functools import partial
from typing import Any

from float_array._runtime.imports import require_extra
from float_array.frameworks.trees import convert_tree


def to_torch(
    array_or_map_or_tree: Any, *, device: Any = None, copy: bool = True, out: Any = None
) -> Any:
    """torch tensors: one for an array, a flat dict for a map, or a tree like the one given.

    Waits. A write to a tensor reaches neither our array nor its file. Mapped files are mapped
    again, copy-on-write, and all else is copied. Tied arrays give one tensor, and plain values
    pass through. Without a `device`, what is on a GPU stays there and the rest is on the CPU.

    `copy=False` gives tensors on the arrays' own memory, or raises ShapeError.

    `out` is a tensor, or a map or tree of them, to fill and return. Its plain values are set too.
    Names, shapes and dtypes are checked before the first write: one ShapeError or DTypeError lists
    every mismatch. For a DTensor it reads only this rank's part, and waits for no other rank.
    """
    require_extra("torch", "torch", "to_torch()")
    # These modules import torch, which is slow and optional.
    from float_array.frameworks.torch import fill_out, tensors

    if out is not None:
        if device is not None or not copy:
            raise ValueError("out= copies to where its tensors are. Leave out device= and copy=.")
        fill_out.fill_out(array_or_map_or_tree, out)
        return out
    convert = tensors.copies if copy else tensors.aliases
    device = None if device is None else tensors.as_device(device)
    return convert_tree(array_or_map_or_tree, partial(convert, device=device))
