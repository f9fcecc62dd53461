"""What test_collective.py runs on four ranks. Each `check_` function runs on all, in order."""

import errno
import fcntl
import json
import os
import signal
import sys
import threading
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map_only

import float_array as fa
from float_array.checkpoints.distributed import save as collective
from float_array.cli.main import main
from float_array.storage.local_file import LocalFile
from float_array.storage.registry import STORES
from float_array.storage.store import Location, Store, Transaction
from tests.support import PATIENCE, same_weights

WORLD = 4
IS_OLD = torch.__version__ < "2.9"  # as in `make test-oldest`


class Run:
    """One rank's view of the job."""

    def __init__(self, rank):
        self.rank = rank
        self.line = init_device_mesh("cpu", (WORLD,))
        self.grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        self.state = self.trained(0)
        self.whole = gathered(self.state)

    def trained(self, seed):
        """Model and optimizer under FSDP2 over tensor parallel, and other layouts beside them."""
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 5))
        parallelize_module(model, self.grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=self.grid["dp"])
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():  # older torch cannot run FSDP2's forward on a CPU
            parameter.grad = parameter.detach().sin()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        others = {
            "uneven": self.sharded(torch.randn(5, 3)),  # the last rank has none of it
            "columns": self.sharded(torch.randn(3, 7).bfloat16(), Shard(1)),
            "blocks": distribute_tensor(torch.randn(3, 5, 3), self.grid, [Shard(2), Shard(1)]),
            "hybrid": distribute_tensor(torch.randn(7) > 0, self.grid, [Replicate(), Shard(0)]),
            "scalar": self.sharded(torch.randn(()), Replicate()),
            "transposed": self.sharded(torch.randn(8, 3)).t(),
            "plain": torch.randn(4),
        }
        return {"model": weights, "optimizer": moments, "others": others, "step": 1}

    def sharded(self, x, placement=None):
        return distribute_tensor(x, self.line, [placement or Shard(0)])

    def filled(self, value):
        return {"w": self.sharded(torch.full((8, 2), float(value)))}


