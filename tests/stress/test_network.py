import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_killed_servers_mirrors_and_followers_and_cut_connections_leave_whole_versions():
    done = run_python("from stress import network; print(network.run(14, 1))", cwd=ROOT)
    assert done.stdout.startswith("14 faults")


def test_the_run_catches_a_mirror_that_prunes_the_version_of_latest():
    code = """
        from float_array.channel.store.backend import StoreBackend
        from stress import network

        update, linked = StoreBackend._update_link, StoreBackend.linked
        StoreBackend._update_link = lambda self, *more: linked(self) is None and update(self, *more)
        StoreBackend.linked = lambda self: None
        network.run(1000, 1)
    """
    assert "is torn" in run_python(code, cwd=ROOT, check=False).stderr
