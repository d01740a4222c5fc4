"""Collects what workers return into a report."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from embbench.analysis.stats.medians import steady_error
from embbench.analysis.summary import summarise
from embbench.errors import UserError
from embbench.launch.client import WorkerKilledError, WorkerTimeoutError
from embbench.notes.note import Note, sentences
from embbench.report.records import Case, Report
from embbench.runner.planning import Schedule
from embbench.system.privacy import scrub
from embbench.worker.messages import Job, Measurement, Measurements, combined

_MOST_REASONS = 5


class Results:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.complete = False
        self._measurements: dict[str, list[Measurement]] = defaultdict(list)
        self._failures = dict(schedule.not_loaded)
        self._failed_once: set[str] = set()

    def check_something_can_run(self) -> None:
        if self.open_case_ids():
            return
        first_case_with: dict[str, str] = {}
        for case_id, reason in (self.schedule.declined | self._failures).items():
            first_case_with.setdefault(reason, case_id)
        reasons = [f"{case_id}: {reason}" for reason, case_id in first_case_with.items()]
        reasons = reasons or sentences(self.schedule.blank.caveats)
        raise UserError("nothing can run. " + "; ".join(reasons[:_MOST_REASONS]))

    def open_phases(self, job: Job) -> tuple[str, ...]:
        """Those that were neither declined nor have failed."""
        return tuple(
            phase
            for phase in job.phases
            if job.case_id(phase) not in self.schedule.declined
            and job.case_id(phase) not in self._failures
        )

    def open_case_ids(self) -> list[str]:
        jobs = self.schedule.jobs
        return [job.case_id(phase) for job in jobs for phase in self.open_phases(job)]

    def add(self, job: Job, measurements: Measurements) -> None:
        for phase, measurement in measurements.items():
            self._measurements[job.case_id(phase)].append(measurement)
            if self._is_base:
                self._failed_once.discard(job.case_id(phase))

    def steady_errors(self, job: Job) -> dict[str, float]:
        """For each phase, the relative error of a median at which more samples would add little."""
        if not job.settings.stops_when_steady:
            return {}
        return {
            phase: steady_error([m.samples_us for m in self._measurements[job.case_id(phase)]])
            for phase in job.phases
        }

    def fail(self, job: Job, phases: Iterable[str], error: Exception) -> None:
        """A failure that the kernel may not have caused counts only if it repeats. Until then the
        case stays open, and the process is to be tried again.

        Any failure of a base must repeat at once, since it lets head pass without being timed.
        """
        must_repeat = self._is_base or isinstance(error, WorkerKilledError | WorkerTimeoutError)
        for case_id in map(job.case_id, phases):
            if case_id in self._failed_once or not must_repeat:
                self._failures.setdefault(case_id, str(error))
            self._failed_once.add(case_id)

    @property
    def _is_base(self) -> bool:
        pairing = self.schedule.blank.pairing
        return pairing is not None and pairing.side == "base"

    def report(self) -> Report:
        """Every case that has a result so far."""
        cases = [self.case(job, phase) for job in self.schedule.jobs for phase in job.phases]
        finished = [case for case in cases if case]
        return summarise(replace(self.schedule.blank, complete=self.complete, cases=finished))

    def case(self, job: Job, phase: str) -> Case | None:
        case_id = job.case_id(phase)
        case = Case(case_id, job.workload.name, job.backend, phase, "ok")
        if case_id in self.schedule.declined:
            reason = self.schedule.declined[case_id]
            return replace(case, status="unsupported", reason=reason)
        if case_id in self._failures:
            return replace(case, status="failed", reason=self._failures[case_id])
        if not (processes := self._measurements.get(case_id)):
            return None
        description = self.schedule.descriptions[job.workload.name]
        survey = self.schedule.surveys[job.backend]
        caveats = survey.caveats.get(job.workload.name, {})
        extra_work = survey.extra_work.get((job.workload.name, phase), {})
        case = replace(
            case,
            simulated=survey.simulated,
            lookups=description.lookups,
            bytes=description.traffic[phase],
            caveats=[Note(kind, scrub(text)) for kind, text in caveats.items()],
            extra_work=[
                Note(kind, f"{job.backend} {scrub(text)}") for kind, text in extra_work.items()
            ],
            **combined(processes),
        )
        edge_notes = survey.edge_notes.get((job.workload.name, phase), [])
        return replace(
            case,
            caveats=[*case.caveats, *(replace(note, text=scrub(note.text)) for note in edge_notes)],
        )
