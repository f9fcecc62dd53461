"""Marks for the tests that only some operating systems can run."""

import importlib
import os
import sys

import pytest

WINDOWS = sys.platform == "win32"
# tests/macos sets the variable, to run the macOS code on Linux.
LINUX = sys.platform == "linux" and os.environ.get("FLOAT_ARRAY_TESTS_AS") != "macos"


def linux_only(reason):
    return pytest.mark.skipif(not LINUX, reason=f"needs Linux: {reason}")


def posix_only(reason):
    return pytest.mark.skipif(WINDOWS, reason=f"needs Linux or macOS: {reason}")


def windows_only(reason):
    return pytest.mark.skipif(not WINDOWS, reason=f"needs Windows: {reason}")


class _Missing:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or "PYTEST_CURRENT_TEST" not in os.environ:
            raise AttributeError(attribute)  # pytest inspects a module's globals as it collects
        pytest.skip(f"needs {self._name}")


def optional(name):
    """Import a module. If Windows lacks it, return a stand-in that skips each test that uses it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        if not WINDOWS:
            raise
        return _Missing(name)
