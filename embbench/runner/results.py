"""Collects what workers return into a report."""

from collections import defaultdict
from dataclasses import replace

from embbench.errors import UserError
from embbench.report.records import Case, Report
from embbench.runner.planning import Plan
from embbench.system.privacy import scrub
from embbench.worker.messages import Job, Measurement


class Results:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.complete = False
        self._measurements: dict[str, list[Measurement]] = defaultdict(list)
        self._failures: dict[str, str] = {}

    def check_something_can_run(self) -> None:
        if not any(self.open_phases(job) for job in self.plan.jobs):
            reasons = {reason: case for case, reason in reversed(self.plan.declined.items())}
            told = [
                f"{case}: {reason}" for reason, case in reversed(reasons.items())
            ] or self.plan.blank.warnings
            raise UserError("nothing can run. " + "; ".join(told[:5]))

    def open_phases(self, job: Job) -> tuple[str, ...]:
        """Those that were neither declined nor have failed."""
        closed = (self.plan.declined, self._failures)
        return tuple(
            phase
            for phase in job.phases
            if not any(job.case_id(phase) in cases for cases in closed)
        )

    def add(self, case_id: str, measurement: Measurement) -> None:
        self._measurements[case_id].append(measurement)

    def fail(self, case_id: str, reason: str) -> None:
        self._failures[case_id] = reason

    def report(self) -> Report:
        """Every case that has a result so far, with its raw samples."""
        cases = (self.case(job, phase) for job in self.plan.jobs for phase in job.phases)
        return replace(
            self.plan.blank, complete=self.complete, cases=[case for case in cases if case]
        )

    def case(self, job: Job, phase: str) -> Case | None:
        case_id = job.case_id(phase)
        names = (case_id, job.workload.name, job.backend, phase)
        if case_id in self.plan.declined:
            return Case(*names, "unsupported", scrub(self.plan.declined[case_id]))
        if case_id in self._failures:
            return Case(*names, "failed", scrub(self._failures[case_id]))
        if not (processes := self._measurements.get(case_id)):
            return None
        description = self.plan.descriptions[job.workload.name]
        peaks = [
            process.peak_memory_bytes
            for process in processes
            if process.peak_memory_bytes is not None
        ]
        return Case(
            *names,
            "ok",
            simulated=job.backend in self.plan.simulated_backends,
            lookups=description.lookups,
            bytes=description.traffic[phase],
            peak_memory_bytes=max(peaks, default=None),
            probes_us={
                name: [process.probes_us[name] for process in processes]
                for name in processes[0].probes_us
            },
            samples_us=[process.samples_us for process in processes],
            ranks=[process.ranks for process in processes if process.ranks],
            gpu_activity=[process.gpu_activity for process in processes if process.gpu_activity],
        )
