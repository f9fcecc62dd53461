"""The `float-array` command."""
