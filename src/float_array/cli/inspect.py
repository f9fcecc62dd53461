"""The `float-array inspect` command, which lists a model's tensors or a channel's versions."""

import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from float_array._runtime.messages import format_size, format_table, printable, quoted, warn
from float_array.arrays.base import source_of
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, full_region, split_by_size
from float_array.channel.backend import pinned_versions
from float_array.checkpoints.filenames import USUAL_NAMES
from float_array.checkpoints.load import verified
from float_array.checkpoints.progress import progress_bar
from float_array.checkpoints.runs import Manifest, Run
from float_array.cli import output
from float_array.cli.output import format_names, print_json, summary
from float_array.cli.stored_types import Quantization, Stored, describe_quantization
from float_array.formats.packed import is_packed
from float_array.kernels.stats import Summary, summarize
from float_array.models.pipelines import join_parts, load_parts, name_in_part, with_part_prefix
from float_array.sources.base import BLOCK_SIZE
from float_array.sources.scan import ScanItem, scan
from float_array.storage.registry import locate
from float_array.storage.remote.errors import InvalidKey
from float_array.weights.description import format_skipped
from float_array.weights.name_patterns import group_layers
from float_array.weights.weight_map import WeightMap

FIELDS = ("min", "max", "mean", "nan", "inf")
Statistics = dict[str, dict[str, Any]]  # the FIELDS of each tensor, by name
StoredTypes = dict[str, Stored]  # by name; empty for a model that is not quantized


def run(options: Namespace) -> int:
    if _print_versions(options):
        return 0
    loaded = load_parts(options.path) if options.stats else _load_headers(options.path)
    prefixed = [with_part_prefix(k, verified(x) if options.stats else x) for k, x in loaded.items()]
    parts = dict(zip(loaded, output.selected(prefixed, options.select), strict=True))
    weights = join_parts(parts)
    stats = _compute_statistics(weights, output.on_terminal()) if options.stats else {}
    # The schemes are found before `--select`, which may separate codes from their scales.
    schemes = {
        k: x for k, part in loaded.items() if parts[k] and (x := describe_quantization(part))
    }
    stored = _stored_types(weights, schemes)
    parts = {subfolder or ".": part for subfolder, part in parts.items() if part and any(parts)}
    if options.json:
        report = _json_report(weights, stats, stored) | _json_scheme(schemes.values())
        per_part = {
            subfolder: _totals(part, stored) | _json_scheme([schemes.get(subfolder.rstrip("."))])
            for subfolder, part in parts.items()
        }
        print_json(report | ({"parts": per_part} if parts else {}))
    else:
        print(_text_report(weights, parts, stats, schemes, stored, output.should_fold(options)))
    return 0


def _stored_types(weights: WeightMap, schemes: dict[str, Quantization]) -> StoredTypes:
    """Return how each tensor is stored in its file, or an empty dict if none is quantized.

    `schemes` describes the quantized components of the model, by subfolder.
    """
    codes = {
        name_in_part(k, n): x for k, found in schemes.items() for n, x in found.tensors.items()
    }
    items = weights.items() if schemes else ()
    return {name: codes.get(name) or Stored(x.dtype.name, x.nbytes) for name, x in items}


def _stored_bytes(weights: WeightMap, stored: StoredTypes) -> int:
    return sum(stored[name].nbytes for name in weights) if stored else weights.nbytes


def _totals(weights: WeightMap, stored: StoredTypes) -> dict[str, Any]:
    values = sum(array.size for array in weights.values())
    totals = {"tensors": len(weights), "values": values, "bytes": weights.nbytes}
    return totals | ({"stored_bytes": _stored_bytes(weights, stored)} if stored else {})


def _json_scheme(schemes: Iterable[Quantization | None]) -> dict[str, Any]:
    """Return the report's entry for quantized components, or an empty dict if there are none."""
    if not (found := [*filter(None, schemes)]):
        return {}
    problem = next((x.problem for x in found if x.problem), None)
    name = ", ".join(dict.fromkeys(x.scheme for x in found))
    return {"quantization": {"scheme": name, "supported": problem is None, "problem": problem}}


