"""`float-array inspect`."""

from argparse import Namespace
from collections import Counter
from contextlib import suppress
from typing import Any

from float_array._runtime.messages import format_size, format_table, printable, quoted
from float_array.checkpoints.damage import verified
from float_array.cli.output import folds, named, on_terminal, print_json, selected, summary
from float_array.cli.statistics import FIELDS, statistics
from float_array.cli.versions import listed_versions
from float_array.models.pipelines import joined_parts, load_parts, named_in_whole
from float_array.weights.description import described
from float_array.weights.name_patterns import folded
from float_array.weights.weight_map import WeightMap

Statistics = dict[str, dict[str, Any]]


def run(options: Namespace) -> int:
    if listed_versions(options):
        return 0
    loaded = load_parts(options.path) if options.stats else _headers(options.path)
    whole = [named_in_whole(at, verified(x) if options.stats else x) for at, x in loaded.items()]
    parts = dict(zip(loaded, selected(whole, options.select), strict=True))
    weights = joined_parts(parts)
    stats = statistics(weights, on_terminal()) if options.stats else {}
    parts = {at or ".": part for at, part in parts.items() if part and any(parts)}
    if options.json:
        each = {"parts": {at: _totals(part) for at, part in parts.items()}} if parts else {}
        print_json(_report(weights, stats) | each)
    else:
        print(_text(weights, parts, stats, folds(options)))
    return 0


def _totals(weights: WeightMap) -> dict[str, int]:
    values = sum(array.size for array in weights.values())
    return {"tensors": len(weights), "values": values, "bytes": weights.nbytes}


def _headers(path: str) -> dict[str, WeightMap]:
    if path.startswith("hf://"):
        with suppress(ConnectionError, ModuleNotFoundError):  # its cache may have the model
            return load_parts(path, download=False)
    return load_parts(path)


def _report(weights: WeightMap, stats: Statistics) -> dict[str, Any]:
    tensors = {
        name: {"shape": x.shape, "dtype": x.dtype.name, "bytes": x.nbytes, **stats.get(name, {})}
        for name, x in weights.items()
    }
    totals = _totals(weights) | _oddities(stats)
    report = {"tensors": tensors, "totals": totals, "metadata": weights.metadata}
    if omitted := weights.description.skipped + weights.description.long_metadata:
        return report | {"skipped": [{"name": name, "kind": kind} for name, kind in omitted]}
    return report


def _oddities(stats: Statistics) -> dict[str, int]:
    kinds = ("nan", "inf") if stats else ()
    return {kind: sum(found[kind] or 0 for found in stats.values()) for kind in kinds}


def _text(weights: WeightMap, parts: dict[str, WeightMap], stats: Statistics, fold: bool) -> str:
    lines = [_table(weights, stats, fold), ""] if weights else []
    lines += [f"{printable(at)}: {summary(part)}" for at, part in parts.items()]
    lines.append(summary(weights))
    by_dtype: Counter[str] = Counter()
    for array in weights.values():
        by_dtype[array.dtype.name] += array.nbytes
    if len(by_dtype) > 1:
        lines.append(", ".join(f"{format_size(n)} of {kind}" for kind, n in by_dtype.most_common()))
    if odd := _oddities(stats):
        lines.append(f"{odd['nan']:,} NaN, {odd['inf']:,} infinite")
    for kind, word in ("nan", "NaN"), ("inf", "infinity"):
        if names := [name for name, found in stats.items() if found[kind]]:
            lines.append(f"{word} in {named(names, fold)}")
    lines += [f"metadata {quoted(key)}: {quoted(text)}" for key, text in weights.metadata.items()]
    if omitted := weights.description.skipped + weights.description.long_metadata:
        lines.append(f"skipped: {described(omitted)}")
    return "\n".join(lines)


def _table(weights: WeightMap, stats: Statistics, fold: bool) -> str:
    # A tensor that holds NaN or infinity does not share a row with those that are sound.
    odd = {name for name, found in stats.items() if found["nan"] or found["inf"]}
    kinds = {name: (x.shape, x.dtype.name, name in odd) for name, x in weights.items()}
    rows = [("name", "shape", "dtype", "size", *(FIELDS if stats else ()))]
    for label, names in (folded(kinds) if fold else {name: [name] for name in kinds}).items():
        array = weights[names[0]]
        size = (
            format_size(array.nbytes)
            if len(names) == 1
            else f"{len(names):,} x {format_size(array.nbytes)}"
        )
        figures = _together([stats[name] for name in names], array.size) if stats else ()
        rows.append((label, str(array.shape), array.dtype.name, size, *map(_figure, figures)))
    return format_table(rows, right=range(3, len(rows[0])))


def _together(each: list[dict[str, Any]], size: int) -> list[Any]:
    """The FIELDS of several tensors of one size, as if they were one."""
    if len(each) == 1 or each[0]["nan"] is None:
        return list(each[0].values())
    odd = [sum(found[kind] for found in each) for kind in ("nan", "inf")]
    if not (some := [found for found in each if found["mean"] is not None]):
        return [None, None, None, *odd]
    finite = size * len(each) - sum(odd)
    mean = sum(x["mean"] * ((size - x["nan"] - x["inf"]) / finite) for x in some)
    return [min(x["min"] for x in some), max(x["max"] for x in some), mean, *odd]


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
