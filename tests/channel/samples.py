"""Sample weights whose values identify their version."""

import numpy as np
import pytest

import float_array as fa
from tests.platforms import LINUX, linux_only
from tests.support import PATIENCE, same_weights

SIZE = 20_000

in_memory = linux_only("a channel in memory")


def marked(kinds):
    """Return the kinds of channel as test parameters, of which "memory" runs only on Linux."""
    return [pytest.param(x, marks=in_memory) if x == "memory" else x for x in kinds]


def any_channel(folder, **options):
    """Return a channel in memory if the system has those, and otherwise one in `folder`."""
    return fa.Channel(None if LINUX else folder, **options)


def weights_of(number):
    """Return weights that differ from the previous version in few values, as deltas need."""
    values = np.arange(SIZE, dtype=np.float32)
    values[number % SIZE] = -1
    return {"w": values.reshape(100, -1), "number": np.array(number)}


def publish(channel, *numbers, **options):
    return [channel.publish(weights_of(n), **options).result(PATIENCE) for n in numbers]


def check(version):
    same_weights(version.weights, weights_of(version.number))
    return version.number


def follow_to_the_end(channel):
    return [check(version) for version in channel.follow(timeout=PATIENCE)]


def check_newest(channel):
    return check(channel.get(timeout=PATIENCE))
