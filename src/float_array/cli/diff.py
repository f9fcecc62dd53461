"""`float-array diff`."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict, astuple, dataclass, field
from math import inf
from typing import Any

from float_array._runtime.messages import format_list, printable, quoted
from float_array.checkpoints.damage import verified
from float_array.cli.output import (
    counted,
    folds,
    named,
    on_terminal,
    print_json,
    refuse_to_overwrite,
    selected,
)
from float_array.cli.plot import Plot
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.hf.config import MODEL_DTYPES
from float_array.hf.precision import values_by_dtype
from float_array.hf.quantization import quantized
from float_array.kernels.diff_stats import Difference
from float_array.models.align_names import lined_up
from float_array.models.compare import Comparison, as_table, beside_tensors, compare_with_progress
from float_array.models.pipelines import in_part, load_parts, named_in_whole
from float_array.models.quant.dequantize import activation_scales, dequantize
from float_array.storage.remote.obstore_client import without_secrets
from float_array.weights.name_patterns import folded
from float_array.weights.scales import schemes_by_codes
from float_array.weights.treedef import TREE_KEY
from float_array.weights.weight_map import WeightMap, plain_values


@dataclass
class _Findings:
    """Of all the parts of a model."""

    found: Comparison = field(default_factory=lambda: Comparison((), (), {}))
    dtypes: dict[str, tuple[str, str]] = field(default_factory=dict)
    values: int = 0  # the number of plain ones
    metadata: list[str] = field(default_factory=list)  # the keys that differ
    lined_up: list[str] = field(default_factory=list)
    dequantized: list[str] = field(default_factory=list)
    not_finite: dict[str, list[str]] = field(default_factory=lambda: {"a": [], "b": []})

    def add(self, at: str, a: WeightMap, b: WeightMap, options: Namespace) -> None:
        new, odd_a, odd_b = compare_with_progress(a, b, options.rtol, options.atol, on_terminal())
        old = self.found
        self.found = Comparison(
            old.missing + new.missing,
            old.unexpected + new.unexpected,
            old.tensors | new.tensors,
            old.values + tuple((in_part(at, name), how) for name, how in new.values),
            old.skipped + new.skipped,
        )
        self.dtypes |= {name: (a[name].dtype.name, b[name].dtype.name) for name in new.tensors}
        self.values += len(plain_values(a))
        self.metadata += [in_part(at, key) for key in _different_metadata(a, b)]
        self.not_finite["a"] += odd_a
        self.not_finite["b"] += odd_b


def run(options: Namespace) -> int:
    plot = None if options.plot is None else Plot(options.plot)  # fails now, not after the work
    if plot is not None and not options.force:
        refuse_to_overwrite(plot.path)
    models = [load_parts(options.a), load_parts(options.b)]
    paths = without_secrets(options.a), without_secrets(options.b)
    parts, findings, maps = list(models[0] | models[1]), _Findings(), []
    for at in parts:
        pair = [verified(model.get(at, WeightMap())) for model in models]
        pair, notes = _in_values(pair, paths, options.select)
        findings.dequantized += [f"in {quoted(at)}, {note}" if at else note for note in notes]
        if all(pair) and not options.exact_names:
            pair, notes = lined_up(pair, paths)
            findings.lined_up += [f"in {quoted(at)}, {note}" if at else note for note in notes]
        maps += [named_in_whole(at, weights) for weights in pair]
    maps = selected(maps, options.select)
    for at, a, b in zip(parts, maps[::2], maps[1::2], strict=True):
        findings.add(at, a, b, options)
    if plot is not None:
        plot.draw(findings.found, *paths)
    if options.json:
        print_json(_report(findings))
    else:
        print("\n".join([*_lines(findings, paths, folds(options)), _verdict(findings)]))
    return 0 if findings.found.ok else 1


def _in_values(
    pair: list[WeightMap], paths: tuple[str, str], globs: list[str]
) -> tuple[list[WeightMap], list[str]]:
    """Both, with their codes turned into weights, and a note on each that had any."""
    are_plain = [
        isinstance(x.description.config, FormatError) or quantized(x) is None for x in pair
    ]
    if all(are_plain) or not all(pair):
        return pair, []
    result, notes = [], []
    for weights, other, is_plain, path in zip(pair, pair[::-1], are_plain, paths, strict=True):
        # In the type of a plain side, so that a model equals its own dequantized copy.
        counts = values_by_dtype(other, {}) if any(are_plain) else Counter()
        dtype = next((name for name, _ in counts.most_common() if name in MODEL_DTYPES), "float32")
        try:
            plain = weights if is_plain else dequantize(weights, dtype)
        except (DTypeError, ShapeError):
            if not any(are_plain):
                return pair, [
                    "both are quantized, and their codes and scales are compared as stored"
                ]
            if globs and not schemes_by_codes(weights.select(*globs)):
                return pair, []
            raise
        if not any(are_plain):
            plain.update({name: weights[name] for name in activation_scales(weights)})
        result.append(plain)
        notes += [] if is_plain else [f"{printable(path)} is dequantized to {dtype} for this"]
    return result, notes


def _different_metadata(a: WeightMap, b: WeightMap) -> list[str]:
    """The keys. A save adds "format" to a model folder, and a split renumbers a GGUF's parts."""
    x, y = (weights.metadata | dict(weights.description.long_metadata) for weights in (a, b))
    keys = (
        key for key in x | y if key not in (TREE_KEY, "format") and not key.startswith("split.")
    )
    return [key for key in keys if x.get(key) != y.get(key)]


