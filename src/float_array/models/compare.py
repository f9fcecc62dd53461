"""Two checkpoints, set against each other."""

import reprlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from float_array._runtime.imports import stable_path
from float_array._runtime.messages import (
    format_list,
    format_table,
    printable,
    quoted,
)
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region
from float_array.checkpoints.progress import progress_bar
from float_array.formats.packed import is_packed, stored_source
from float_array.kernels.diff_stats import Difference, DiffStats, compute_diff_stats
from float_array.sources.scan import ScanItem, scan
from float_array.weights.description import SkippedEntries, described
from float_array.weights.weight_map import WeightMap, as_weights, plain_values

_MOST_ROWS = 20
_shown = reprlib.repr


@stable_path
@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare(a, b)` found. It is true if `ok`, and prints as a table."""

    missing: tuple[str, ...]  # in a, but not in b
    unexpected: tuple[str, ...]  # in b, but not in a
    tensors: dict[str, Difference]  # of every name that both have
    values: tuple[tuple[str, str], ...] = ()  # the plain values that differ: name, and how
    skipped: SkippedEntries = ()  # what either file holds that was not read: name, and what it is

    @property
    def different(self) -> dict[str, Difference]:
        """The tensors that are outside the tolerance, or cannot be compared."""
        return {name: d for name, d in self.tensors.items() if d.count or d.mismatch}

    @property
    def ok(self) -> bool:
        return not (
            self.missing or self.unexpected or self.different or self.values or self.skipped
        )

    def __bool__(self) -> bool:
        return self.ok

    def __getstate__(self) -> dict[str, Any]:
        """Pickles of a comparison of tensors alone have only the first three fields."""
        return {k: v for k, v in vars(self).items() if v or k not in ("values", "skipped")}

    def __repr__(self) -> str:
        different = self.different
        lines = [f"Comparison: {len(different):,} of {len(self.tensors):,} tensors differ"]
        if self.missing:
            lines.append(f"missing: {format_list(self.missing)}")
        if self.unexpected:
            lines.append(f"unexpected: {format_list(self.unexpected)}")
        if different:
            lines.append(as_table(dict(list(different.items())[:_MOST_ROWS])))
        if len(different) > _MOST_ROWS:
            lines.append(f"... {len(different) - _MOST_ROWS:,} more")
        return "\n".join(lines + beside_tensors(self, _MOST_ROWS))


def beside_tensors(found: Comparison, most: int) -> list[str]:
    """Lines on the first `most` plain values that differ, and on what was not compared."""
    lines = [f"value {quoted(name)}: {printable(how)}" for name, how in found.values[:most]]
    if len(found.values) > most:
        lines.append(f"... {len(found.values) - most:,} more values")
    if found.skipped:
        lines.append(f"skipped, so not compared: {described(found.skipped)}")
    return lines


def as_table(differences: dict[str, Difference]) -> str:
    rows = [("name", "differ", "max abs", "max rel", "drift", "")]
    for name, d in differences.items():
        figures = (f"{d.count:,}", f"{d.absolute:.3g}", f"{d.relative:.3g}", f"{d.drift:.3g}")
        rows.append((name, "", "", "", "", d.mismatch) if d.mismatch else (name, *figures, ""))
    return format_table(rows, right={1, 2, 3, 4})


def compare(a: Any, b: Any, *, rtol: float = 0, atol: float = 0) -> Comparison:
    """Where two weight maps differ by more than `atol + rtol * |b|`. Waits, and streams.

    It compares values, whatever their dtypes. NaN equals NaN in the same place. The plain values
    of trees count too, and it is never `ok` if `load` skipped something in either file.
    """
    return compare_with_progress(a, b, rtol, atol, shown=False)[0]


def compare_with_progress(
    a: Any, b: Any, rtol: float, atol: float, shown: bool
) -> tuple[Comparison, list[str], list[str]]:
    """And of the tensors that were compared, those that hold NaN or infinity in `a`, and in `b`."""
    if not (0 <= rtol < inf and 0 <= atol < inf):
        raise ValueError(f"rtol and atol are finite and at least 0, not {rtol} and {atol}.")
    left, right = as_weights(a).wait(), as_weights(b).wait()
    mismatches = {name: _mismatch(left[name], right[name]) for name in left if name in right}
    tallies = {name: DiffStats() for name, mismatch in mismatches.items() if mismatch is None}
    lock = threading.Lock()

    def measure(name: str, _: Region, x: NDArray, y: NDArray) -> None:
        tolerances = (0, 0) if is_packed(left[name]) else (rtol, atol)
        found = compute_diff_stats(np.atleast_1d(x), np.atleast_1d(y), *tolerances)
        with lock:
            tallies[name] = tallies[name].merged(found)

    with progress_bar(shown, sum(left[name].nbytes for name in tallies), "comparing") as advance:
        items = (ScanItem(n, [stored_source(left[n]), stored_source(right[n])], n) for n in tallies)
        scan(items, measure, advance)
    tensors = {}
    for name, mismatch in mismatches.items():
        if mismatch is None and is_packed(left[name]) and tallies[name].outside:
            mismatch = f"{tallies[name].outside:,} of the packed bytes differ"
        incomparable = Difference(left[name].size, inf, inf, inf, mismatch)
        tensors[name] = incomparable if mismatch else tallies[name].difference()
    found = Comparison(
        tuple(name for name in left if name not in right),
        tuple(name for name in right if name not in left),
        tensors,
        tuple(_different_values(left, right, rtol, atol)),
        tuple(dict.fromkeys(left.description.skipped + right.description.skipped)),
    )
    each = tallies.items()
    return found, [name for name, t in each if t.odd_a], [name for name, t in each if t.odd_b]


def _different_values(
    left: WeightMap, right: WeightMap, rtol: float, atol: float
) -> Iterator[tuple[str, str]]:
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
            yield (
                name,
                " against ".join(_shown(v[name]) if name in v else "nothing" for v in (a, b)),
            )
        elif isinstance(x, list | tuple) and isinstance(y, list | tuple) and len(x) == len(y):
            if at := [i for i in range(len(x)) if not same(x[i], y[i])]:
                first = f"{_shown(x[at[0]])} against {_shown(y[at[0]])} at {at[0]}"
                yield name, f"{first}; {len(at):,} of {len(x):,} items differ"
        elif not same(x, y):
            yield name, f"{_shown(x)} against {_shown(y)}"


def _mismatch(a: BaseFloatArray, b: BaseFloatArray) -> str | None:
    if a.shape != b.shape:
        return f"shape {a.shape} against {b.shape}"
    x, y = (f"packed {t.dtype}" if is_packed(t) else None for t in (a, b))
    return None if x == y else f"{x or a.dtype} against {y or b.dtype}"
