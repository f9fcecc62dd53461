"""Dequantizing GPTQ, AWQ, bitsandbytes and MLX. Needs 8 GB of free disk.

The rows that compare speed need the makers' packages, and a row is skipped without its package.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa
from benchmarks.harness import Row, in_fresh_process, race

ROWS, COLUMNS = 14336, 4096  # a feed-forward layer of Llama 3 8B
Tensors = dict[str, np.ndarray]
Made = tuple[Tensors, dict[str, Any]]


def random_bytes(dtype: str, *shape: int) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(0).bytes(size)), dtype).reshape(shape)


def scales(dtype: str, *shape: int) -> np.ndarray:
    return (random_bytes("uint8", *shape) / np.float32(4096) + 0.001).astype(dtype)


def gptq(shuffled: bool = False) -> Made:
    groups = np.arange(COLUMNS, dtype=np.int32) // 128
    tensors = {
        "qweight": random_bytes("int32", COLUMNS // 8, ROWS),
        "qzeros": random_bytes("int32", COLUMNS // 128, ROWS // 8),
        "scales": scales("float16", COLUMNS // 128, ROWS),
        "g_idx": np.random.default_rng(0).permutation(groups) if shuffled else groups,
    }
    return tensors, {"quant_method": "gptq", "bits": 4, "group_size": 128, "format": "gptq_v2"}


def awq() -> Made:
    tensors = gptq()[0] | {"qweight": random_bytes("int32", COLUMNS, ROWS // 8)}
    del tensors["g_idx"]
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": 128}


def nf4() -> Made:
    count = ROWS * COLUMNS // 64
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [ROWS, COLUMNS]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.1}
    tensors = {
        "weight": random_bytes("uint8", ROWS * COLUMNS // 2, 1),
        "weight.absmax": random_bytes("uint8", count),
        "weight.quant_map": np.zeros(16, np.float32),  # neither side uses the stored copy
        "weight.nested_absmax": scales("float32", count // 256),
        "weight.nested_quant_map": np.linspace(-1, 1, 256, dtype=np.float32),
        "weight.quant_state.bitsandbytes__nf4": np.array([*json.dumps(state).encode()], np.uint8),
    }
    return tensors, {"quant_method": "bitsandbytes"}


def mlx() -> Made:
    grid = scales("float16", ROWS, COLUMNS // 64)
    tensors = {"weight": random_bytes("uint32", ROWS, COLUMNS // 8), "scales": grid}
    return tensors | {"biases": -8 * grid}, {"bits": 4, "group_size": 64}


def in_torch(tensors: Tensors) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(x) for name, x in tensors.items()}


def by_gptqmodel(tensors: Tensors) -> Callable[[], Any]:
    layer = import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        *(4, 128), sym=False, desc_act=True, in_features=COLUMNS, out_features=ROWS
    )
    layer.load_state_dict(in_torch(tensors))
    layer.post_init()
    return lambda: layer.dequantize_weight().T


def by_autoawq(tensors: Tensors) -> Callable[[], Any]:
    dequantize = import_module("awq.utils.packing_utils").dequantize_gemm
    return lambda: dequantize(**in_torch(tensors), bits=4, group_size=128).T


def by_bitsandbytes(tensors: Tensors) -> Callable[[], Any]:
    functional, parts = import_module("bitsandbytes.functional"), in_torch(tensors)
    packed, state = parts.pop("weight"), functional.QuantState.from_dict(parts, "cpu")
    return lambda: functional.dequantize_4bit(packed, state)


def by_mlx(tensors: Tensors) -> Callable[[], Any]:
    mx = import_module("mlx.core")
    arrays = [mx.array(x) for x in tensors.values()]
    return lambda: np.asarray(mx.dequantize(*arrays, group_size=64, bits=4))


SCHEMES: dict[str, tuple[Callable[[], Made], str, Callable[[Tensors], Callable[[], Any]]]] = {
    "GPTQ": (gptq, "gptqmodel", by_gptqmodel),
    "GPTQ with act-order": (lambda: gptq(shuffled=True), "gptqmodel", by_gptqmodel),
    "AWQ": (awq, "awq", by_autoawq),
    "nested NF4": (nf4, "bitsandbytes", by_bitsandbytes),
    "MLX 4-bit": (mlx, "mlx", by_mlx),
}


def speed(name: str, rounds: int = 5) -> Row:
    """Time one layer from memory to a new float16 array, after checking that both sides agree."""
    make, package, prepare = SCHEMES[name]
    tensors, config = make()
    layer = fa.WeightMap({f"q.{key}": x for key, x in tensors.items()}).snapshot()
    theirs = prepare(tensors)

    def ours() -> np.ndarray:
        return fa.dequantize(layer, "float16", config=config)["q.weight"].data()

    np.testing.assert_allclose(ours()[::97], np.asarray(theirs())[::97], rtol=2e-3, atol=1e-3)
    our_time, their_time = race(ours, theirs, rounds=rounds)
    return Row(f"dequantize {name}, {ROWS} x {COLUMNS}", our_time, package, their_time, 3)


def streamed(name: str, scratch: Path, layers: int) -> tuple[float, float]:
    """Return the seconds and peak MiB to convert a folder of `layers` layers to bfloat16."""
    tensors, config = SCHEMES[name][0]()
    # Separate lazy arrays, so that the layers are not saved as tied weights.
    model = {
        f"{i}.{key}": fa.from_chunks(x.__getitem__, x.shape, x.dtype)
        for i in range(layers)
        for key, x in tensors.items()
    }
    fa.save(model, scratch / "in", config={"quantization_config": config})
    work = "fa.save(fa.dequantize(fa.load(sys.argv[1])), sys.argv[2])"
    found = in_fresh_process("import float_array as fa", work, scratch / "in", scratch / "out")
    for folder in "in", "out":
        shutil.rmtree(scratch / folder)
    return found


def rows(scratch: Path) -> Iterator[Row]:
    for name, (_, package, _) in SCHEMES.items():
        if find_spec(package):
            yield speed(name)
        (short, small), (long, large) = (streamed(name, scratch, n) for n in (4, 40))
        yield Row(f"{name} to a folder of 0.5 GB", small, "the limit", 100, 1, "MiB")
        yield Row(f"{name} to a folder of 4.7 GB", large, "the limit", 100, 1, "MiB")
        yield Row(f"{name} to a folder of 4.7 GB", long, "0.5 GB, scaled up", 10 * short, 2 / 3)
