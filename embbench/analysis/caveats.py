"""The notes that a case's own figures call for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from embbench.analysis.stats.metrics import is_launch_bound
from embbench.notes.note import Note
from embbench.notes.results import CPU_VBE, MEASURED_KINDS, CaseNote
from embbench.report.records import Case, GpuActivity

_NOISY_SPREAD = 1.25
_DRIFT = 1.1
# An interval over pairs or over runs already holds the noise that these notes are about.
NOISE_KINDS = {CaseNote.NOISY.kind, CaseNote.ONE_PROCESS.kind}


def backend_notes(case: Case) -> list[Note]:
    return [note for note in case.caveats if note.kind not in MEASURED_KINDS]


def is_cpu_vbe(case: Case) -> bool:
    return any(note.kind == CPU_VBE for note in case.caveats)


def with_caveats(case: Case) -> Case:
    """The case must be summarised already. It keeps the notes that its backend declared."""
    return replace(case, caveats=[*_caveats(case), *backend_notes(case)])


def _caveats(case: Case) -> Iterator[Note]:
    if case.simulated:
        yield CaseNote.SIMULATED.note()
        return
    if case.interval is None:
        yield CaseNote.ONE_PROCESS.note()
    elif (spread := case.interval.high_us / case.interval.low_us) > _NOISY_SPREAD:
        yield CaseNote.NOISY.note(spread)
    if drift := _drift(case.samples_us):
        yield CaseNote.DRIFT.note(abs(drift - 1), change=drift - 1)
    if is_launch_bound(case):
        yield CaseNote.LAUNCH_BOUND.note()
    if case.gpu_activity and not case.device_samples_us:
        yield CaseNote.NO_DEVICE_TIME.note()
    yield from _throttling(case.gpu_activity)


def _drift(processes: Sequence[Sequence[float]]) -> float | None:
    """The last third of the samples over the first, where large and alike in every process."""
    ratios = []
    for samples in processes:
        third = len(samples) // 3
        if third >= 3:
            ratios.append(median(samples[-third:]) / median(samples[:third]))
    if not ratios:
        return None
    agree_on_direction = min(ratios) > 1 or max(ratios) < 1
    drift = median(ratios)
    is_small = 1 / _DRIFT < drift < _DRIFT
    return drift if agree_on_direction and not is_small else None


def _throttling(processes: Sequence[GpuActivity]) -> Iterator[Note]:
    if processes and not any(process.clock_mhz for process in processes):
        yield CaseNote.UNWATCHED.note()
    if throttled := sum(len(process.throttled_samples) for process in processes):
        reasons = {reason for process in processes for reason in process.throttle_reasons}
        samples = sum(len(process.host_us) for process in processes)
        yield CaseNote.THROTTLED.note(
            throttled, reasons=", ".join(sorted(reasons)), samples=samples
        )
