"""Skipping the tests that compare with torch, or with a library that is built on it."""

import pytest

from tests.platforms import WINDOWS


def skip_without_torch():
    """Skip the test on a Windows that lacks torch. On other systems, torch is required."""
    if WINDOWS:
        pytest.importorskip("torch")
