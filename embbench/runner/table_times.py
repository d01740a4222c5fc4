"""For `explain`: what each table costs, by timing its lookups alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from embbench.analysis.medians import median_interval
from embbench.launch.client import Client
from embbench.report.explanation import TableTime
from embbench.report.records import Report
from embbench.runner import benches
from embbench.runner.progress import Progress
from embbench.system.privacy import scrub
from embbench.units import listed
from embbench.worker.messages import Job, Service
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
    client: Client, jobs: Sequence[Job], report: Report, progress: Progress
) -> tuple[list[TableTime], list[str]]:
    """With warnings for what was left out."""
    workloads = {job.workload.name: job.workload for job in jobs}
    tables = [table for workload in workloads.values() for table in _tables(workload, report)]
    chosen = _likeliest_costly(tables)
    warnings = []
    if len(chosen) < len(tables):
        warnings.append(
            f"Of {len(tables):,} tables, the {len(chosen)} with most bytes or bags were timed "
            "alone."
        )
    if failed := list(
        dict.fromkeys(
            one.workload
            for one in report.cases
            if one.status == "failed" and one.workload in workloads
        )
    ):
        warnings.append(
            f"The ranking may lack the tables of {listed(failed, 'workloads')}, which failed."
        )
    found: list[TableTime] = []
    for backend in dict.fromkeys(job.backend for job in jobs):
        if table_jobs := _table_jobs(
            [job for job in jobs if job.backend == backend], chosen, report
        ):
            try:
                found += _ranked(table_jobs, _measure(client, table_jobs, progress))
            except benches.CASE_FAILURES as error:
                warnings.append(scrub(f"The tables were not timed alone on {backend}: {error}"))
    return found, warnings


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
    all_bytes, all_bags = sum(one.forward_bytes for one in tables), sum(one.bags for one in tables)
    ranked = sorted(
        tables, key=lambda one: -max(one.forward_bytes / all_bytes, one.bags / all_bags)
    )
    return ranked[:_MOST_TABLES]


def _table_jobs(jobs: list[Job], tables: list[_Table], report: Report) -> dict[_Table, Job]:
    """In the phase that holds most of the work, of those that were timed for every workload."""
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
    client: Client, jobs: dict[_Table, Job], progress: Progress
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
                worker.send(Service.open, job, None)
                benches.verify(worker, job.phases, process + 1)  # the run's first checked it all
                worker.send(Service.sample)
                (measurement,) = worker.call(Service.finish).values()
                samples_us = measurement.device_samples_us or measurement.samples_us
                medians_us[table].append(median(samples_us))
    return medians_us


def _ranked(jobs: dict[_Table, Job], medians_us: dict[_Table, list[float]]) -> list[TableTime]:
    all_us, all_bytes = sum(map(median, medians_us.values())), sum(t.forward_bytes for t in jobs)
    found = []
    for table, job in jobs.items():
        median_us, interval = median(medians_us[table]), median_interval(medians_us[table])
        found.append(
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
    return sorted(found, key=lambda one: -one.median_us)
