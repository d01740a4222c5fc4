"""What is learnt in a worker before any table is allocated."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import starmap

import numpy as np
import torch

from embbench.backends.protocol import Backend, decline
from embbench.lists import distinct
from embbench.notes import MEASURED_KINDS, Note, substitute_needed
from embbench.params.reporter import report_params
from embbench.report.records import Load, Loads, Reuse, WorkloadRecord
from embbench.worker import users_code
from embbench.worker.clocks.devices import loaded_versions
from embbench.worker.loading import load_backend
from embbench.worker.messages import Description, PlannedCase, Survey, Task
from embbench.worker.phases import PHASES, Pass, Phase
from embbench.worker.verify.verifier import edge_notes
from embbench.workload.batches import HostBatch
from embbench.workload.byte_counts import (
    Counts,
    Need,
    backward_traffic,
    device_need,
    forward_bytes,
    forward_traffic,
    mean_traffic,
)
from embbench.workload.draws import count_unique
from embbench.workload.edges import Edge, edges_of
from embbench.workload.inputs import batches_of, timed_batches, typical_number
from embbench.workload.layout import laid_out
from embbench.workload.shared import shared_batches
from embbench.workload.spec import Workload
from embbench.workload.summary import Traffic


def survey_backend(target: str, tasks: Sequence[Task]) -> Survey:
    """Load a backend, and ask it which cases it declines and what it declares of the rest."""
    try:
        backend = load_backend(target)
    except Exception as error:
        # A commit from before the kernel was written does not load, which is no misuse.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not f"{target.partition(':')[0]}.".startswith(f"{missing}."):
            users_code.check_imports()
        raise
    users_code.check_imports()
    cases = {}
    for task in tasks:
        calls = [(call, edges_of(call)) for call in task.calls or [task.workload]]
        for phase in task.phases:
            each = [_planned(backend, task, PHASES[phase], *call) for call in calls]
            cases[task.case_id(phase)] = _of_model(task, each) if task.calls else each[0]
    # Only now, since a function may import its library when it is first tried.
    uses_checkout = users_code.uses_checkout()
    for case in cases.values():
        case.uses_checkout = uses_checkout and case.is_open
    return Survey(cases, loaded_versions(), backend.needs_gpu)


def _of_model(task: Task, of_calls: list[PlannedCase]) -> PlannedCase:
    """It can run only if all of its calls can, and it has the notes of them all."""
    needs = [astuple(Need())]
    for call, case in zip(task.calls, of_calls, strict=True):
        if not case.is_open:
            table = f"{call.shards[0].sharding} table {call.shards[0].table}"
            return PlannedCase(replace(case.record, reason=f"{table}: {case.record.reason}"))
        if call.part.owner in task.ranks_here:
            needs.append(astuple(case.need))
    caveats = distinct(note for case in of_calls for note in case.record.caveats)
    extra_work = distinct(note for case in of_calls for note in case.record.extra_work)
    record = replace(case.record, caveats=caveats, extra_work=extra_work)
    return PlannedCase(record, Need(*np.sum(needs, axis=0).tolist()))


def _planned(
    backend: type[Backend], task: Task, phase: Phase, workload: Workload, edges: list[Edge]
) -> PlannedCase:
    device = torch.device(task.settings.device)
    if reason := why_declined(backend, workload, device, phase):
        return PlannedCase(task.case(phase.name, "unsupported", reason))
    caveats = _checked(backend.caveats(workload, device), "caveats")
    extra_work: dict[str, str] = {}
    for timed_pass in phase.timed:
        extra_work |= _checked(backend.extra_work(workload, device, timed_pass), "extra_work")
    record = replace(
        task.case(phase.name),
        simulated=backend.simulated,
        caveats=[*starmap(Note, caveats.items()), *edge_notes(backend, edges, device, phase)],
        extra_work=[Note(kind, f"{task.backend} {text}") for kind, text in extra_work.items()],
    )
    need = device_need(
        workload,
        on_gpu=device.type != "cpu",
        trains=phase.trains,
        holds_state=phase.trains or backend.always_holds_state,
        scratch_bytes=int(backend.scratch_bytes(workload, device, phase.trains)),
    )
    return PlannedCase(record, need)


def _checked(notes: object, method: str) -> dict[str, str]:
    if not (
        isinstance(notes, dict) and all(isinstance(text, str) for text in (*notes, *notes.values()))
    ):
        raise TypeError(f"{method} must return a dict from a kind to its text, not {notes!r}")
    if taken := sorted(notes.keys() & MEASURED_KINDS):
        raise ValueError(f"{method} gives the kind {taken[0]!r}, which is embbench's; rename it")
    return dict(notes)


def why_declined(
    backend: type[Backend], workload: Workload, device: torch.device, phase: Phase
) -> str | None:
    """A backend is asked about its passes, so it need not know the phases that embbench has."""
    if reason := substitute_needed(workload.notes, phase.timed):
        return reason
    reasons = (decline(backend, workload, device, name) for name in reversed(phase.timed))
    return next(filter(None, reasons), None)


def describe(workload: Workload) -> Description:
    inputs, batches = batches_of(workload), timed_batches(workload)
    typical = inputs.batch(typical_number(workload))
    timed = replace(inputs.steps, by_owner=None)
    if workload.trace is None:  # drawn ids do not decide which step is the worst
        timed = replace(timed, lookups=None)
    params = report_params(
        replace(workload, job=timed if workload.has_steps else None),
        typical.matrix,
        typical.features(),
    )
    counts = [count_batch(workload, laid_out(workload, batch)) for batch in batches]
    traffic: dict[Pass, Traffic] = {
        "forward": mean_traffic([forward_traffic(workload, count) for count in counts]),
        "backward": mean_traffic([backward_traffic(workload, count) for count in counts]),
    }
    record = WorkloadRecord(
        workload.to_spec(),
        shared_batches(workload).sha256(workload),
        params,
        dict(workload.swept),
        [note.text for note in workload.notes],
        replace(workload.part, origins=workload.shards) or None,
        list(workload.notes),
    )
    return Description(
        record,
        lookups=sum(len(batch.indices) for batch in batches) / len(batches),
        traffic={name: phase.count(traffic) for name, phase in PHASES.items()},
    )


def count_batch(workload: Workload, batch: HostBatch) -> Counts:
    indices = [batch.indices[batch.span_of(feature)] for feature in range(workload.features)]
    unique = [
        count_unique((indices[f] for f in features), sum(len(indices[f]) for f in features), rows)
        for rows, features in zip(workload.rows, workload.features_by_table(), strict=True)
    ]
    filled = [int(np.count_nonzero(feature.lengths)) for feature in batch.features()]
    return Counts(
        batch.matrix.sum(axis=1).tolist(), filled, [len(part) for part in indices], unique
    )


def count_load(workload: Workload) -> Loads:
    """Who carries the typical batch's load, and how often its rows are reused."""
    batch = batches_of(workload).batch(typical_number(workload))
    bags = batch.matrix
    lookups = batch.lookups_by_cell()
    cells = np.stack([bags, lookups, forward_bytes(workload, bags.T, lookups.T).T], axis=2)
    return Loads(
        [
            Load(workload.feature_name(feature), *sums)
            for feature, sums in enumerate(cells.sum(axis=1).tolist())
        ],
        [Load(f"r{rank}", *sums) for rank, sums in enumerate(cells.sum(axis=0).tolist())],
        _reuse(workload, batch),
    )


def _reuse(workload: Workload, batch: HostBatch) -> list[Reuse]:
    """Rows in bins of 1, 2-3, 4-7, ... lookups."""
    by_table = (
        np.concatenate([batch.indices[batch.span_of(f)] for f in features])
        for features in workload.features_by_table()
    )
    times = np.concatenate([np.unique(indices, return_counts=True)[1] for indices in by_table])
    bins = np.frexp(times)[1] - 1
    counted = zip(np.bincount(bins), np.bincount(bins, times), strict=True)
    return [
        Reuse(2**n, 2 ** (n + 1) - 1, int(rows), int(lookups))
        for n, (rows, lookups) in enumerate(counted)
    ]
