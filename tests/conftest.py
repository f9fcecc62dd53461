import gc
import itertools
import os
import signal

import pytest

from tests.storage.servers import Server

_runs = itertools.count()

# A shell makes its background jobs ignore Ctrl-C, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """With torch, JAX and transformers on the heap, each `gc.collect()` would take a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def _server():
    with Server() as server:
        yield server


@pytest.fixture
def server(_server, monkeypatch):
    """The S3 server. The environment leads to it, and has no other store's settings."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in _server.environment.items():
        monkeypatch.setenv(name, value)
    _server.set()
    return _server


@pytest.fixture
def bucket(server):
    """The URL of an empty folder on it."""
    return f"s3://bucket/run-{next(_runs)}"
