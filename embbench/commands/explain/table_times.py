"""For `explain`: what each table costs, by timing its lookups alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from embbench.analysis.stats.medians import median_interval
from embbench.commands.explain.setbacks import Setbacks
from embbench.errors import UserError
from embbench.launch.client import Client
from embbench.notes.results import RunNote
from embbench.report.explanation import TableTime
from embbench.report.records import Report
from embbench.runner import benches
from embbench.runner.progress import Progress
from embbench.runner.readiness import SURVEY_TIMEOUT_S
from embbench.units import listed
from embbench.worker.messages import Job, Service, case_id
from embbench.workload.sharding import part_of
from embbench.workload.spec import Workload
from embbench.workload.traffic import element_bytes, row_bytes

_MOST_TABLES = 32
_MOST_PROCESSES = 3
_SHARE_OF_TIME = 0.15  # of --time, for each table
_WARM_S = 0.03  # any less times little but the first calls


@dataclass(frozen=True, eq=False)
class _Table:
    workload: Workload
    number: int
    features: list[int]
    bags: int
    lookups: int
    forward_bytes: int


def time_tables(
    client: Client, jobs: Sequence[Job], report: Report, setbacks: Setbacks, progress: Progress
) -> list[TableTime]:
    workloads = {job.workload.name: job.workload for job in jobs}
    tables = [table for workload in workloads.values() for table in _tables(workload, report)]
    chosen = _likeliest_costly(tables)
    if len(chosen) < len(tables):
        setbacks.notes.append(RunNote.SOME_TABLES.note(tables=len(tables), timed=len(chosen)))
    failed = {case.workload for case in report.cases if case.status == "failed"}
    if names := [name for name in workloads if name in failed]:
        setbacks.notes.append(RunNote.TABLES_OF_FAILED.note(workloads=listed(names, "workloads")))
    times: list[TableTime] = []
    for backend in dict.fromkeys(job.backend for job in jobs):
        own_jobs = [job for job in jobs if job.backend == backend]
        if table_jobs := _table_jobs(own_jobs, chosen, report):
            at_work: list[str] = []  # the case whose table is being timed
            where = "with a table alone"
            with setbacks.attempt(at_work, where, RunNote.TABLES_NOT_TIMED, backend=backend):
                _check_accepted(client, table_jobs)
                times += _ranked(table_jobs, _measure(client, table_jobs, at_work, progress))
    return times


def _check_accepted(client: Client, jobs: dict[_Table, Job]) -> None:
    """A kernel that is made for the whole workload may decline a part of it."""
    first = next(iter(jobs.values()))
    parts = [replace(job.workload, name=str(number)) for number, job in enumerate(jobs.values())]
    survey = client.call(
        SURVEY_TIMEOUT_S, Service.survey_backend, first.target, parts, first.settings.device
    )
    for part in parts:
        if reason := survey.declined.get((part.name, first.phases[0])):
            raise UserError(reason)


def _tables(workload: Workload, report: Report) -> Iterator[_Table]:
    params = report.workloads[workload.name].params.per_feature
    for number, features in enumerate(workload.features_by_table()):
        bags = sum(params[feature].batch_size.total for feature in features)
        lookups = sum(params[feature].indices for feature in features)
        dim = workload.dim[number]
        outputs = lookups if workload.pooling == "none" else bags
        moved = lookups * row_bytes(workload, dim) + outputs * dim * element_bytes(
            workload.output_dtype
        )
        if lookups:
            yield _Table(workload, number, features, bags, lookups, moved)


def _likeliest_costly(tables: list[_Table]) -> list[_Table]:
    """A kernel's time may follow its bytes or, as in FBGEMM's VBE on a CPU, its bags."""
    all_bytes, all_bags = (
        sum(table.forward_bytes for table in tables),
        sum(table.bags for table in tables),
    )
    ranked = sorted(
        tables, key=lambda table: -max(table.forward_bytes / all_bytes, table.bags / all_bags)
    )
    return ranked[:_MOST_TABLES]


def _table_jobs(jobs: list[Job], tables: list[_Table], report: Report) -> dict[_Table, Job]:
    """A job for each table, in the fullest phase that was timed for every workload."""
    timed = {case.id for case in report.cases if case.is_timed}
    ran = {job.workload.name: job for job in jobs if timed & set(map(job.case_id, job.phases))}
    for phase in ("step", "forward", "backward"):
        if all(job.case_id(phase) in timed for job in ran.values()):
            return {
                table: _alone(ran[table.workload.name], table, phase)
                for table in tables
                if table.workload.name in ran
            }
    return {}


def _alone(job: Job, table: _Table, phase: str) -> Job:
    time_s = job.settings.time_s
    settings = replace(job.settings, time_s=max(time_s * _SHARE_OF_TIME, min(time_s, _WARM_S)))
    workload = part_of(table.workload, table.features).workload
    return replace(job, workload=workload, phases=(phase,), settings=settings)


def _measure(
    client: Client, jobs: dict[_Table, Job], at_work: list[str], progress: Progress
) -> dict[_Table, list[float]]:
    """Each process's median. One process takes all the tables, each built afresh."""
    medians_us = defaultdict(list)
    settings = next(iter(jobs.values())).settings
    processes = min(settings.processes, _MOST_PROCESSES)
    for process in range(processes):
        with client.worker(settings.timeout_s) as worker:
            for number, (table, job) in enumerate(jobs.items()):
                share_done = (process + number / len(jobs)) / processes
                name = table.workload.table_name(table.number)
                progress.advance(f"each table alone on {job.backend}", name, share_done)
                at_work[:] = [case_id(table.workload.name, job.backend, job.phases[0])]
                # As a later process, since the run's first one has checked every batch.
                (measurement,) = benches.open_and_measure(worker, job, process + 1).values()
                samples_us = measurement.device_samples_us or measurement.samples_us
                medians_us[table].append(median(samples_us))
    return medians_us


def _ranked(jobs: dict[_Table, Job], medians_us: dict[_Table, list[float]]) -> list[TableTime]:
    all_us, all_bytes = sum(map(median, medians_us.values())), sum(t.forward_bytes for t in jobs)
    times = []
    for table, job in jobs.items():
        median_us, interval = median(medians_us[table]), median_interval(medians_us[table])
        times.append(
            TableTime(
                table.workload.name,
                table.workload.table_name(table.number),
                job.backend,
                job.phases[0],
                round(median_us, 4),
                interval.low_us if interval else None,
                interval.high_us if interval else None,
                round(median_us / all_us, 4),
                table.lookups,
                round(table.forward_bytes / all_bytes, 4),
            )
        )
    return sorted(times, key=lambda time: -time.median_us)
