"""Patterns of tensor names: globs, and ranges of layers such as "h.{0..11}.mlp.weight"."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from fnmatch import translate
from glob import escape
from itertools import groupby

from float_array._runtime.messages import format_list, quoted

_NUMBER_PART = re.compile(r"(?<![^./])(0|[1-9][0-9]{0,8})(?![^./])")  # as in "h.3.ln_1"
_NUMBER_SUFFIX = re.compile(r"(?<=_)(0|[1-9][0-9]{0,8})(?![^._/])")  # as in "layers_3.kernel"
_MAX_NUMBERS = 4
_MAX_UNGROUPED = 5
_RANGE = r"[0-9]{1,9}(?:\.\.[0-9]{1,9})?"
_RANGES = re.compile(rf"\{{({_RANGE}(?:,{_RANGE})*)\}}")
_PLACEHOLDER = "\ue000"  # stands in for a range while fnmatch translates the glob


def split_at_numbers(name: str) -> list[str]:
    """Split a name at its layer numbers: "h.3.mlp" gives ["h.", "3", ".mlp"]."""
    return (_NUMBER_PART if _NUMBER_PART.search(name) else _NUMBER_SUFFIX).split(name, _MAX_NUMBERS)


def group_layers(kinds: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Group names that differ only in their layer numbers, such as "h.{0..11}.mlp.weight".

    `kinds` maps each tensor name to a property, such as its shape, and only names with the same
    property are grouped. The result maps each group's pattern to exactly the names that it stands
    for.
    """
    rows = [(split_at_numbers(name), [name]) for name in kinds]
    for i in reversed(range(1, 2 * _MAX_NUMBERS, 2)):
        groups: dict[Hashable, list[tuple[list[str], list[str]]]] = {}
        for parts, names in rows:
            key = (*parts[:i], None, *parts[i + 1 :]) if i < len(parts) else tuple(parts)
            groups.setdefault((key, kinds[names[0]]), []).append((parts, names))
        rows = []
        for group in groups.values():
            parts = group[0][0]
            if len(group) > 1:
                parts[i] = format_ranges(sorted(int(each[i]) for each, _ in group))
            rows.append((parts, [name for _, names in group for name in names]))
    labelled: dict[str, list[str]] = {}
    for parts, names in rows:
        label = "".join(parts)
        # Do not group if the label, such as "h.{0,1}", is also the name of a real tensor.
        labelled |= {n: [n] for n in names} if label in kinds else {label: names}
    return labelled


def format_ranges(numbers: list[int]) -> str:
    """Format sorted numbers as ranges: [0, 1, 2, 5] gives "{0..2,5}"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    texts = (f"{r[0]}..{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs)
    return f"{{{','.join(texts)}}}"


def format_names(names: Collection[str], limit: int = 20) -> str:
    """Format tensor names for a message. In a long list, repeated layers share one entry."""
    labels = names if len(names) <= _MAX_UNGROUPED else group_layers(dict.fromkeys(names))
    return format_list(labels, limit)


def format_problems(problems: Mapping[str, str]) -> list[str]:
    """Return a line for each tensor name and its problem.

    In a long list, repeated layers that have the same problem share one line.
    """
    rows = group_layers(problems) if len(problems) > _MAX_UNGROUPED else {n: [n] for n in problems}
    return [f"{quoted(label)} {problems[names[0]]}" for label, names in rows.items()]


def compile_globs(globs: Collection[str], names: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that says whether a name equals or matches one of `globs`.

    A glob may contain ranges such as "{0..3,7}". `names` are the names that will be checked.
    """
    exact = set(globs)
    patterns = [translate(glob) for glob in globs if re.search(r"[*?[]", glob)]
    if with_ranges := [glob for glob in globs if _RANGES.search(glob)]:
        # Expand a range only to the numbers that occur in the names, so a huge range is cheap.
        numbers = {int(n) for name in names for n in re.findall(r"(?<![0-9])[0-9]{1,9}", name)}
        for glob in with_ranges:
            patterns += [_glob_to_regex(text, numbers) for text in (glob, escape(glob))]
    regex = re.compile("|".join(patterns) or "(?!)")
    return lambda name: name in exact or regex.match(name) is not None


def _glob_to_regex(glob: str, numbers: set[int]) -> str:
    """Translate a glob with number ranges, such as "h.{0..11}.*", to a regular expression.

    A range matches only those of its numbers that are in `numbers`, so a huge range is cheap.
    """

    def alternatives(ranges: str) -> str:
        bounds = [[*map(int, text.split(".."))] for text in ranges.split(",")]
        inside = [str(n) for n in numbers if any(x[0] <= n <= x[-1] for x in bounds)]
        return f"(?<![0-9])(?:{'|'.join(inside) or '(?!)'})(?![0-9])"

    replacements = map(alternatives, _RANGES.findall(glob))
    regex = translate(_RANGES.sub(_PLACEHOLDER, glob))
    return re.sub(_PLACEHOLDER, lambda _: next(replacements, _PLACEHOLDER), regex)