def _load_headers(path: str) -> dict[str, WeightMap]:
    """Open a model to list its tensors, without downloading them from the Hugging Face Hub.

    Returns a weight map for each subfolder that has weights, where "" is the top folder.
    """
    if path.startswith("hf://"):
        with suppress(ConnectionError, ModuleNotFoundError):  # the hub's local cache may have it
            return load_parts(path, download=False)
    return load_parts(path)


def _json_report(weights: WeightMap, stats: Statistics, stored: StoredTypes) -> dict[str, Any]:
    tensors = {
        name: {"shape": x.shape, "dtype": x.dtype.name, "bytes": x.nbytes, **stats.get(name, {})}
        for name, x in weights.items()
    }
    for name, (kind, nbytes) in stored.items():
        tensors[name] |= {"stored_type": kind, "stored_bytes": nbytes}
    totals = _totals(weights, stored) | _nonfinite_totals(stats)
    report = {"tensors": tensors, "totals": totals, "metadata": weights.metadata}
    if omitted := weights.description.skipped + weights.description.long_metadata:
        return report | {"skipped": [{"name": name, "kind": kind} for name, kind in omitted]}
    return report


def _nonfinite_totals(stats: Statistics) -> dict[str, int]:
    """Return the total counts of NaNs and infinities, or an empty dict without statistics."""
    kinds = ("nan", "inf") if stats else ()
    return {kind: sum(found[kind] or 0 for found in stats.values()) for kind in kinds}


def _text_report(
    weights: WeightMap,
    parts: dict[str, WeightMap],
    stats: Statistics,
    schemes: dict[str, Quantization],
    stored: StoredTypes,
    fold: bool,
) -> str:
    lines = [_table(weights, stats, stored, fold), ""] if weights else []
    for subfolder, part in parts.items():
        lines.append(f"{printable(subfolder)}: {summary(part, _stored_bytes(part, stored))}")
    lines.append(summary(weights, _stored_bytes(weights, stored)))
    by_dtype: Counter[str] = Counter()
    for name, array in weights.items():
        kind, nbytes = stored.get(name) or (array.dtype.name, array.nbytes)
        by_dtype[kind] += nbytes
    if len(by_dtype) > 1:
        lines.append(", ".join(f"{format_size(n)} of {kind}" for kind, n in by_dtype.most_common()))
    for subfolder, found in schemes.items():
        label = f"quantization of {subfolder}" if subfolder else "quantization"
        lines.append(printable(f"{label}: {found.scheme}"))
        lines += [f"cannot be dequantized: {printable(found.problem)}"] if found.problem else []
    if nonfinite := _nonfinite_totals(stats):
        lines.append(f"{nonfinite['nan']:,} NaN, {nonfinite['inf']:,} infinite")
    for kind, word in ("nan", "NaN"), ("inf", "infinity"):
        if names := [name for name, found in stats.items() if found[kind]]:
            lines.append(f"{word} in {format_names(names, fold)}")
    lines += [f"metadata {quoted(key)}: {quoted(text)}" for key, text in weights.metadata.items()]
    if omitted := weights.description.skipped + weights.description.long_metadata:
        lines.append(f"skipped: {format_skipped(omitted)}")
    return "\n".join(lines)


def _table(weights: WeightMap, stats: Statistics, stored: StoredTypes, fold: bool) -> str:
    # A tensor that contains NaN or infinity is not grouped with finite tensors.
    nonfinite = {name for name, found in stats.items() if found["nan"] or found["inf"]}
    kinds = {n: (x.shape, x.dtype.name, stored.get(n), n in nonfinite) for n, x in weights.items()}
    texts = ("name", "shape", "dtype", *(["stored as"] if stored else []))
    rows = [(*texts, "size", *(FIELDS if stats else ()))]
    for label, names in (group_layers(kinds) if fold else {name: [name] for name in kinds}).items():
        array = weights[names[0]]
        kind, nbytes = stored.get(names[0]) or ("", array.nbytes)
        size = (f"{len(names):,} x " if len(names) > 1 else "") + format_size(nbytes)
        numbers = _combine_statistics([stats[name] for name in names], array.size) if stats else ()
        cells = map(_format_number, numbers)
        rows.append(
            (label, str(array.shape), array.dtype.name, *([kind] if stored else []), size, *cells)
        )
    return format_table(rows, right=range(len(texts), len(rows[0])))


