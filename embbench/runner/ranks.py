"""Measuring across ranks: each rank's runner forks a fresh worker, and those form a group."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from embbench.launch.client import Reply, Worker, WorkerDiedError, WorkerError, WorkerTimeoutError
from embbench.launch.peers import Peers, PeersLostError, named
from embbench.report.records import CONTROL
from embbench.runner.benches import CASE_FAILURES
from embbench.runner.planning import Schedule
from embbench.runner.results import Results
from embbench.runner.rounds import JobEndedError, Team
from embbench.system import scratch
from embbench.worker.messages import Job, Measurement, Measurements, Membership

_WATCH_S = 0.25
_GRACE_S = 10.0  # for a rank's runner to tell the others how its worker ended


@dataclass(frozen=True)
class RankOutcome:
    kind: Literal["ok", "died", "raised", "timed out", "stopped"]
    reason: str = ""
    progress: int = 0  # entries to and exits from collectives, so odd while inside one
    measurements: Measurements | None = None


class Ranks(Team):
    """A rank that dies or hangs ends the job. A wrong result fails only its case."""

    def __init__(
        self, peers: Peers, shard_owners: list[list[int]], meeting_folder: Path | None
    ) -> None:
        self._meeting_folder = meeting_folder
        self._peers = peers
        self._shard_owners = shard_owners

    def most_at_once(self, schedule: Schedule, job: Job) -> int:
        return 1

    def steady_errors(self, results: Results, job: Job) -> dict[str, float]:
        return {}  # a rank cannot stop on its own

    @contextmanager
    def membership(self) -> Iterator[Membership]:
        peers = self._peers
        with scratch.folder() as folder, (folder / "progress").open("w+b") as self._counter:
            self._counter.truncate(8)
            group = peers.key("group")
            yield Membership(
                peers.rank,
                peers.world_size,
                self._shard_owners,
                group,
                self._counter.name,
                self._meeting_folder,
            )

    def collect(self, worker: Worker, reply: Reply[Measurements], job: Job) -> Measurements:
        own = replace(self._watch(reply), progress=self._progress())
        patience_s = _GRACE_S + (worker.seconds_left() if own.kind == "ok" else 0)
        try:
            gathered = self._peers.gather(msgspec.to_builtins(own), patience_s)
        except PeersLostError as error:
            raise JobEndedError(str(error)) from None
        outcomes = msgspec.convert(gathered, list[RankOutcome])
        kinds = {outcome.kind for outcome in outcomes}
        if kinds & {"died", "timed out"}:
            raise JobEndedError(blame(outcomes, job.settings.timeout_s))
        if kinds != {"ok"}:
            raise WorkerError(blame(outcomes, job.settings.timeout_s))
        by_rank = [outcome.measurements or {} for outcome in outcomes]
        return {phase: _combined([rank[phase] for rank in by_rank]) for phase in by_rank[0]}

    def _watch(self, reply: Reply[Measurements]) -> RankOutcome:
        """Wait for this rank's worker, unless another has failed: then it would wait for ever."""
        try:
            while not reply.is_ready(_WATCH_S):
                if self._peers.is_alarmed() and not reply.is_ready(_WATCH_S):
                    return RankOutcome("stopped")
            return RankOutcome("ok", measurements=reply.result())
        except CASE_FAILURES as error:
            with suppress(RuntimeError, OSError):
                self._peers.raise_alarm()
            if isinstance(error, WorkerDiedError):
                return RankOutcome("died", str(error))
            if isinstance(error, WorkerTimeoutError):
                return RankOutcome("timed out", str(error))
            return RankOutcome("raised", str(error))

    def _progress(self) -> int:
        return int(struct.unpack("q", os.pread(self._counter.fileno(), 8, 0))[0])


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
    )
