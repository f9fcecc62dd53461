"""`compare`, which reports where the values of two models differ."""

import reprlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from float_array._runtime.imports import stable_path
from float_array._runtime.messages import format_list, format_table, printable, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region
from float_array.checkpoints.progress import progress_bar
from float_array.formats.packed import is_packed, stored_source
from float_array.kernels.stats import Difference, DiffStats, compute_diff_stats
from float_array.sources.scan import ScanItem, scan
from float_array.weights.description import SkippedEntries, format_skipped
from float_array.weights.weight_map import WeightMap, as_weights, plain_values

_MAX_ROWS = 20


@stable_path
@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare(a, b)`: the tensors and other values in which two models differ.

    A comparison is truthy if the models are equal, and prints as a table of the differences. It
    contains no tensor data, so its attributes never block or copy.

    Attributes:
        missing: The tensor names that only `a` has.
        unexpected: The tensor names that only `b` has.
        tensors: A `Difference` for each tensor name that both models have.
        values: A `(name, description)` pair for each plain value, such as a step number, that
            differs or that only one model has.
        skipped: A `(name, kind)` pair for each entry of either file that `load` skipped.
    """

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    tensors: dict[str, Difference]
    values: tuple[tuple[str, str], ...] = ()
    skipped: SkippedEntries = ()

    @property
    def different(self) -> dict[str, Difference]:
        """The entries of `tensors` that exceed the tolerance, or that cannot be compared."""
        return {name: d for name, d in self.tensors.items() if d.count or d.mismatch}

    @property
    def ok(self) -> bool:
        """Whether the models are equal: nothing is missing, unexpected, different or skipped."""
        return not any((self.missing, self.unexpected, self.different, self.values, self.skipped))

    def __bool__(self) -> bool:
        return self.ok

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields to pickle, omitting `values` and `skipped` if they are empty."""
        return {k: v for k, v in vars(self).items() if v or k not in ("values", "skipped")}

    def __repr__(self) -> str:
        different = self.different
        lines = [f"Comparison: {len(different):,} of {len(self.tensors):,} tensors differ"]
        if self.missing:
            lines.append(f"missing: {format_list(self.missing)}")
        if self.unexpected:
            lines.append(f"unexpected: {format_list(self.unexpected)}")
        if different:
            lines.append(difference_table(dict(list(different.items())[:_MAX_ROWS])))
        if len(different) > _MAX_ROWS:
            lines.append(f"... {len(different) - _MAX_ROWS:,} more")
        return "\n".join(lines + non_tensor_lines(self, _MAX_ROWS))


def non_tensor_lines(comparison: Comparison, limit: int) -> list[str]:
    """Return the lines of a comparison's report that are not about tensors.

    They list up to `limit` differing values, such as a step number, and any entries that `load`
    skipped.
    """
    lines = [f"value {quoted(name)}: {printable(how)}" for name, how in comparison.values[:limit]]
    if len(comparison.values) > limit:
        lines.append(f"... {len(comparison.values) - limit:,} more values")
    if comparison.skipped:
        lines.append(f"skipped, so not compared: {format_skipped(comparison.skipped)}")
    return lines


def difference_table(differences: dict[str, Difference]) -> str:
    """Format the differences as a text table with one row for each tensor."""
    rows = [("name", "differ", "max abs", "max rel", "drift", "")]
    for name, d in differences.items():
        columns = (f"{d.count:,}", f"{d.absolute:.3g}", f"{d.relative:.3g}", f"{d.drift:.3g}")
        rows.append((name, "", "", "", "", d.mismatch) if d.mismatch else (name, *columns, ""))
    return format_table(rows, right={1, 2, 3, 4})


def compare(a: Any, b: Any, *, rtol: float = 0, atol: float = 0) -> Comparison:
    """Compare two models, and report where their values differ.

    Two elements are equal if `|a - b| <= atol + rtol * |b|`, even if their dtypes differ. NaN
    equals NaN. The plain values of nested trees are compared in the same way, and metadata is not
    compared. The result is never `ok` if `load` skipped an entry of either file.

    The call blocks until all tensors are ready and have been read. It reads them block by block,
    and never copies a whole model into memory.

    Args:
        a: A weight map, or a nested tree of arrays.
        b: The model to compare `a` with. Relative differences are relative to `b`.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Returns:
        A `Comparison`, which is truthy if the models are equal.

    Raises:
        ValueError: A tolerance is negative or not finite.
    """
    return compare_with_progress(a, b, rtol, atol, progress=False)[0]


def compare_with_progress(
    a: Any, b: Any, rtol: float, atol: float, progress: bool
) -> tuple[Comparison, list[str], list[str]]:
    """Compare two models as `compare` does, optionally with a progress bar.

    Returns:
        The comparison, then the names of the compared tensors that contain NaN or infinity in `a`,
        then those in `b`.
    """
    if not (0 <= rtol < inf and 0 <= atol < inf):
        raise ValueError(f"rtol and atol must be finite and at least 0, not {rtol} and {atol}.")
    left, right = as_weights(a).wait(), as_weights(b).wait()
    mismatches = {name: _mismatch(left[name], right[name]) for name in left if name in right}
    stats = {name: DiffStats() for name, mismatch in mismatches.items() if mismatch is None}
    lock = threading.Lock()

    def measure(name: str, _: Region, x: NDArray, y: NDArray) -> None:
        tolerances = (0, 0) if is_packed(left[name]) else (rtol, atol)
        block_stats = compute_diff_stats(np.atleast_1d(x), np.atleast_1d(y), *tolerances)
        with lock:
            stats[name] = stats[name].merged(block_stats)

    with progress_bar(progress, sum(left[name].nbytes for name in stats), "comparing") as advance:
        items = (ScanItem(n, [stored_source(left[n]), stored_source(right[n])], n) for n in stats)
        scan(items, measure, advance)
    tensors = {}
    for name, mismatch in mismatches.items():
        if mismatch is None and is_packed(left[name]) and stats[name].outside:
            mismatch = f"{stats[name].outside:,} of the packed bytes differ"
        incomparable = Difference(left[name].size, inf, inf, inf, mismatch)
        tensors[name] = incomparable if mismatch else stats[name].difference()
    result = Comparison(
        tuple(name for name in left if name not in right),
        tuple(name for name in right if name not in left),
        tensors,
        tuple(_different_values(left, right, rtol, atol)),
        tuple(dict.fromkeys(left.description.skipped + right.description.skipped)),
    )
    nonfinite_a = [name for name, x in stats.items() if x.nonfinite_a]
    nonfinite_b = [name for name, x in stats.items() if x.nonfinite_b]
    return result, nonfinite_a, nonfinite_b


def _different_values(
    left: WeightMap, right: WeightMap, rtol: float, atol: float
) -> Iterator[tuple[str, str]]:
    """Yield the name and a description of each non-tensor value that differs between two models."""

    def same(x: Any, y: Any) -> bool:
        if not (isinstance(x, int | float) and isinstance(y, int | float)):
            return bool(x == y)
        if x == y or (x != x and y != y):
            return True
        try:  # an int may be too large for a float
            return bool(rtol or atol) and abs(x - y) <= atol + rtol * abs(y) < inf
        except OverflowError:
            return False

    a, b = plain_values(left), plain_values(right)
    for name in a | b:
        x, y = a.get(name), b.get(name)
        if name not in a or name not in b:
            sides = (reprlib.repr(side[name]) if name in side else "nothing" for side in (a, b))
            yield name, " against ".join(sides)
        elif isinstance(x, list | tuple) and isinstance(y, list | tuple) and len(x) == len(y):
            if indices := [i for i in range(len(x)) if not same(x[i], y[i])]:
                i = indices[0]
                first = f"{reprlib.repr(x[i])} against {reprlib.repr(y[i])} at {i}"
                yield name, f"{first}; {len(indices):,} of {len(x):,} items differ"
        elif not same(x, y):
            yield name, f"{reprlib.repr(x)} against {reprlib.repr(y)}"


def _mismatch(a: BaseFloatArray, b: BaseFloatArray) -> str | None:
    """Return the reason why two tensors cannot be compared, or None if they can."""
    if a.shape != b.shape:
        return f"shape {a.shape} against {b.shape}"
    x, y = (f"packed {t.dtype}" if is_packed(t) else None for t in (a, b))
    return None if x == y else f"{x or a.dtype} against {y or b.dtype}"
