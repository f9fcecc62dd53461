"""A real Dask cluster of worker processes, on loopback."""

from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster


@contextmanager
def local_cluster(workers=2):
    settings = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.limit": "1h"}
    with (
        dask.config.set(settings),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",  # its HTTP port cannot be closed, only kept local
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=50,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
