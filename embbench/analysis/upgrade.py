"""Brings a stored report up to date, so that no other code need know which release wrote it.

Before 0.3, a report held its notes only as sentences, and backends declared none. What is filled
in here describes the backends of that time, and does not change with today's.
"""

from dataclasses import replace
from typing import TypeVar

from embbench.analysis.caveats import with_caveats
from embbench.notes import CPU_VBE, Note, untyped
from embbench.report.records import Case, Report

_CPU_VBE = Note(
    CPU_VBE,
    "FBGEMM's VBE time on a CPU is mostly metadata work, and does not predict its time on a GPU.",
)
_NO_QUOTIENT = untyped("VBE's speed-up is taken turn by turn, so it is not the medians' quotient.")
_METHOD_OF_0_2 = 2

StoredT = TypeVar("StoredT")


def upgrade(stored: StoredT) -> StoredT:
    if not isinstance(stored, Report) or stored.method > _METHOD_OF_0_2:
        return stored
    cases = [
        with_caveats(with_backend_notes(case, stored)) if case.status == "ok" else case
        for case in stored.cases
    ]
    typed = {note.text for case in cases for note in case.caveats}
    caveats = [untyped(text) for text in stored.warnings if text not in typed]
    if stored.explanation and stored.explanation.deduplication:
        caveats.append(_NO_QUOTIENT)
    workloads = {
        name: replace(record, caveats=list(map(untyped, record.notes)))
        for name, record in stored.workloads.items()
    }
    return replace(stored, cases=cases, workloads=workloads, caveats=caveats)


def with_backend_notes(case: Case, report: Report) -> Case:
    is_vbe = report.workloads[case.workload].spec.get("layout") == "vbe"
    # Their batches repeated, and a warning said when a kernel seemed to remember them.
    caveats = [untyped(text) for text in case.warnings if "unseen batch" in text]
    if case.backend == "fbgemm" and is_vbe and report.environment.device == "cpu":
        caveats.append(_CPU_VBE)
    return replace(case, caveats=caveats)
