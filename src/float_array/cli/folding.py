"""Names that differ only in the numbers of their layers."""

import re
from collections.abc import Hashable, Mapping
from itertools import groupby

_ALONE = re.compile(r"(?<![^./])(0|[1-9][0-9]{0,8})(?![^./])")  # as in "h.3.ln_1"
_IN_A_WORD = re.compile(r"(?<=_)(0|[1-9][0-9]{0,8})(?![^._/])")  # as in "layers_3.kernel"
_MOST_NUMBERS = 4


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
                parts[at] = _ranges(sorted(int(each[at]) for each, _ in group))
            rows.append((parts, [name for _, names in group for name in names]))
    found: dict[str, list[str]] = {}
    for parts, names in rows:
        label = "".join(parts)
        # A tensor may itself be called "h.{0,1}".
        found |= {n: [n] for n in names} if label in kinds else {label: names}
    return found


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    texts = (f"{r[0]}..{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs)
    return f"{{{','.join(texts)}}}"
