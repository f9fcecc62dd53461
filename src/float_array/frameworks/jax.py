"""`to_jax`."""

from functools import partial
from typing import Any

from float_array._runtime.extras import require
from float_array._runtime.naming import naming, noting
from float_array.errors import DTypeError
from float_array.frameworks.trees import Leaf, convert_tree
from float_array.sources.foreign.jax_arrays import keeping_widths
from float_array.sources.streaming import read_all


def to_jax(array_or_map_or_tree: Any) -> Any:
    """JAX arrays on JAX's default device: one, a flat dict for a map, or a tree like the given.

    Waits. On the CPU it shares memory that is frozen, in C order and aligned to 64 bytes, and
    copies the rest. Dtypes are kept, the 64-bit ones too. Plain values and JAX's own arrays pass
    through. Raises DTypeError for a dtype that JAX lacks.
    """
    jax = require("jax", "jax", "to_jax()")
    return convert_tree(
        array_or_map_or_tree, partial(_put, jax), keep=lambda leaf: isinstance(leaf, jax.Array)
    )


def _put(jax: Any, leaves: list[Leaf]) -> list[Any]:
    results = []
    with keeping_widths(jax):
        for name, source in leaves:
            # JAX takes it that the memory never changes, and may read it after this returns.
            values = source.resident() if source.frozen else None
            with naming(name):
                if values is None:
                    values = noting(name, read_all, source)
                try:
                    results.append(jax.device_put(values))
                except TypeError as error:
                    raise DTypeError(
                        f"JAX has no dtype like {values.dtype}. Convert it with astype() first."
                    ) from error
    return results
