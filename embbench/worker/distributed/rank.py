"""One rank of `dist`. Forward is lookup, then all-to-all; backward is the reverse."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from embbench.backends.protocol import to_device
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.sources.traces.replay import load_batches
from embbench.worker.clocks import devices
from embbench.worker.clocks.clock import Clock, Stopwatch
from embbench.worker.distributed.blocks import from_blocks, to_blocks
from embbench.worker.distributed.collectives import Group
from embbench.worker.distributed.stages import CpuStages, Stages
from embbench.worker.kernel import Inputs, LoadedBackend, Lookup
from embbench.worker.loading import load_backend
from embbench.worker.messages import Membership, Task
from embbench.worker.phases import Iteration
from embbench.worker.verify.checks import (
    check_output,
    numbers_to_check,
)
from embbench.workload.draws import Ints
from embbench.workload.sharding import (
    exchange_elements,
    features_by_owner,
    part_of,
    select,
    split_columns,
)
from embbench.workload.spec import Workload


class Rank:
    def __init__(self, task: Task, member: Membership, device: torch.device, clock: Clock) -> None:
        shards = split_columns(task.workload, member.shard_owners)
        self._workload = workload = shards.workload
        self._owners = shards.owners
        self._member = member
        self._device = device
        self._whole_batches = load_batches(task.workload)
        if workload is not task.workload:
            self._whole_batches = [select(batch, shards.features) for batch in self._whole_batches]
        self._owned = features_by_owner(workload, shards.owners)
        self._nothing = torch.empty(0, dtype=TORCH_DTYPES[workload.output_dtype], device=device)
        self.batches = len(self._whole_batches)
        self.kernel = self._own_kernel(task.target)
        self.group = Group(member, device, task.settings.timeout_s)
        warm = devices.clock_for(device, "warm", watched=False, cores=task.settings.threads)
        self.stages = (CpuStages if device.type == "cpu" else Stages)(clock, warm, self.group)
        self.stopwatch: Stopwatch = self.stages

    def _own_kernel(self, target: str) -> LoadedBackend | None:
        if not (features := self._owned[self._member.rank]):
            return None
        part = part_of(self._workload, features)
        tables = Tables(self._workload, self._device, part.tables)
        batches = [select(batch, features) for batch in self._whole_batches]
        return LoadedBackend(load_backend(target), part.workload, tables, batches, self._device)

    def now(self) -> float:
        return self.group.wait_for_all()

    def check_exchange(self, process: int) -> None:
        """What arrives is a VBE output of this rank's samples, features in their owners' order."""
        in_order = [feature for features in self._owned for feature in features]
        arriving = part_of(replace(self._workload, layout="vbe"), in_order).workload
        tables = Tables(self._workload, self._device)
        lookups = {number: len(batch.indices) for number, batch in enumerate(self._whole_batches)}
        for number in numbers_to_check(lookups, process):
            lookup = None
            if self.kernel and number in self.kernel.inputs:
                lookup = Lookup(self.kernel.backend, self.kernel.inputs[number].batch)
            iteration = self._iteration(number, lookup)
            iteration.forward()
            own = select(self._whole_batches[number], in_order, self._member.rank)
            batch = to_device(arriving, own, self._device)
            inputs = Inputs(arriving, own, batch)
            rank = self._member.rank
            check_output(inputs, iteration.arrived, tables.exact_rows, process, rank)

    def iteration(self, number: int, lookup: Lookup | None, trains: bool) -> Iteration:
        iteration = self._iteration(number, lookup)
        if trains:
            iteration.hand_out_gradient()
        return iteration

    def _iteration(self, number: int, lookup: Lookup | None) -> "_RankIteration":
        member, matrix = self._member, self._whole_batches[number].matrix
        sent, received = exchange_elements(self._workload, self._owners, matrix, member.rank)
        own = None
        if self.kernel and lookup:
            own = _OwnLookup(lookup, self.kernel.workload, matrix[self._owned[member.rank]])
        return _RankIteration(self, own, self._nothing, sent.tolist(), received.tolist())


@dataclass(frozen=True)
class _OwnLookup:
    """This rank's tables, looked up for the samples of all ranks."""

    lookup: Lookup
    workload: Workload
    matrix: Ints

    def forward(self) -> torch.Tensor:
        self.lookup.forward()
        return to_blocks(self.workload, self.matrix, self.lookup.output)

    def gradient_blocks(self) -> torch.Tensor:
        return to_blocks(self.workload, self.matrix, self.lookup.gradient)

    def backward(self, blocks: torch.Tensor) -> None:
        self.lookup.gradient = from_blocks(self.workload, self.matrix, blocks)
        self.lookup.backward()


class _RankIteration:
    def __init__(
        self,
        rank: Rank,
        own: _OwnLookup | None,
        nothing: torch.Tensor,
        sent: list[int],
        received: list[int],
    ) -> None:
        self._run = rank.stages.run
        self._wait = rank.group.wait_for_all
        self._to_readers = partial(rank.group.exchange, sent=sent, received=received)
        self._to_owners = partial(rank.group.exchange, sent=received, received=sent)
        self._own = own
        self._nothing = nothing

    def hand_out_gradient(self) -> None:
        """A table's owner chooses its gradient, and so knows what the timed exchange must bring
        back.
        """
        blocks = self._own.gradient_blocks() if self._own else self._nothing
        self._gradient = self._to_readers(blocks)

    def forward(self) -> None:
        blocks = self._run("lookup", self._look_up)
        self._run("waiting", self._wait)
        self.arrived = self._run("exchange", partial(self._to_readers, blocks))

    def backward(self) -> None:
        blocks = self._run("exchange", partial(self._to_owners, self._gradient))
        self._run("lookup", partial(self._update, blocks))
        self._run("waiting", self._wait)

    def _look_up(self) -> torch.Tensor:
        return self._own.forward() if self._own else self._nothing

    def _update(self, blocks: torch.Tensor) -> None:
        if self._own:
            self._own.backward(blocks)
