"""One set of checkpoints of every kind, to check that all platforms save the same bytes.

`write FOLDER` saves the set, with the compiled kernels. `compare FOLDER` saves the set again on
this machine, compares the two byte for byte, and loads FOLDER with safetensors, torch and NumPy.
"""

import json
import re
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import ml_dtypes
import numpy as np

import float_array as fa
from float_array.cli.main import main
from float_array.kernels.native import loader
from tests.support import same_weights

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "name": "café"}
LAYERS = ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
METHODS = ["task_arithmetic", "ties", "dare", "dare_ties"]
COMMANDS = [
    "convert a half --dtype bfloat16 --max-shard-size 500KB",
    "convert a float16.pt --dtype float16",
    "convert mixed.pt from-torch.safetensors",
    "convert a folded --lora adapter",
    *[f"convert half {x} --quantize {x}" for x in ("fp8", "fp8-block", "int8", "int4")],
    "convert int4 dequantized --dtype bfloat16",
    "merge a b -o linear --coefficients 0.3 0.7 --dtype bfloat16",
    "merge a b -o slerp --method slerp --t 0.3",
    "merge a b -o task_arithmetic --method task_arithmetic --base base",
    *[f"merge a b -o {x} --method {x} --base base --density 0.4" for x in METHODS[1:]],
]
# No file holds a time. A channel gives each version a random id, which is stored in the version
# list and in the manifest, and so changes the manifest's own checksum in its last field.
RANDOM_FIELDS = re.compile(rb'"(newest_)?id": "\w{16}"|"xxh3": "\w{16}"(?=}\Z)')


def noise(seed, *shape):
    """Return random values that need no function of the C library, whose rounding may differ."""
    integers = np.random.default_rng(seed).integers(-(1 << 23), 1 << 23, shape)
    return np.float32(integers) / np.float32(1 << 25)


def model(seed):
    shapes = {f"model.layers.0.{name}.weight": (256, 384) for name in LAYERS}
    shapes |= {"model.norm.weight": (384,), "model.embed_tokens.weight": (3000, 384)}
    return {name: noise([seed, i], *shape) for i, (name, shape) in enumerate(shapes.items())}


def mixed():
    """Return arrays of the dtypes that every format has. The bytes include "\\n" and Ctrl-Z."""
    arrays = {name: (noise(0, 7, 33) * 400).astype(name) for name in ("f2", "f4", "f8", "i4", "i8")}
    arrays |= {"bytes": np.arange(256, dtype="u1"), "mask": noise(1, 9) > 0}
    return arrays | {"größe/层": noise(2, 200, 300).T, "empty": noise(3, 0, 4)}


def version(number):
    weights = {name: x.astype(ml_dtypes.bfloat16) for name, x in model(0).items()}
    for values in weights.values():
        values.reshape(-1)[::97] = number
    return weights


def write(folder):
    assert loader.compiled(), "the compiled kernels did not load"
    folder.mkdir(parents=True)
    with chdir(folder):
        for suffix in ("safetensors", "pt", "npz"):
            fa.save(mixed(), f"mixed.{suffix}")
        fa.save(mixed(), "shards", max_shard_size=2000, metadata={"note": "two\nlines, café"})
        fa.save(model(0), "base", config=CONFIG)
        Path("base/tokenizer.json").write_bytes('{"token": "é"}\r\n\n'.encode())
        for seed, name in enumerate("ab", 1):
            fa.save(model(seed), name, side_files_from="base")
        prefix = f"base_model.model.model.layers.0.{LAYERS[0]}"
        # Few bits, so that the product is exact in whichever order a BLAS library adds.
        a, b = np.round(noise(4, 4, 384) * 64) / 64, np.round(noise(5, 256, 4) * 64) / 64
        Path("adapter").mkdir()
        Path("adapter/adapter_config.json").write_text('{"peft_type":"LORA","r":4,"lora_alpha":8}')
        adapter = {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
        fa.save(adapter, "adapter/adapter_model.safetensors")
        for command in COMMANDS:
            assert main(command.split()) == 0, command
        with fa.Channel("run", deltas=True, keep=None) as channel:
            for number in range(3):
                channel.publish(version(number), pin="best" if number == 1 else None).result()


def contents(folder):
    """Return the bytes of each file in a folder, by its relative path."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    for name in files:
        if name.endswith((".channel.json", ".versions.json")):
            files[name] = RANDOM_FIELDS.sub(b"", files[name])
    return files


def load_with_other_libraries(folder):
    import safetensors.numpy
    import safetensors.torch
    import torch

    same_weights(safetensors.numpy.load_file(folder / "mixed.safetensors"), mixed())
    same_weights(torch.load(folder / "mixed.pt", weights_only=True), mixed())
    with np.load(folder / "mixed.npz") as archive:
        same_weights(archive, mixed())
    index = json.loads((folder / "shards/model.safetensors.index.json").read_bytes())["weight_map"]
    shards = {x: safetensors.numpy.load_file(folder / "shards" / index[x])[x] for x in index}
    same_weights(shards, mixed())
    for path in folder.rglob("*.safetensors"):
        assert safetensors.torch.load_file(path), path
    for number in range(3):
        same_weights(fa.load(f"{folder}/run@{number}"), version(number))
    assert main(["verify", str(folder / "run")]) == 0


def compare(folder):
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch, "set"))
        ours, theirs = contents(Path(scratch, "set")), contents(folder)
    different = [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]
    assert not different, f"these files differ from the ones that this machine saves: {different}"
    load_with_other_libraries(folder)
    print(f"All {len(ours)} files in {folder} have the bytes that this machine saves.")


if __name__ == "__main__":
    {"write": write, "compare": compare}[sys.argv[1]](Path(sys.argv[2]).absolute())
