"""Averaging and merging several models into one."""

from float_array.models.merge.methods import merge

# Stored pickles refer to the function by this module's name.
__all__ = ["merge"]
