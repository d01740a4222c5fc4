"""For `explain`: what each table costs, by a model that is fitted to measured fused calls."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import NamedTuple

import numpy as np

from embbench.analysis.cost_model import cost_us, fit
from embbench.commands.explain.call_times import CountedCall, Kind, kernel_of, observe
from embbench.launch.fork_server import Client
from embbench.lists import grouped, listed
from embbench.notes import RunNote
from embbench.report.explanation import CostModel, TableTime, TableWork
from embbench.runner.progress import Progress
from embbench.runner.results import Results
from embbench.worker.messages import Task
from embbench.worker.phases import phase_groups, trains
from embbench.workload.draws import Floats
from embbench.workload.spec import Workload
from embbench.workload.summary import Shard
from embbench.workload.traffic import element_bytes, row_bytes


def cost_tables(
    client: Client, workloads: list[Workload], results: Results, progress: Progress, seconds: float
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
        progress.begin(f"Timing sets of tables: {like.name}/{backend}")
        at_work: list[str] = []  # the cases whose tables are being timed
        where = "in a call of some of its tables"
        with results.attempt(at_work, where, RunNote.NO_COSTS, backend=backend, workloads=names):
            results.check_has_not_failed(backend)
            share_s = (end - time.monotonic()) / (len(kinds) - number)
            model = fit(backend, like, observe(client, kind, report, share_s, at_work))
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
                like = replace(settings[sources[0]], job=None)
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
        works = call.works(range(call.workload.tables), steps, model.layout)
        for origin, work in zip(call.origins, works, strict=True):
            # A module that is called in only some steps costs nothing in the others.
            counts = np.multiply(astuple(work), part.frequency)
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
