import pytest

from float_array.channel.http import app


@pytest.fixture(autouse=True)
def _close_quickly(monkeypatch):
    monkeypatch.setattr(app, "_QUIET_SECONDS", 0)
