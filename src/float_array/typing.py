"""The types that appear in public signatures, for use in your own annotations.

You do not construct these types yourself: the library's functions return them.
"""

from float_array._runtime.futures import CellFuture
from float_array.arrays.deferred import Writer
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region
from float_array.channel.follower import Following
from float_array.channel.http.server import Server
from float_array.kernels.stats import Difference
from float_array.sources.foreign.protocol import SupportsData
from float_array.training.optimizers import Solver
from float_array.weights.description import Description
from float_array.workers.arguments import PerWorker
from float_array.workers.prefetch import Prefetched
from float_array.workers.submit import Shaped

__all__ = [
    "CellFuture",
    "DType",
    "Description",
    "Difference",
    "Following",
    "NDArray",
    "PerWorker",
    "Prefetched",
    "Region",
    "Server",
    "Shape",
    "Shaped",
    "Solver",
    "SupportsData",
    "Writer",
]
