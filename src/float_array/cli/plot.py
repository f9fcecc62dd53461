"""Draws the result of `diff --plot` with matplotlib.

A model with repeated layers is drawn as a heat map, with a column for each layer and a row for each
kind of tensor. Any other checkpoint gets one row for each tensor. The plots show each tensor's
drift, which is `norm(a - b) / norm(b)`.
"""

import errno
import io
import os
from collections.abc import Iterable
from math import inf
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from float_array._runtime.imports import require_extra
from float_array._runtime.messages import printable
from float_array.kernels.stats import Difference
from float_array.models.compare import Comparison
from float_array.system import long_path
from float_array.weights.name_patterns import split_at_numbers

_FORMATS = ("png", "svg", "pdf")
_MAX_ROWS = 400
_ROW_INCHES = 0.15
_OUTSIDE, _WITHIN = "#d55e00", "#0072b2"  # distinguishable with any kind of colour blindness

# The limits and style of the heat map.
_MAX_GRID_ROWS, _MAX_COLUMNS = 150, 128
_MAX_KINDS = 60  # with more kinds of tensor, the experts of a layer share a row
_MAX_NUMBERED = 24  # with more columns, there is no room for numbers in the cells
_GRID_ROW_INCHES = 0.2
_CENTRED = {"ha": "center", "va": "center_baseline"}


class Plot:
    """An image file to draw a comparison into.

    The constructor checks the path and imports matplotlib, so that a mistake is reported before the
    models are compared.
    """

    def __init__(self, path: str) -> None:
        self.path = os.path.expanduser(path)
        self._format = os.path.splitext(path)[1][1:].lower()
        if self._format not in _FORMATS:
            raise ValueError(f"{path} has no known image extension. Use .png, .svg or .pdf.")
        if not os.path.isdir(long_path(folder := os.path.dirname(self.path) or ".")):
            raise FileNotFoundError(errno.ENOENT, "No such folder for the plot", folder)
        self._figures = require_extra("matplotlib.figure", "plot", "--plot")

    def draw(self, result: Comparison, a: str, b: str) -> None:
        """Draw a comparison and write the file. `a` and `b` label the two models in the title."""
        figure = self._figures.Figure(layout="constrained")
        layered = _has_layers([*result.tensors, *result.missing, *result.unexpected])
        notes = [f"{len(result.different):,} of {len(result.tensors):,} tensors differ"]
        notes += (_draw_heat_map if layered else _draw_rows)(figure, result)
        if one_sided := len(result.missing) + len(result.unexpected):
            notes.append(f"{one_sided:,} on one side only")
        if result.values:
            notes.append(f"plain values that differ: {len(result.values):,}")
        if result.skipped:
            notes.append(f"{len(result.skipped):,} skipped, so not compared")
        title = f"a: {_shortened(a, 80)}\nb: {_shortened(b, 80)}\n{'; '.join(notes)}"
        figure.suptitle(title, fontsize=9, parse_math=False)
        image = io.BytesIO()  # so that a failure leaves no partial file
        figure.savefig(image, format=self._format, dpi=110, bbox_inches="tight")
        Path(long_path(self.path)).write_bytes(image.getvalue())


def _draw_rows(figure: Any, result: Comparison) -> list[str]:
    """Plot how much each tensor differs between two models, one row per tensor.

    Returns remarks for the figure's title, such as that some tensors are not shown.
    """
    worst = sorted(result.tensors, key=lambda name: -result.tensors[name].drift)
    chosen = set(worst[:_MAX_ROWS])
    shown = {name: d for name, d in result.tensors.items() if name in chosen}
    labels = [_shortened(name, 70) for name in shown]
    width = 8 + 0.06 * max(map(len, labels), default=0)
    figure.set_size_inches(width, 2.2 + _ROW_INCHES * len(shown))
    left, right = figure.subplots(1, 2, sharey=True)
    _draw_panel(left, "drift: norm(a - b) / norm(b)", shown, "drift")
    _draw_panel(right, "largest |a - b|", shown, "absolute")
    # Without parse_math, a name with two dollar signs would be taken for a formula.
    left.set_yticks(range(len(shown)), labels, fontsize=7, parse_math=False)
    left.set_ylim(max(len(shown), 1) - 0.3, -0.7)
    if left.get_legend_handles_labels()[0]:
        figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return [f"the {len(shown)} that drift most are shown"] if len(worst) > len(shown) else []


