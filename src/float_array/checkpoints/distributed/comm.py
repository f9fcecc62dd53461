"""Messages between the ranks of a process group, beside its own collectives and in any thread.

They go over gloo connections of our own. Each conversation has a tag, so that several can be under
way at once; and when a rank dies its connections close, which ends every wait for it.
"""

import json
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from float_array._runtime.pool import pool

_TAGS = 1 << 30

_networks: WeakKeyDictionary[Any, tuple[Any, "count[int]"]] = WeakKeyDictionary()


class RankComm:
    """All ranks of the group make theirs in the same order. The first waits for them all."""

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise RuntimeError("A collective save needs torch.distributed.init_process_group().")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"group is a process group that this rank is in, not {group!r}. "
                "Call this on the members of the group alone."
            )
        self.rank: int = group.rank()
        self.numbers: list[int] = dist.get_process_group_ranks(group)  # as the job counts them
        self.world_size: int = dist.get_world_size()
        if group not in _networks:
            dist.barrier(group)  # which notices a dead rank, where connecting would only time out
            # ProcessGroup.get_group_store() is public, but first appears in torch 2.9.
            shared = dist.distributed_c10d._get_process_group_store(group)
            store = dist.PrefixStore("float_array", shared)
            network = dist.ProcessGroupGloo(store, self.rank, group.size(), dist.default_pg_timeout)
            _networks[group] = network, count()
        self._network, tags = _networks[group]
        self._tag = next(tags) % _TAGS

    def send(self, rank: int, message: Any) -> None:
        """Waits until `rank` takes it. Raises ConnectionError."""
        content = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        self._move(self._network.send, torch.tensor([len(content)], device="cpu"), rank)
        self._move(self._network.send, content, rank)

    def receive(self, rank: int) -> Any:
        """Waits. Raises ConnectionError."""
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._move(self._network.recv, size, rank)
        content = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._move(self._network.recv, content, rank)
        return json.loads(content.numpy().tobytes())

    def _move(self, start: Any, tensor: Any, rank: int) -> None:
        pool.release_slot()  # or later saves might fill the pool, and keep out the one that is due
        try:
            start([tensor], rank, self._tag).wait()
        except RuntimeError as error:
            raise ConnectionError(
                f"Rank {self.numbers[rank]} has died, or did not join the save in time. The "
                "checkpoint is whole, old or new. Every rank of the group must make this call."
            ) from error
