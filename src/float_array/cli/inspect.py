"""`float-array inspect`."""

from argparse import Namespace
from collections import Counter
from typing import Any

from float_array._runtime.text import quoted, size_text, table
from float_array.arrays.origin import described
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.formats.zips import verified
from float_array.checkpoints.load import load
from float_array.cli.output import on_terminal, print_json, summary
from float_array.cli.statistics import FIELDS, statistics


def run(options: Namespace) -> int:
    weights = load(options.path, mmap=False)
    stats = statistics(verified(weights), on_terminal()) if options.stats else {}
    if options.json:
        print_json(_report(weights, stats))
    else:
        print(_text(weights, stats))
    return 0


def _report(weights: WeightMap, stats: dict[str, dict[str, Any]]) -> dict[str, Any]:
    tensors = {
        name: {"shape": x.shape, "dtype": x.dtype.name, "bytes": x.nbytes, **stats.get(name, {})}
        for name, x in weights.items()
    }
    values = sum(array.size for array in weights.values())
    totals = {"tensors": len(weights), "values": values, "bytes": weights.nbytes}
    report = {"tensors": tensors, "totals": totals | _oddities(stats), "metadata": weights.metadata}
    if omitted := weights._origin.skipped + weights._origin.long_metadata:
        return report | {"skipped": [{"name": name, "kind": kind} for name, kind in omitted]}
    return report


def _oddities(stats: dict[str, dict[str, Any]]) -> dict[str, int]:
    kinds = ("nan", "inf") if stats else ()
    return {kind: sum(found[kind] or 0 for found in stats.values()) for kind in kinds}


def _text(weights: WeightMap, stats: dict[str, dict[str, Any]]) -> str:
    rows = [("name", "shape", "dtype", "size", *(FIELDS if stats else ()))]
    by_dtype: Counter[str] = Counter()
    for name, array in weights.items():
        figures = map(_figure, stats.get(name, {}).values())
        rows.append((name, str(array.shape), array.dtype.name, size_text(array.nbytes), *figures))
        by_dtype[array.dtype.name] += array.nbytes
    lines = [table(rows, right=range(3, len(rows[0]))), ""] if weights else []
    lines.append(summary(weights))
    if len(by_dtype) > 1:
        lines.append(", ".join(f"{size_text(n)} of {kind}" for kind, n in by_dtype.most_common()))
    if odd := _oddities(stats):
        lines.append(f"{odd['nan']:,} NaN, {odd['inf']:,} infinite")
    lines += [f"metadata {quoted(key)}: {quoted(text)}" for key, text in weights.metadata.items()]
    if omitted := weights._origin.skipped + weights._origin.long_metadata:
        lines.append(f"skipped: {described(omitted)}")
    return "\n".join(lines)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
