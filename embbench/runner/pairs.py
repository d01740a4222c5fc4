"""Measures two sides in pairs of fresh processes that take short turns, so that the machine's moods hit both."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from embbench.errors import UserError
from embbench.launch.fork_server import Server
from embbench.launch.workers import Worker, WorkerError
from embbench.report.records import Case
from embbench.runner.results import Results
from embbench.runner.rounds import Progress
from embbench.worker.messages import Job

_TURN_S = 0.004
_FEWEST_PAIRS = 10
# All forks of one server share its memory layout, and with it a small bias. New servers turn that into noise.
_PAIRS_PER_SERVER = 6

IsDecided = Callable[[Case, Case], bool]


@dataclass(frozen=True)
class Contestant:
    server: Server
    results: Results


@dataclass(frozen=True)
class _Entry:
    side: Contestant
    job: Job


class _SideFailedError(Exception):
    pass


def looks_after(most_pairs: int) -> list[int]:
    """When a verdict may be looked at. Fixed beforehand, since looking until one appears raises false alarms."""
    return [pairs for pairs in (most_pairs // 4, most_pairs // 2) if pairs >= _FEWEST_PAIRS] + [
        most_pairs
    ]


def run_pairs(
    base: Contestant, head: Contestant, is_decided: IsDecided, progress: Progress
) -> None:
    most = base.results.plan.blank.settings.processes
    matches = list(_matches(base, head))
    decided: set[tuple[int, str]] = set()
    for pair in range(most):
        work = [
            (number, _open_phases(match, number, decided)) for number, match in enumerate(matches)
        ]
        if not (work := [(number, phases) for number, phases in work if phases]):
            break
        if pair and pair % _PAIRS_PER_SERVER == 0 and base.results.plan.device.gpu is None:
            for side in (base, head):
                side.server.restart()
        for number, phases in work:
            progress(
                f"pair {pair + 1} of at most {most}: {matches[number][1].job.workload.name}",
                pair / most,
            )
            remaining = phases
            while remaining:
                remaining = _run_pair(matches[number][:: -1 if pair % 2 else 1], remaining, pair)
            if pair + 1 in looks_after(most):
                decided |= {
                    (number, phase)
                    for phase in phases
                    if _is_decided(matches[number], phase, is_decided)
                }
    base.results.complete = head.results.complete = True


def _matches(base: Contestant, head: Contestant) -> Iterator[list[_Entry]]:
    """The sides were asked for the same workloads and as many backends, in the same order."""
    for before, after in zip(base.results.plan.jobs, head.results.plan.jobs, strict=True):
        yield [_Entry(base, before), _Entry(head, after)]


def _open_phases(
    match: Sequence[_Entry], number: int, decided: set[tuple[int, str]]
) -> tuple[str, ...]:
    base, head = (entry.side.results.open_phases(entry.job) for entry in match)
    return tuple(
        phase
        for phase in match[0].job.phases
        if phase in (*base, *head) and (number, phase) not in decided
    )


def _is_decided(match: Sequence[_Entry], phase: str, is_decided: IsDecided) -> bool:
    base, head = (entry.side.results.case(entry.job, phase) for entry in match)
    return (
        base is None
        or head is None
        or base.status != "ok"
        or head.status != "ok"
        or is_decided(base, head)
    )


def _run_pair(match: Sequence[_Entry], phases: tuple[str, ...], pair: int) -> tuple[str, ...]:
    """Returns the phases that are left for another pair, because a side failed in one before them."""
    with ExitStack() as stack:
        workers: dict[int, Worker] = {}
        for position, phase in enumerate(phases):
            # A phase that only one side has is still measured, so that it shows as missing or new.
            able = {
                n: one
                for n, one in enumerate(match)
                if phase in one.side.results.open_phases(one.job)
            }
            try:
                for number in able.keys() - workers.keys():
                    entry = able[number]
                    workers[number] = stack.enter_context(
                        entry.side.server.worker(entry.job.settings.timeout_s)
                    )
                    workers[number].send("open", replace(entry.job, phases=phases[position:]))
                _measure_phase([(able[number], workers[number]) for number in able], phase, pair)
            except _SideFailedError:
                survives = any(
                    phase in entry.side.results.open_phases(entry.job) for entry in match
                )
                return phases[position + (not survives) :]
    return ()


def _measure_phase(players: Sequence[tuple[_Entry, Worker]], phase: str, pair: int) -> None:
    for _, worker in players:  # set-up is not timed, so the sides may do it at once
        worker.restart_timeout()
        worker.send("verify", phase, pair)
    for entry, worker in players:
        with _failing(entry, phase):
            worker.receive()
    job = players[0][0].job
    seconds_per_call = 0.0
    for entry, worker in players:
        if job.settings.threads == 1 and hasattr(os, "sched_getaffinity"):
            worker.pin(
                {max(os.sched_getaffinity(0))}
            )  # cores differ in how busy their neighbours are
        with _failing(entry, phase):
            seconds_per_call += worker.call("warm_up") / len(players)
    samples = math.ceil(_TURN_S / seconds_per_call)
    turns = 2 * max(2, round(job.settings.time_s / (samples * seconds_per_call) / 2))
    for turn in range(turns):
        for entry, worker in players[:: -1 if turn % 2 else 1]:
            with _failing(entry, phase):
                worker.call("take_turn", samples, turn == turns - 1)
    measured = []
    for entry, worker in players:
        with _failing(entry, phase):
            measured.append(worker.call("measurement"))
    for (entry, _), measurement in zip(
        players, measured, strict=True
    ):  # both or neither, to keep them paired
        entry.side.results.add(entry.job.case_id(phase), measurement)


@contextmanager
def _failing(entry: _Entry, phase: str) -> Iterator[None]:
    try:
        yield
    except (WorkerError, UserError) as error:
        entry.side.results.fail(entry.job.case_id(phase), str(error))
        raise _SideFailedError from None
