"""Hand-offs to and from torch, against safetensors' own."""

from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file

import float_array as fa
from benchmarks.harness import Row, checkpoint, race


def rows(scratch: Path) -> Iterator[Row]:
    path, tiny = checkpoint("HuggingFaceTB/SmolLM2-135M"), scratch / "tiny.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tiny_state = {name: x[(slice(8),) * x.ndim].clone() for name, x in state.items()}
    fa.save(tiny_state, tiny)
    wrap, wrap_tiny, export, export_tiny, peer = race(
        lambda: fa.WeightMap(state),
        lambda: fa.WeightMap(tiny_state),
        lambda: fa.to_torch(fa.load(path)),
        lambda: fa.to_torch(fa.load(tiny)),
        lambda: load_file(path),
        rounds=25,
    )
    same = "the same, with at most 64 values a tensor"
    yield Row("wrap SmolLM2's state_dict", wrap, "load_file", peer, 0.5)
    yield Row("wrap SmolLM2's state_dict", wrap, same, wrap_tiny)
    yield Row("load SmolLM2 and export it to torch", export, "load_file", peer, 0.5)
    yield Row("load SmolLM2 and export it to torch", export, same, export_tiny)

    ours, peer = race(
        lambda: fa.to_torch(fa.load(path), out=state),
        lambda: [state[name].copy_(tensor) for name, tensor in load_file(path).items()],
    )
    yield Row("load SmolLM2 into existing tensors", ours, "load_file, copy_", peer)

    gpt2 = checkpoint("openai-community/gpt2")
    ours, peer = race(
        lambda: fa.to_torch(fa.load(gpt2)),
        lambda: {name: tensor.clone() for name, tensor in load_file(gpt2).items()},
        rounds=3,
    )
    yield Row("load the misaligned gpt2 as aligned tensors", ours, "load_file, clone", peer)
