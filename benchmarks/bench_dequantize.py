"""Dequantizing each 4-bit scheme: speed against its maker's CPU code, and memory at two sizes.

A maker's row is skipped unless its library is installed. Needs 10 GB of free disk.
"""

import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import float_array as fa
from benchmarks.bench_adapters import COLD, CONVERT, OURS, layer_rows, save_folder
from benchmarks.bench_streaming import WIDTH, noise
from benchmarks.harness import Row, in_fresh_process, race

ROWS = 11520  # of the matrix that is timed; two of gpt-oss's experts have as many
Tensors = dict[str, Any]


class Scheme(NamedTuple):
    name: str
    config: dict[str, Any]
    layer: Callable[[int], Tensors]  # returns the lazy tensors of a weight of shape (rows, WIDTH)
    library: str  # the maker's module
    peer: Callable[[Any], Any]  # dequantizes the result of `prepare`
    dtype: str = "bfloat16"  # of the peer's result
    prepare: Callable[[Tensors], Any] = dict  # is given the tensors in torch, and is not timed


def codes(rows: int, width: int, dtype: str = "uint8") -> Any:
    period = np.random.default_rng(0).bytes(61 * width * np.dtype(dtype).itemsize)
    words = np.frombuffer(period, dtype).reshape(61, width)

    def produce(region: tuple[slice, ...]) -> np.ndarray:
        return words[np.arange(region[0].start, region[0].stop) % 61, region[1]]

    return fa.from_chunks(produce, (rows, width), dtype)


