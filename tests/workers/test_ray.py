import os
import tempfile
from pathlib import Path

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

SCRIPT = """
    import ml_dtypes, ray

    def backing(x):
        address = x.data().ctypes.data
        for line in open("/proc/self/maps"):
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < end:
                return line

    ray.init(
        address="local", num_cpus=1, num_gpus=0, include_dashboard=False,
        object_store_memory=100 << 20, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1],
    )
    try:
        values = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
        halves = values.astype(ml_dtypes.bfloat16)
        fa.save({"a": values, "b": halves}, sys.argv[1] + "/model")
        stored = ray.put(fa.load(sys.argv[1] + "/model"))

        first, second = ray.get(stored), ray.get(stored)
        assert isinstance(first, fa.WeightMap) and first["b"].data().tobytes() == halves.tobytes()
        for name in "ab":
            assert first[name].frozen and "plasma" in backing(first[name])
            assert np.shares_memory(first[name].data(), second[name].data())

        @ray.remote
        def negate(weights):
            assert "plasma" in backing(weights["b"])
            return -weights["a"].data()

        x = fa.DeferredFloatArray(negate.remote(stored).future(), values.shape)
        assert (x.T[3].data() == -values.T[3]).all() and "plasma" in backing(x)

        @ray.remote
        class Follower:
            def follow(self, channel):
                for number, weights in channel.follow(timeout=60):
                    assert "float-array" in backing(weights["a"])
                return number, fa.digest(weights)

        with fa.Channel() as channel:
            last = (actor := Follower.remote()).follow.remote(channel)
            for step in range(5):
                channel.publish({"a": values + step})
        assert ray.get(last) == (4, fa.digest({"a": values + 4}))
        ray.kill(actor)

        try:
            fa.DeferredFloatArray(ray.remote(lambda: 1 / 0).remote().future(), ()).data()
        except ZeroDivisionError:
            print("done")
    finally:
        ray.shutdown()
"""


def test_arrays_maps_and_channels_reach_rays_workers_with_no_copy_for_the_reader():
    with tempfile.TemporaryDirectory() as home:  # short, since socket paths go beneath it
        # Even with usage reports off, Ray asks cloud metadata servers who its provider is,
        # unless this file tells it.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        }
        assert "done" in run_python(SCRIPT, home, env=environment).stdout
