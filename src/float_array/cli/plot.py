"""The picture of a comparison: a heat map of a model's layers, or else a row for each tensor."""

import errno
import io
import os
from math import inf
from pathlib import Path
from typing import Any

from float_array._runtime.imports import require_extra
from float_array.cli import heat_map
from float_array.cli.output import shortened
from float_array.kernels.diff_stats import Difference
from float_array.models.compare import Comparison

_FORMATS = ("png", "svg", "pdf")
_MOST_ROWS = 400
_ROW_INCHES = 0.15
_OUTSIDE, _WITHIN = "#d55e00", "#0072b2"  # told apart with any colour vision


class Plot:
    """Checks, when it is made, that it can be drawn."""

    def __init__(self, path: str) -> None:
        self.path = os.path.expanduser(path)
        self._format = os.path.splitext(path)[1][1:].lower()
        if self._format not in _FORMATS:
            raise ValueError(f"{path} names no kind of picture. End it in .png, .svg or .pdf.")
        if not os.path.isdir(folder := os.path.dirname(self.path) or "."):
            raise FileNotFoundError(errno.ENOENT, "No such folder for the plot", folder)
        self._figures = require_extra("matplotlib.figure", "plot", "--plot")

    def draw(self, found: Comparison, a: str, b: str) -> None:
        figure = self._figures.Figure(layout="constrained")
        layered = heat_map.has_layers([*found.tensors, *found.missing, *found.unexpected])
        notes = [f"{len(found.different):,} of {len(found.tensors):,} tensors differ"]
        notes += (heat_map.draw if layered else _draw_rows)(figure, found)
        if alone := len(found.missing) + len(found.unexpected):
            notes.append(f"{alone:,} on one side only")
        if found.values:
            notes.append(f"plain values that differ: {len(found.values):,}")
        if found.skipped:
            notes.append(f"{len(found.skipped):,} skipped, so not compared")
        title = f"a: {shortened(a, 80)}\nb: {shortened(b, 80)}\n{'; '.join(notes)}"
        figure.suptitle(title, fontsize=9, parse_math=False)
        picture = io.BytesIO()  # so that a failure leaves no half of a file
        figure.savefig(picture, format=self._format, dpi=110, bbox_inches="tight")
        Path(self.path).write_bytes(picture.getvalue())


def _draw_rows(figure: Any, found: Comparison) -> list[str]:
    """A row for each tensor, in the checkpoint's order. Returns notes on what did not fit."""
    worst = sorted(found.tensors, key=lambda name: -found.tensors[name].drift)
    chosen = set(worst[:_MOST_ROWS])
    shown = {name: d for name, d in found.tensors.items() if name in chosen}
    labels = [shortened(name, 70) for name in shown]
    figure.set_size_inches(
        8 + 0.06 * max(map(len, labels), default=0), 2.2 + _ROW_INCHES * len(shown)
    )
    left, right = figure.subplots(1, 2, sharey=True)
    _panel(left, "drift: norm(a - b) / norm(b)", shown, "drift")
    _panel(right, "largest |a - b|", shown, "absolute")
    # Without parse_math, a name with two dollar signs would be taken for a formula.
    left.set_yticks(range(len(shown)), labels, fontsize=7, parse_math=False)
    left.set_ylim(max(len(shown), 1) - 0.3, -0.7)
    if left.get_legend_handles_labels()[0]:
        figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return [f"the {len(shown)} that drift most are shown"] if len(worst) > len(shown) else []


def _panel(axes: Any, title: str, shown: dict[str, Difference], field: str) -> None:
    dots: dict[bool, list[tuple[float, int]]] = {True: [], False: []}
    for row, difference in enumerate(shown.values()):
        value, outside = getattr(difference, field), bool(difference.count or difference.mismatch)
        if 0 < value < inf:
            dots[outside].append((value, row))
            continue
        # A log scale has no place for these, so they are words at its ends.
        text = difference.mismatch or ("infinite" if value else "0")
        place, side = (0.99, "right") if value else (0.01, "left")
        style = {"color": _OUTSIDE if outside else "gray", "fontsize": 7, "va": "center"}
        axes.text(place, row, text, transform=axes.get_yaxis_transform(), ha=side, **style)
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
