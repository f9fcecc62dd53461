"""Patterns of tensor names: globs, and ranges such as "h.{0..11}.mlp.weight"."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from fnmatch import translate
from glob import escape
from itertools import groupby

from float_array._runtime.messages import format_list, quoted

_ALONE = re.compile(r"(?<![^./])(0|[1-9][0-9]{0,8})(?![^./])")  # as in "h.3.ln_1"
_IN_A_WORD = re.compile(r"(?<=_)(0|[1-9][0-9]{0,8})(?![^._/])")  # as in "layers_3.kernel"
_MOST_NUMBERS = 4
_FEW_NAMES = 5
_SPAN = r"[0-9]{1,9}(?:\.\.[0-9]{1,9})?"
_RANGES = re.compile(rf"\{{({_SPAN}(?:,{_SPAN})*)\}}")
_MARK = "\ue000"  # holds the place of a range while a glob is translated


def at_numbers(name: str) -> list[str]:
    """The name in parts, of which every second one is a number."""
    return (_ALONE if _ALONE.search(name) else _IN_A_WORD).split(name, _MOST_NUMBERS)


def folded(kinds: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Rows such as "h.{0..11}.mlp.weight", each with just the names that it spells, of one kind."""
    rows = [(at_numbers(name), [name]) for name in kinds]
    for at in reversed(range(1, 2 * _MOST_NUMBERS, 2)):
        groups: dict[Hashable, list[tuple[list[str], list[str]]]] = {}
        for parts, names in rows:
            key = (*parts[:at], None, *parts[at + 1 :]) if at < len(parts) else tuple(parts)
            groups.setdefault((key, kinds[names[0]]), []).append((parts, names))
        rows = []
        for group in groups.values():
            parts = group[0][0]
            if len(group) > 1:
                parts[at] = as_ranges(sorted(int(each[at]) for each, _ in group))
            rows.append((parts, [name for _, names in group for name in names]))
    found: dict[str, list[str]] = {}
    for parts, names in rows:
        label = "".join(parts)
        # A tensor may itself be called "h.{0,1}".
        found |= {n: [n] for n in names} if label in kinds else {label: names}
    return found


def as_ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    texts = (f"{r[0]}..{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs)
    return f"{{{','.join(texts)}}}"


def listed_folded(names: Collection[str], most: int = 20) -> str:
    """For a message. In a long list, repeated layers share an entry."""
    return format_list(names if len(names) <= _FEW_NAMES else folded(dict.fromkeys(names)), most)


def folded_lines(problems: Mapping[str, str]) -> list[str]:
    """Each name and its problem. In a long list, repeated layers with one problem share a line."""
    rows = folded(problems) if len(problems) > _FEW_NAMES else {name: [name] for name in problems}
    return [f"{quoted(label)} {problems[names[0]]}" for label, names in rows.items()]


def matcher(globs: Collection[str], names: Iterable[str]) -> Callable[[str], bool]:
    """Whether a name is one of the globs, or matches one. They may have ranges, as `folded` has."""
    exact = set(globs)
    patterns = [translate(glob) for glob in globs if re.search(r"[*?[]", glob)]
    if with_ranges := [glob for glob in globs if _RANGES.search(glob)]:
        # Only the numbers that occur, so that a huge range costs nothing.
        numbers = {int(n) for name in names for n in re.findall(r"(?<![0-9])[0-9]{1,9}", name)}
        for glob in with_ranges:
            patterns += [_pattern_of(text, numbers) for text in (glob, escape(glob))]
    regex = re.compile("|".join(patterns) or "(?!)")
    return lambda name: name in exact or regex.match(name) is not None


def _pattern_of(glob: str, numbers: set[int]) -> str:
    def choice(ranges: str) -> str:
        spans = [[*map(int, span.split(".."))] for span in ranges.split(",")]
        inside = [str(n) for n in numbers if any(x[0] <= n <= x[-1] for x in spans)]
        return f"(?<![0-9])(?:{'|'.join(inside) or '(?!)'})(?![0-9])"

    choices = map(choice, _RANGES.findall(glob))
    return re.sub(_MARK, lambda _: next(choices, _MARK), translate(_RANGES.sub(_MARK, glob)))
