"""One rank's side of the process group."""

import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from embbench.worker.messages import Membership


def _store(member: Membership, timeout: timedelta) -> distributed.Store:
    if member.meeting_folder:
        store = distributed.FileStore(str(member.meeting_folder / member.group.replace("/", "-")))
        store.set_timeout(timeout)
        return store
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return distributed.PrefixStore(
        member.group, distributed.TCPStore(address, port, timeout=timeout)
    )


class Group:
    def __init__(self, member: Membership, device: torch.device, timeout_s: float) -> None:
        self.rank = member.rank
        self._device = device
        self._started = time.monotonic()
        with Path(member.progress_file).open("r+b") as file:
            self._progress = mmap.mmap(file.fileno(), 8)
        self._steps = 0
        # The runner's own deadline comes first, and names the rank.
        timeout = timedelta(seconds=2 * timeout_s + 60)
        with self._collective():
            distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=_store(member, timeout),
                rank=member.rank,
                world_size=member.world_size,
                timeout=timeout,
                device_id=device if device.type == "cuda" else None,
            )
        self._scalar = torch.zeros(1, dtype=torch.float64, device=device)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """Counts entries and exits where the runner can read them: in a hang, the culprit is
        furthest behind.
        """
        self._advance()
        yield
        self._advance()

    def _advance(self) -> None:
        self._steps += 1
        struct.pack_into("q", self._progress, 0, self._steps)

    def wait_for_all(self) -> float:
        """Returns the latest of the ranks' clocks, so that ranks which decide by it all decide
        alike.
        """
        with self._collective():
            distributed.all_reduce(
                self._scalar.fill_(time.monotonic() - self._started), distributed.ReduceOp.MAX
            )
            return self._scalar.item()

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked."""
        everyone = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
        with self._collective():
            distributed.all_gather(everyone, tensor)
        return torch.stack(everyone)

    def exchange(self, blocks: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = blocks.new_empty(sum(received))
        with self._collective():
            distributed.all_to_all_single(arrived, blocks.detach(), received, sent)
        return arrived
