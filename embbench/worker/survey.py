"""What is learnt in a worker before any table is allocated."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from embbench.backends.protocol import Backend, decline
from embbench.notes.inputs import substitute_needed
from embbench.notes.results import MEASURED_KINDS
from embbench.params.reporter import report_params
from embbench.report.records import WorkloadRecord
from embbench.sources.traces.replay import numbered_batches, typical_number
from embbench.worker import own_code
from embbench.worker.clocks.devices import loaded_versions
from embbench.worker.loading import load_backend
from embbench.worker.messages import BackendSurvey, Description
from embbench.worker.phases import PHASES, Pass, Phase, trains
from embbench.worker.verify.verifier import edge_notes
from embbench.workload.batches import HostBatch, inputs_sha256, sizes_of
from embbench.workload.edges import edges_of
from embbench.workload.footprint import Use
from embbench.workload.layout import laid_out
from embbench.workload.reuse import count_unique
from embbench.workload.spec import Workload
from embbench.workload.summary import Traffic
from embbench.workload.traffic import Counts, backward_traffic, forward_traffic, mean_traffic


def survey_backend(target: str, workloads: Sequence[Workload], device: str) -> BackendSurvey:
    try:
        backend = load_backend(target)
    except Exception as error:
        # A commit from before the kernel was written does not load, which is no misuse.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not f"{target.partition(':')[0]}.".startswith(f"{missing}."):
            own_code.check_imports()
        raise
    own_code.check_imports()
    declined = {
        (workload.name, name): why_declined(backend, workload, torch.device(device), phase)
        for workload in workloads
        for name, phase in PHASES.items()
    }
    survey = BackendSurvey(
        loaded_versions(),
        declined,
        backend.simulated,
        _uses_checkout(),
        needs_gpu=backend.needs_gpu,
    )
    for workload in workloads:
        add_declarations(survey, backend, workload, torch.device(device))
    return survey


def add_declarations(
    survey: BackendSurvey, backend: type[Backend], workload: Workload, device: torch.device
) -> None:
    accepted = [phase for phase in PHASES if not survey.declined[workload.name, phase]]
    if accepted:
        survey.caveats[workload.name] = _checked(backend.caveats(workload, device), "caveats")
    for training in {trains([phase]) for phase in accepted}:
        survey.uses[workload.name, training] = memory_use(backend, workload, device, training)
    edges = edges_of(workload)
    for phase in accepted:
        survey.edge_notes[workload.name, phase] = edge_notes(backend, edges, device, PHASES[phase])
        work = survey.extra_work[workload.name, phase] = {}
        for timed_pass in PHASES[phase].timed:
            work |= _checked(backend.extra_work(workload, device, timed_pass), "extra_work")


def _checked(notes: object, method: str) -> dict[str, str]:
    if not (
        isinstance(notes, dict) and all(isinstance(text, str) for text in (*notes, *notes.values()))
    ):
        raise TypeError(f"{method} must return a dict from a kind to its text, not {notes!r}")
    if taken := sorted(notes.keys() & MEASURED_KINDS):
        raise ValueError(f"{method} gives the kind {taken[0]!r}, which is embbench's; rename it")
    return dict(notes)


def memory_use(
    backend: type[Backend], workload: Workload, device: torch.device, trains: bool
) -> Use:
    scratch_bytes = int(backend.scratch_bytes(workload, device, trains))
    return Use(trains, scratch_bytes, backend.always_holds_state, backend.heap_gaps)


def why_declined(
    backend: type[Backend], workload: Workload, device: torch.device, phase: Phase
) -> str | None:
    """A backend is asked about its passes, so it need not know the phases that embbench has."""
    if reason := substitute_needed(workload.notes, phase.timed):
        return reason
    reasons = (decline(backend, workload, device, name) for name in reversed(phase.timed))
    return next(filter(None, reasons), None)


def _uses_checkout() -> bool:
    if not (checkout := os.environ.get("EMBBENCH_CHECKOUT")):
        return False
    # Not getattr, which makes a lazy module import more.
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    return any(str(module.get("__file__")).startswith(checkout) for module in modules)


def describe(workload: Workload) -> Description:
    numbered = numbered_batches(workload)
    batches, typical = list(numbered.values()), numbered[typical_number(workload, numbered)]
    timed = sizes_of(numbered)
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
        inputs_sha256(workload, batches),
        params,
        dict(workload.swept),
        [note.text for note in workload.notes],
        workload.part,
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
