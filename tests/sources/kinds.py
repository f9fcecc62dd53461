"""Builders for the kinds of `Source` that come from files, formats and model operations.

Each takes a float32 matrix of integers from -8 to 7, whose width is a multiple of 128, and an empty
folder. It returns an array, and the values that NumPy computes for it.
"""

import json
import re
from importlib import import_module

import gguf
import ml_dtypes
import numpy as np

import float_array as fa
from float_array.models.lora.math import GroupCache, merged_experts
from float_array.models.quant.bitsandbytes import TABLES
from float_array.sources.base import Source
from tests.platforms import optional
from tests.support import ROOT, file_tensor

torch = optional("torch")

LORA_CONFIG = {"r": 2, "lora_alpha": 2}


def gathered(values, folder):
    order = np.random.default_rng(0).permutation(len(values))
    return file_tensor(folder / "x", values)[order], values[order]


def reshaped_transpose(values, folder):
    x = file_tensor(folder / "x", values.T).T
    return x.reshape(2 * len(values), -1), values.reshape(2 * len(values), -1)


def concatenated(values, folder):
    x = file_tensor(folder / "x", values.T).T
    return fa.concatenate([x[:, :99], values[:, 99:]], 1), values


def strided_file(values, folder):
    torch.save({"x": torch.from_numpy(values).repeat_interleave(2, 1)[:, ::2]}, folder / "x.pt")
    return fa.load(folder / "x.pt")["x"], values


def from_npz(values, folder):
    np.savez(folder / "x.npz", x=values)
    return fa.load(folder / "x.npz")["x"]


def distributed_checkpoint(values, folder):
    dcp = optional("torch.distributed.checkpoint")
    dcp.save({"x": torch.from_numpy(values)}, checkpoint_id=folder, no_dist=True)
    return fa.load(folder)["x"], values


def delta(values, folder):
    with fa.Channel(folder, deltas=True) as channel:
        channel.publish({"x": np.where(np.arange(values.shape[1]) == 7, 0, values)})
        channel.publish({"x": values})
    return fa.load(folder)["x"], values


def transposed_memmap(values, folder):
    np.save(folder / "x.npy", values)
    return fa.chunked(np.load(folder / "x.npy", "r")).T, values.T


