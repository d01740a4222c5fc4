"""The notes that cases' figures call for, and how those of many cases are said once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from statistics import median

from embbench.analysis.times import is_launch_bound
from embbench.lists import distinct, grouped, listed
from embbench.notes import CPU_VBE, CaseNote, ComparisonNote, Note, sentences
from embbench.report.records import Case

_NOISY_SPREAD = 1.25
_DRIFT = 1.1
# An interval over pairs or over runs already holds the noise that these notes are about.
NOISE_KINDS = {CaseNote.NOISY.kind, CaseNote.ONE_PROCESS.kind}
SAMPLING_KINDS = {*NOISE_KINDS, CaseNote.DRIFT.kind}  # of one case's samples, and not of its work


def is_cpu_vbe(case: Case) -> bool:
    return any(note.kind == CPU_VBE for note in case.caveats)


def with_caveats(case: Case) -> Case:
    """The case has its figures, and so far only the notes that its backend declared."""
    measured = [CaseNote.SIMULATED.note()] if case.simulated else _caveats(case)
    return replace(case, caveats=[*measured, *case.caveats])


def _caveats(case: Case) -> Iterator[Note]:
    if case.interval is None:
        yield CaseNote.ONE_PROCESS.note()
    elif (spread := case.interval.high_us / case.interval.low_us) > _NOISY_SPREAD:
        yield CaseNote.NOISY.note(spread)
    # The samples' last third over their first counts if it is large, and alike in all processes.
    drifts = [
        median(samples[-third:]) / median(samples[:third])
        for samples in case.samples_us
        if (third := len(samples) // 3) >= 3
    ]
    agree_on_direction = drifts and (min(drifts) > 1 or max(drifts) < 1)
    if agree_on_direction and not 1 / _DRIFT < (drift := median(drifts)) < _DRIFT:
        yield CaseNote.DRIFT.note(abs(drift - 1), change=drift - 1)
    if not (processes := case.gpu_activity):
        return
    if is_launch_bound(case):
        yield CaseNote.LAUNCH_BOUND.note()
    if not case.device_samples_us:
        yield CaseNote.NO_DEVICE_TIME.note()
    if not any(process.clock_mhz for process in processes):
        yield CaseNote.UNWATCHED.note()
    if throttled := sum(len(process.throttled_samples) for process in processes):
        reasons = {reason for process in processes for reason in process.throttle_reasons}
        samples = sum(len(process.host_us) for process in processes)
        yield CaseNote.THROTTLED.note(
            throttled, reasons=", ".join(sorted(reasons)), samples=samples
        )


def unequal_work(groups: Iterable[Sequence[Case]], compared: str) -> list[Note]:
    """One note on the work that only some cases of a group do, or none."""
    differences = []
    for group in groups:
        extra = [case.extra_work for case in group if case.is_timed]
        doing = Counter(note.kind for note in chain(*extra))
        differences += [note for note in chain(*extra) if doing[note.kind] < len(extra)]
    clauses = "; ".join(sentences(differences))
    return (
        [ComparisonNote.UNEQUAL_WORK.note(compared=compared, differences=clauses)]
        if clauses
        else []
    )


def folded(notes: Iterable[tuple[str, Note]]) -> list[str]:
    """A line for each kind of note, given with its case's id. The largest speaks for its kind.

    It names a side of a comparison only if no case has it on the other.
    """
    largest_first = sorted(notes, key=lambda pair: -pair[1].size)
    lines = []
    for group in grouped(largest_first, lambda pair: likeness(pair[1])).values():
        ids, (_, largest) = list(dict(group)), group[0]
        cases = named(ids)
        if ids[1:] and any(note.text != largest.text for _, note in group):
            cases = f"{ids[0]} (the worst of {len(ids):,} cases)"
        if largest.side and all(note.side == largest.side for _, note in group):
            cases += f", in {largest.side} only"
        lines.append(f"{cases}: {largest.text}")
    return lines


def likeness(note: Note) -> str:
    """Notes that differ only in their size count as one."""
    return note.kind if note.size else note.text


def named(case_ids: Iterable[str]) -> str:
    first, *others = ids = distinct(case_ids)
    return f"{first} and {len(others):,} other cases" if others[1:] else listed(ids)
