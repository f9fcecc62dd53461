import pickle
from unittest.mock import patch

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from float_array.storage.registry import locate
from float_array.storage.remote.object_store import BucketCommitter
from tests.channel.samples import check, publish, weights_of
from tests.support import same_weights

pytestmark = pytest.mark.slow


def names(url):
    return [name for name in locate(url).store.names(url) if name != ".versions.json"]


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 1000}, {"deltas": True}], ids=str)
def test_a_follower_gets_each_version_and_keeps_one_that_is_pruned(server, bucket, options, capsys):
    with fa.Channel(bucket, keep=1, storage_options=server.options, **options) as channel:
        follower = pickle.loads(pickle.dumps(channel))
        assert follower.versions() == [] and publish(channel, 0) == [0]
        first = follower.get()
        assert publish(channel, 1) == [1]
        assert check(next(iter(follower.follow(after=0)))) == 1 and check(first) == 0
        with pytest.raises(ValueError, match="must be greater than the latest"):
            follower.publish(weights_of(1), version=1).result()
    assert names(bucket) == ["0/", "1/"][0 if "deltas" in options else 1 :]
    assert main(["inspect", bucket]) == 0 and "stored as" in capsys.readouterr().out


def test_the_leftovers_of_a_failed_publish_are_deleted_but_a_users_file_is_not(server, bucket):
    with fa.Channel(bucket, keep=1) as channel:
        publish(channel, 0)
        server.ask("PUT", f"/{bucket[5:]}/0/notes.txt", b"mine")
        dying = patch.object(BucketCommitter, "_abort")  # so that nothing is cleaned up
        server.set(faults=[(r"PUT.*model\.safetensors", 400, 99)])
        with dying, pytest.raises(OSError, match="400"):
            publish(channel, 1)
        server.set()
        assert channel.versions() == [0] and names(f"{bucket}/1") == [".channel.json"]
        assert channel.publish(weights_of(1), version=1).result() == check(channel.get()) == 1
    assert names(bucket) == ["0/", "1/"] and names(f"{bucket}/0") == ["notes.txt"]


def test_the_changes_to_many_tensors_come_in_a_few_requests(server, bucket):
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.random(1 << 14, np.float32) for i in range(100)}
    with fa.Channel(bucket, deltas=True) as channel:
        for _ in range(3):
            weights = {name: x + (rng.random(x.size) < 0.05) for name, x in weights.items()}
            channel.publish(weights).result()
    assert "model.delta" in names(f"{bucket}/2")
    for read in (lambda: fa.Channel(bucket).get().weights, lambda: fa.load(f"{bucket}/2").data()):
        server.set()
        same_weights(read(), weights)
        assert len(server.requests()) <= 20