def exponents(rows: int) -> Any:
    return fa.blockwise(lambda x: 118 + x % 4, codes(rows, WIDTH // 32))


def scales(rows: int, group_size: int, dtype: str, size: float = 1) -> Any:
    return (abs(noise(rows, 1, WIDTH // group_size)) * size).astype(dtype)


def gpt_oss(rows: int) -> Tensors:
    experts = max(1, round(rows / 5760))
    shape = (experts, rows // experts, WIDTH // 32)
    rows = shape[0] * shape[1]
    blocks = codes(rows, WIDTH // 2).reshape(*shape, 16)
    return {"weight_blocks": blocks, "weight_scales": exponents(rows).reshape(shape)}


def by_gpt_oss(x: Tensors) -> Any:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(x["weight_blocks"], x["weight_scales"])


def by_deepseek(x: Tensors) -> Any:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(x["weight"], x["scale"])


def nvfp4(rows: int, name: str, factor: str) -> Tensors:
    tensors = {
        name: codes(rows, WIDTH // 2),
        "weight_scale": scales(rows, 16, "float8_e4m3fn", 999),
    }
    return tensors | {factor: np.float32([0.7])}


def by_modelopt(x: Tensors) -> Any:
    import torch
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed = NVFP4QTensor(torch.Size([ROWS, WIDTH]), torch.bfloat16, x["weight"])
    options = {"scale": x["weight_scale"], "double_scale": x["weight_scale_2"]}
    return packed.dequantize(block_sizes={-1: 16}, **options)


def compressed(name: str, form: str, layer: Callable[[int], Tensors], **how: Any) -> Scheme:
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **how}}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"g": group}}

    def peer(x: Tensors) -> Any:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        compressor = BaseCompressor.get_value_from_registry(form)
        return compressor.decompress(x, QuantizationScheme(**group))["weight"]

    return Scheme(f"{name} (compressed-tensors)", config, layer, "compressed_tensors", peer)


def gptq(rows: int, shuffled: bool = False) -> Tensors:
    groups = np.arange(WIDTH, dtype=np.int32) // 128
    return {
        "qweight": codes(WIDTH // 8, rows, "int32"),
        "qzeros": codes(WIDTH // 128, rows // 8, "int32"),
        "scales": scales(rows, 128, "float16").T,
        "g_idx": np.random.default_rng(0).permutation(groups) if shuffled else groups,
    }


def gptqmodel_layer(x: Tensors) -> Any:
    layer = import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        4, 128, sym=False, desc_act=True, in_features=WIDTH, out_features=ROWS
    )
    layer.load_state_dict(x)
    layer.post_init()
    return layer


def gptq_scheme(name: str, shuffled: bool) -> Scheme:
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "format": "gptq_v2"}
    layer = partial(gptq, shuffled=shuffled)
    return Scheme(
        name,
        config,
        layer,
        "gptqmodel",
        lambda x: x.dequantize_weight().T,
        "float16",
        gptqmodel_layer,
    )


def awq(rows: int) -> Tensors:
    tensors = {name: x for name, x in gptq(rows).items() if name != "g_idx"}
    return tensors | {"qweight": codes(WIDTH, rows // 8, "int32")}


def by_autoawq(x: Tensors) -> Any:
    return import_module("awq.utils.packing_utils").dequantize_gemm(**x, bits=4, group_size=128).T


def nested_nf4(rows: int) -> Tensors:
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, WIDTH]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.1}
    return {
        "weight": codes(rows, WIDTH // 2).reshape(-1, 1),
        "weight.absmax": codes(rows, WIDTH // 64).reshape(-1),
        "weight.quant_map": np.zeros(16, np.float32),  # neither side uses the stored copy
        "weight.nested_absmax": scales(rows // 4, WIDTH, "float32").reshape(-1),
        "weight.nested_quant_map": np.linspace(-1, 1, 256, dtype=np.float32),
        "weight.quant_state.bitsandbytes__nf4": np.array([*json.dumps(state).encode()], np.uint8),
    }


def bitsandbytes_call(x: Tensors) -> Any:
    functional, packed = import_module("bitsandbytes.functional"), x.pop("weight")
    return partial(functional.dequantize_4bit, packed, functional.QuantState.from_dict(x, "cpu"))


def mlx(rows: int) -> Tensors:
    grids = {"scales": scales(rows, 64, "float16"), "biases": -scales(rows, 64, "float16", 8)}
    return {"weight": codes(rows, WIDTH // 8, "uint32"), **grids}


def mlx_call(x: Tensors) -> Any:
    mx = import_module("mlx.core")
    arrays = [mx.array(x[name].numpy()) for name in ("weight", "scales", "biases")]
    return lambda: np.asarray(mx.dequantize(*arrays, group_size=64, bits=4))


SCHEMES = [
    Scheme("MXFP4 (gpt-oss)", {"quant_method": "mxfp4"}, gpt_oss, "transformers", by_gpt_oss),
    Scheme(
        "MXFP4 (DeepSeek)",
        {"quant_method": "fp8", "expert_dtype": "fp4"},
        lambda rows: {"weight": codes(rows, WIDTH // 2, "int8"), "scale": exponents(rows)},
        "transformers",
        by_deepseek,
    ),
    compressed(
        "MXFP4",
        "mxfp4-pack-quantized",
        lambda rows: {"weight_packed": codes(rows, WIDTH // 2), "weight_scale": exponents(rows)},
        type="float",
        group_size=32,
    ),
    compressed(
        "NVFP4",
        "nvfp4-pack-quantized",
        lambda rows: nvfp4(rows, "weight_packed", "weight_global_scale"),
        type="float",
        group_size=16,
        strategy="tensor_group",
    ),
    compressed(
        "INT4",
        "pack-quantized",
        lambda rows: {
            "weight_packed": codes(rows, WIDTH // 8, "int32"),
            "weight_scale": scales(rows, 128, "bfloat16"),
            "weight_shape": np.array([rows, WIDTH]),
        },
        group_size=128,
    ),
    Scheme(
        "NVFP4 (ModelOpt)",
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda rows: nvfp4(rows, "weight", "weight_scale_2"),
        "modelopt",
        by_modelopt,
    ),
    gptq_scheme("GPTQ", shuffled=False),
    gptq_scheme("GPTQ with act-order", shuffled=True),
    Scheme("AWQ", {"quant_method": "awq"}, awq, "awq", by_autoawq, "float16"),
    Scheme(
        "nested NF4",
        {"quant_method": "bitsandbytes"},
        nested_nf4,
        "bitsandbytes",
        call,
        prepare=bitsandbytes_call,
    ),
    Scheme("MLX", {"bits": 4, "group_size": 64}, mlx, "mlx", call, "float16", mlx_call),
]


def speed(scheme: Scheme) -> Row:
    """Time one matrix in memory, after checking that both sides give the same weight."""
    stored = fa.WeightMap(scheme.layer(ROWS)).materialize()
    tensors = scheme.prepare(fa.to_torch({name: x.data().copy() for name, x in stored.items()}))
    layer = stored.rename(lambda name: f"q.{name}")

    def ours() -> Any:
        return fa.dequantize(layer, scheme.dtype, config=scheme.config)["q.weight"].data()

    # Some makers round twice, so the last bit may differ.
    assert fa.compare({"w": ours()}, {"w": scheme.peer(tensors)}, rtol=2**-6, atol=1e-3).ok
    seconds = race(ours, lambda: scheme.peer(tensors), rounds=5)
    work = f"{scheme.name}, {ROWS} by {WIDTH} to {scheme.dtype}"
    return Row(work, seconds[0], scheme.library, seconds[1], 3)


def bounds(scheme: Scheme, folder: Path, sizes: Iterable[float] = (0.5, 5)) -> Iterator[Row]:
    """Convert a model from folder to folder. The sizes are the gigabytes that are written."""
    seconds = {}
    for gigabytes in sizes:
        folder.mkdir()
        weights = {
            f"{module}.{name}": x
            for module, count in layer_rows(gigabytes, 2 * WIDTH).items()
            for name, x in scheme.layer(count // 8 * 8).items()
        }
        save_folder(folder / "in", weights, "config.json", {"quantization_config": scheme.config})
        arguments = folder / "in", folder / "out", "--dtype", "bfloat16"
        seconds[gigabytes], peak = in_fresh_process(OURS + COLD, CONVERT, *arguments)
        shutil.rmtree(folder)
        work = f"{scheme.name}, {gigabytes} GB, 60% of it in one tensor"
        yield Row(work, peak, "the bound", 100, 1, "MiB")
    small, large = min(seconds), max(seconds)
    # Linear time gives a ratio of 1. The target leaves a third for the disk's varying speed.
    linear = seconds[small] * large / small
    yield Row(f"{scheme.name}, {large} GB", seconds[large], f"{small} GB, scaled up", linear, 2 / 3)


def rows(scratch: Path) -> Iterator[Row]:
    for scheme in SCHEMES:
        if find_spec(scheme.library):
            yield speed(scheme)
        else:
            print(f"Skipped {scheme.name}: {scheme.library} is not installed.", file=sys.stderr)
    for scheme in SCHEMES:
        yield from bounds(scheme, scratch / "model")
