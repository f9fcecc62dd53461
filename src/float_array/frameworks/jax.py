"""`to_jax`, which converts arrays to JAX arrays, optionally sharded across devices."""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any, overload

from float_array._runtime.imports import require_extra
from float_array._runtime.messages import call_with_tensor_note, prefix_errors
from float_array.arrays.base import source_of, wrap
from float_array.base.dtypes import NDArray
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.frameworks.trees import Leaf, convert_tree
from float_array.sources.base import Source
from float_array.sources.foreign.from_tensor import enable_64_bit
from float_array.sources.scan import prefetch_whole, read_all
from float_array.workers.submit import Shaped

if TYPE_CHECKING:  # if JAX is not installed, a type checker treats Array as Any
    from jax import Array


@overload
def to_jax(array_or_map_or_tree: Shaped, *, sharding: Any = None) -> "Array": ...
@overload
def to_jax(
    array_or_map_or_tree: Mapping[str, Shaped], *, sharding: Any = None
) -> "dict[str, Array]": ...
@overload
def to_jax(array_or_map_or_tree: object, *, sharding: Any = None) -> Any: ...
def to_jax(array_or_map_or_tree: Any, *, sharding: Any = None) -> Any:
    """Convert an array, a weight map or a tree of arrays to JAX arrays.

    Blocks until the values are ready. On the CPU, it is zero-copy for memory that is frozen,
    C-contiguous and aligned to 64 bytes, and it copies everything else. Dtypes are preserved,
    including 64-bit ones. Plain values, such as numbers and strings, pass through. So do JAX
    arrays, which are only moved if they are given a sharding.

    Args:
        array_or_map_or_tree: An array, a `WeightMap`, or nested dicts, lists and tuples of arrays.
        sharding: A `jax.sharding.Sharding` for all the arrays, or a function `fn(name, spec)` that
            returns one for each array. None means JAX's default device. Only the shards that this
            process's devices hold are read.

    Returns:
        A JAX array for an array, a flat dict for a weight map, or a tree with the same structure.

    Raises:
        DTypeError: JAX does not have an array's dtype, or `sharding` is not a `Sharding`.
        ShapeError: An array's shape does not fit its sharding.
    """
    jax = require_extra("jax", "jax", "to_jax()")
    converted: dict[Hashable, Any] = {}  # keeps tied arrays tied, if their shardings agree
    choose_sharding = cache(sharding) if callable(sharding) else None

    def sharding_of(name: str, x: Any) -> Any:
        target = sharding
        if choose_sharding is not None:
            # A Spec cannot describe a random key, so the user's function is not called for one.
            is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
            target = None if is_key else choose_sharding(name, Spec(x.shape, x.dtype))
        if target is not None and not isinstance(target, jax.sharding.Sharding):
            raise DTypeError(f"sharding= must be or give a jax.sharding.Sharding, not {target!r}.")
        return target

    def start_prefetch(leaves: list[Leaf]) -> list[Source]:
        wanted: list[Source] = []
        for name, source in leaves:
            if source.hints.is_remote:
                target = sharding_of(name, source)
                with prefix_errors(name):
                    wanted += _local_shards(source, target).values()
        stack.enter_context(prefetch_whole(wanted))
        return [leaf.source for leaf in leaves]

    def is_jax_array(x: Any) -> bool:
        return isinstance(x, jax.Array)

    def to_device(name: str, x: Any) -> Any:
        target = sharding_of(name, x)
        if is_jax_array(x):
            return x if target is None else jax.device_put(x, target)
        if (id(x), target) not in converted:
            with enable_64_bit(jax), prefix_errors(name):
                converted[id(x), target] = _device_put(jax, name, x, target)
        return converted[id(x), target]

    with ExitStack() as stack:
        return convert_tree(array_or_map_or_tree, start_prefetch, is_jax_array, to_device)


def _region_key(region: tuple[slice, ...], source: Source) -> Hashable:
    """Return a hashable key for a region, since slices cannot be hashed."""
    return tuple(map(slice.indices, region, source.shape))


def _local_shards(source: Source, sharding: Any) -> dict[Hashable, Source]:
    """Return the shards that this process's devices hold, by region. Replicas share one entry."""
    if sharding is None:
        return {(): source}
    try:  # the error for too few axes depends on the version of JAX
        sharding.shard_shape(source.shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise ShapeError(f"Shape {source.shape} does not fit {sharding}: {error}") from None
    regions = sharding.addressable_devices_indices_map(source.shape).values()
    return {_region_key(x, source): source_of(wrap(source)[(*x, ...)]) for x in regions}


def _values(name: str, source: Source) -> NDArray:
    # JAX assumes that the memory never changes, and may read it after `to_jax` returns.
    values = source.peek() if source.frozen else None
    return call_with_tensor_note(name, read_all, source) if values is None else values


def _device_put(jax: Any, name: str, source: Source, sharding: Any) -> Any:
    shards = {key: _values(name, shard) for key, shard in _local_shards(source, sharding).items()}
    try:
        if sharding is None:
            return jax.device_put(shards[()])
        return jax.make_array_from_callback(
            source.shape, sharding, lambda region: shards[_region_key(region, source)]
        )
    except TypeError as error:
        raise DTypeError(
            f"JAX has no dtype like {source.dtype}. Convert it with astype() first."
        ) from error
