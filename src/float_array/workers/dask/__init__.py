"""Running calls on a Dask cluster, and converting arrays to Dask arrays."""
