"""For `explain`: whether VBE pays, against not deduplicating.

There are two ways to a full batch's pooled rows: looking every sample up, or VBE on the distinct
samples and then an expansion. They are verified and timed as the two sides of an `ab` are. A VBE
batch is expanded to get the first way, and a fixed batch is searched for repeats to get the second.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from embbench.analysis.caveats import is_cpu_vbe
from embbench.analysis.estimates import Estimate, Run, error_rate_of_each, paired
from embbench.analysis.findings import break_even, never_pays
from embbench.commands.answers import Front
from embbench.errors import UserError
from embbench.launch.workers import Client, WorkerError
from embbench.lists import listed
from embbench.notes import RunNote
from embbench.report.records import Case, Deduplication
from embbench.runner.engine import Group, measure
from embbench.runner.memory import check_fits
from embbench.runner.pairs import take_turns
from embbench.runner.planning import survey_backend
from embbench.runner.results import PlannedTask, Results
from embbench.worker.messages import DeviceFacts, Task
from embbench.workload.batches import HostBatch, Listed
from embbench.workload.draws import Ints
from embbench.workload.inputs import (
    batches_of,
    typical_number,
    with_matrix,
)
from embbench.workload.repeats import Deduplicated, RepeatFinder, deduplicated
from embbench.workload.shared import shared
from embbench.workload.spec import Workload

_FEWEST_PAIRS = 3
_SHARE = 0.25  # of --time, for each way
_IMPORTED_BY_BACKWARD = "torch.fx.experimental.symbolic_shapes"  # which takes a second


def compare_deduplication(
    finder: RepeatFinder,
    results: Results,
    front: Front,
    seconds: float,
    details: bool,
) -> list[Deduplication]:
    """Beyond a few pairs for each task, it goes on only while that fits into `seconds`."""
    ways = _ways_to_deduplicate(finder, results)
    tasks = [planned for planned in results.tasks if planned.task.workload.name in ways]
    comparisons: list[Deduplication] = []
    end = time.monotonic() + seconds
    for number, planned in enumerate(tasks):
        phases = tuple(phase for phase in planned.timed_phases if phase != "backward")
        if not phases:
            continue
        task = replace(planned.task, phases=phases if details else phases[-1:])
        name = f"{task.workload.name}/{task.backend}"
        front.begin(f"Timing VBE against repeated lookups: {name}")
        at_stake, where = list(map(task.case_id, planned.timed_phases)), "against repeated lookups"
        with results.attempt(at_stake, where, RunNote.REPEATS_NOT_TIMED, name=name):
            # The pass uses both layouts, so it would blame this one for the other's fault.
            results.check_has_not_failed(task.backend)
            its_seconds = (end - time.monotonic()) / (len(tasks) - number)
            distinct = ways[task.workload.name]()
            comparisons += _compare(
                planned.client, task, distinct, results.device, its_seconds, details
            )
    is_marked = any(map(is_cpu_vbe, results.records()))  # then the run's own times say so
    if not is_marked and (slow := {each.backend for each in comparisons if each.is_cpu_vbe}):
        results.blank.caveats.append(RunNote.VBE_ON_A_CPU.note(backends=listed(sorted(slow))))
    return comparisons


def _ways_to_deduplicate(
    finder: RepeatFinder, results: Results
) -> dict[str, Callable[[], Deduplicated]]:
    """For each call with repeats, what makes its batch. The notes say why others have none."""
    ways: dict[str, Callable[[], Deduplicated]] = {}
    without = defaultdict(list)
    for call in finder.calls:
        params = results.blank.workloads[call.name].params
        if call.pooling == "none" or not params.indices:
            continue
        matrix = np.array(params.batch_size_per_feature_per_rank)
        if call.part.batch_size and matrix.max() > call.part.batch_size + 1:  # 1 is for rounding
            without[RunNote.REPEATS_UNKNOWN].append(call.name)  # since a sample has several bags
        elif _is_deduplicated(call, matrix):
            ways[call.name] = partial(as_given, call)
        elif call.dense:  # that module takes no VBE batch
            continue
        elif not finder.is_fixed(call):
            without[RunNote.REPEATS_UNKNOWN].append(call.name)
        elif any(duplication not in (None, 1) for duplication in finder.duplications(call)):
            ways[call.name] = partial(finder.deduplicated, call)
        else:
            without[RunNote.NO_REPEATED_BAGS].append(call.name)
    for why, names in without.items():
        results.blank.caveats.append(why.note(calls=listed(names, "calls")))
    return ways


def _is_deduplicated(workload: Workload, matrix: Ints) -> bool:
    """Whether some feature has fewer bags than there are samples."""
    if (matrix < np.maximum(matrix.max(axis=0), workload.part.batch_size or 0)).any():
        return True
    captured = batches_of(workload).inverse_indices(typical_number(workload))
    return bool(captured and (captured[1].max(axis=1, initial=-1) + 1 < captured[1].shape[1]).any())


def as_given(workload: Workload) -> Deduplicated:
    batches, typical = batches_of(workload), typical_number(workload)
    captured = batches.inverse_indices(typical)
    return deduplicated(batches.batch(typical), captured, workload.part.batch_size or 0)


def _compare(
    client: Client,
    task: Task,
    distinct: Deduplicated,
    device: DeviceFacts,
    seconds: float,
    with_extremes: bool,
) -> Iterator[Deduplication]:
    if not len(distinct.batch.indices):  # a row shard may get no ids in that step
        return
    workload = task.workload
    task = replace(task, settings=replace(task.settings, time_s=_SHARE * task.settings.time_s))

    # Before the full batch is made here.
    check_fits(with_matrix(workload, [distinct.full_sizes] * workload.features, batches=1), [])
    full = distinct.repeated()
    repeated = replace(task, backend="repeated", workload=of_one_batch(workload, full, "padded"))
    if not device.gpu and "step" in task.phases:
        client.server.preload(_IMPORTED_BY_BACKWARD)

    # The break-even lies between the extremes. The real batch comes last, so that it stands where
    # two have the same lookups.
    extremes = [distinct.without_repeats(), distinct.all_repeats()] if with_extremes else []
    ways = {len(way.batch.indices): way for way in (*extremes, distinct)}
    contests = {}
    for lookups, way in ways.items():
        vbe = replace(
            task,
            backend="vbe",
            workload=of_one_batch(workload, way.batch, "vbe"),
            inverse_indices=way.inverse_indices,
        )
        contests[lookups] = _contest(client, [vbe, repeated], device, seconds)

    vbe_lookups, repeated_lookups = len(distinct.batch.indices), len(full.indices)
    for phase in task.phases:
        vbe_case, real = contests[vbe_lookups][phase]
        vbe_us = Run.of(vbe_case).typical_us()
        by_lookups = {lookups: by_phase[phase][1] for lookups, by_phase in contests.items()}
        tie = break_even(by_lookups, repeated_lookups) if with_extremes else None
        duplication_at_a_tie, tie_low, tie_high = tie or (None, None, None)
        yield Deduplication(
            workload.name,
            task.backend,
            phase,
            vbe_us,
            vbe_us * real.ratio,  # at the speed that the machine had in VBE's turns
            *real.with_ends,
            vbe_lookups,
            repeated_lookups,
            repeated_lookups / vbe_lookups,
            duplication_at_a_tie,
            is_captured=distinct.is_real,
            basis=distinct.basis,
            break_even_low=tie_low,
            break_even_high=tie_high,
            never_pays=with_extremes and never_pays(by_lookups),
            is_cpu_vbe=is_cpu_vbe(vbe_case),
        )


def of_one_batch(workload: Workload, batch: HostBatch, layout: str) -> Workload:
    """As a trace, whose bags stay whole when they are shuffled."""
    stored = {"trace": workload.name, "inputs": Listed({0: batch}), "typical_step": 0}
    return shared(with_matrix(workload, batch.matrix.tolist(), layout=layout, batches=1, **stored))


def _contest(
    client: Client, tasks: list[Task], device: DeviceFacts, seconds: float
) -> dict[str, tuple[Case, Estimate]]:
    """For each phase: the first task's case, and the ratio of the second's to it."""
    start, phases, cases = time.monotonic(), tasks[0].phases, survey_backend(client, tasks).cases
    for case in cases.values():
        if case.record.reason:
            raise UserError(case.record.reason)
    first, second = sides = [PlannedTask(task, client, cases) for task in tasks]
    check_fits(second.task.workload, first.needs + second.needs, device.free_bytes, copies=2)
    for pair in range(first.task.settings.processes):
        if pair >= _FEWEST_PAIRS and (time.monotonic() - start) * (1 + 1 / pair) > seconds:
            break
        measure([Group(sides, phases, pair, take_turns)])
        for case in cases.values():
            if case.record.reason:
                raise WorkerError(case.record.reason)
    contests = {}
    for phase in phases:
        before, after = (side.cases[phase].result() for side in sides)
        estimate = paired(before.samples_us, after.samples_us, error_rate_of_each(len(phases)))
        contests[phase] = before, estimate
    return contests
