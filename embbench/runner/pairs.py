"""Measures two sides in pairs of fresh processes that take short turns.

A shared machine changes speed by tens of percent, for seconds or minutes at a time, so two runs one
after the other differ by more than most changes to a kernel do. Within a few milliseconds its speed
is steady. So a base worker and a head worker are opened together, and take turns of that length on
the same batches. Each sample of head then has a sample of base from the same moment, and their
ratio is free of the machine's speed.

What remains is luck that lasts as long as a process, such as where its tables lie in memory. More
samples do not average that out, so the pair is ended and a fresh one started, until the pairs
together decide the case. `analysis/stats/sequential.py` says when they are judged.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TypeVar

from embbench.analysis.compare.case_comparison import StoppingRule
from embbench.analysis.compare.verdicts import Verdict
from embbench.launch.client import Client, Worker, WorkerError
from embbench.runner import benches
from embbench.runner.results import Results
from embbench.runner.rounds import Advance
from embbench.worker.messages import Job, Service
from embbench.worker.phases import PhaseGroup

T = TypeVar("T")

_TURN_S = 0.004
_FEWEST_TURNS = 4


@dataclass(frozen=True)
class OpenSide:
    client: Client
    results: Results


@dataclass(frozen=True)
class _SideJob:
    side: OpenSide
    job: Job

    def open_among(self, phases: Sequence[str]) -> PhaseGroup:
        return tuple(name for name in self.side.results.open_phases(self.job) if name in phases)


@dataclass
class _Match:
    """The same job on both sides."""

    base: _SideJob
    head: _SideJob
    decided: dict[str, Verdict] = field(default_factory=dict)  # by phase

    def undecided(self) -> tuple[str, ...]:
        """A phase that only one side has is still measured, so that it shows as missing or new."""
        phases = [phase for phase in self.base.job.phases if phase not in self.decided]
        is_open = {*self.base.open_among(phases), *self.head.open_among(phases)}
        return tuple(phase for phase in phases if phase in is_open)

    def analyse(self, rule: StoppingRule, *, only_suspects: bool = False) -> None:
        for phase in self.undecided():
            base, head = (
                side_job.side.results.case(side_job.job, phase)
                for side_job in (self.base, self.head)
            )
            if verdict := rule.decision(base, head, only_suspects=only_suspects):
                self.decided[phase] = verdict


@dataclass(frozen=True)
class _Player:
    """One side's worker, while it measures some phases."""

    side_job: _SideJob
    worker: Worker
    phases: PhaseGroup

    @contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:  # a UserError is no commit's doing, and ends the command
            self.side_job.side.results.fail(self.side_job.job, self.phases, error)
            raise _SideFailedError from None


class _SideFailedError(Exception):
    pass


def run_pairs(base: OpenSide, head: OpenSide, rule: StoppingRule, advance: Advance) -> None:
    # The sides were asked for as many workloads and backends, in the same order.
    jobs = zip(base.results.schedule.jobs, head.results.schedule.jobs, strict=True)
    matches = [_Match(_SideJob(base, before), _SideJob(head, after)) for before, after in jobs]
    most_pairs = rule.design.analyses[-1]
    for pair in range(most_pairs):
        verdicts = [verdict for match in matches for verdict in match.decided.values()]
        if rule.follows_only_suspects(pair, verdicts):
            for match in matches:
                match.analyse(rule, only_suspects=True)
        undecided = [match for match in matches if match.undecided()]
        if not undecided or rule.is_gate_settled(pair, verdicts):
            break
        if pair and pair % rule.design.pairs_per_server == 0:
            base.client.restart()
            head.client.restart()
        next_analysis = next(pairs for pairs in rule.design.analyses if pairs > pair)
        stage = f"pair {pair + 1} of {next_analysis}"
        if next_analysis < most_pairs:
            stage += f" (up to {most_pairs} if undecided)"
        for number, match in enumerate(undecided):
            share_done = (pair + number / len(undecided)) / next_analysis
            advance(stage, match.head.job.workload.name, share_done)
            _run_pair(match, pair)
            if rule.is_due(pair + 1):
                match.analyse(rule)
    base.results.complete = head.results.complete = True


def _run_pair(match: _Match, pair: int) -> None:
    in_order = [match.head, match.base] if pair % 2 else [match.base, match.head]
    groups = replace(match.base.job, phases=match.undecided()).phase_groups()
    while groups:
        try:
            _measure_groups(in_order, groups, pair)
        except _SideFailedError:
            continue  # fresh workers take what is left


def _measure_groups(side_jobs: Sequence[_SideJob], groups: list[PhaseGroup], pair: int) -> None:
    """Takes each group off the list once it is measured."""
    with ExitStack() as stack:
        workers: dict[int, Worker] = {}
        while groups:
            players = []
            for number, side_job in enumerate(side_jobs):
                if phases := side_job.open_among(groups[0]):
                    if number not in workers:
                        opened = benches.opened(side_job.side.client, side_job.job)
                        workers[number] = stack.enter_context(opened)
                    players.append(_Player(side_job, workers[number], phases))
            if players:
                _measure(players, pair)
            groups.pop(0)
        for worker in workers.values():
            worker.kill()


def _measure(players: Sequence[_Player], pair: int) -> None:
    # Set-up, checks and warm-up are not timed, so the sides do them at once.
    verified = [benches.verify(player.worker, player.phases, pair) for player in players]
    for player, reply in zip(players, verified, strict=True):
        with player.failing():
            reply.result()
    iteration_s = fmean(_at_once(players, Service.warm_up))
    with _on_one_core(players):
        _take_turns(players, iteration_s)
    # The last checks time the kernel too, so the sides take them in turn.
    measured = [_at_once([player], Service.finish)[0] for player in players]
    # Both sides' samples are kept, or neither's, so that process p of each is the same pair.
    for player, measurements in zip(players, measured, strict=True):
        player.side_job.side.results.add(player.side_job.job, measurements)


@contextmanager
def _on_one_core(players: Sequence[_Player]) -> Iterator[None]:
    """Puts both sides on one core, since cores differ in speed when their neighbours are busy.

    GPU jobs are not pinned: two runs on different GPUs of one host would pick the same core.
    """
    settings = players[0].side_job.job.settings
    with ExitStack() as stack:
        if settings.device == "cpu" and settings.threads == 1 and hasattr(os, "sched_getaffinity"):
            for player in players:
                stack.enter_context(player.worker.pinned(max(os.sched_getaffinity(0))))
        yield


def _at_once(players: Sequence[_Player], method: Callable[[Service], T]) -> list[T]:
    replies = [player.worker.send(method) for player in players]
    results = []
    for player, reply in zip(players, replies, strict=True):
        with player.failing():
            results.append(reply.result())
    return results


def _take_turns(players: Sequence[_Player], iteration_s: float) -> None:
    """Strictly in turn: a side that went twice running would find its rows still in the cache."""
    samples = math.ceil(_TURN_S / iteration_s)
    job = players[0].side_job.job
    for_every_batch = math.ceil(job.workload.batches / samples)
    for_the_time = round(job.settings.time_s / (samples * iteration_s))
    turns = max(_FEWEST_TURNS, for_every_batch, for_the_time)
    for turn in range(turns):
        for player in players:
            with player.failing(), ExitStack() as pauses:
                # An idle pool spins for a while, and would take cores from the side at work.
                for other in players if job.settings.threads > 1 else ():
                    if other is not player:
                        pauses.enter_context(other.worker.paused())
                player.worker.call(Service.take_turn, samples, is_last=turn == turns - 1)
