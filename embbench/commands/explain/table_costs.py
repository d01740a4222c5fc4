"""For `explain`: what each table costs.

Calls of random sets of tables and shards are timed, and a cost model is fitted to them.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from embbench.analysis.cost_model import FEWEST_CALLS, Observation, cost_us, fit
from embbench.commands.answers import Front
from embbench.errors import UserError
from embbench.launch.workers import Client, remote
from embbench.lists import grouped, listed
from embbench.notes import RunNote
from embbench.report.records import CONTROL, Case, CostModel, Report, TableTime, TableWork
from embbench.runner.results import Results
from embbench.worker.messages import Measurement, Measurements, Task, case_id
from embbench.worker.phases import phase_groups, trains
from embbench.workload.byte_counts import element_bytes, row_bytes
from embbench.workload.draws import Floats
from embbench.workload.inputs import (
    at_one_step,
    changed,
    part_of,
    steps_of,
)
from embbench.workload.model import most_column_shards
from embbench.workload.shared import shared
from embbench.workload.spec import KERNEL_FIELDS, Workload
from embbench.workload.summary import NO_MODEL, Params, Shard

_MOST_CALLS = 32
_SHARE_OF_TIME = 0.05  # of --time, for each call
_LEAST_TIME_S = 0.008  # any less times little but the first calls
_FEWEST_SAMPLES = 3
_MOST_TABLES = 128
_FEW_TABLES = 6
_CUTS = (1, 1, 2, 4)  # into how many column shards a call's tables are cut, of which it takes one
# Filling a huge table on a CPU takes far longer than the calls on it. One of this size already
# misses the caches, and with this many rows for each lookup its ids hardly collide.
_ENOUGH_ELEMENTS = 2**24
_ENOUGH_ROWS_FOR_A_LOOKUP = 8


class CountedCall:
    """One kernel call of a model, with each feature's bags and lookups in every step of the job."""

    def __init__(self, workload: Workload, params: Params) -> None:
        self.workload = workload
        # Tables of different calls are the same table only if their source says so.
        self.origins = workload.shards or [
            Shard(workload.table_name(table), workload.name, dim)
            for table, dim in enumerate(workload.dim)
        ]
        self.job = job = steps_of(workload)
        self.bags = job.sizes.sum(axis=2)  # [step, feature]
        if (workload.trace or workload.step_lookups) and job.lookups is not None:
            self.lookups = job.lookups.sum(axis=2)
        else:
            each = zip(params.per_feature, workload.bag_size, strict=True)
            self.lookups = self.bags * [
                (feature.bag_size and feature.bag_size.mean) or asked for feature, asked in each
            ]
        # Ids are known for only a few steps, so the typical one stands for all in how they repeat.
        self._distinct_share = np.array(
            [
                (feature.unique_rows or 0) / feature.indices if feature.indices else 1
                for feature in params.per_feature
            ]
        )
        is_timed = np.isin(job.numbers, workload.steps or job.numbers) | (len(job) == 1)
        self.timed_steps: list[int] = np.flatnonzero(is_timed & self.bags.any(axis=1)).tolist()

    def counts(self, steps: Sequence[int], layout: str, tables: Sequence[int] = ()) -> Floats:
        """Each table's `TableWork` as a row, in the mean of the steps at these positions. With
        `tables`, it is of a call that holds only those.
        """
        table_of, tables = self.workload.feature_tables, tables or range(self.workload.tables)
        bags, lookups = self.bags[steps], self.lookups[steps].mean(axis=0)
        if layout == "padded":
            most = bags[:, np.isin(table_of, tables)].max(axis=1, keepdims=True)
            bags = np.broadcast_to(most, bags.shape)
        by_feature = None, bags.mean(axis=0), lookups, lookups * self._distinct_share
        *counts, distinct = (np.bincount(table_of, each) for each in by_feature)
        return np.column_stack([*counts, np.minimum(distinct, self.workload.rows)])[tables]


@dataclass(frozen=True)
class Kind:
    """The calls of a model that one backend makes with the same kernel settings."""

    task: Task  # with the kind's settings, and the phases to time
    sources: list[CountedCall]  # whose tables are timed
    priced: list[CountedCall]  # whose tables get a cost


def kernel_of(workload: Workload) -> dict[str, Any]:
    return {name: getattr(workload, name) for name in KERNEL_FIELDS}


