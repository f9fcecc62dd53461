"""A comparison of two models as a grid: a column for each layer, a row for each kind of tensor."""

from collections.abc import Iterable
from math import inf
from statistics import median
from typing import Any, NamedTuple

from float_array.cli.output import shortened
from float_array.models.compare import Comparison
from float_array.weights.name_patterns import at_numbers

_MOST_ROWS, _MOST_COLUMNS = 150, 128
_MOST_KINDS = 60  # with more, the experts of a layer and their like share a row
_MOST_WRITTEN = 24  # columns that have room for figures
_ROW_INCHES = 0.2
_CENTRED = {"ha": "center", "va": "center_baseline"}


class _Mark(NamedTuple):
    """A cell that has no place on a scale of drift."""

    text: str
    meaning: str
    color: str
    rank: float  # against a drift, where several tensors share a cell


_EQUAL = _Mark("=", "equal", "#ececec", 0)
_ONLY_A = _Mark("a", "only in a", "#cfe6f5", inf)
_ONLY_B = _Mark("b", "only in b", "#d3ecd9", inf)
_UNLIKE = _Mark("x", "cannot be compared", "#c9b8e8", inf)
_INFINITE = _Mark("!", "NaN, infinity, or b is zero", "#56b4e9", inf)


class _Spot(NamedTuple):
    value: float | _Mark
    within: bool = False  # it differs, but within the tolerance

    @property
    def rank(self) -> tuple[bool, float]:
        outside = not self.within and self.value is not _EQUAL
        return outside, self.value.rank if isinstance(self.value, _Mark) else self.value


# By the stack of layers, or "" for what is in none, and then by the rest of the name.
_Grid = dict[tuple[str, str], dict[int, _Spot]]


def has_layers(names: Iterable[str]) -> bool:
    """Whether some kind of tensor is in more than one layer."""
    kinds = [(parts[0], *parts[2:]) for parts in map(at_numbers, names) if len(parts) > 1]
    return len(set(kinds)) < len(kinds)


def draw(figure: Any, found: Comparison) -> list[str]:
    """Size the figure and fill it. Returns notes on what did not fit."""
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LogNorm, Normalize
    from matplotlib.patches import Patch

    grid, columns, notes = _fitted(found)
    spots = [spot for row in grid.values() for spot in row.values()]
    drifts = [spot.value for spot in spots if not isinstance(spot.value, _Mark)]
    # A log scale hides how the layers differ, so it is only for drifts of unlike sizes.
    most = max(drifts, default=1)
    scale = Normalize(0, most)
    if drifts and median(drifts) < most / 10:
        scale = LogNorm(max(min(drifts), most / 1e6), most, clip=True)
    colors: Any = ScalarMappable(scale, colormaps["YlOrRd"])

    axes, written = figure.subplots(), len(columns) <= _MOST_WRITTEN
    labels = _fill(axes, grid, columns, colors)
    height = 1.6 + _ROW_INCHES * max(len(labels), 8)
    cells = len(columns) * (0.55 if written else min(0.18, 13 / len(columns)))
    figure.set_size_inches(max(7, 1.5 + 0.065 * max(map(len, labels)) + cells), height)
    if drifts:
        bar = figure.colorbar(colors, ax=axes, shrink=min(1, 3.5 / height), aspect=25, pad=0.02)
        bar.set_label("drift: norm(a - b) / norm(b)", size=8)
        bar.ax.tick_params(which="both", labelsize=7)
        bar.ax.yaxis.set_major_formatter(lambda value, _: _share(value))
    marks = dict.fromkeys(spot.value for spot in spots if isinstance(spot.value, _Mark))
    keys = [Patch(color=x.color, label=f"{x.text}  {x.meaning}") for x in marks]
    if any(spot.within for spot in spots):
        keys.append(Patch(color="none", label=f"{'( )' if written else '•'}  within the tolerance"))
    if keys:
        figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return notes