def gathered(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def holds(path, value):
    return bool((fa.load(path)["w"].data() == value).all())


def check_load_reads_what_dcp_saved_with_and_without_collectives(run):
    expected = fa.WeightMap.from_nested(run.whole)
    dcp.save(run.state["model"], checkpoint_id="model")  # for the test of convert
    ways = {"together": {}} | ({} if IS_OLD else {"apart": {"use_collectives": False}})
    for folder, options in ways.items():
        dcp.save(run.state, checkpoint_id=folder, **options)
        dist.barrier()
        same_weights(loaded := fa.load(folder), expected)
        assert (
            loaded.to_nested()["optimizer"]["param_groups"]
            == (run.whole["optimizer"]["param_groups"])
        )
    dist.barrier()
    if run.rank == 0 and not IS_OLD:
        os.unlink("apart/__3.metadata")
        with pytest.raises(fa.FormatError, match="do not cover it"):
            fa.load("apart")


def check_the_files_equal_those_of_one_process_byte_for_byte(run):
    for size in (None, 300, 200, None):  # each replaces the one before
        options = {"max_shard_size": size, "metadata": {"a": "b"}}
        fa.save(run.state, "ranks", **options)
        fa.save(run.whole, f"alone-{run.rank}", **options)
        assert files("ranks") == files(f"alone-{run.rank}")
        assert (len(files("ranks")) > 2) == (size is not None)


def check_tensors_of_many_blocks_are_written_at_the_right_offsets(run):
    x = torch.arange(1500 * 3001, dtype=torch.float32).reshape(1500, 3001)
    state = {"rows": run.sharded(x), "columns": run.sharded(x, Shard(1)), "t": run.sharded(x).t()}
    fa.save(state, "large.safetensors")
    same_weights(fa.load("large.safetensors"), fa.WeightMap({"rows": x, "columns": x, "t": x.T}))


def check_out_fills_dtensors_from_either_kind_of_checkpoint(run):
    fa.save(run.state, "ours")
    dcp.save(run.state, checkpoint_id="theirs")
    for folder in ("ours", "theirs"):
        fa.to_torch(fa.load(folder), out=(state := run.trained(1)))
        same_weights(*map(fa.WeightMap.from_nested, (gathered(state), run.whole)))


def check_out_reads_only_the_part_of_this_rank(run):
    fa.save({"w": run.sharded(torch.ones(400, 100))}, "w")
    weights, out = fa.load("w", mmap=False), {"w": run.sharded(torch.zeros(400, 100))}
    with mock.patch.object(
        LocalFile, "read_runs", autospec=True, wraps=LocalFile.read_runs
    ) as read:
        fa.to_torch(weights, out=out)
    assert sum(len(call.args[4]) for call in read.call_args_list) == 100 * 100 * 4
    with pytest.raises(fa.ShapeError, match=r"shape \(100, 100\), not \(400, 100\)"):
        fa.to_torch({"w": torch.ones(100, 100)}, out=out)


def check_a_tied_weight_needs_one_name_even_where_its_part_is_empty(run):
    model = torch.nn.Sequential(*[torch.nn.Linear(4, 3, bias=False) for _ in "ab"])
    model[1].weight = model[0].weight
    fully_shard(model, mesh=run.line)
    fa.to_torch({"0.weight": torch.ones(3, 4)}, out=model.state_dict())
    assert (model[1].weight.full_tensor() == 1).all()


def check_each_rank_gets_its_own_plain_tensors_and_values_back(run):
    def state(n):
        rng = torch.full((3 + n,), n)
        return {**run.filled(0), "rng": rng, "same": torch.ones(2), "position": n + 7}

    fa.save(state(run.rank), "a")
    fa.save_async(state(run.rank), "a", max_shard_size=16).result()
    with fa.Channel("run") as channel:
        channel.publish(state(run.rank))
    if run.rank == 0:
        assert main(["convert", "a", "copy"]) == main(["verify", "run"]) == 0
    dist.barrier()
    for weights in (fa.load("a"), fa.load("copy"), fa.load("run"), channel.get().weights):
        tree = weights.to_nested()
        assert tree["rng"].tolist() == [run.rank] * (3 + run.rank)
        assert tree["position"] == run.rank + 7 and "float_array.ranks" not in weights.metadata
    with mock.patch.object(dist, "is_initialized", lambda: False):
        assert fa.load("a").to_nested()["position"] == 7
    assert len(list(Path("a").glob("*.ranks-*"))) == 1
    dist.barrier()
    fa.save(state(0), "a")
    assert os.listdir("a") == ["model.safetensors"]


def check_fsdp_over_tensor_parallel_takes_any_number_of_rows(run):
    for rows in (8,) if IS_OLD else (5, 7, 9, 11, 13):  # old torch refuses uneven rows
        whole, model = torch.arange(2.0 * rows).reshape(-1, 2), torch.nn.Module()
        model.w = torch.nn.Parameter(distribute_tensor(whole, run.grid["tp"], [Shard(0)]))
        state = fully_shard(model, mesh=run.grid["dp"]).state_dict()
        fa.save(state, "rows")
        same_weights(fa.load("rows"), {"w": whole})
        own = state["w"].to_local().clone()
        fa.to_torch({"w": -whole}, out=state)
        assert torch.equal(state["w"].to_local(), -own)


def check_writes_that_share_a_page_cannot_be_widened_by_nfs(run):
    """The kernel widens a write unless its file has O_DSYNC or a byte-range lock."""
    pwrite, unsafe = os.pwrite, []

    def checked(fd, data, offset):
        is_locked = "POSIX" in Path(f"/proc/self/fdinfo/{fd}").read_text()
        unsafe.append(not (is_locked or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DSYNC))
        return pwrite(fd, data, offset)

    with mock.patch.object(os, "pwrite", checked):
        fa.save({"w": run.sharded(torch.ones(8, 8), Shard(1))}, "nfs.safetensors")
    assert unsafe and not any(unsafe)


def check_a_group_saves_apart_from_the_others_if_it_has_all_the_parts(run):
    mesh, row = run.grid["tp"], run.rank // 2
    state = {"w": distribute_tensor(torch.full((3, 2), row), mesh, [Shard(0)])}
    fa.save(state, f"row-{row}", group=mesh.get_group())
    assert holds(f"row-{row}", row)
    with pytest.raises(fa.ShapeError, match=r'"w" in this group do not cover'):
        fa.save(run.filled(1), f"row-{row}", group=mesh.get_group())


def check_stages_of_a_pipeline_make_one_checkpoint(run):
    mesh, stage = run.grid["tp"], run.rank // 2
    state = {f"{stage}.w": distribute_tensor(torch.full((3, 2), stage), mesh, [Shard(0)])}
    state[f"{stage}.plain"] = torch.tensor(stage)
    state["few"] = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [1, 2]), [Shard(0)])
    fa.save(state, "model")
    expected = {f"{i}.w": np.full((3, 2), i) for i in (0, 1)} | {"few": np.ones(4, np.float32)}
    same_weights(fa.load("model"), expected | {f"{i}.plain": np.int64(i) for i in (0, 1)})
    fa.to_torch(fa.load("model").select(*state), out=state)
    with pytest.raises(fa.ShapeError, match=r'Rank 2 has "model\.1\.w"'):
        fa.save({"model": state}, "tree")


def check_background_saves_keep_their_values_and_order_among_the_collectives_of_training(run):
    state, futures, held = run.filled(0), [], threading.Event()
    write = collective.write_local_shards

    def late(*arguments):
        assert run.rank != 2 or held.wait(PATIENCE)
        write(*arguments)

    with mock.patch.object(collective, "write_local_shards", late):
        for step in range(1, 21):
            state["w"].add_(1)
            futures.append(fa.save_async(state, f"slot-{step % 10}", max_pending=20))
            dist.all_reduce(total := torch.tensor(step))
            assert total == WORLD * step
        assert not any(future.done() or future.cancel() for future in futures)
        dist.barrier()
        held.set()
        while (
            not dist.all_reduce(left := torch.tensor(sum(not f.done() for f in futures))) and left
        ):
            pass
    assert [future.result() for future in futures] == [None] * 20
    assert all(holds(f"slot-{step % 10}", step) for step in range(11, 21))