def _report(findings: _Findings) -> dict[str, Any]:
    found = findings.found
    return {
        "ok": found.ok,
        "missing": found.missing,
        "unexpected": found.unexpected,
        "different": list(found.different),
        "tensors": {
            name: {**asdict(difference), "dtypes": findings.dtypes[name]}
            for name, difference in found.tensors.items()
        },
        "values": dict(found.values),
        "skipped": [{"name": name, "kind": kind} for name, kind in found.skipped],
        "metadata": findings.metadata,
        "lined_up": findings.lined_up,
        "dequantized": findings.dequantized,
        "not_finite": findings.not_finite,
    }


def _lines(findings: _Findings, paths: tuple[str, str], fold: bool) -> list[str]:
    found = findings.found
    different = _folded(found.different) if fold else found.different
    lines = [as_table(different), ""] if different else []
    lines += findings.dequantized
    lines += [f"lined up: {note}" for note in findings.lined_up]
    for path, alone in zip(paths, (found.missing, found.unexpected), strict=True):
        if alone:
            lines.append(f"only in {printable(path)}: {named(alone, fold)}")
    for path, odd in zip(paths, findings.not_finite.values(), strict=True):
        if odd:
            lines.append(f"NaN or infinity in {printable(path)}: {named(odd, fold)}")
    for (x, y), count in Counter(findings.dtypes.values()).items():
        if x != y:
            lines.append(f"{x} against {y} in {counted(count, 'tensor')}")
    lines += beside_tensors(found, len(found.values))
    if findings.metadata:
        lines.append(f"metadata, which does not count, differs in {format_list(findings.metadata)}")
    return lines


def _folded(different: dict[str, Difference]) -> dict[str, Difference]:
    """Each row has its tensors' total count, and their worst figures. Infinite ones stay apart."""
    rows = {}
    kinds = {name: (d.mismatch, d.absolute == inf) for name, d in different.items()}
    for label, names in folded(kinds).items():
        counts, *figures, mismatches = zip(*[astuple(different[n]) for n in names], strict=True)
        absolute, relative, drift = map(max, figures)
        rows[label] = Difference(sum(counts), absolute, relative, drift, mismatches[0])
    return rows


def _verdict(findings: _Findings) -> str:
    found, shared = findings.found, counted(len(findings.found.tensors), "tensor")
    alone = len(found.missing) + len(found.unexpected)
    if (different := found.different) or alone or found.values:
        verdict = f"different: {len(different):,} of {shared}"
        verdict += f", and {alone:,} on one side only" if alone else ""
        verdict += f", and {counted(len(found.values), 'plain value')}" if found.values else ""
        return verdict
    shared += f" and {counted(findings.values, 'plain value')}" if findings.values else ""
    if found.skipped:
        return f"undecided: no difference in {shared}, but not all was compared"
    if largest := max((d.absolute for d in found.tensors.values()), default=0):
        return f"equal within the tolerance: {shared}, at most {largest:.3g} apart"
    return f"equal: {shared}"
