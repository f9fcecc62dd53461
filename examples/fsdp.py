"""Train a small Llama with FSDP2, save it in the background, and resume on more or fewer ranks.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/fsdp.py run
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 examples/fsdp.py run --resume 3

Both commands print the same losses from step 4 on. transformers can load run/step-3 directly.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import float_array as fa

STEPS, SAVE_EVERY = 6, 3
BATCH, LENGTH, VOCABULARY = 12, 16, 50


def sharded_model() -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
    )
    model, mesh = LlamaForCausalLM(config), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def batch(step: int) -> Any:
    """Return the token ids for one step. Each row counts upwards from a random token."""
    first = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (first + torch.arange(LENGTH)) % VOCABULARY


def resume(model: Any, optimizer: Any, folder: Path) -> None:
    weights, moments = get_state_dict(model, optimizer)
    fa.to_torch(fa.load(folder), out=weights)  # each rank reads only its shard
    fa.to_torch(fa.load(folder / "optimizer.safetensors"), out=moments)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def train(run: Path, done: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH % ranks:
        raise SystemExit(f"A batch of {BATCH} cannot be shared evenly by {ranks} ranks.")
    model = sharded_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    if done:
        resume(model, optimizer, run / f"step-{done}")
    saves = []
    for step in range(done + 1, STEPS + 1):
        tokens = batch(step)[rank::ranks]
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / ranks)
        if rank == 0:
            print(f"step {step}: loss {mean:.6f}", flush=True)
        if step % SAVE_EVERY == 0:
            folder = run / f"step-{step}"
            if rank == 0:
                model.config.save_pretrained(folder)
            weights, moments = get_state_dict(model, optimizer)
            saves.append(fa.save_async(weights, folder))  # training continues during the save
            saves.append(fa.save_async(moments, folder / "optimizer.safetensors"))
    for save in saves:
        save.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("run", type=Path, help="the folder for its checkpoints")
    parser.add_argument("--resume", type=int, default=0, metavar="STEP")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    train(options.run, options.resume)
    dist.destroy_process_group()
