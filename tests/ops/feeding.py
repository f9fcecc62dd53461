"""Helpers for pending arrays that become ready when a test chooses."""

import numpy as np

import float_array as fa


def pending(values):
    """Return a pending array, and a function that makes the array ready with `values`."""
    values = np.asarray(values)
    array, writer = fa.promise(values)

    def feed():
        writer.buffer[...] = values
        writer.finish()

    return array, feed


def address(array):
    return array.data().ctypes.data
