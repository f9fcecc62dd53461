"""Readers and writers of file formats. To add one, write a module and list it in `registry.py`."""
