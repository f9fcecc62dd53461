"""Dtypes, memory, and the loops over values. Nothing here knows of threads or files."""
