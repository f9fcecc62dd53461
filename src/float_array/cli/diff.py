"""`float-array diff`."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from float_array._runtime.text import listed, printable
from float_array.arrays.structure import TREE_KEY
from float_array.arrays.weight_map import WeightMap, plain_values
from float_array.checkpoints.formats.zips import verified
from float_array.checkpoints.load import load
from float_array.cli.output import counted, on_terminal, print_json, refuse_to_overwrite
from float_array.cli.plot import Plot
from float_array.models.compare import Comparison, as_table, beside_tensors, compare_with_progress


def run(options: Namespace) -> int:
    plot = None if options.plot is None else Plot(options.plot)  # fails now, not after the work
    if plot is not None and not options.force:
        refuse_to_overwrite(plot.path)
    a, b = (verified(load(path, mmap=False)) for path in (options.a, options.b))
    found = compare_with_progress(a, b, options.rtol, options.atol, on_terminal())
    dtypes = {name: (a[name].dtype.name, b[name].dtype.name) for name in found.tensors}
    notes = _different_metadata(a, b)
    if plot is not None:
        plot.draw(found, options.a, options.b)
    if options.json:
        print_json(
            {
                "ok": found.ok,
                "missing": found.missing,
                "unexpected": found.unexpected,
                "different": list(found.different),
                "tensors": {
                    name: {**asdict(difference), "dtypes": dtypes[name]}
                    for name, difference in found.tensors.items()
                },
                "values": dict(found.values),
                "skipped": [{"name": name, "kind": kind} for name, kind in found.skipped],
                "metadata": notes,
            }
        )
    else:
        print(_text(found, dtypes, notes, len(plain_values(a)), options))
    return 0 if found.ok else 1


def _different_metadata(a: WeightMap, b: WeightMap) -> list[str]:
    """The keys. A save adds "format" to a model folder, and a split renumbers a GGUF's parts."""
    x, y = (weights.metadata | dict(weights._origin.long_metadata) for weights in (a, b))
    keys = (
        key for key in x | y if key not in (TREE_KEY, "format") and not key.startswith("split.")
    )
    return [key for key in keys if x.get(key) != y.get(key)]


def _text(
    found: Comparison,
    dtypes: dict[str, tuple[str, str]],
    notes: list[str],
    values: int,
    options: Namespace,
) -> str:
    different = found.different
    lines = [as_table(different), ""] if different else []
    for path, names in ((options.a, found.missing), (options.b, found.unexpected)):
        if names:
            lines.append(f"only in {printable(path)}: {listed(names, len(names))}")
    for (x, y), count in Counter(dtypes.values()).items():
        if x != y:
            lines.append(f"{x} against {y} in {counted(count, 'tensor')}")
    lines += beside_tensors(found, len(found.values))
    if notes:
        lines.append(f"metadata, which does not count, differs in {listed(notes)}")
    shared = counted(len(found.tensors), "tensor")
    alone = len(found.missing) + len(found.unexpected)
    if different or alone or found.values:
        verdict = f"different: {len(different):,} of {shared}"
        verdict += f", and {alone:,} on one side only" if alone else ""
        verdict += f", and {counted(len(found.values), 'plain value')}" if found.values else ""
        return "\n".join([*lines, verdict])
    shared += f" and {counted(values, 'plain value')}" if values else ""
    if found.skipped:
        lines.append(f"undecided: no difference in {shared}, but not all was compared")
    elif largest := max((d.absolute for d in found.tensors.values()), default=0):
        lines.append(f"equal within the tolerance: {shared}, at most {largest:.3g} apart")
    else:
        lines.append(f"equal: {shared}")
    return "\n".join(lines)