def _combine_statistics(stats: list[dict[str, Any]], size: int) -> list[Any]:
    """Combine the statistics of several tensors, each of `size` elements, into one row."""
    if len(stats) == 1 or stats[0]["nan"] is None:
        return list(stats[0].values())
    nonfinite = [sum(x[kind] for x in stats) for kind in ("nan", "inf")]
    if not (with_values := [x for x in stats if x["mean"] is not None]):
        return [None, None, None, *nonfinite]
    finite = size * len(stats) - sum(nonfinite)
    mean = sum(x["mean"] * ((size - x["nan"] - x["inf"]) / finite) for x in with_values)
    low, high = min(x["min"] for x in with_values), max(x["max"] for x in with_values)
    return [low, high, mean, *nonfinite]


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _compute_statistics(weights: WeightMap, progress: bool) -> Statistics:
    """Read every tensor once, and return its minimum, maximum, mean, and NaN and infinity counts.

    The minimum, maximum and mean are of the finite values, and are None if there are none. All
    statistics are None for a tensor that packs several values into a byte, such as float4.
    """
    readable = {name: x for name, x in weights.items() if not is_packed(x)}
    summaries = dict.fromkeys(readable, Summary())
    lock = threading.Lock()

    def measure(name: str, _: Region, values: NDArray) -> None:
        values = np.atleast_1d(values)
        for block in split_by_size(full_region(values.shape), BLOCK_SIZE):
            found = summarize(values[block])
            with lock:
                summaries[name] = summaries[name].merged(found)

    total = sum(x.nbytes for x in readable.values())
    with progress_bar(progress, total, "reading") as advance:
        scan((ScanItem(n, [source_of(x)], n) for n, x in readable.items()), measure, advance)
    stats = {name: dict(zip(FIELDS, x.figures(), strict=True)) for name, x in summaries.items()}
    return {name: stats.get(name) or dict.fromkeys(FIELDS) for name in weights}


def _print_versions(options: Namespace) -> bool:
    """Print the versions of a channel if the path is a channel's folder. Return whether it did."""
    location = locate(options.path)
    try:
        found = dict(reversed([*Run(location).manifests()])) if location.store.holds_runs else {}
    except (PermissionError, InvalidKey):  # a bucket may allow reading but not listing
        return False
    wants_tensors = options.stats or options.select  # these options inspect the newest version
    if not found or wants_tensors or any(location.child(name).exists() for name in USUAL_NAMES):
        return False
    manifests = {number: x for number, x in found.items() if isinstance(x, Manifest)}
    for number in found.keys() - manifests.keys():
        warn(f"Version {number} is not listed: {found[number]}")
    pins = {n: pin for pin, n in pinned_versions({n: r.pin for n, r in manifests.items()}).items()}
    if options.json:
        versions = [
            {
                "number": number,
                "full": manifest.entry is not None,
                "base": manifest.base,
                "stored_bytes": sum(manifest.files.values()),
                "bytes": manifest.nbytes,
                "pin": pins.get(number),
            }
            for number, manifest in manifests.items()
        ]
        print_json({"versions": versions})
        return True
    rows: list[tuple[str, ...]] = [("version", "stored as", "stored", "weights", "pin")]
    for number, manifest in manifests.items():
        sizes = map(format_size, (sum(manifest.files.values()), manifest.nbytes))
        rows.append((str(number), _storage_form(manifest), *sizes, pins.get(number, "")))
    stored = format_size(sum(sum(manifest.files.values()) for manifest in manifests.values()))
    print(f"{format_table(rows, right=(0, 2, 3))}\n\n{stored} in all")
    return True


def _storage_form(manifest: Manifest) -> str:
    """Return text that says whether a channel's version holds full weights, a delta or both."""
    forms = [] if manifest.entry is None else ["full"]
    forms += [] if manifest.base is None else [f"delta of {manifest.base}"]
    return ", and ".join(forms)
