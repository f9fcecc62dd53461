"""Running calls on a Dask cluster, and converting arrays to Dask arrays."""

from float_array.workers.dask.executor import DaskExecutor

__all__ = ["DaskExecutor"]
