"""Adapters folded in, and quantized weights opened up. Needs 20 GB of free disk."""

import json
import shutil
import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import float_array as fa
from benchmarks.bench_streaming import WIDTH, noise
from benchmarks.harness import Row, checkpoint, in_fresh_process, race

RANK = 16
EXPERTS, HIDDEN, EXPERT_WIDTH = 256, 1024, 320  # a layer has 0.5 GB in bfloat16
MIXTURE = {"model_type": "qwen3_moe"}
OURS = """
    import ml_dtypes, os, glob
    from float_array.cli.main import main
    base, out, *options = sys.argv[1:]
"""
COLD = """
    for path in glob.glob(f"{base}/*.safetensors"):
        os.posix_fadvise(os.open(path, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
"""
CONVERT = "assert main(['convert', base, out, *options]) == 0"
PEFT = """
    import os, peft
    from transformers import GPT2LMHeadModel
    base, out, _, adapter = sys.argv[1:]
"""
MERGE = """
    model = peft.PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(out)
    for name in [*os.listdir(out), "."]:
        os.fsync(os.open(os.path.join(out, name), os.O_RDONLY))
"""


def save_folder(folder: Path, weights: Any, name: str, config: dict[str, Any]) -> Path:
    folder.mkdir()
    (folder / name).write_text(json.dumps(config))
    fa.save(weights, folder)
    return folder


def adapter_for(folder: Path, shapes: dict[str, tuple[int, ...]], **options: Any) -> Path:
    """`shapes` has each module's outputs and inputs."""
    tensors = {}
    for module, (outputs, inputs) in shapes.items():
        key = f"base_model.model.{module}.lora_"
        tensors[f"{key}A.weight"] = noise(RANK, 1, inputs)
        tensors[f"{key}B.weight"] = noise(outputs, 2, RANK)
        if options.get("use_dora"):
            tensors[f"{key}magnitude_vector"] = np.ones(outputs, np.float32)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, **options}
    return save_folder(folder, tensors, "adapter_config.json", config)


def gpt2(scratch: Path) -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    weights = fa.load(checkpoint("openai-community/gpt2"))
    config = json.loads(Path(hf_hub_download("openai-community/gpt2", "config.json")).read_text())
    base = save_folder(scratch / "base", weights, "config.json", config)
    shapes = {
        f"transformer.{name.removesuffix('.weight')}": x.shape[::-1]
        for name, x in weights.select("*.c_*.weight").items()
    }
    targets = ["c_attn", "c_fc", "c_proj"]
    adapter = adapter_for(scratch / "adapter", shapes, target_modules=targets, fan_in_fan_out=True)
    outs = [scratch / "ours", scratch / "theirs"]
    results: list[list[tuple[float, float]]] = [[], []]
    for _ in range(3):
        for script, out, found in zip([(OURS, CONVERT), (PEFT, MERGE)], outs, results, strict=True):
            shutil.rmtree(out, ignore_errors=True)
            found.append(in_fresh_process(*script, base, out, "--lora", adapter))
    theirs = fa.load(outs[1]).rename(lambda name: name.removeprefix("transformer."))
    assert fa.compare(fa.load(outs[0]).select(*theirs), theirs, atol=1e-5).ok
    seconds = [statistics.median(t for t, _ in found) for found in results]
    peaks = [max(peak for _, peak in found) for found in results]
    work = "fold a rank-16 adapter on all linear layers into gpt2, folder to folder"
    yield Row(work, seconds[0], "PEFT, also synced", seconds[1], 2)
    yield Row(work, peaks[0], "PEFT", peaks[1], None, "MiB")


