import concurrent.futures as cf
import json
import os

import numpy as np
import pytest

import float_array as fa


def test_a_trace_has_the_calls_of_threads_and_processes_even_after_an_error(tmp_path):
    with (
        cf.ProcessPoolExecutor(1) as pool,
        pytest.raises(ValueError),
        fa.trace(tmp_path / "t.json"),
    ):
        x = fa.submit(np.ones, 3, returns=fa.Spec(3, "float64"))
        fa.submit(np.reshape, x, 2, executor=pool).result()
    fa.submit(np.zeros, 1).result()
    first, second = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert (first["name"], second["name"], first["ph"]) == ("ones", "reshape", "X")
    assert first["pid"] == os.getpid() != second["pid"]
    assert first["ts"] + first["dur"] <= second["ts"]
