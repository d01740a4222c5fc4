"""Measuring across ranks: each rank's runner forks a fresh worker, and those form a group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np

from embbench.launch.ranks import Peers, PeersLostError, named
from embbench.launch.workers import (
    CALL_FAILURES,
    Worker,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
)
from embbench.report.records import CONTROL
from embbench.runner.results import PlannedTask
from embbench.system import scratch
from embbench.worker.messages import Measurement, Measurements, Membership
from embbench.workload.spec import Workload

_WATCH_S = 0.25
_GRACE_S = 10.0  # for a rank's runner to tell the others how its worker ended


@dataclass(frozen=True)
class RankOutcome:
    kind: Literal["ok", "died", "raised", "timed out", "stopped"]
    reason: str = ""
    progress: int = 0  # entries to and exits from collectives, so odd while inside one
    measurements: Measurements | None = None


class RankLostError(WorkerError):
    """A rank has died or hangs, so no other case can run. A wrong result fails only its case."""


class RankTask(PlannedTask):
    """One rank's view of a task that all ranks measure together. They agree on every answer."""

    def __init__(self, planned: PlannedTask, peers: Peers, calls: Sequence[Workload]) -> None:
        settings = replace(planned.task.settings, stops_when_steady=False)  # no rank stops alone
        self.task = replace(planned.task, settings=settings)
        self.client, self.cases, self.side = planned.client, planned.cases, None
        self._peers = peers
        self._calls = calls

    @contextmanager
    def worker(self, member: Membership | None = None) -> Iterator[Worker]:
        with scratch.folder() as folder:
            self._progress = np.memmap(file := str(folder / "progress"), np.int64, "w+", shape=1)
            member = Membership(
                self._peers.rank,
                self._peers.world_size,
                self._calls,
                self._peers.key("group"),
                file,
                self._peers.folder,
            )
            with super().worker(member) as worker:
                yield worker

    def answer(self, worker: Worker) -> Measurements:
        here = self._watch(worker)
        patience_s = _GRACE_S + (worker.seconds_left() if here.kind == "ok" else 0)
        try:
            told = replace(here, progress=self._progress.item())
            outcomes = msgspec.convert(self._peers.gather(told, patience_s), list[RankOutcome])
        except PeersLostError as error:
            raise RankLostError(str(error)) from None
        kinds = {outcome.kind for outcome in outcomes}
        if kinds != {"ok"}:
            error_kind = RankLostError if kinds & {"died", "timed out"} else WorkerError
            raise error_kind(blame(outcomes, self.task.settings.timeout_s))
        by_rank = [outcome.measurements or {} for outcome in outcomes]
        return {phase: _combined([rank[phase] for rank in by_rank]) for phase in by_rank[0]}

    def _watch(self, worker: Worker) -> RankOutcome:
        """Wait for this rank's worker, unless another has failed: then it would wait for ever."""
        try:
            while not worker.is_ready(_WATCH_S):
                if self._peers.is_alarmed() and not worker.is_ready(_WATCH_S):
                    return RankOutcome("stopped")
            return RankOutcome("ok", measurements=worker.answer())
        except CALL_FAILURES as error:
            with suppress(RuntimeError, OSError):
                self._peers.raise_alarm()
            if isinstance(error, WorkerDiedError):
                return RankOutcome("died", str(error))
            if isinstance(error, WorkerTimeoutError):
                return RankOutcome("timed out", str(error))
            return RankOutcome("raised", str(error))

    def fail(self, phases: Sequence[str], error: Exception) -> None:
        super().fail(phases, error)
        if isinstance(error, RankLostError):
            raise error


def blame(outcomes: Sequence[RankOutcome], timeout_s: float) -> str:
    """The first cause. When one rank fails the others do too, in the collective where they wait."""
    failed = {rank: outcome for rank, outcome in enumerate(outcomes) if outcome.kind != "ok"}
    died = [rank for rank, outcome in failed.items() if outcome.kind == "died"]
    raised = [rank for rank, outcome in failed.items() if outcome.kind == "raised"]
    culprits = died or [rank for rank in raised if failed[rank].progress % 2 == 0]
    if not culprits and all(outcome.kind != "timed out" for outcome in outcomes):
        culprits = raised
    if culprits:
        return f"rank {culprits[0]}: {failed[culprits[0]].reason}"
    least = min(outcome.progress for outcome in failed.values())
    hung = [rank for rank, outcome in failed.items() if outcome.progress == least]
    return f"{named(hung)} hung: no result within --timeout {timeout_s:g} s"


def _combined(ranks: list[Measurement]) -> Measurement:
    """A call is as slow as its slowest rank."""
    peaks = [rank.peak_memory_bytes for rank in ranks if rank.peak_memory_bytes is not None]
    return Measurement(
        [max(times) for times in zip(*(rank.samples_us for rank in ranks), strict=True)],
        # One rank's controls do not follow the slowest rank's time.
        {name: time for name, time in ranks[0].probes_us.items() if name != CONTROL},
        max(peaks, default=None),
        ranks=[times for rank in ranks for times in rank.ranks or []],
        core_wait_share=max(rank.core_wait_share or 0.0 for rank in ranks),
        simulated=any(rank.simulated for rank in ranks),
    )
