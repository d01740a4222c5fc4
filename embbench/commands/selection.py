"""Which cases run: by the flags, or else by a suite's own keys; and then by --case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from embbench.backends.registry import DEFAULT_BACKENDS, shown_name, targets_by_name
from embbench.commands.options import MeasureOptions
from embbench.errors import blaming
from embbench.notes.inputs import InputNote
from embbench.runner.planning import Request, Schedule
from embbench.units import listed
from embbench.worker.messages import case_id
from embbench.worker.phases import PHASES, parse_phases
from embbench.workload.batches import timed_steps
from embbench.workload.spec import Workload
from embbench.workload.steps import StepWork


@dataclass(frozen=True)
class Selection:
    request: Request  # every workload, backend and phase that a chosen case needs
    case_ids: frozenset[str] | None = None  # None for all that the request makes

    def applied_to(self, schedule: Schedule) -> Schedule:
        if self.case_ids is None:
            return schedule
        jobs = []
        for job in schedule.jobs:
            if phases := tuple(
                phase for phase in job.phases if job.case_id(phase) in self.case_ids
            ):
                jobs.append(replace(job, phases=phases))
        declined, not_loaded = (
            {case: reason for case, reason in reasons.items() if case in self.case_ids}
            for reasons in (schedule.declined, schedule.not_loaded)
        )
        return replace(schedule, jobs=jobs, declined=declined, not_loaded=not_loaded)


def select(
    workloads: Sequence[Workload], options: MeasureOptions, other_backend: str | None = None
) -> Selection:
    """A case is also kept if --case names it under `other_backend`, the other side's in an `ab`."""
    asked = [options.backends or workload.backends or DEFAULT_BACKENDS for workload in workloads]
    names = {backend: shown_name(backend) for backend in set(chain(*asked))}
    cases = [
        (workload, backend, phase)
        for workload, backends in zip(map(_for_workers, workloads), asked, strict=True)
        for backend in backends
        for phase in options.phases or _own_phases(workload) or PHASES
    ]
    ids = [
        [case_id(workload.name, name, phase) for name in (names[backend], other_backend) if name]
        for workload, backend, phase in cases
    ]
    options.cases.check_each_matches(list(chain(*ids)))
    kept = [c for c, own in zip(cases, ids, strict=True) if any(map(options.cases.keeps, own))]
    phases = {phase for _, _, phase in kept}
    request = Request(
        list({workload.name: workload for workload, _, _ in kept}.values()),
        targets_by_name(dict.fromkeys(backend for _, backend, _ in kept)),
        # In the order of PHASES, so that inference is measured before the tables are trained.
        tuple(phase for phase in PHASES if phase in phases),
        options.settings,
        backends_were_named=bool(options.backends)
        or any(workload.backends for workload in workloads),
    )
    return Selection(request, frozenset(case_id(w.name, names[b], p) for w, b, p in kept))


def _own_phases(workload: Workload) -> tuple[str, ...]:
    with blaming(f"workload {workload.name}: phase"):
        return parse_phases(workload.phases)


def _for_workers(workload: Workload) -> Workload:
    """With the sizes of only the timed steps, and a note on which those are."""
    notes, job = workload.notes, workload.job
    if job and len(job) > len(workload.steps) > 0:
        worst = job.numbers[StepWork(job, workload.bag_size).worst()]
        noun = "step" if len(workload.steps) == 1 else "steps"
        timed = f"{noun} {listed(list(map(str, workload.steps)))}"
        facts = {"typical": workload.typical_step, "worst": worst}
        if workload.part and not workload.trace_files:
            # --step goes by the whole model, whose typical and worst steps are not this call's.
            notes += (InputNote.STEPS_OF_A_CALL_TIMED.note(0, timed=timed, steps=len(job)),)
        elif list(workload.steps) == [worst]:
            notes += (InputNote.WORST_STEP_TIMED.note(step=worst, steps=len(job)),)
        else:
            notes += (InputNote.STEPS_TIMED.note(0, timed=timed, steps=len(job), **facts),)
    elif len(workload.steps) == 1:
        notes += (InputNote.STEP_TIMED.note(step=workload.steps[0]),)
    return replace(workload, job=timed_steps(workload), notes=tuple(dict.fromkeys(notes)))