def _draw_panel(axes: Any, title: str, shown: dict[str, Difference], field: str) -> None:
    """Plot one measure of how much each tensor differs, as a dot on a log scale.

    `field` names the attribute of `Difference` to plot, such as "absolute".
    """
    dots: dict[bool, list[tuple[float, int]]] = {True: [], False: []}
    for row, difference in enumerate(shown.values()):
        value, outside = getattr(difference, field), bool(difference.count or difference.mismatch)
        if 0 < value < inf:
            dots[outside].append((value, row))
            continue
        # A log scale cannot show 0 or infinity, so these are written at the ends of the axis.
        text = difference.mismatch or ("infinite" if value else "0")
        x, side = (0.99, "right") if value else (0.01, "left")
        style = {"color": _OUTSIDE if outside else "gray", "fontsize": 7, "va": "center"}
        axes.text(x, row, text, transform=axes.get_yaxis_transform(), ha=side, **style)
    for outside, points in dots.items():
        if points:
            label = f"{'outside' if outside else 'within'} the tolerance"
            color = _OUTSIDE if outside else _WITHIN
            axes.scatter(*zip(*points, strict=True), s=14, color=color, label=label, zorder=3)
    if values := [value for points in dots.values() for value, _ in points]:
        axes.set_xlim(max(min(values) / 4, 1e-300), min(max(values) * 4, 1e300))
        axes.set_xscale("log")
        axes.tick_params(axis="x", which="both", top=True, labelsize=8)
        axes.tick_params(axis="x", labeltop=len(shown) > 30)
    else:
        axes.set_xticks([])
    axes.set_title(title, fontsize=10)
    axes.grid(color="0.92")


class _Symbol(NamedTuple):
    """A mark in a heat map cell that has no number to show, such as for a missing tensor."""

    text: str
    meaning: str
    color: str
    rank: float  # compared with drifts, to find the worst of the tensors that share a cell


_EQUAL = _Symbol("=", "equal", "#ececec", 0)
_ONLY_A = _Symbol("a", "only in a", "#cfe6f5", inf)
_ONLY_B = _Symbol("b", "only in b", "#d3ecd9", inf)
_MISMATCH = _Symbol("x", "cannot be compared", "#c9b8e8", inf)
_INFINITE = _Symbol("!", "NaN, infinity, or b is zero", "#56b4e9", inf)


class _Cell(NamedTuple):
    """One square of the `diff` heat map: a tensor's relative change, or a symbol in its place."""

    value: float | _Symbol
    within: bool = False  # the tensor differs, but only within the tolerance

    @property
    def rank(self) -> tuple[bool, float]:
        outside = not self.within and self.value is not _EQUAL
        return outside, self.value.rank if isinstance(self.value, _Symbol) else self.value


# The cells of each row, by column. A row's key is its stack of layers, or "" for a tensor outside
# the layers, and the rest of the tensor's name.
_Grid = dict[tuple[str, str], dict[int, _Cell]]


def _has_layers(names: Iterable[str]) -> bool:
    """Return whether some kind of tensor occurs in more than one numbered layer."""
    kinds = [(parts[0], *parts[2:]) for parts in map(split_at_numbers, names) if len(parts) > 1]
    return len(set(kinds)) < len(kinds)


def _draw_heat_map(figure: Any, result: Comparison) -> list[str]:
    """Draw how much two models differ, with a column per layer and a row per kind of tensor.

    Returns remarks for the figure's title, such as that some rows are not shown.
    """
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LogNorm, Normalize
    from matplotlib.patches import Patch

    grid, columns, notes = _layout_grid(result)
    cells = [cell for row in grid.values() for cell in row.values()]
    drifts = [cell.value for cell in cells if not isinstance(cell.value, _Symbol)]
    # A log scale hides small differences, so it is used only if the drifts vary widely.
    largest = max(drifts, default=1)
    scale = Normalize(0, largest)
    if drifts and median(drifts) < largest / 10:
        scale = LogNorm(max(min(drifts), largest / 1e6), largest, clip=True)
    colors: Any = ScalarMappable(scale, colormaps["YlOrRd"])

    axes, has_numbers = figure.subplots(), len(columns) <= _MAX_NUMBERED
    labels = _draw_cells(axes, grid, columns, colors)
    height = 1.6 + _GRID_ROW_INCHES * max(len(labels), 8)
    grid_width = len(columns) * (0.55 if has_numbers else min(0.18, 13 / len(columns)))
    figure.set_size_inches(max(7, 1.5 + 0.065 * max(map(len, labels)) + grid_width), height)
    if drifts:
        bar = figure.colorbar(colors, ax=axes, shrink=min(1, 3.5 / height), aspect=25, pad=0.02)
        bar.set_label("drift: norm(a - b) / norm(b)", size=8)
        bar.ax.tick_params(which="both", labelsize=7)
        bar.ax.yaxis.set_major_formatter(lambda value, _: _format_drift(value))
    symbols = dict.fromkeys(cell.value for cell in cells if isinstance(cell.value, _Symbol))
    keys = [Patch(color=x.color, label=f"{x.text}  {x.meaning}") for x in symbols]
    if any(cell.within for cell in cells):
        mark = "( )" if has_numbers else "•"
        keys.append(Patch(color="none", label=f"{mark}  within the tolerance"))
    if keys:
        figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return notes


