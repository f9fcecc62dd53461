import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_killed_publishers_and_followers_leave_whole_versions():
    done = run_python("from stress import channels; print(channels.run(24, 1))", cwd=ROOT)
    assert done.stdout.startswith("24 processes killed")


def test_the_run_catches_a_publisher_that_ignores_the_locks_of_readers():
    code = """
        from float_array.storage.shm.segment import Segment
        from stress import channels

        Segment.has_readers = lambda self: False
        channels.run(1000, 1)
    """
    assert "is torn" in run_python(code, cwd=ROOT, check=False).stderr
