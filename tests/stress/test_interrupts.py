import pytest

from stress import interrupts
from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_interrupted_calls_neither_hang_nor_touch_another_file():
    assert interrupts.run(240, 1).startswith("240 calls interrupted")


def test_the_run_catches_a_save_that_stays_on_the_main_thread(tmp_path):
    code = """
        sys.path.insert(0, sys.argv[1])
        from float_array.checkpoints import save
        from stress import interrupts

        save.run_shielded = lambda fn, *args: fn(*args)
        interrupts._TIMEOUT = 10
        interrupts.try_call("save", 5000, 1)
    """
    errors = run_python(code, ROOT, cwd=tmp_path, check=False).stderr
    assert "AssertionError" in errors or "Timeout" in errors
