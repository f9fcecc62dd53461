"""`float-array merge`."""

from argparse import Namespace
from itertools import chain

from float_array.arrays.weight_map import WeightMap
from float_array.cli.write import Output
from float_array.models.average import average
from float_array.models.leftovers import with_first_integers


def run(options: Namespace) -> int:
    output = Output(options)
    coefficients = options.coefficients and list(chain.from_iterable(options.coefficients))

    def merged(_: str, maps: list[WeightMap]) -> WeightMap:
        return with_first_integers(average(maps, coefficients, dtype=output.dtype), maps)

    output.write(options.sources, merged)
    return 0
