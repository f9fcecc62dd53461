"""Runs llmcompressor, whose version pins need an environment of their own."""

import os
import subprocess
from pathlib import Path

import float_array as fa

MODEL = "HuggingFaceTB/SmolLM2-135M"
GROUP_SIZE = 64  # the model has 576 columns
PYTHON = Path(os.environ.get("LLMCOMPRESSOR_PYTHON", ".venv-llmcompressor/bin/python"))


def model_free_ptq(source, destination, scheme):
    """Quantize a folder with llmcompressor, and return its seconds and its peak resident MiB."""
    script = Path(__file__).with_name("llmcompressor_ptq.py")
    # -P keeps the files of this folder from hiding the packages that they are named after.
    command = [PYTHON, "-P", script, source, destination, scheme, str(GROUP_SIZE)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    seconds, peak = done.stdout.split()[-2:]
    return float(seconds), float(peak)


def command(source, destination, scheme):
    """Return the arguments of our command for the same work."""
    sizes = ["--group-size", str(GROUP_SIZE)] if scheme == "int4" else []
    return ["convert", str(source), str(destination), "--quantize", scheme, *sizes]


def squared_error(source, quantized):
    """Return the sum of the squared differences between a model and its quantized form."""
    rounded, total = fa.dequantize(fa.load(quantized), "float32"), 0.0
    for name, array in fa.load(source).items():
        total += ((rounded[name].data() - array.data().astype("float32")) ** 2).sum(dtype="float64")
    return total
