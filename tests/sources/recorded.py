"""A chunked array that remembers what it was asked for."""

import numpy as np

import float_array as fa


def counting(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def recorded(values, max_chunk_size=None):
    """`values` through `from_chunks`, and the number of times that each element has been read."""
    asked = []

    def produce(region):
        asked.append(region)
        return values[region]

    def reads():
        counts = np.zeros(values.shape, int)
        for region in asked:
            counts[region] += 1
        return counts

    return fa.from_chunks(produce, values.shape, values.dtype, max_chunk_size), reads
