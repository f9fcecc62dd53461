"""`to_torch`, which converts arrays to torch tensors or loads them into existing tensors."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from float_array._runtime.imports import require_extra
from float_array.frameworks.trees import convert_tree
from float_array.workers.submit import Shaped

if TYPE_CHECKING:  # if torch is not installed, a type checker treats Tensor as Any
    from torch import Tensor

Out = TypeVar("Out")


@overload
def to_torch(
    array_or_map_or_tree: Shaped, *, device: Any = None, copy: bool = True, out: None = None
) -> "Tensor": ...
@overload
def to_torch(
    array_or_map_or_tree: Mapping[str, Shaped],
    *,
    device: Any = None,
    copy: bool = True,
    out: None = None,
) -> "dict[str, Tensor]": ...
@overload
def to_torch(
    array_or_map_or_tree: object, *, device: Any = None, copy: bool = True, out: None = None
) -> Any: ...
@overload
def to_torch(
    array_or_map_or_tree: object, *, device: None = None, copy: bool = True, out: Out
) -> Out: ...
def to_torch(
    array_or_map_or_tree: Any, *, device: Any = None, copy: bool = True, out: Any = None
) -> Any:
    """Convert an array, a weight map or a tree of arrays to torch tensors.

    Blocks until the values are ready. By default, a write to a resulting tensor changes neither the
    array nor its file: memory-mapped files are mapped again copy-on-write, and everything else is
    copied. Tied arrays become one tensor. Plain values, such as numbers and strings, pass through.

    Args:
        array_or_map_or_tree: An array, a `WeightMap`, or nested dicts, lists and tuples of arrays.
        device: The device of the new tensors. By default, an array on a GPU stays on that GPU, and
            all other arrays go to the CPU.
        copy: If False, the tensors are zero-copy views of the arrays' own memory.
        out: An existing tensor, or a map or tree of tensors such as a `state_dict()`, to copy the
            values into. Its plain values are also set. Names, shapes and dtypes are checked before
            anything is written. For a DTensor, only this rank's shard is read, and the call does
            not wait for other ranks.

    Returns:
        `out` if it is given. Otherwise a tensor for an array, a flat dict for a weight map, or a
        tree with the same structure.

    Raises:
        ShapeError: `copy` is False but an array's memory cannot be shared, or names or shapes do
            not match `out`. One error lists every mismatch.
        DTypeError: torch does not have an array's dtype, or dtypes do not match `out`.
        ValueError: `out` is combined with `device` or with `copy=False`.
        RuntimeError: `device` is a GPU but torch finds none, or a CUDA graph is being captured.
    """
    require_extra("torch", "torch", "to_torch()")
    # These modules import torch, which is slow and optional.
    from float_array.frameworks.torch import fill_out, tensors

    if out is not None:
        if device is not None or not copy:
            raise ValueError("out= already decides the device, and copies. Omit device= and copy=.")
        fill_out.fill_out(array_or_map_or_tree, out)
        return out
    convert = tensors.copy_tensors if copy else tensors.share_tensors
    device = None if device is None else tensors.as_device(device)
    return convert_tree(array_or_map_or_tree, partial(convert, device=device))
