"""Averaging and merging several models into one."""

from float_array.models.merge.methods import merge

__all__ = ["merge"]
