import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_mutated_files_load_and_read_or_raise_format_error_and_a_fault_is_caught():
    code = """
        import pytest
        from float_array.formats import npy
        from stress import parsers

        print(parsers.run(200, 1))
        npy.corrupt = lambda file, cause: bytearray(1 << 30) and fa.FormatError(cause)
        with pytest.raises(AssertionError, match="npy: MemoryError"):
            parsers.run(20, 1)
    """
    assert run_python(code, cwd=ROOT).stdout.startswith("200 mutated files for each of 9 parsers")
