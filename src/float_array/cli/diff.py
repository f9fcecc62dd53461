"""The `float-array diff` command, which compares two models."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict, astuple, dataclass, field
from math import inf
from typing import Any

from float_array._runtime.messages import format_list, printable, quoted
from float_array.checkpoints.load import verified
from float_array.cli import output
from float_array.cli.output import counted, format_names
from float_array.cli.plot import Plot
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.hf.config import MODEL_DTYPES
from float_array.hf.precision import values_by_dtype
from float_array.hf.quantization import quantization_of
from float_array.kernels.stats import Difference
from float_array.models.align import align_names
from float_array.models.compare import (
    Comparison,
    compare_with_progress,
    difference_table,
    non_tensor_lines,
)
from float_array.models.pipelines import load_parts, name_in_part, with_part_prefix
from float_array.models.quant.dequantize import activation_scales, dequantize
from float_array.storage.remote.obstore_client import without_secrets
from float_array.weights.name_patterns import group_layers
from float_array.weights.scales import schemes_by_codes
from float_array.weights.treedef import TREE_KEY
from float_array.weights.weight_map import WeightMap, plain_values


@dataclass
class _Findings:
    """The results of `float-array diff`, collected over a model's components, such as "unet"."""

    comparison: Comparison = field(default_factory=lambda: Comparison((), (), {}))
    dtypes: dict[str, tuple[str, str]] = field(default_factory=dict)
    values: int = 0  # the number of plain values that were compared
    metadata: list[str] = field(default_factory=list)  # the metadata keys that differ
    alignment: list[str] = field(default_factory=list)
    dequantized: list[str] = field(default_factory=list)
    not_finite: dict[str, list[str]] = field(default_factory=lambda: {"a": [], "b": []})

    def add(self, subfolder: str, a: WeightMap, b: WeightMap, options: Namespace) -> None:
        """Compare the weights that two models have in `subfolder`, and add the differences."""
        new, nonfinite_a, nonfinite_b = compare_with_progress(
            a, b, options.rtol, options.atol, output.on_terminal()
        )
        old = self.comparison
        self.comparison = Comparison(
            old.missing + new.missing,
            old.unexpected + new.unexpected,
            old.tensors | new.tensors,
            old.values + tuple((name_in_part(subfolder, name), how) for name, how in new.values),
            old.skipped + new.skipped,
        )
        self.dtypes |= {name: (a[name].dtype.name, b[name].dtype.name) for name in new.tensors}
        self.values += len(plain_values(a))
        self.metadata += [name_in_part(subfolder, key) for key in _different_metadata(a, b)]
        self.not_finite["a"] += nonfinite_a
        self.not_finite["b"] += nonfinite_b


def run(options: Namespace) -> int:
    plot = None if options.plot is None else Plot(options.plot)  # fails before the slow part
    if plot is not None and not options.force:
        output.refuse_to_overwrite(plot.path)
    models = [load_parts(options.a), load_parts(options.b)]
    paths = without_secrets(options.a), without_secrets(options.b)
    parts, findings, maps = list(models[0] | models[1]), _Findings(), []
    for subfolder in parts:
        pair = [verified(model.get(subfolder, WeightMap())) for model in models]
        pair, notes = _dequantize_pair(pair, paths, options.select)
        where = f"in {quoted(subfolder)}, " if subfolder else ""
        findings.dequantized += [where + note for note in notes]
        if all(pair) and not options.exact_names:
            pair, notes = align_names(pair, paths, must_convert=False)
            findings.alignment += [where + note for note in notes]
        maps += [with_part_prefix(subfolder, weights) for weights in pair]
    maps = output.selected(maps, options.select)
    for subfolder, a, b in zip(parts, maps[::2], maps[1::2], strict=True):
        findings.add(subfolder, a, b, options)
    if plot is not None:
        plot.draw(findings.comparison, *paths)
    if options.json:
        output.print_json(_json_report(findings))
    else:
        print(*_text_report(findings, paths, output.should_fold(options)), sep="\n")
    return 0 if findings.comparison.ok else 1


