"""Dequantizing each 4-bit scheme: speed against its maker's CPU code, and memory at two sizes.

A maker's row is skipped unless its library is installed. Needs 10 GB of free disk.
"""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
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
    peer: Callable[[Tensors], Any]  # dequantizes torch tensors to bfloat16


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
]


def speed(scheme: Scheme) -> Row:
    """Time one matrix in memory, after checking that both sides give the same weight."""
    stored = fa.WeightMap(scheme.layer(ROWS)).materialize()
    tensors = fa.to_torch({name: x.data().copy() for name, x in stored.items()})
    layer = stored.rename(lambda name: f"q.{name}")

    def ours() -> Any:
        return fa.dequantize(layer, config=scheme.config)["q.weight"].data()

    # Some makers round twice, so the last bit may differ.
    assert fa.compare({"w": ours()}, {"w": scheme.peer(tensors)}, rtol=2**-6, atol=1e-3).ok
    seconds = race(ours, lambda: scheme.peer(tensors), rounds=3)
    work = f"{scheme.name}, {ROWS} by {WIDTH} to bfloat16"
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
