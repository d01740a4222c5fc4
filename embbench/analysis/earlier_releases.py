"""Notes for what earlier releases measured, whose reports and backends declared none.

This is a record of the backends of that time, and does not change with today's.
"""

from dataclasses import replace
from itertools import chain

from embbench.analysis.caveats import with_caveats
from embbench.notes.note import Note, untyped
from embbench.notes.results import CPU_VBE
from embbench.report.records import Case, Report

_CPU_VBE = Note(
    CPU_VBE,
    "FBGEMM's VBE time on a CPU is mostly metadata work, and does not predict its time on a GPU.",
)
_NO_BOUNDS_CHECK = "3"  # FBGEMM's BoundsCheckMode.NONE


def with_typed_notes(stored: Report) -> Report:
    """Reports from before 0.3 hold their notes only as sentences."""
    cases = [
        with_caveats(with_backend_notes(case, stored))
        if case.status == "ok" and not (case.caveats or case.extra_work)
        else case
        for case in stored.cases
    ]
    typed = {note.text for note in chain(stored.caveats, *(case.caveats for case in cases))}
    caveats = stored.caveats + [untyped(text) for text in stored.warnings if text not in typed]
    workloads = {
        name: replace(record, caveats=record.caveats or list(map(untyped, record.notes)))
        for name, record in stored.workloads.items()
    }
    return replace(stored, cases=cases, workloads=workloads, caveats=caveats)


def with_backend_notes(case: Case, report: Report) -> Case:
    is_vbe = report.workloads[case.workload].spec.get("layout") == "vbe"
    # Their batches repeated, and a warning said when a kernel seemed to remember them.
    caveats = [untyped(text) for text in case.warnings if "unseen batch" in text]
    if case.backend == "fbgemm" and is_vbe and report.environment.device == "cpu":
        caveats.append(_CPU_VBE)
    return replace(case, caveats=caveats, extra_work=_extra_work(case, report))


def _extra_work(case: Case, report: Report) -> list[Note]:
    if case.bytes is None:
        return []
    spec, backend = report.workloads[case.workload].spec, case.backend
    rows = spec.get("weights_dtype")
    notes = []
    if case.bytes.output:
        mode = report.environment.switches.get("FBGEMM_TBE_BOUNDS_CHECK_MODE")
        if backend == "fbgemm-nbit" or (backend == "fbgemm" and mode != _NO_BOUNDS_CHECK):
            notes.append(Note("bounds-check", f"{backend} checks bounds in a separate pass"))
        is_narrowed = rows in ("fp16", "bf16") and spec.get("output_dtype") != rows
        if backend == "torch" and is_narrowed and spec.get("pooling") != "none":
            notes.append(Note("narrow-sums", f"torch rounds its sums to {rows}"))
    is_stochastic = rows == "fp16" and spec.get("stochastic_rounding", True)
    is_fbgemm_on_gpu = backend == "fbgemm" and report.environment.device != "cpu"
    if case.bytes.weights_written and is_stochastic and is_fbgemm_on_gpu:
        notes.append(Note("stochastic-rounding", "fbgemm rounds updated rows stochastically"))
    return notes