def observe(
    client: Client, kind: Kind, report: Report, seconds: float, at_work: list[str]
) -> list[Observation]:
    """One worker takes all the calls. Each is built, verified and timed as a run's case is."""
    end, task = time.monotonic() + seconds, kind.task
    time_s = max(task.settings.time_s * _SHARE_OF_TIME, _LEAST_TIME_S)
    settings = replace(task.settings, time_s=time_s, min_samples=_FEWEST_SAMPLES)
    cases = {case.id: case for case in report.timed_cases}
    timed: list[tuple[Floats, Workload, Measurements]] = []
    declined = None
    with client.worker(settings.timeout_s) as worker:
        for source, workload, counts in _draw_calls(kind):
            if len(timed) >= FEWEST_CALLS and time.monotonic() > end:
                break
            drawn = replace(task, workload=shared(workload), settings=settings)
            at_work[:] = [
                case.id
                for case in cases.values()
                if (case.workload, case.backend) == (source.workload.name, task.backend)
            ]
            # A kernel that is made for the whole workload may decline a part of it.
            survey = worker.call(remote.survey.survey_backend, task.target, [drawn])
            if reasons := [
                case.record.reason for case in survey.cases.values() if not case.is_open
            ]:
                declined = reasons[0]
                continue
            # As a later process, since the run's first one has checked every batch in full.
            measured = worker.call(remote.measure, drawn, process=1)
            timed.append((counts, workload, measured))
    if len(timed) < FEWEST_CALLS:
        raise UserError(f"it declines calls of only some tables: {declined}")
    # A control reads faster in this worker than in the run's, so the two cannot be compared.
    controls_us = [
        each.probes_us.get(CONTROL, 0) for *_, of_call in timed for each in of_call.values()
    ]
    usual_us = median(controls_us)
    observations = [
        _observation(
            counts, workload, {phase: _time_us(each, usual_us) for phase, each in of_call.items()}
        )
        for counts, workload, of_call in timed
    ]
    return [*observations, *_whole_calls(kind, cases)]


def _time_us(measured: Measurement, usual_control_us: float) -> float:
    """The machine's speed changes from call to call, so on a CPU each is put at the usual speed."""
    if measured.device_samples_us:
        return median(measured.device_samples_us)
    control_us = measured.probes_us.get(CONTROL)
    if control_us and usual_control_us and measured.gpu_activity is None:
        return median(measured.samples_us) * usual_control_us / control_us
    return median(measured.samples_us)


def _observation(counts: Floats, call: Workload, times_us: dict[str, float]) -> Observation:
    shards = [(TableWork(*row), dim) for row, dim in zip(counts.tolist(), call.dim, strict=True)]
    backward_us = times_us.get("backward")
    if "step" not in times_us or backward_us is None:
        return Observation(shards, times_us["forward"], backward_us)
    # Two medians may cross where forward is next to nothing.
    forward_us = max(times_us["step"] - backward_us, times_us["step"] / 100)
    return Observation(shards, forward_us, backward_us)


