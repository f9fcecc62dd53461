"""Builders for the kinds of `Source` that come from files, formats and model operations.

Each takes a float32 matrix of integers from -8 to 7, whose width is a multiple of 128, and an empty
folder. It returns an array, and the values that NumPy computes for it.
"""

import re
from importlib import import_module

import gguf
import numpy as np
import torch

import float_array as fa
from float_array.sources.base import Source
from tests.support import ROOT, file_tensor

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
    dcp = import_module("torch.distributed.checkpoint")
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


def int4(values, _):
    rows, columns = values.shape
    codes = (values + 8).astype(np.uint32).reshape(rows, -1, 8) << np.arange(0, 32, 4, np.uint32)
    packed = {
        "q.weight_packed": codes.sum(-1, np.uint32).view(np.int32),
        "q.weight_scale": np.full((rows, columns // 128), 2, np.float32),
        "q.weight_shape": np.array(values.shape),
    }
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["config_groups"] = {"0": group}
    return fa.dequantize(packed, "float32", config=config)["q.weight"], 2 * values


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
    "int4": int4,
    "slerp": lambda v, _: (fa.merge([{"x": v}, {"x": v}], "slerp")["x"], v),
}
REMOTE_BUILDERS = {"remote": lambda v, remote: (remote, v), "lora": lora, "dora": dora}


def sources_in(*roots):
    """Return every source in the graphs of `roots`, including the roots."""
    found, todo = {}, list(roots)
    while todo:
        node = todo.pop()
        if isinstance(node, list | tuple):
            todo += node
        elif isinstance(node, Source) and id(node) not in found:
            found[id(node)] = node
            todo += [*vars(node).values(), node.resolve_nowait()]
    return list(found.values())


def kinds_missing_from(sources):
    """Return the library's subclasses of `Source` that none of `sources` is an instance of."""
    for path in (ROOT / "src").rglob("[a-z]*.py"):
        if re.search(r"^class .*\)", path.read_text(), re.MULTILINE):
            import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))
    kinds, todo = set(), [Source]
    while todo:
        kinds.add(kind := todo.pop())
        todo += kind.__subclasses__()
    ours = {kind for kind in kinds if kind.__module__.startswith("float_array.")}
    return ours - {kind for source in sources for kind in type(source).__mro__}