def _fill(axes: Any, grid: _Grid, columns: list[int], colors: Any) -> list[str]:
    """Draw the cells, with a heading over each stack. Returns the labels of the rows."""
    written = len(columns) <= _MOST_WRITTEN
    labels: list[str] = []
    headings: dict[int, str] = {}  # the stack, by its row
    previous = None
    for (stack, kind), row in grid.items():
        if stack != previous:
            headings[len(labels)] = stack
            labels.append(shortened(f"{stack}N" if stack else "outside the layers", 60))
            previous = stack
        y = len(labels)
        labels.append(shortened(kind, 60))
        fills = [x.color if isinstance(x, _Mark) else colors.to_rgba(x) for x, _ in row.values()]
        edge = {"edgecolor": "white", "linewidth": 1 if written else 0.3}
        axes.barh(y, 1, 1, [x - 0.5 for x in row], color=fills, **edge)
        for x, (value, within) in row.items():
            if isinstance(value, _Mark):
                text, dark = value.text if written or value is not _EQUAL else "", False
            else:
                text, dark = _share(value) if written else "", colors.norm(value) > 0.65
                text = (f"({text})" if written else "•") if within else text
            if text:
                color = "white" if dark else "0.15"
                axes.text(x, y, text, **_CENTRED, size=7, color=color)

    # Without parse_math, a name with two dollar signs would be taken for a formula.
    ticks = axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
    step = -(-len(columns) // _MOST_WRITTEN)
    for y, stack in headings.items():
        ticks[y].label1.set_fontweight("bold")
        last = max(max(row) for key, row in grid.items() if key[0] == stack)
        for x in range(0, last + 1 if stack else 0, step):
            axes.text(x, y, str(columns[x]), **_CENTRED, size=8, weight="bold")
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(labels) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return labels


def _share(drift: float) -> str:
    return (
        f"{float(f'{100 * drift:.2g}'):g}%" if 1e-4 <= drift < 100 or not drift else f"{drift:.0e}"
    )


def _spots(found: Comparison) -> dict[str, _Spot]:
    spots = {}
    for name, d in found.tensors.items():
        mark = _UNLIKE if d.mismatch else _INFINITE if d.drift == inf else None
        if mark or d.drift:
            drift = min(max(d.drift, 1e-300), 1e300)  # the ends of a log scale must be numbers
            spots[name] = _Spot(mark or drift, not (mark or d.count))
        else:
            spots[name] = _Spot(_EQUAL)
    spots |= dict.fromkeys(found.missing, _Spot(_ONLY_A))
    return spots | dict.fromkeys(found.unexpected, _Spot(_ONLY_B))


def _top(name: str) -> str:
    return name.partition(".")[0]


def _fitted(found: Comparison) -> tuple[_Grid, list[int], list[str]]:
    """The grid, the first layer of each column, and notes. A shared cell shows its worst tensor."""
    spots = _spots(found)
    names = {name: at_numbers(name) for name in spots}
    layers = sorted({int(parts[1]) for parts in names.values() if len(parts) > 1})
    step = -(-len(layers) // _MOST_COLUMNS)
    column = {layer: i // step for i, layer in enumerate(layers)}
    crowded = len({(parts[0], *parts[2:]) for parts in names.values()}) > _MOST_KINDS
    grid: _Grid = {}
    shared = False
    tops = {*map(_top, found.tensors), *(n for n in spots if "." not in n)}
    tops |= {*map(_top, found.missing)} & {*map(_top, found.unexpected)}
    for name, parts in names.items():
        key, x = ("", name), 0
        if len(parts) > 1:
            rest = "*".join(parts[2::2]) if crowded else "".join(parts[2:])
            key, x = (parts[0] or " ", rest[1:]), column[int(parts[1])]
        elif spots[name].value in (_ONLY_A, _ONLY_B) and (top := _top(name)) not in tops:
            key = "", f"{top}.*"  # a whole head
        row = grid.setdefault(key, {})
        shared |= x in row and bool(key[0])
        row[x] = max(spots[name], row.get(x, spots[name]), key=lambda spot: spot.rank)
    notes = ["a cell of several tensors shows the worst"] if shared else []
    worst = sorted(grid, key=lambda key: max(spot.rank for spot in grid[key].values()))
    if len(grid) > _MOST_ROWS:
        notes.append(f"the {_MOST_ROWS} rows of {len(grid):,} that drift most are shown")
    shown = set(worst[-_MOST_ROWS:])
    stacks = {stack: i for i, stack in enumerate(dict.fromkeys(stack for stack, _ in grid))}
    # Biases drift by amounts of their own, and would make stripes between the weights.
    order = sorted(
        (key for key in grid if key in shown),
        key=lambda key: (not key[0], stacks[key[0]], bool(key[0]) and key[1].endswith("bias")),
    )
    return {key: grid[key] for key in order}, layers[::step], notes