def _dequantize_pair(
    pair: list[WeightMap], paths: tuple[str, str], globs: list[str]
) -> tuple[list[WeightMap], list[str]]:
    """Dequantize each of two models that is quantized. Return both, and notes for the report."""
    are_plain = [
        isinstance(x.description.config, FormatError) or quantization_of(x) is None for x in pair
    ]
    if all(are_plain) or not all(pair):
        return pair, []
    result, notes = [], []
    for weights, other, is_plain, path in zip(pair, pair[::-1], are_plain, paths, strict=True):
        # Use the dtype of the unquantized model, so that a model equals its dequantized copy.
        counts = values_by_dtype(other, {}) if any(are_plain) else Counter()
        dtype = next((name for name, _ in counts.most_common() if name in MODEL_DTYPES), "float32")
        try:
            plain = weights if is_plain else dequantize(weights, dtype)
        except (DTypeError, ShapeError):
            if not any(are_plain):
                return pair, ["both are quantized, so codes and scales are compared as stored"]
            if globs and not schemes_by_codes(weights.select(*globs)):
                return pair, []
            raise
        if not any(are_plain):
            plain.update({name: weights[name] for name in activation_scales(weights)})
        result.append(plain)
        if not is_plain:
            notes.append(f"{printable(path)} is dequantized to {dtype} for this comparison")
    return result, notes


def _different_metadata(a: WeightMap, b: WeightMap) -> list[str]:
    """Return the metadata keys whose values differ, except for keys that describe the files.

    Saving a model folder adds "format", and splitting a GGUF file changes the "split." keys.
    """
    x, y = (weights.metadata | dict(weights.description.long_metadata) for weights in (a, b))
    different = [key for key in x | y if x.get(key) != y.get(key)]
    return [k for k in different if k not in (TREE_KEY, "format") and not k.startswith("split.")]


def _json_report(findings: _Findings) -> dict[str, Any]:
    result = findings.comparison
    return {
        "ok": result.ok,
        "missing": result.missing,
        "unexpected": result.unexpected,
        "different": list(result.different),
        "tensors": {
            name: {**asdict(difference), "dtypes": findings.dtypes[name]}
            for name, difference in result.tensors.items()
        },
        "values": dict(result.values),
        "skipped": [{"name": name, "kind": kind} for name, kind in result.skipped],
        "metadata": findings.metadata,
        "lined_up": findings.alignment,
        "dequantized": findings.dequantized,
        "not_finite": findings.not_finite,
    }


def _text_report(findings: _Findings, paths: tuple[str, str], fold: bool) -> list[str]:
    result = findings.comparison
    different = _group_layers(result.different) if fold else result.different
    lines = [difference_table(different), ""] if different else []
    lines += findings.dequantized
    lines += [f"names aligned: {note}" for note in findings.alignment]
    for path, one_sided in zip(paths, (result.missing, result.unexpected), strict=True):
        if one_sided:
            lines.append(f"only in {printable(path)}: {format_names(one_sided, fold)}")
    for path, names in zip(paths, findings.not_finite.values(), strict=True):
        if names:
            lines.append(f"NaN or infinity in {printable(path)}: {format_names(names, fold)}")
    for (x, y), count in Counter(findings.dtypes.values()).items():
        if x != y:
            lines.append(f"{x} against {y} in {counted(count, 'tensor')}")
    lines += non_tensor_lines(result, len(result.values))
    if findings.metadata:
        lines.append(f"metadata, which is ignored, differs in {format_list(findings.metadata)}")
    return [*lines, _verdict(findings)]


def _group_layers(different: dict[str, Difference]) -> dict[str, Difference]:
    """Group repeated layers into rows, each with the total count and the largest differences.

    Tensors with an infinite difference are not grouped with the others.
    """
    rows = {}
    kinds = {name: (d.mismatch, d.absolute == inf) for name, d in different.items()}
    for label, names in group_layers(kinds).items():
        counts, *columns, mismatches = zip(*[astuple(different[n]) for n in names], strict=True)
        absolute, relative, drift = map(max, columns)
        rows[label] = Difference(sum(counts), absolute, relative, drift, mismatches[0])
    return rows


def _verdict(findings: _Findings) -> str:
    """Return the last line of the `diff` report, which says whether the two models are equal."""
    result, shared = findings.comparison, counted(len(findings.comparison.tensors), "tensor")
    one_sided = len(result.missing) + len(result.unexpected)
    if (different := result.different) or one_sided or result.values:
        verdict = f"different: {len(different):,} of {shared}"
        verdict += f", and {one_sided:,} on one side only" if one_sided else ""
        verdict += f", and {counted(len(result.values), 'plain value')}" if result.values else ""
        return verdict
    shared += f" and {counted(findings.values, 'plain value')}" if findings.values else ""
    if result.skipped:
        return f"undecided: no difference in {shared}, but not all was compared"
    if largest := max((d.absolute for d in result.tensors.values()), default=0):
        return f"equal within the tolerance: {shared}, at most {largest:.3g} apart"
    return f"equal: {shared}"
