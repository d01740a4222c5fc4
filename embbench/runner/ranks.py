"""Measures across ranks. Each rank's runner forks a fresh worker for every round, and those workers form a group."""

import struct
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import IO, Any, Literal

from embbench.errors import UserError
from embbench.launch.fork_server import Server
from embbench.launch.peers import Peers, PeersLostError, named
from embbench.launch.workers import Worker, WorkerDiedError, WorkerError, WorkerTimeoutError
from embbench.report.records import RankTimes
from embbench.runner.results import Results
from embbench.runner.rounds import Announce, Progress, in_rounds
from embbench.worker.messages import Job, Measurement, Membership, RankMeasurement

_WATCH_S = 0.25
_GRACE_S = 10.0  # for a rank's runner to tell the others how its worker ended


@dataclass(frozen=True)
class Outcome:
    kind: Literal["ok", "died", "raised", "timed out", "stopped"]
    reason: str = ""
    progress: int = 0  # odd while inside a collective
    measurement: dict[str, Any] | None = None


class _JobEndedError(Exception):
    pass


def run_ranks(
    server: Server, results: Results, peers: Peers, owners: list[int], progress: Progress
) -> None:
    """A rank that dies or hangs fails its case and ends the job. A wrong result fails only its case."""
    with suppress(_JobEndedError):
        in_rounds(results, progress, partial(_run_group, server, results, peers, owners))


def _run_group(
    server: Server,
    results: Results,
    peers: Peers,
    owners: list[int],
    job: Job,
    process: int,
    announce: Announce,
) -> tuple[str, ...]:
    with (
        tempfile.NamedTemporaryFile(prefix="embbench-") as counter,
        server.worker(job.settings.timeout_s) as worker,
    ):
        counter.truncate(8)
        worker.send(
            "open_rank",
            job,
            Membership(peers.rank, peers.world_size, owners, peers.key("group"), counter.name),
        )
        for position, phase in enumerate(job.phases):
            announce(job.case_id(phase))
            worker.restart_timeout()
            worker.send("verify", phase, process)
            worker.send("measure")
            own = _watch(worker, peers, counter)
            try:
                patience = _GRACE_S + (worker.seconds_left() if own.kind == "ok" else 0)
                outcomes = [Outcome(**one) for one in peers.gather(asdict(own), patience)]
            except PeersLostError as error:
                results.fail(job.case_id(phase), str(error))
                raise _JobEndedError from None
            if any(one.kind != "ok" for one in outcomes):
                results.fail(job.case_id(phase), blame(outcomes, job.settings.timeout_s))
                if any(one.kind in ("died", "timed out") for one in outcomes):
                    raise _JobEndedError
                return job.phases[position + 1 :]
            results.add(
                job.case_id(phase),
                _combined([RankMeasurement(**one.measurement or {}) for one in outcomes]),
            )
    return ()


def _watch(worker: Worker, peers: Peers, counter: IO[bytes]) -> Outcome:
    """Wait for this rank's worker, unless another rank has failed: then it would wait for ever."""
    try:
        while not worker.is_answered(_WATCH_S):
            if peers.is_alarmed() and not worker.is_answered(_WATCH_S):
                outcome = Outcome("stopped")
                break
        else:
            outcome = Outcome("ok", measurement=asdict(worker.receive()))
    except (WorkerError, UserError) as error:
        is_dead, is_late = isinstance(error, WorkerDiedError), isinstance(error, WorkerTimeoutError)
        outcome = Outcome("died" if is_dead else "timed out" if is_late else "raised", str(error))
        with suppress(RuntimeError):
            peers.raise_alarm()
    counter.seek(0)
    return replace(outcome, progress=struct.unpack("q", counter.read(8))[0])


def blame(outcomes: Sequence[Outcome], timeout_s: float) -> str:
    """The first cause. When one rank fails the others fail too, inside the collective where they wait for it."""
    ranks = range(len(outcomes))
    raised = [rank for rank in ranks if outcomes[rank].kind == "raised"]
    died = [rank for rank in ranks if outcomes[rank].kind == "died"]
    is_hang = any(one.kind == "timed out" for one in outcomes)
    if (
        culprits := died
        or [rank for rank in raised if outcomes[rank].progress % 2 == 0]
        or raised * (not is_hang)
    ):
        return f"rank {culprits[0]}: {outcomes[culprits[0]].reason}"
    least = min(one.progress for one in outcomes if one.kind != "ok")
    hung = [
        rank for rank in ranks if outcomes[rank].kind != "ok" and outcomes[rank].progress == least
    ]
    return f"{named(hung)} hung: no result within --timeout {timeout_s:g} s"


def _combined(ranks: list[RankMeasurement]) -> Measurement:
    """A step is as slow as its slowest rank."""
    return Measurement(
        [max(times) for times in zip(*(rank.samples_us for rank in ranks), strict=True)],
        ranks[0].probes_us,
        max(
            (rank.peak_memory_bytes for rank in ranks if rank.peak_memory_bytes is not None),
            default=None,
        ),
        ranks=[RankTimes(rank.lookup_us, rank.exchange_us, rank.waiting_us) for rank in ranks],
    )
