"""One rank of `dist`, inside a worker. Forward is lookup, then all-to-all; backward is the reverse."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from embbench.backends.reference import Reference, gradient_scale
from embbench.backends.tables import TORCH_DTYPES, Tables
from embbench.sources.replay import load_batches
from embbench.worker.clocks import devices
from embbench.worker.clocks.clock import Call, Clock, Sample
from embbench.worker.distributed.collectives import Group
from embbench.worker.distributed.shard import OwnTables
from embbench.worker.messages import Job, Membership, RankMeasurement
from embbench.worker.sampling import Sampler
from embbench.worker.verify import batches_to_check, check_output
from embbench.workload.sharding import exchange_elements, features_by_owner, part_of, select


class RankBench:
    def __init__(self, job: Job, member: Membership) -> None:
        self._job, self._member, workload = job, member, job.workload
        self._device = device = devices.enter(job.settings)
        # Unwatched, since one rank's NVML query would count as the others' waiting.
        self._clock = devices.clock_for(device, job.settings.cache, watched=False)
        self._unflushed = (
            devices.clock_for(device, "warm", watched=False)
            if job.settings.cache == "cold"
            else self._clock
        )
        self._memory_before = self._clock.memory_in_use()
        self._dtype = TORCH_DTYPES[workload.output_dtype]
        batches, owned = load_batches(workload), features_by_owner(workload, member.owners)
        splits = (
            exchange_elements(workload, member.owners, batch.matrix, member.rank)
            for batch in batches
        )
        self._splits = [(sent.tolist(), received.tolist()) for sent, received in splits]
        # What arrives is a one-rank VBE output of this rank's samples, with the features in their owners' order.
        arriving = part_of(
            replace(workload, layout="vbe"), [feature for features in owned for feature in features]
        )
        self._arriving = arriving.workload
        self._own_samples = [select(batch, arriving.features, member.rank) for batch in batches]
        self._reference = Reference(arriving.workload, Tables(workload, device), device)
        self._tables = None
        if owned[member.rank]:
            part = part_of(workload, owned[member.rank])
            self._tables = OwnTables(
                job.target, part, Tables(workload, device, part.tables), batches, device
            )
        self._group = Group(member, device, job.settings.timeout_s)

    def verify(self, phase: str, process: int) -> None:
        self._phase, chosen = phase, batches_to_check(len(self._splits), phase, process)
        if phase == "backward" and self._tables:
            self._tables.backend.start_training()
        rank, world, steps = self._member.rank, range(self._member.world_size), []
        for step, batch in enumerate(chosen):
            sent, received = self._splits[batch]
            output, blocks = self._lookup(batch)
            arrived = self._group.exchange(blocks, sent, received)
            if phase == "forward" or step == 0:
                check_output(self._arriving, self._reference, self._own_samples[batch], arrived)
            if phase == "backward":
                gradient = torch.cat(
                    [self._gradient(step, owner, rank, received[owner]) for owner in world]
                )
                self._update(batch, output, self._group.exchange(gradient, received, sent))
                steps.append(
                    (
                        batch,
                        torch.cat(
                            [self._gradient(step, rank, source, sent[source]) for source in world]
                        ),
                    )
                )
        if self._tables and (steps := [step for step in steps if self._tables.has_work(step[0])]):
            self._tables.check_training(steps)
        self._clock.reset_peak_memory()

    def _gradient(self, step: int, owner: int, source: int, elements: int) -> torch.Tensor:
        """Seeded, so that a table's owner knows what it should receive without trusting the exchange."""
        generator, scale = (
            torch.Generator().manual_seed(hash((step, owner, source))),
            gradient_scale(self._job.workload),
        )
        return (
            torch.empty(elements)
            .uniform_(-scale, scale, generator=generator)
            .to(self._device, self._dtype)
        )

    def _lookup(self, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self._tables and self._tables.has_work(batch):
            return self._tables.forward(batch)
        nothing = torch.empty(0, dtype=self._dtype, device=self._device)
        return nothing, nothing

    def _update(self, batch: int, output: torch.Tensor, gradient: torch.Tensor) -> None:
        if self._tables and self._tables.has_work(batch):
            self._tables.backward(batch, output, gradient)

    def measure(self) -> RankMeasurement:
        settings, stages = self._job.settings, _Stages(self._clock, self._unflushed, self._group)
        if self._phase == "backward":
            self._gradients = self._gradient(
                0, 0, 0, max(sum(received) for _, received in self._splits)
            )
        prepare = self._prepare_forward if self._phase == "forward" else self._prepare_backward
        sampler = Sampler(
            stages, partial(prepare, stages), len(self._splits), now=self._group.wait_for_all
        )
        with self._clock.labelled(f"embbench {self._job.case_id(self._phase)}"):
            sampler.run(settings.time_s)
        peak = self._clock.peak_memory()
        whole = sampler.measurement(None if peak is None else max(0, peak - self._memory_before))
        timed = stages.history[-len(whole.samples_us) :]
        medians = (
            round(median(one[name] for one in timed), 3)
            for name in ("lookup", "exchange", "waiting")
        )
        return RankMeasurement(whole.samples_us, whole.probes_us, whole.peak_memory_bytes, *medians)

    def _prepare_forward(self, stages: "_Stages", batch: int) -> Call:
        def step() -> None:
            _, blocks = stages.run("lookup", partial(self._lookup, batch))
            stages.run("waiting", self._group.wait_for_all)
            stages.run("exchange", partial(self._group.exchange, blocks, *self._splits[batch]))

        return step

    def _prepare_backward(self, stages: "_Stages", batch: int) -> Call:
        (sent, received), (output, _) = self._splits[batch], self._lookup(batch)
        gradient = (self._gradients if batch else self._gradients.neg_())[: sum(received)]

        def step() -> None:
            arrived = stages.run(
                "exchange", partial(self._group.exchange, gradient, received, sent)
            )
            stages.run("lookup", partial(self._update, batch, output, arrived))
            stages.run("waiting", self._group.wait_for_all)

        return step


class _Stages:
    """A stopwatch for steps that all ranks start together, and that are timed stage by stage."""

    def __init__(self, clock: Clock, unflushed: Clock, group: Group) -> None:
        self._clock, self._unflushed, self._group = clock, unflushed, group
        self.history: list[dict[str, float]] = []

    def time(self, call: Call) -> Sample:
        self.history.append({})
        self._group.wait_for_all()
        call()
        return Sample(sum(self.history[-1].values()))

    def run(self, stage: str, call: Call) -> Any:
        results = []
        clock = self._clock if stage == "lookup" else self._unflushed
        self.history[-1][stage] = clock.time(lambda: results.append(call())).elapsed_us
        return results[0]

    def probes(self) -> dict[str, float]:
        return self._unflushed.probes()
