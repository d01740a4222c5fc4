"""Measures two sides in pairs of fresh processes that take short turns.

A shared machine changes speed by tens of percent, for seconds or minutes at a time, so two runs one
after the other differ by more than most changes to a kernel do. Within a few milliseconds its speed
is steady. So a base worker and a head worker are opened together, and take turns of that length on
the same batches. Each sample of head then has a sample of base from the same moment, and their
ratio is free of the machine's speed.

What remains is luck that lasts as long as a process, such as where its tables lie in memory. More
samples do not average that out, so the pair is ended and a fresh one started, until the pairs
together decide the case. `analysis/compare/stopping.py` says when they are judged.
"""

import math
import os
from collections.abc import Callable
from statistics import fmean

from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.stopping import PairDesign, undecided_cases
from embbench.launch.workers import remote
from embbench.runner.engine import Group, Member, measure, paused
from embbench.runner.results import Results

_TURN_S = 0.004
_FEWEST_TURNS = 4


def run_pairs(
    base: Results,
    head: Results,
    announce: Callable[[str], None],
    design: PairDesign,
    judging: JudgeOptions,
) -> None:
    undecided = {case.id for case in head.records()}
    most_pairs = design.analyses[-1]
    for pair in range(most_pairs):
        if pair in design.analyses:
            undecided = undecided_cases(base.report(), head.report(), pair, judging)
        stage = f"pair {pair + 1} of up to {most_pairs}"
        # The sides were asked for as many tasks, in the same order. A case that only one side can
        # run is still measured, so that it shows as missing or new.
        groups = [
            Group([before, after], phases, pair, take_turns, announce, stage)
            for before, after in zip(base.tasks, head.tasks, strict=True)
            if (phases := [p for p in after.task.phases if after.task.case_id(p) in undecided])
        ]
        if not groups:
            break
        # The workers of a shared server each vary their layout.
        if pair and pair % design.pairs_per_server == 0 and not head.client.shares_its_server:
            base.client.server.restart()
            head.client.server.restart()
        measure(groups)


def take_turns(members: list[Member]) -> None:
    task = members[0].planned.task
    for member in members:  # the warm-up is not timed, so they do it at once
        member.worker.send(remote.bench.warm_up)
    iteration_s = fmean(member.answer() for member in members)
    samples = math.ceil(_TURN_S / iteration_s)
    for_every_batch = math.ceil(task.workload.batches / samples)
    for_the_time = round(task.settings.time_s / (samples * iteration_s))
    turns = max(_FEWEST_TURNS, for_every_batch, for_the_time)

    # Both go on one core, since cores differ in speed when their neighbours are busy. They do not
    # on a GPU, where two runs on different GPUs of one host would pick the same core.
    has_pool = task.settings.threads > 1
    is_pinned = task.settings.device == "cpu" and not has_pool
    workers = [member.worker for member in members]
    for worker in workers if is_pinned else ():
        worker.keep_to({max(os.sched_getaffinity(0))})
    # Strictly in turn: a side that went twice running would find its rows still in the cache.
    for turn in range(turns):
        for member in members:
            # An idle pool spins for a while, and would take cores from the side at work.
            with paused(set(workers) - {member.worker} if has_pool else ()):
                member.worker.send(remote.bench.take_turn, samples, is_last=turn == turns - 1)
                member.answer()
    for worker in workers if is_pinned else ():
        worker.keep_to(os.sched_getaffinity(0))
