"""`to_jax`."""

from collections.abc import Hashable
from contextlib import ExitStack
from functools import cache
from typing import Any

from float_array._runtime.imports import require_extra
from float_array._runtime.messages import call_with_tensor_note, prefix_errors
from float_array.arrays.base import source_of, wrap
from float_array.base.dtypes import NDArray
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.frameworks.trees import Leaf, convert_tree
from float_array.sources.base import Source
from float_array.sources.foreign.from_tensor import keeping_widths
from float_array.sources.scan import prefetch_whole, read_all


def to_jax(array_or_map_or_tree: Any, *, sharding: Any = None) -> Any:
    """JAX arrays: one, a flat dict for a map, or a tree like the one given.

    Waits. On the CPU it shares memory that is frozen, in C order and aligned to 64 bytes, and
    copies the rest. Dtypes are kept, the 64-bit ones too. Plain values and JAX's own arrays pass
    through. Raises DTypeError for a dtype that JAX lacks.

    `sharding` is a Sharding for all arrays, or `fn(name, spec)` that gives one for each; None is
    JAX's default device. Only the parts that this process's devices hold are read.
    """
    jax = require_extra("jax", "jax", "to_jax()")
    made: dict[Hashable, Any] = {}  # so that tied arrays stay one, where their shardings agree

    chosen = cache(sharding) if callable(sharding) else None

    def sharding_of(name: str, x: Any) -> Any:
        where = sharding
        if chosen is not None:
            is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)  # which no Spec describes
            where = None if is_key else chosen(name, Spec(x.shape, x.dtype))
        if where is not None and not isinstance(where, jax.sharding.Sharding):
            raise DTypeError(f"sharding= must be or give a jax.sharding.Sharding, not {where!r}.")
        return where

    def planned(leaves: list[Leaf]) -> list[Source]:
        wanted: list[Source] = []
        for name, source in leaves:
            if source.hints.is_remote:
                where = sharding_of(name, source)
                with prefix_errors(name):
                    wanted += _parts(source, where).values()
        stack.enter_context(prefetch_whole(wanted))
        return [leaf.source for leaf in leaves]

    def placed(name: str, x: Any) -> Any:
        where = sharding_of(name, x)
        if isinstance(x, jax.Array):
            return x if where is None else jax.device_put(x, where)
        if (id(x), where) not in made:
            with keeping_widths(jax), prefix_errors(name):
                made[id(x), where] = _put(jax, name, x, where)
        return made[id(x), where]

    with ExitStack() as stack:
        return convert_tree(
            array_or_map_or_tree, planned, lambda leaf: isinstance(leaf, jax.Array), placed
        )


def _ends(box: tuple[slice, ...], source: Source) -> Hashable:
    return tuple(map(slice.indices, box, source.shape))


def _parts(source: Source, sharding: Any) -> dict[Hashable, Source]:
    """What this process's devices hold, by its `_ends`. Replicas have the same."""
    if sharding is None:
        return {(): source}
    try:  # what too few axes raise depends on the version of JAX
        sharding.shard_shape(source.shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise ShapeError(f"Shape {source.shape} does not fit {sharding}: {error}") from None
    boxes = sharding.addressable_devices_indices_map(source.shape).values()
    return {_ends(box, source): source_of(wrap(source)[(*box, ...)]) for box in boxes}


def _values(name: str, source: Source) -> NDArray:
    # JAX takes it that the memory never changes, and may read it after this returns.
    values = source.peek() if source.frozen else None
    return call_with_tensor_note(name, read_all, source) if values is None else values


def _put(jax: Any, name: str, source: Source, sharding: Any) -> Any:
    parts = {ends: _values(name, part) for ends, part in _parts(source, sharding).items()}
    try:
        if sharding is None:
            return jax.device_put(parts[()])
        return jax.make_array_from_callback(
            source.shape, sharding, lambda box: parts[_ends(box, source)]
        )
    except TypeError as error:
        raise DTypeError(
            f"JAX has no dtype like {source.dtype}. Convert it with astype() first."
        ) from error
