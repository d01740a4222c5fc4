"""What travels between the ranks, by the collectives that TorchRec uses.

    calls                           forward          backward
    table-wise, column-wise         all-to-all       all-to-all
    row-wise                        reduce-scatter   all-gather
    sequences, however split        all-to-all       all-to-all
    data-parallel                   nothing          all-reduce of the tables' gradient

A call's output has a block for each of its readers, the ranks whose samples it has looked up. One
exchange carries the blocks of all the calls on a route, as one flat tensor in the readers' order.

Kernels are verified where they run. An exchange is verified apart from them, with marks: integers
that differ by feature, reader, sample and column, and that any rank can work out.
"""

import math
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.kernel import Inputs
from embbench.worker.messages import Membership
from embbench.workload.inputs import batches_of
from embbench.workload.spec import Workload

T = TypeVar("T")

_MARKS = 65_521  # a prime, and small enough that the sum over all ranks fits 32 bits


def _store(member: Membership, timeout: timedelta) -> distributed.Store:
    if member.meeting_folder:
        store = distributed.FileStore(str(member.meeting_folder / member.group))
        store.set_timeout(timeout)
        return store
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return distributed.PrefixStore(
        member.group, distributed.TCPStore(address, port, timeout=timeout)
    )


class Group:
    """One rank's side of the process group."""

    def __init__(self, member: Membership, device: torch.device, timeout_s: float) -> None:
        self.rank, self.device = member.rank, device
        self._started = time.monotonic()
        self._progress = np.memmap(member.progress_file, np.int64)
        # The runner's own deadline comes first, and names the rank.
        self._timeout = timeout = timedelta(seconds=2 * timeout_s + 60)
        with self.collective():
            distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=_store(member, timeout),
                rank=member.rank,
                world_size=member.world_size,
                timeout=timeout,
                device_id=device if device.type == "cuda" else None,
            )
        self._scalar = torch.zeros(1, dtype=torch.float64, device=device)
        self.among = {tuple(range(member.world_size)): distributed.group.WORLD}

    def form(self, ranks: tuple[int, ...]) -> None:
        """Adds a group of these ranks to `among`. The others must call this too."""
        if ranks not in self.among:
            with self.collective():
                self.among[ranks] = distributed.new_group(list(ranks), self._timeout)

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Counts entries and exits where the runner can read them: in a hang, the culprit is
        furthest behind.
        """
        self._progress += 1
        yield
        self._progress += 1

    def wait_for_all(self) -> float:
        """Returns the latest of the ranks' clocks, so that ranks which decide by it all decide
        alike.
        """
        with self.collective():
            distributed.all_reduce(
                self._scalar.fill_(time.monotonic() - self._started), distributed.ReduceOp.MAX
            )
            return self._scalar.item()

    def gather(self, value: T) -> list[T]:
        everyone: list[Any] = [None] * distributed.get_world_size()
        with self.collective():
            distributed.all_gather_object(everyone, value)
        return everyone


class Route(NamedTuple):
    """Calls that agree in all of this share an exchange."""

    module: str
    call: str
    sharding: str
    is_pooled: bool
    dtype: torch.dtype
    readers: tuple[int, ...]  # a replica group, whose ranks also make the calls
    frequency: float


def route_of(call: Workload) -> Route:

    shard = call.shards[0]
    return Route(
        shard.module,
        shard.call,
        shard.sharding,
        call.pooling != "none",
        TORCH_DTYPES[call.output_dtype],
        call.served_ranks or tuple(range(call.ranks)),
        call.part.frequency,
    )


def _marks(name: str, count: int, device: torch.device) -> Tensor:
    return ((torch.arange(count, device=device) + zlib.crc32(name.encode())) % _MARKS).int()


class _Output:
    """A call's output for one batch, as every rank knows it."""

    def __init__(self, call: Workload, number: int, device: torch.device) -> None:
        steps = batches_of(call).steps
        assert steps.lookups is not None
        self.owner, self._call, self._device = call.part.owner, call, device
        is_pooled = call.pooling != "none"
        self._rows = (steps.sizes if is_pooled else steps.lookups)[number % len(steps)]
        self.sizes = call.feature_dims @ self._rows  # of each reader's block
        # A fixed batch's output has a row for each sample, with the features side by side.
        is_even = (self._rows == self._rows[0]).all()
        self._is_fixed = is_pooled and call.layout == "padded" and is_even

    def _cell(self, feature: int, reader: int) -> Tensor:
        rows, dim = self._rows[feature, reader], self._call.dim[self._call.feature_tables[feature]]
        name = f"{self._call.feature_name(feature)} {reader}"
        return _marks(name, rows * dim, self._device).view(rows, dim)

    def marked_block(self, reader: int) -> Tensor:
        cells = [self._cell(feature, reader) for feature in range(self._call.features)]
        return torch.hstack(cells if self._is_fixed else list(map(torch.ravel, cells))).ravel()


