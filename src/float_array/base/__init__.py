"""Dtypes, shapes and regions, which every higher layer uses."""
