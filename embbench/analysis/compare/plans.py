"""Two plans are judged by their slowest ranks.

A step waits for its slowest rank. A better plan gives some other rank more work, so judging each
rank against itself would call nearly every plan slower.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

from embbench.notes.inputs import InputNote
from embbench.report.records import Case, Report, WorkloadRecord
from embbench.workload.sweeps import swept_model


def compares_plans(reports: Sequence[Report]) -> bool:
    """Whether these are the sides of an `ab` of plans, and hold more than one rank."""
    labels = [report.pairing.label for report in reports if report.pairing]
    parts = [record.part for report in reports for record in report.workloads.values()]
    owners = {part.owner for part in parts if part}
    return any(label.startswith("set:plan=") for label in labels) and len(owners) > 1


def slowest_rank_name(record: WorkloadRecord) -> str:
    assert record.part, "a plan makes every workload a part"
    return f"{swept_model(record.part, record.swept)}.slowest-rank"


def with_slowest_ranks(report: Report) -> Report:
    """The report with one case in place of each case's ranks."""
    by_case = defaultdict(list)
    for case in report.cases:
        record = report.workloads[case.workload]
        if all(note.kind != InputNote.IDLE_RANK.kind for note in record.caveats):
            by_case[slowest_rank_name(record), case.backend, case.phase].append(case)
    return replace(report, cases=[_slowest(name, ranks) for (name, *_), ranks in by_case.items()])


def _slowest(name: str, ranks: list[Case]) -> Case:
    first = ranks[0]
    case = Case(f"{name}/{first.backend}/{first.phase}", name, first.backend, first.phase, "ok")
    for status in ("failed", "unsupported"):
        for rank in (rank for rank in ranks if rank.status == status):
            return replace(case, status=rank.status, reason=f"{rank.workload}: {rank.reason}")
    return replace(
        case,
        simulated=first.simulated,
        caveats=list(dict.fromkeys(note for rank in ranks for note in rank.caveats)),
        samples_us=_longest(rank.samples_us for rank in ranks),
        device_samples_us=_longest(rank.device_samples_us for rank in ranks),
    )


def _longest(by_rank: Iterable[list[list[float]]]) -> list[list[float]]:
    """For each pair of processes, one sample: the longest of the ranks' medians."""
    return [[max(map(median, ranks))] for ranks in zip(*by_rank, strict=False)]
