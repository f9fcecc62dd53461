import pytest

from stress import pauses


@pytest.mark.slow
def test_a_writer_that_is_paused_and_overtaken_harms_nothing():
    assert "no fault" in pauses.run(6, seed=0, step=7)