def layer_rows(gigabytes: float, row_bytes: int) -> dict[str, int]:
    rows = int(gigabytes * 1e9) // row_bytes
    return {"huge": rows * 6 // 10} | {f"layer.{i}": rows // 100 for i in range(40)}


def adapted(folder: Path, gigabytes: float) -> Iterator[tuple[str, list[Any]]]:
    layers = layer_rows(gigabytes, 4 * WIDTH)
    weights = {f"{name}.weight": noise(rows, 0) for name, rows in layers.items()}
    save_folder(folder / "base", weights, "config.json", {})
    shapes = {name: (rows, WIDTH) for name, rows in layers.items()}
    yield "LoRA", ["--lora", adapter_for(folder / "lora", shapes)]
    yield "DoRA", ["--lora", adapter_for(folder / "dora", shapes, use_dora=True)]


def float8(folder: Path, gigabytes: float) -> Iterator[tuple[str, list[Any]]]:
    weights = {}
    for name, rows in layer_rows(gigabytes, 2 * WIDTH).items():
        weights[f"{name}.weight"] = (noise(rows, 0) * 1000).astype("float8_e4m3fn")
        weights[f"{name}.weight_scale_inv"] = noise(-(-rows // 128), 1, WIDTH // 128)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save_folder(folder / "base", weights, "config.json", {"quantization_config": settings})
    yield "float8 in blocks to bfloat16", ["--dtype", "bfloat16"]


def int4(folder: Path, gigabytes: float) -> Iterator[tuple[str, list[Any]]]:
    weights: dict[str, Any] = {}
    for name, rows in layer_rows(gigabytes, 2 * WIDTH).items():
        words = fa.blockwise(lambda x: x.view(np.int32), noise(rows, 0, WIDTH // 8))
        weights[f"{name}.weight_packed"] = words
        weights[f"{name}.weight_scale"] = noise(rows, 1, WIDTH // 128).astype("bfloat16")
        weights[f"{name}.weight_shape"] = np.array([rows, WIDTH])
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = {"quantization_config": settings | {"config_groups": {"all": group}}}
    save_folder(folder / "base", weights, "config.json", config)
    yield "4 bits in groups to bfloat16", ["--dtype", "bfloat16"]


def mixture(layers: int, hidden: int, width: int) -> tuple[fa.WeightMap, dict[str, Any], Any, Any]:
    """Return fused experts, the shapes of the same experts apart, an adapter and its config."""
    fused, separate, adapter = fa.WeightMap(), {}, {}
    fused.config = MIXTURE
    shapes = {
        "gate_proj": (width, hidden),
        "up_proj": (width, hidden),
        "down_proj": (hidden, width),
    }
    for module in (f"model.layers.{i}.mlp.experts" for i in range(layers)):
        for name, wrapper, outputs, inputs in [
            ("gate_up_proj", ".base_layer", 2 * width, hidden),
            ("down_proj", "", hidden, width),
        ]:
            values = noise(EXPERTS * outputs, 0, inputs).astype("bfloat16")
            fused[f"{module}.{name}"] = values.reshape(EXPERTS, outputs, inputs)
            key = f"base_model.model.{module}{wrapper}.lora_"
            adapter[f"{key}A.weight"] = noise(EXPERTS * RANK, 1, inputs)
            adapter[f"{key}B.weight"] = noise(outputs, 2, EXPERTS * RANK)
        separate |= {
            f"{module}.{i}.{n}.weight": x for i in range(EXPERTS) for n, x in shapes.items()
        }
    config = {"r": RANK, "lora_alpha": 32, "target_parameters": ["gate_up_proj", "down_proj"]}
    return fused, separate, adapter, config


def fused_experts(
    folder: Path, gigabytes: float, apart: bool = False
) -> Iterator[tuple[str, list[Any]]]:
    fused, separate, adapter, config = mixture(round(2 * gigabytes), HIDDEN, EXPERT_WIDTH)
    fa.save(fa.align(fused, separate) if apart else fused, folder / "base")
    path = save_folder(folder / "lora", adapter, "adapter_config.json", config)
    yield f"LoRA on {EXPERTS} {'separate' if apart else 'fused'} experts", ["--lora", path]


def separate_experts(folder: Path, gigabytes: float) -> Iterator[tuple[str, list[Any]]]:
    return fused_experts(folder, gigabytes, apart=True)


def many_names() -> Iterator[Row]:
    """Time the planning alone, since the results are lazy."""

    def plan(base: fa.WeightMap, like: fa.WeightMap, adapter: Any, config: Any) -> None:
        fa.align(fa.apply_lora(base, adapter, config=config), like)

    runners, counts = [], []
    for layers in 7, 70:
        fused, separate, adapter, config = mixture(layers, 8, 2)
        runners.append(partial(plan, fa.align(fused, separate), fused, adapter, config))
        counts.append(len(separate))
    small, large = race(*runners, rounds=1)
    work = f"plan a fold into {counts[1]:,} separate expert matrices, and align the result"
    yield Row(work, large, f"{counts[0]:,} matrices, scaled up", 10 * small, 2 / 3)


def bounds(
    scratch: Path,
    makers: Iterable[Any] = (adapted, float8, int4),
    limit: int = 150,
    detail: str = ", 60% of it in one tensor",
) -> Iterator[Row]:
    """The sizes are of what is written, and `limit` is in MiB."""
    sizes = (0.5, 5)
    for make in makers:
        seconds: dict[str, list[float]] = {}
        for gigabytes in sizes:
            folder = scratch / make.__name__
            folder.mkdir()
            for name, options in make(folder, gigabytes):
                paths = folder / "base", folder / "out"
                taken, peak = in_fresh_process(OURS + COLD, CONVERT, *paths, *options)
                shutil.rmtree(folder / "out")
                seconds.setdefault(name, []).append(taken)
                work = f"{name}, {gigabytes} GB{detail}"
                yield Row(work, peak, "the bound", limit, 1, "MiB")
            shutil.rmtree(folder)
        for name, (small, large) in seconds.items():
            # Linear time gives a ratio of 1; the target leaves a third for a disk's moods.
            linear = small * sizes[1] / sizes[0]
            yield Row(f"{name}, {sizes[1]} GB", large, f"{sizes[0]} GB, scaled up", linear, 2 / 3)


def rows(scratch: Path) -> Iterator[Row]:
    yield from gpt2(scratch)
    yield from bounds(scratch)
    yield from bounds(scratch, (fused_experts, separate_experts), 100, "")
    yield from many_names()