def check_ranks_publish_numbered_versions_together(run):
    state = run.filled(0)
    with fa.Channel("channel") as channel:
        futures = []
        for _ in range(4):
            futures.append(channel.publish(state))
            state["w"].add_(1)
        assert [future.result() for future in futures] == [0, 1, 2, 3]
        assert channel.versions() == [2, 3] and holds("channel/2", 2) and holds("channel/3", 3)
        with pytest.raises(ValueError, match="A pin is a name"):
            channel.publish(state, pin="" if run.rank == 1 else "best").result()
        assert channel.publish(run.state, version=9).result() == 9
        same_weights(channel.get().weights, fa.WeightMap.from_nested(run.whole))
    for channel in (fa.Channel(), fa.Channel("deltas", deltas=True)):
        with pytest.raises(ValueError, match="publish from one rank"):
            channel.publish(state)


def check_a_rank_that_fails_makes_all_raise_and_leaves_the_old_checkpoint(run):
    fa.save(run.filled(1), "model")
    before = files("model")
    for failing in (0, 2):
        for save in (fa.save, lambda *arguments: fa.save_async(*arguments).result()):
            full = OSError(errno.ENOSPC, "No space left") if run.rank == failing else None
            with (
                mock.patch.object(collective, "write_local_shards", side_effect=full),
                pytest.raises(OSError, match="No space left" if full else f"on rank {failing}"),
            ):
                save(run.filled(2), "model")
            dist.barrier()  # the rank that failed does not wait for the first rank's cleanup
            assert files("model") == before
            dist.barrier()
            bad = {"x": torch.ones(1).to_sparse() if run.rank == failing else torch.ones(1)}
            with pytest.raises(fa.DTypeError, match="to_dense"):
                save(run.filled(2) | bad, "model")
    fa.save(run.filled(3), "model")
    assert holds("model", 3)


def check_what_cannot_be_saved_together_is_refused_on_every_rank(run):
    class Elsewhere(Store):
        def transaction(self, folder, like=()):
            return Transaction(self, folder)

    with (
        mock.patch.dict(STORES, toy=lambda url: Location(Elsewhere(), url)),
        pytest.raises(fa.FormatError, match="folder that they all see"),
    ):
        fa.save(run.filled(1), "toy://bucket/model")
    with pytest.raises(fa.FormatError, match="For shards, ranks or an executor"):
        fa.save(run.filled(1), "a.npz")
    with pytest.raises(ValueError, match="Rank 1 saves to"):
        fa.save(run.filled(1), f"at-{run.rank}")
    mixed = run.filled(1)["w"]
    with pytest.raises(fa.ShapeError, match=r"a DTensor .* on rank 0, and a plain .* on rank 1"):
        fa.save(run.filled(1) | {"x": torch.ones(8, 2) if run.rank else mixed}, "a")
    odd = {
        "Partial": DTensor.from_local(torch.ones(2), run.line, [Partial()]),
        "not one rectangular region": run.sharded(
            torch.arange(16.0), _StridedShard(0, split_factor=2)
        ),
    }
    for message, x in odd.items():
        with pytest.raises(fa.FloatArrayError, match=f'"x": .*{message}'):
            fa.save({"x": x}, "a")
        with pytest.raises(fa.FloatArrayError, match=f'"x": .*{message}'):
            fa.to_torch({"x": torch.ones(x.shape)}, out={"x": x})
    assert not os.listdir()


def check_a_rank_that_dies_makes_the_others_raise_and_leaves_the_old_checkpoint(run):
    """The last check. Rank 3 dies in one pair, and in the other rank 0, which commits."""
    mesh, row = run.grid["tp"], run.rank // 2
    state = {"w": distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)])}
    fa.save(state, f"row-{row}", group=mesh.get_group())
    state["w"].add_(1)
    if run.rank in (0, 3):
        collective.write_local_shards = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ConnectionError, match=f"Rank {3 * row} has died"):
        fa.save_async(state, f"row-{row}", group=mesh.get_group()).result()
    assert holds(f"row-{row}", 1)


CHECKS = {name: fn for name, fn in globals().items() if name.startswith("check_")}


def as_rank(rank, root):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    signal.alarm(4 * PATIENCE)
    store, timeout = dist.FileStore(str(root / "store"), WORLD), timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timeout)
    run = Run(rank)
    for name, check in CHECKS.items():
        (root / name).mkdir(exist_ok=True)
        os.chdir(root / name)
        dist.barrier()
        try:
            check(run)
            error = None
        except (Exception, pytest.fail.Exception):
            error = traceback.format_exc()
        (root / f"{name}-{rank}.json").write_text(json.dumps(error))


if __name__ == "__main__":  # forked, so that torch is imported once
    import torch._dynamo

    for rank in range(WORLD):
        if not os.fork():
            as_rank(rank, Path(sys.argv[1]))
            sys.exit()
    print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(WORLD)))
