"""Arrays that arrive when a test says so."""

import numpy as np

import float_array as fa


def pending(values):
    """A pending array, and the function that delivers `values` to it."""
    values = np.asarray(values)
    array, writer = fa.promise(values)

    def feed():
        writer.buffer[...] = values
        writer.finish()

    return array, feed


def address(array):
    return array.data().ctypes.data
