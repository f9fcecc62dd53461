"""Sample weights whose values identify their version."""

import numpy as np

from tests.support import PATIENCE, same_weights

SIZE = 20_000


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
