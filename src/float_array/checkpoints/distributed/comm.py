"""JSON messages between the ranks of a torch process group, which any thread may send.

The messages use separate gloo connections, so they cannot interfere with the collectives of the
training loop. When a rank dies, its connections close, and every wait for that rank fails.
"""

import json
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from float_array._runtime.pool import pool

_TAGS = 1 << 30

_gloo_groups: WeakKeyDictionary[Any, tuple[Any, "count[int]"]] = WeakKeyDictionary()


class RankComm:
    """The connections that one collective save uses to exchange messages between ranks.

    Each instance has a unique message tag, so several saves can run at once. All ranks must create
    their instances in the same order. The first one for a group blocks until every rank has joined.
    """

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise RuntimeError("A collective save needs torch.distributed.init_process_group().")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"group must be a process group that this rank is in, not {group!r}. "
                "Call this only on the members of the group."
            )
        self.rank: int = group.rank()
        self.numbers: list[int] = dist.get_process_group_ranks(group)  # global ranks, by group rank
        self.world_size: int = dist.get_world_size()
        if group not in _gloo_groups:
            dist.barrier(group)  # detects a dead rank at once, where connecting would time out
            # ProcessGroup.get_group_store() is public, but first appears in torch 2.9.
            shared = dist.distributed_c10d._get_process_group_store(group)
            store = dist.PrefixStore("float_array", shared)
            gloo = dist.ProcessGroupGloo(store, self.rank, group.size(), dist.default_pg_timeout)
            _gloo_groups[group] = gloo, count()
        self._gloo, tags = _gloo_groups[group]
        self._tag = next(tags) % _TAGS

    def send(self, rank: int, message: Any) -> None:
        """Send `message` to `rank`, and block until it is received. Raises ConnectionError."""
        content = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        self._transfer(self._gloo.send, torch.tensor([len(content)], device="cpu"), rank)
        self._transfer(self._gloo.send, content, rank)

    def receive(self, rank: int) -> Any:
        """Block until `rank` sends a message, and return it. Raises ConnectionError."""
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._transfer(self._gloo.recv, size, rank)
        content = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self._transfer(self._gloo.recv, content, rank)
        return json.loads(content.numpy().tobytes())

    def _transfer(self, start: Any, tensor: Any, rank: int) -> None:
        # Otherwise later saves could fill the thread pool and block the save that all wait for.
        pool.release_slot()
        try:
            start([tensor], rank, self._tag).wait()
        except RuntimeError as error:
            raise ConnectionError(
                f"Rank {self.numbers[rank]} has died, or did not join the save in time. The "
                "checkpoint is whole, old or new. Every rank of the group must make this call."
            ) from error
