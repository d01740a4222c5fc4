"""Where cases that are set against each other did different work."""

from collections.abc import Iterable, Sequence

from embbench.notes.note import Note, sentences
from embbench.notes.results import ComparisonNote, ExtraWork
from embbench.report.records import Case, Report

_NO_BOUNDS_CHECK = "3"  # FBGEMM's BoundsCheckMode.NONE


def unequal_work(groups: Iterable[Sequence[Case]], compared: str) -> list[Note]:
    """One note on the work that only some cases of a group do, or none."""
    differences = []
    for group in groups:
        timed = [case for case in group if case.is_timed]
        kinds = [{note.kind for note in case.extra_work} for case in timed]
        shared = set.intersection(*kinds) if kinds else set()
        differences += [
            note for case in timed for note in case.extra_work if note.kind not in shared
        ]
    if not differences:
        return []
    clauses = "; ".join(sentences(differences))
    return [ComparisonNote.UNEQUAL_WORK.note(compared=compared, differences=clauses)]


def extra_work(case: Case, report: Report) -> list[Note]:
    if case.bytes is None:
        return []
    spec, backend = report.workloads[case.workload].spec, case.backend
    rows = spec.get("weights_dtype")
    notes = []
    if case.bytes.output:
        mode = report.environment.switches.get("FBGEMM_TBE_BOUNDS_CHECK_MODE")
        # The inference module does not read the switch.
        if backend == "fbgemm-nbit" or (backend == "fbgemm" and mode != _NO_BOUNDS_CHECK):
            notes.append(ExtraWork.BOUNDS_CHECK.note(backend=backend))
        # With an output of the rows' type, every backend rounds its sums to it.
        is_narrowed = rows in ("fp16", "bf16") and spec.get("output_dtype") != rows
        if backend == "torch" and is_narrowed and spec.get("pooling") != "none":
            notes.append(ExtraWork.NARROW_SUMS.note(backend=backend, dtype=rows))
    # FBGEMM's CPU kernels take the setting, and round to nearest all the same.
    is_stochastic = rows == "fp16" and spec.get("stochastic_rounding", True)
    is_fbgemm_on_gpu = backend == "fbgemm" and report.environment.device != "cpu"
    if case.bytes.weights_written and is_stochastic and is_fbgemm_on_gpu:
        notes.append(ExtraWork.STOCHASTIC_ROUNDING.note(backend=backend))
    return notes