def _whole_calls(kind: Kind, cases: dict[str, Case]) -> Iterator[Observation]:
    """The run's calls, which tie the model to the sizes that matter."""
    task = kind.task
    for source in kind.sources:
        workload = source.workload
        whole = {
            phase: cases.get(case_id(workload.name, task.backend, phase)) for phase in task.phases
        }
        if kernel_of(workload) != kernel_of(task.workload) or None in whole.values():
            continue
        # A case's median sample is one of its middle step.
        steps = sorted(source.timed_steps, key=lambda step: source.lookups[step].sum())
        middle = steps[(len(steps) - 1) // 2 : len(steps) // 2 + 1]
        times_us = {
            phase: case.device_median_us or case.time_us for phase, case in whole.items() if case
        }
        yield _observation(source.counts(middle, workload.layout), workload, times_us)


def _draw_calls(kind: Kind) -> Iterator[tuple[CountedCall, Workload, Floats]]:
    """Each takes one timed step of one source. The same model always gives the same calls.

    All run on the kind's kernel. Another, such as a data-parallel table's, has another fixed cost,
    and the fit would take the difference for work.
    """
    sources, like, rng = kind.sources, kind.task.workload, np.random.default_rng(0)
    order = rng.permutation(len(sources)).tolist()
    for number in range(_MOST_CALLS):
        source = sources[order[number % len(order)]]
        step = int(rng.choice(source.timed_steps))
        tables = _draw_tables(source, step, rng)
        cut = max(_CUTS[number // len(sources) % len(_CUTS)], *map(tables.count, tables))
        whole_dims = (source.workload.dim[table] for table in tables)
        dims = tuple(dim // most_column_shards(dim, cut) for dim in whole_dims)
        counts = source.counts([step], like.layout, tables)
        one_step = at_one_step(source.workload, int(source.job.numbers[step]))
        workload = part_of(one_step, tables, dim=dims, part=NO_MODEL, job=None)
        workload = replace(workload, name=f"{workload.name}.{number}", **kernel_of(like))
        most_lookups = math.ceil(max(lookups for _, _, lookups, _ in counts))
        cap = max(_ENOUGH_ELEMENTS // max(dims), _ENOUGH_ROWS_FOR_A_LOOKUP * most_lookups)
        if kind.task.settings.device == "cpu" and cap < max(workload.rows):
            rows = tuple(min(rows, cap) for rows in workload.rows)
            workload = changed(workload, max_rows=cap, rows=rows)
        yield source, workload, counts


def _draw_tables(source: CountedCall, step: int, rng: np.random.Generator) -> list[int]:
    """Small sets are as likely as large ones, and busy tables are likelier than idle ones.

    Among few tables one may come twice, as two shards. Otherwise what a table adds could not be
    told from a call's fixed cost.
    """
    _, bags, lookups, _ = source.counts([step], "vbe").T
    elements = lookups * source.workload.dim
    chances = (bags > 0) * (
        1 / np.count_nonzero(bags) + bags / bags.sum() + elements / max(1, elements.sum())
    )
    candidates = np.flatnonzero(chances)
    if len(candidates) < _FEW_TABLES // 2:
        candidates = candidates.repeat(2)
    most = min(len(candidates), _MOST_TABLES, max(_FEW_TABLES, len(candidates) // 3))
    size = int(math.exp(rng.uniform(0, math.log(most + 1))))
    chances = chances[candidates] / chances[candidates].sum()
    return sorted(rng.choice(candidates, size, replace=False, p=chances).tolist())


def cost_tables(
    workloads: list[Workload], results: Results, front: Front, seconds: float
) -> tuple[list[CostModel], list[TableTime]]:
    """Beyond the fewest calls that a fit needs, more are measured while they fit into `seconds`."""
    end, report = time.monotonic() + seconds, results.report()
    calls = [CountedCall(each, report.workloads[each.name].params) for each in workloads]
    kinds = list(_kinds(calls, results))
    models: list[CostModel] = []
    priced: dict[str, dict[CountedCall, CostModel]] = defaultdict(dict)  # by backend
    for number, kind in enumerate(kinds):
        backend, like = kind.task.backend, kind.task.workload
        names = listed((call.workload.name for call in kind.priced), "workloads")
        front.begin(f"Timing sets of tables: {like.name}/{backend}")
        at_work: list[str] = []  # the cases whose tables are being timed
        where = "in a call of some of its tables"
        with results.attempt(at_work, where, RunNote.NO_COSTS, backend=backend, workloads=names):
            results.check_has_not_failed(backend)
            share_s = (end - time.monotonic()) / (len(kinds) - number)
            model = fit(backend, like, observe(results.client, kind, report, share_s, at_work))
            models.append(model)
            priced[backend] |= dict.fromkeys(kind.priced, model)
    times = [table for of_backend in priced.values() for table in _ranked(of_backend)]
    if partial := [table.table for table in times if table.is_partial]:
        results.blank.caveats.append(RunNote.PARTIAL_TABLES.note(tables=listed(partial, "tables")))
    return models, times


def _kinds(calls: list[CountedCall], results: Results) -> Iterator[Kind]:
    settings = {call: _settings_of(call, calls) for call in calls}
    alike = grouped(calls, lambda call: tuple(kernel_of(settings[call]).values()))
    for tasks in grouped(results.tasks, lambda each: each.task.backend).values():
        task, timed = tasks[-1].task, {each.task.workload.name: each.timed_phases for each in tasks}
        for of_kind in alike.values():
            ran = [call for call in of_kind if timed.get(call.workload.name)]
            trained = [call for call in ran if trains(timed[call.workload.name])]
            if sources := trained or ran:
                priced = [call for call in of_kind if call in sources or call.workload.dense]
                phases = _training_phases(task) if trained else ("forward",)
                like = settings[sources[0]].without_job()
                yield Kind(replace(task, workload=like, phases=phases), sources, priced)


def _training_phases(task: Task) -> tuple[str, ...]:
    """Where backward and step share their iterations, forward comes free as the difference."""
    both = ("backward", "step")
    return both if phase_groups(both, task.settings) == [both] else ("forward", "backward")


def _settings_of(call: CountedCall, calls: list[CountedCall]) -> Workload:
    """A workload with the kernel settings that these tables would have under another plan.

    A data-parallel table would join its module's fused calls. And a rank whose features happened to
    have one batch size would use VBE, once it shared a call with the module's other features.
    """
    workload, module = call.workload, call.origins[0].module
    siblings = [
        other
        for other in calls
        if (other.origins[0].module, other.workload.pooling) == (module, workload.pooling)
    ]
    if call.workload.dense:
        workload = next(
            (other.workload for other in siblings if not other.workload.dense), workload
        )
    uses_vbe = any(other.workload.layout == "vbe" for other in siblings)
    return replace(workload, layout="vbe") if uses_vbe else workload


class _ShardWork(NamedTuple):
    call: CountedCall
    origin: Shard
    counts: Floats  # the fields of TableWork, in the mean of all the job's steps


def _ranked(models: dict[CountedCall, CostModel]) -> list[TableTime]:
    """Each table of these calls once, the costliest first."""
    tables: dict[object, list[_ShardWork]] = defaultdict(list)
    for call, model in models.items():
        part, steps = call.workload.part, np.flatnonzero(call.bags.any(axis=1)).tolist()
        # A module that is called in only some steps costs nothing in the others.
        of_tables = call.counts(steps, model.layout) * part.frequency
        for origin, counts in zip(call.origins, of_tables, strict=True):
            table = part.model, origin.module, origin.table
            tables[table].append(_ShardWork(call, origin, counts))
    times = [_priced(shards, models[shards[0].call]) for shards in tables.values()]
    all_us = sum(time.median_us for time in times) or 1
    all_bytes = sum(time.bytes_share for time in times) or 1
    return [
        replace(time, share=time.median_us / all_us, bytes_share=time.bytes_share / all_bytes)
        for time in sorted(times, key=lambda time: -time.median_us)
    ]


def _priced(shards: list[_ShardWork], model: CostModel) -> TableTime:
    """Its `bytes_share` is still the bytes that its forward moves."""
    workload, origin = shards[0].call.workload, shards[0].origin
    work, is_partial = _whole_work(shards)
    forward_us = cost_us(model.forward_us, work, origin.dim)
    backward_us = cost_us(model.backward_us, work, origin.dim) if model.backward_us else None
    outputs = work.lookups if workload.pooling == "none" else work.bags
    output_bytes = outputs * origin.dim * element_bytes(workload.output_dtype)
    owners = {shard.call.workload.part.owner for shard in shards}
    return TableTime(
        workload.name,
        origin.table,
        model.backend,
        "step" if model.backward_us else "forward",
        forward_us + (backward_us or 0),
        low_us=None,
        high_us=None,
        share=0,
        lookups=round(work.lookups),
        bytes_share=work.lookups * row_bytes(workload, origin.dim) + output_bytes,
        cost_model=model.name,
        forward_us=forward_us,
        backward_us=backward_us,
        module=origin.module,
        dim=origin.dim,
        owners=sorted(owner for owner in owners if owner is not None),
        work=work,
        is_partial=is_partial,
    )


def _whole_work(shards: list[_ShardWork]) -> tuple[TableWork, bool]:
    """A table's work, and whether some of its shards were not seen.

    Every column shard sees the table's whole work. Row shards share its lookups, and copies its
    bags too. Dividing by the shares that were seen counts each of them once.
    """
    total, is_partial = np.zeros(4), False
    for of_call in grouped(shards, lambda shard: shard.origin.call).values():
        seen = sum(shard.origin.share for shard in of_call)
        times_seen = max(1, seen)
        bags_seen = times_seen if of_call[0].origin.is_copy else len(of_call)
        sums = np.sum([shard.counts for shard in of_call], axis=0)
        total += sums / [len(of_call), bags_seen, times_seen, times_seen]
        is_partial |= round(seen, 3) < 1
    return TableWork(*total.round(3).tolist()), is_partial
