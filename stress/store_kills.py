"""Runs the `kills` stress test against a local S3 server."""

import os
from unittest.mock import patch

from float_array.storage.remote import lock
from stress import kills
from tests.storage.servers import Server

FULL_COUNT = 100


def run(count: int, seed: int) -> str:
    others = {name: x for name, x in os.environ.items() if not name.startswith("AWS_")}
    with (
        Server() as server,
        patch.dict(os.environ, others | server.environment, clear=True),
        patch.object(lock, "SECONDS", 0.3),  # each killed saver leaves the next one waiting
    ):
        return kills.run(count, seed, "s3://bucket/run")
