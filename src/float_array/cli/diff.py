"""`float-array diff`."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from float_array._runtime.text import listed, printable
from float_array.checkpoints.load import load
from float_array.cli.output import counted, on_terminal, print_json, refuse_to_overwrite
from float_array.cli.plot import Plot
from float_array.models.compare import Comparison, as_table, compare_with_progress


def run(options: Namespace) -> int:
    plot = None if options.plot is None else Plot(options.plot)  # fails now, not after the work
    if plot is not None and not options.force:
        refuse_to_overwrite(plot.path)
    a, b = load(options.a, mmap=False), load(options.b, mmap=False)
    found = compare_with_progress(a, b, options.rtol, options.atol, on_terminal())
    dtypes = {name: (a[name].dtype.name, b[name].dtype.name) for name in found.tensors}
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
            }
        )
    else:
        print(_text(found, dtypes, options))
    return 0 if found.ok else 1


def _text(found: Comparison, dtypes: dict[str, tuple[str, str]], options: Namespace) -> str:
    different = found.different
    lines = [as_table(different), ""] if different else []
    for path, names in ((options.a, found.missing), (options.b, found.unexpected)):
        if names:
            lines.append(f"only in {printable(path)}: {listed(names, len(names))}")
    for (x, y), count in Counter(dtypes.values()).items():
        if x != y:
            lines.append(f"{x} against {y} in {counted(count, 'tensor')}")
    shared = counted(len(found.tensors), "tensor")
    if not found.ok:
        alone = len(found.missing) + len(found.unexpected)
        verdict = f"different: {len(different):,} of {shared}"
        lines.append(verdict + (f", and {alone:,} on one side only" if alone else ""))
    elif largest := max((d.absolute for d in found.tensors.values()), default=0):
        lines.append(f"equal within the tolerance: {shared}, at most {largest:.3g} apart")
    else:
        lines.append(f"equal: {shared}")
    return "\n".join(lines)