def _draw_cells(axes: Any, grid: _Grid, columns: list[int], colors: Any) -> list[str]:
    """Draw the squares of the `diff` heat map, and return the labels of its rows.

    Each sequence of numbered layers, such as an encoder's, gets a heading row.
    """
    has_numbers = len(columns) <= _MAX_NUMBERED
    labels: list[str] = []
    headings: dict[int, str] = {}  # the stack, by its row
    previous = None
    for (stack, kind), row in grid.items():
        if stack != previous:
            headings[len(labels)] = stack
            labels.append(_shortened(f"{stack}N" if stack else "outside the layers", 60))
            previous = stack
        y = len(labels)
        labels.append(_shortened(kind, 60))
        fills = [x.color if isinstance(x, _Symbol) else colors.to_rgba(x) for x, _ in row.values()]
        edge = {"edgecolor": "white", "linewidth": 1 if has_numbers else 0.3}
        axes.barh(y, 1, 1, [x - 0.5 for x in row], color=fills, **edge)
        for x, (value, within) in row.items():
            if isinstance(value, _Symbol):
                text, dark = value.text if has_numbers or value is not _EQUAL else "", False
            else:
                text, dark = _format_drift(value) if has_numbers else "", colors.norm(value) > 0.65
                text = (f"({text})" if has_numbers else "•") if within else text
            if text:
                color = "white" if dark else "0.15"
                axes.text(x, y, text, **_CENTRED, size=7, color=color)

    # Without parse_math, a name with two dollar signs would be taken for a formula.
    ticks = axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
    step = -(-len(columns) // _MAX_NUMBERED)
    for y, stack in headings.items():
        ticks[y].label1.set_fontweight("bold")
        last = max(max(row) for key, row in grid.items() if key[0] == stack)
        for x in range(0, last + 1 if stack else 0, step):
            axes.text(x, y, str(columns[x]), **_CENTRED, size=8, weight="bold")
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(labels) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return labels


def _format_drift(drift: float) -> str:
    """Format a relative change as a percentage, or in scientific notation if tiny or huge."""
    if drift and not 1e-4 <= drift < 100:
        return f"{drift:.0e}"
    return f"{float(f'{100 * drift:.2g}'):g}%"


def _cells(result: Comparison) -> dict[str, _Cell]:
    cells = {}
    for name, d in result.tensors.items():
        symbol = _MISMATCH if d.mismatch else _INFINITE if d.drift == inf else None
        if symbol or d.drift:
            drift = min(max(d.drift, 1e-300), 1e300)  # a log scale needs finite, positive limits
            cells[name] = _Cell(symbol or drift, not (symbol or d.count))
        else:
            cells[name] = _Cell(_EQUAL)
    cells |= dict.fromkeys(result.missing, _Cell(_ONLY_A))
    return cells | dict.fromkeys(result.unexpected, _Cell(_ONLY_B))


def _top_module(name: str) -> str:
    return name.partition(".")[0]


def _layout_grid(result: Comparison) -> tuple[_Grid, list[int], list[str]]:
    """Arrange the compared tensors in the rows and columns of a heat map of limited size.

    If several tensors must share a square, it shows the one that differs most. Returns the grid,
    the index of the first layer in each column, and remarks for the figure's title.
    """
    cells = _cells(result)
    names = {name: split_at_numbers(name) for name in cells}
    layers = sorted({int(parts[1]) for parts in names.values() if len(parts) > 1})
    step = -(-len(layers) // _MAX_COLUMNS)
    column = {layer: i // step for i, layer in enumerate(layers)}
    crowded = len({(parts[0], *parts[2:]) for parts in names.values()}) > _MAX_KINDS
    grid: _Grid = {}
    shared = False
    tops = {*map(_top_module, result.tensors), *(n for n in cells if "." not in n)}
    tops |= {*map(_top_module, result.missing)} & {*map(_top_module, result.unexpected)}
    for name, parts in names.items():
        key, x = ("", name), 0
        if len(parts) > 1:
            rest = "*".join(parts[2::2]) if crowded else "".join(parts[2:])
            key, x = (parts[0] or " ", rest[1:]), column[int(parts[1])]
        elif cells[name].value in (_ONLY_A, _ONLY_B) and (top := _top_module(name)) not in tops:
            key = "", f"{top}.*"  # one row for a whole module that only one side has
        row = grid.setdefault(key, {})
        shared |= x in row and bool(key[0])
        row[x] = max(cells[name], row.get(x, cells[name]), key=lambda cell: cell.rank)
    notes = ["a cell of several tensors shows the worst"] if shared else []
    worst = sorted(grid, key=lambda key: max(cell.rank for cell in grid[key].values()))
    if len(grid) > _MAX_GRID_ROWS:
        notes.append(f"the {_MAX_GRID_ROWS} rows of {len(grid):,} that drift most are shown")
    shown = set(worst[-_MAX_GRID_ROWS:])
    stacks = {stack: i for i, stack in enumerate(dict.fromkeys(stack for stack, _ in grid))}
    # Biases drift by other amounts than weights, so they are listed last to avoid stripes.
    order = sorted(
        (key for key in grid if key in shown),
        key=lambda key: (not key[0], stacks[key[0]], bool(key[0]) and key[1].endswith("bias")),
    )
    return {key: grid[key] for key in order}, layers[::step], notes


def _shortened(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"...{text[3 - limit :]}"
