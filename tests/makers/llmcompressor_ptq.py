"""Quantizes a model folder with llmcompressor. This script runs in the makers' environment.

The arguments are the source, the destination, one of our schemes, and the group size. The last
line of the output has the seconds that it took, without imports, and the peak resident MiB.
"""

import resource
import sys
import time

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq

PRESETS = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "int8": "W8A16", "int4": "W4A16"}

source, destination, name, group_size = sys.argv[1:]
scheme = preset_name_to_scheme(PRESETS[name], ["Linear"])
if name == "int4":
    scheme.weights.group_size = int(group_size)
elif name == "int8":
    scheme.weights.strategy, scheme.weights.group_size = "channel", None
elif name == "fp8-block":
    scheme.input_activations = None  # SmolLM2's 576 columns do not divide into groups of 128
start = time.perf_counter()
model_free_ptq(source, destination, scheme, ignore=["lm_head", "re:.*embed_tokens"], device="cpu")
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
