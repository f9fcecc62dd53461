"""A collective save on two ranks, and a distributed checkpoint made into a model folder."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Row, in_fresh_process

_ROUNDS = 3


def _mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def _as_rank(rank: int, scratch: Path) -> None:
    """Times the saves of 1 GB, and leaves a distributed checkpoint of 2 GB."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    import float_array as fa

    torch.set_num_threads(1)  # as torchrun does
    store = dist.FileStore(str(scratch / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    sizes = {"hidden_size": 1024, "intermediate_size": 3712, "num_hidden_layers": 12}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes))
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().uniform_()
    folder = scratch / "model"

    def ours() -> None:
        if rank == 0:
            model.config.save_pretrained(folder)
        fa.save(model.state_dict(), folder)

    def gathered() -> None:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_model_state_dict(model, options=options)
        if rank == 0:
            model.save_pretrained(folder, state_dict=state)

    def synced() -> None:
        gathered()
        if rank == 0:
            with open(folder / "model.safetensors", "rb") as file:
                os.fsync(file.fileno())

    def measured(save: Callable[[], None]) -> tuple[float, float]:
        dist.barrier()  # first, because it can free a tensor that the previous gather left
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, start = _mib("VmRSS"), time.perf_counter()
        save()
        dist.barrier()
        found = time.perf_counter() - start, _mib("VmHWM") - before
        if rank == 0:
            shutil.rmtree(folder)
        return found

    rounds = [[measured(save) for save in (ours, gathered, synced)] for _ in range(_ROUNDS + 1)]
    (scratch / f"rank-{rank}.json").write_text(json.dumps(rounds))
    state = {"model": model.state_dict(), "ema": model.state_dict()}
    dcp.save(state, checkpoint_id=scratch / "dcp")
    dist.destroy_process_group()


def _collective(scratch: Path) -> Iterator[Row]:
    command = [sys.executable, "-m", "benchmarks.bench_ranks", scratch]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    ranks = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    first, second = (json.loads((scratch / f"rank-{i}.json").read_text()) for i in range(2))
    ours, gathered, synced = (statistics.median(r[i][0] for r in first[1:]) for i in range(3))
    work, peer = "collective save of 1 GB on two ranks, synced", "gather and `save_pretrained`"
    yield Row(work, ours, f"{peer}, not synced", gathered, 1.5)
    yield Row("the same", ours, f"{peer}, also synced", synced, 1.5)
    most, theirs = (max(r[i][1] for r in first + second) for i in range(2))
    work = "the most that a rank holds beyond its part"
    yield Row(work, max(most, 1), "100 MiB", 100, 1, "MiB")
    yield Row("the same", max(most, 1), peer, theirs, None, "MiB")


def _convert(scratch: Path) -> Iterator[Row]:
    """Each in a fresh process, whose imports are not timed."""
    ours = "from float_array.cli.main import main", "assert main(['convert', *sys.argv[1:]]) == 0"
    peer = "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save"
    call = "dcp_to_torch_save(sys.argv[1], sys.argv[2] + '/model.pt')"
    found: list[list[tuple[float, float]]] = [[], []]
    for _ in range(_ROUNDS):
        for code, results in zip((ours, (peer, call)), found, strict=True):
            (scratch / "out").mkdir()
            results.append(in_fresh_process(*code, scratch / "dcp", scratch / "out"))
            shutil.rmtree(scratch / "out")
    seconds, peer_seconds = (statistics.median(s for s, _ in results) for results in found)
    mib, peer_mib = (max(peak for _, peak in results) for results in found)
    work = "distributed checkpoint of 2 GB to a model folder, synced"
    yield Row(work, seconds, "`dcp_to_torch_save`, not synced", peer_seconds, 2)
    yield Row("its peak memory", mib, "100 MiB", 100, 1, "MiB")
    yield Row("the same", mib, "`dcp_to_torch_save`", peer_mib, None, "MiB")


def rows(scratch: Path) -> Iterator[Row]:
    yield from _collective(scratch)
    yield from _convert(scratch)


if __name__ == "__main__":
    _as_rank(int(sys.argv[2]), Path(sys.argv[1]))
