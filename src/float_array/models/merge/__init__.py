"""Averaging and merging several models into one."""