class _HeldOutput(_Output):
    """One that this rank makes. A VBE output or a fixed batch's is its blocks already, and any
    other is reordered in runs of `_run` elements, so that a GPU needs one launch for it.
    """

    def __init__(self, inputs: Inputs, number: int) -> None:
        super().__init__(call := inputs.workload, number, inputs.device)
        self._inputs, self._elements = inputs, math.prod(inputs.layout.shape)
        self._run, self._order = math.gcd(*call.dim), None
        if call.pooling == "none" or not (call.layout == "vbe" or self._is_fixed):
            by_reader = chain(*zip(*self._places(self._run), strict=True))
            self._order = torch.cat(list(map(torch.ravel, by_reader)))

    def _places(self, run: int) -> list[Sequence[Tensor]]:
        """By feature and reader, the numbers of the runs that its rows take up in the output."""
        inputs, places = self._inputs, []
        features = inputs.bag_starts, self._call.feature_dims, self._rows.tolist()
        for first, dim, rows in zip(*features, strict=False):
            starts, _ = inputs.in_output(torch.arange(sum(rows), device=self._device) + first)
            elements = starts[:, None] + torch.arange(0, dim, run, device=self._device)
            places.append((elements // run).split(rows))
        return places

    def to_blocks(self, output: Tensor) -> Tensor:
        runs = output.detach().reshape(-1, self._run)
        return (runs if self._order is None else runs.index_select(0, self._order)).ravel()

    def from_blocks(self, blocks: Tensor) -> Tensor:
        if self._order is None:
            return blocks
        runs = blocks.new_zeros(self._elements).view(-1, self._run)
        return runs.index_copy_(0, self._order, blocks.view(-1, self._run)).ravel()

    def marked(self) -> Tensor:
        output = torch.zeros(self._elements, dtype=torch.int32, device=self._device)
        for feature, by_reader in enumerate(self._places(1)):
            for reader, places in enumerate(by_reader):
                output[places] = self._cell(feature, reader)
        return output


class AllToAll:
    """One batch's exchange on a route. Each of its readers takes part, even one without a call."""

    def __init__(
        self,
        route: Route,
        calls: Sequence[Workload],
        held: Sequence[Inputs],
        number: int,
        group: Group,
    ) -> None:
        """`calls` are the route's, by rank. `held` has the batches of this rank's."""
        self.route, self._device = route, group.device
        self._among, self._place = group.among[route.readers], route.readers.index(group.rank)
        self._held = [_HeldOutput(inputs, number) for inputs in held]
        self._sources = [_Output(call, number, group.device) for call in calls]
        sizes = np.array([output.sizes for output in self._held], int)
        self._sizes = sizes.reshape(-1, len(route.readers))  # by call and reader
        self._sent = self._sizes.sum(axis=0).tolist()
        self._received = [
            sum(int(output.sizes[self._place]) for output in self._sources if output.owner == owner)
            for owner in route.readers
        ]

    def forward(self, outputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        blocks = list(map(_HeldOutput.to_blocks, self._held, outputs))
        if len(blocks) == 1:
            return self._to_readers(blocks[0])
        by_reader = zip(*map(Tensor.split, blocks, self._sizes.tolist()), strict=True)
        nothing = torch.empty(0, dtype=dtype, device=self._device)
        return self._to_readers(torch.cat([nothing, *chain(*by_reader)]))

    def backward(self, gradient: Tensor) -> list[Tensor]:
        """The gradient of each of this rank's outputs."""
        blocks, calls = [self._to_owners(gradient)], len(self._held)
        if calls > 1:
            pieces = blocks[0].split(self._sizes.T.ravel().tolist())
            blocks = [torch.cat(pieces[call::calls]) for call in range(calls)]
        return list(map(_HeldOutput.from_blocks, self._held, blocks))

    def is_right(self) -> bool:
        outputs = [output.marked() for output in self._held]
        sources, terms = self._terms()
        marks = torch.cat([output.marked_block(self._place) for output in sources])
        arrived, returned = self.forward(outputs, marks.dtype), self.backward(marks)
        return all(map(torch.equal, [arrived, *returned], [marks * terms, *outputs]))

    def _terms(self) -> tuple[Sequence[_Output], int]:
        """The outputs whose blocks a reader gets, and how many ranks add to each block."""
        return self._sources, 1

    def _to_readers(self, blocks: Tensor) -> Tensor:
        return self._swap(blocks, self._sent, self._received)

    def _to_owners(self, gradient: Tensor) -> Tensor:
        return self._swap(gradient, self._received, self._sent)

    def _swap(self, blocks: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = blocks.new_empty(sum(received))
        distributed.all_to_all_single(arrived, blocks, received, sent, self._among)
        return arrived


class ReduceScatter(AllToAll):
    """Every rank makes the same calls on its own rows, and a reader gets the sum of its blocks."""

    def _terms(self) -> tuple[Sequence[_Output], int]:
        return self._held, len(self._sent)

    def _to_readers(self, blocks: Tensor) -> Tensor:
        arrived = blocks.new_empty(self._sent[self._place])
        if len(set(self._sent)) == 1:
            distributed.reduce_scatter_tensor(arrived, blocks, group=self._among)
        else:
            distributed.reduce_scatter(arrived, list(blocks.split(self._sent)), group=self._among)
        return arrived

    def _to_owners(self, gradient: Tensor) -> Tensor:
        blocks = gradient.new_empty(sum(self._sent))
        if len(set(self._sent)) == 1:
            distributed.all_gather_into_tensor(blocks, gradient, self._among)
        elif blocks.is_cuda:
            distributed.all_gather(list(blocks.split(self._sent)), gradient, self._among)
        else:  # gloo gathers only equal sizes
            pieces = blocks.split(self._sent)
            pieces[self._place].copy_(gradient)
            for reader, piece in zip(self.route.readers, pieces, strict=True):
                distributed.broadcast(piece, reader, self._among)
        return blocks


class AllReduce:
    """Of one module's data-parallel tables, over all ranks of all replicas. A backend keeps its
    gradient to itself, so a tensor of that size and type travels in its place.
    """

    def __init__(self, calls: Sequence[Workload], device: torch.device) -> None:
        self.route = max(map(route_of, calls), key=attrgetter("frequency"))
        sizes = {shard.table: shard.rows * shard.dim for call in calls for shard in call.shards}
        dtype = TORCH_DTYPES[calls[0].weights_dtype]
        self._gradient = torch.zeros(sum(sizes.values()), dtype=dtype, device=device)

    def backward(self) -> None:
        distributed.all_reduce(self._gradient)

    def is_right(self) -> bool:
        marks = _marks("", len(self._gradient), self._gradient.device)
        expected = marks * distributed.get_world_size()
        distributed.all_reduce(marks)
        return torch.equal(marks, expected)
