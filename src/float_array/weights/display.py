"""A weight map as a table, for a terminal or a notebook."""

import html
from collections.abc import Mapping

from float_array._runtime.messages import format_size, format_table, printable
from float_array.arrays.base import BaseFloatArray, state_of

_HEADINGS = ("name", "shape", "dtype", "size", "state")
_MOST_ROWS = 40


def _title(arrays: Mapping[str, BaseFloatArray]) -> str:
    values = sum(array.size for array in arrays.values())
    nbytes = sum(array.nbytes for array in arrays.values())
    count = f"{len(arrays):,} array{'' if len(arrays) == 1 else 's'}"
    return f"WeightMap: {count}, {values:,} values, {format_size(nbytes)}"


def _rows(arrays: Mapping[str, BaseFloatArray]) -> list[tuple[str, ...]]:
    def row(name: str) -> tuple[str, ...]:
        array = arrays[name]
        return (
            name,
            str(array.shape),
            str(array.dtype),
            format_size(array.nbytes),
            state_of(array),
        )

    names, half = list(arrays), _MOST_ROWS // 2
    if len(names) <= _MOST_ROWS:
        return [row(name) for name in names]
    gap = (f"... {len(names) - _MOST_ROWS:,} more", "", "", "", "")
    return [*map(row, names[:half]), gap, *map(row, names[-half:])]


def as_text(arrays: Mapping[str, BaseFloatArray]) -> str:
    if not arrays:
        return _title(arrays)
    return f"{_title(arrays)}\n{format_table([_HEADINGS, *_rows(arrays)], right={3})}"


def as_html(arrays: Mapping[str, BaseFloatArray]) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        text = (html.escape(printable(cell)) for cell in cells)
        # In <code>, a notebook does not take a name with dollar signs for mathematics.
        inner = "".join(f'<{tag} style="text-align:left"><code>{t}</code></{tag}>' for t in text)
        return f"<tr>{inner}</tr>"

    body = "".join(line("td", row) for row in _rows(arrays))
    return (
        f"<table><caption>{_title(arrays)}</caption>"
        f"<thead>{line('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"
    )
