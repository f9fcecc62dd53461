"""Warnings that point at the user's own line."""

import sys
import warnings
from types import FrameType


def warn(text: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("float_array."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)