def quantized_gguf(values, folder):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(values, kind)
    writer = gguf.GGUFWriter(folder / "x.gguf", "test")
    writer.add_tensor("x", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return fa.load(folder / "x.gguf")["x"], gguf.dequantize(blocks, kind)


def small_scales(*shape):
    """Return scales that differ between groups, and whose products with codes are exact."""
    return np.random.default_rng(0).integers(1, 4, shape).astype(np.float32)


def packed_integers(values, bits):
    rows, columns = values.shape
    codes = (values + (1 << bits - 1)).astype(np.uint32).reshape(rows, -1, 32 // bits)
    codes <<= np.arange(0, 32, bits, np.uint32)
    scales = small_scales(rows, columns // 128)
    packed = {
        "q.weight_packed": codes.sum(-1, np.uint32).view(np.int32),
        "q.weight_scale": scales,
        "q.weight_shape": np.array(values.shape),
    }
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "group_size": 128}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["config_groups"] = {"0": group}
    weight = fa.dequantize(packed, "float32", config=config)["q.weight"]
    return weight, values * scales.repeat(128, 1)


def quantized_and_dequantized(values, _):
    name, scales = "model.layers.0.mlp.up_proj.weight", small_scales(len(values), 1)
    unscaled = values.clip(-7, 7)
    unscaled[:, ::128] = -7.5  # the largest magnitude of a group is 7.5 times its scale
    quantized = fa.quantize({name: unscaled * scales}, "int4", group_size=128)
    return fa.dequantize(quantized, "float32")[name], unscaled.round() * scales


def nested_nf4(values, _):
    codes, count = (values + 8).astype(np.uint8).ravel(), values.size // 64
    scale_codes = np.arange(count).astype(np.uint8)
    table, outer = np.arange(256, dtype=np.float32) / 256, small_scales(-(-count // 48))
    state = {"shape": values.shape, "blocksize": 64, "nested_blocksize": 48, "nested_offset": 0.5}
    state_bytes = np.frombuffer(json.dumps(state).encode(), np.uint8)
    stored = {
        "q.weight": (codes[::2] << 4 | codes[1::2])[:, None],
        "q.weight.absmax": scale_codes,
        "q.weight.nested_quant_map": table,
        "q.weight.nested_absmax": outer,
        "q.weight.quant_state.bitsandbytes__nf4": state_bytes,
    }
    scales = table[scale_codes] * outer.repeat(48)[:count] + 0.5
    expected = (TABLES["nf4"][codes] * scales.repeat(64)).reshape(values.shape)
    return fa.dequantize(stored, "float32")["q.weight"], expected


def gpt_oss_expert(values, _):
    codes = (values + 8).astype(np.uint8).reshape(1, len(values), -1, 32)
    exponents = small_scales(*codes.shape[:-1]).astype(np.uint8)
    stored = {"e_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "e_scales": 127 + exponents}
    weight = fa.dequantize(stored, "float32", config={"quant_method": "mxfp4"})["e"]
    expected = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * (1 << exponents)[..., None]
    return weight[0], expected.reshape(values.shape).T


def expert_lora(values, _):
    count, rank, experts = 4, 2, values.reshape(4, -1, values.shape[1])
    a, b = values[: count * rank], values[: experts.shape[1], : count * rank]
    merged = merged_experts("e", *map(fa.FloatBuffer, (experts, a, b)), 2.0, False, GroupCache())
    updates = [b[:, e::count] @ a[e * rank : (e + 1) * rank] for e in range(count)]
    return merged.reshape(values.shape), values + 2 * np.concatenate(updates)


def as_words(values):
    """Return 32-bit words in which all eight 4-bit codes depend on `values`."""
    return values.astype(np.int32) * np.int32(0x09E3779B)


def awq(values, remote):
    """Decode an AWQ layer whose codes are computed from `remote`, a remote copy of `values`."""
    inputs, outputs = values.shape
    words, scales = as_words(values[:, : outputs // 8]), small_scales(inputs // 16, outputs)
    stored = {
        "q.qweight": fa.blockwise(as_words, remote[:, : outputs // 8], dtype=np.int32),
        "q.qzeros": words[::16],
        "q.scales": scales,
    }
    config = {"quant_method": "awq", "version": "gemm", "group_size": 16}
    shifts = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7])
    codes = (words[..., None] >> shifts & 15).reshape(values.shape).astype(np.float32)
    expected = (codes - codes[::16].repeat(16, 0)) * scales.repeat(16, 0)
    return fa.dequantize(stored, "float32", config=config)["q.weight"], expected.T


def lora(values, remote):
    """Apply a LoRA. Unlike the other builders, this takes a remote copy of `values`."""
    factors = {"q.lora_A.weight": remote[:2], "q.lora_B.weight": values[:, :2]}
    merged = fa.apply_lora({"q.weight": values}, factors, config=LORA_CONFIG)
    return merged["q.weight"], values + values[:, :2] @ values[:2]


def dora(values, remote):
    """Apply a DoRA. Unlike the other builders, this takes a remote copy of `values`."""
    unit = np.zeros_like(values)
    unit[:, 0] = 1  # each row has the norm 1, which DoRA divides by
    factors = {"q.lora_A.weight": remote[:2], "q.lora_B.weight": 0 * values[:, :2]}
    factors["q.lora_magnitude_vector"] = values[:, 0]
    merged = fa.apply_lora({"q.weight": unit}, factors, config=LORA_CONFIG | {"use_dora": True})
    return merged["q.weight"], unit * values[:, :1]


BUILDERS = {
    "loaded": lambda v, folder: (file_tensor(folder / "x", v), v),
    "gathered": gathered,
    "reshaped transpose": reshaped_transpose,
    "joined": concatenated,
    "strided file": strided_file,
    "swapped": lambda v, folder: (from_npz(v.astype(">f4"), folder), v),
    "fortran file": lambda v, folder: (from_npz(np.asfortranarray(v), folder), v),
    "distributed": distributed_checkpoint,
    "delta": delta,
    "transposed memmap": transposed_memmap,
    "gguf": quantized_gguf,
    "scaled transpose": lambda v, _: (fa.chunked(v).T * 2, v.T * 2),
    "callback": lambda v, _: (fa.from_chunks(v.__getitem__, v.shape).T, v.T),
    "matmul": lambda v, _: (fa.chunked(v[:, :4]) @ v[:4], v[:, :4] @ v[:4]),
    "int4": lambda v, _: packed_integers(v, 4),
    "int8": lambda v, _: packed_integers(v, 8),
    "quantized": quantized_and_dequantized,
    "nested nf4": nested_nf4,
    "gpt-oss": gpt_oss_expert,
    "expert lora": expert_lora,
    "slerp": lambda v, _: (fa.merge([{"x": v}, {"x": v}], "slerp")["x"], v),
}
REMOTE_BUILDERS = {"remote": lambda v, remote: (remote, v), "lora": lora, "dora": dora, "awq": awq}


def sources_in(*roots):
    """Return every source in the graphs of `roots`, including the roots."""
    found, todo = {}, list(roots)
    while todo:
        node = todo.pop()
        if isinstance(node, list | tuple):
            todo += node
        elif isinstance(node, dict):
            todo += node.values()
        elif isinstance(node, Source) and id(node) not in found:
            found[id(node)] = node
            todo += [*vars(node).values(), node.resolve_nowait()]
    return list(found.values())


def kinds_missing_from(sources):
    """Return the library's subclasses of `Source` that none of `sources` is an instance of."""
    for path in (ROOT / "src").rglob("[a-z]*.py"):
        is_portable = "system" not in path.relative_to(ROOT).parts
        if is_portable and re.search(r"^class .*\)", path.read_text("utf-8"), re.MULTILINE):
            import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))
    kinds, todo = set(), [Source]
    while todo:
        kinds.add(kind := todo.pop())
        todo += kind.__subclasses__()
    ours = {kind for kind in kinds if kind.__module__.startswith("float_array.")}
    return ours - {kind for source in sources for kind in type(source).__mro__}
