"""A case's headline figures from its raw samples, and which backend is fastest.

One process's samples are not independent, so each process counts once, by its median.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

from embbench.analysis.caveats import with_caveats
from embbench.analysis.models import clear_lead, model_times
from embbench.analysis.stragglers import find_straggler
from embbench.analysis.times import median_interval, process_medians
from embbench.lists import grouped
from embbench.notes import missing_parts, sentences
from embbench.report.records import Case, Report


def summarise(report: Report) -> Report:
    """Of a report whose cases have only their samples and their backends' notes."""
    # A phase's rates are compared with each other, so they must all be over the same clock.
    phases_by_call = {case.phase for case in report.timed_cases if not case.device_samples_us}
    cases = []
    for case in report.cases:
        if case.status == "ok":
            case = with_caveats(_with_figures(case, by_call=case.phase in phases_by_call))
            case = replace(case, warnings=sentences(case.caveats))
        if report.sharding and case.ranks and not missing_parts(report.input_notes()):
            case = replace(case, straggler=find_straggler(case, report.sharding))
        cases.append(case)
    of_backends = [note for case in report.cases for note in case.caveats]
    report = replace(report, cases=cases, warnings=sentences([*report.caveats, *of_backends]))
    return replace(report, models=model_times(report))


def without_copies(reports: Sequence[Report]) -> list[Report]:
    """A copy of a report is not more evidence."""
    distinct = {}
    for report in reports:
        medians = tuple(case.median_us for case in report.cases)
        distinct[report.created, report.git, medians] = report
    return list(distinct.values())


def _with_figures(case: Case, *, by_call: bool) -> Case:
    medians, on_the_device = process_medians(case), list(map(median, case.device_samples_us))
    on_the_host = [median(activity.host_us) for activity in case.gpu_activity]
    call_us = round(median(medians), 4)
    device_us = round(median(on_the_device), 4) if on_the_device else None
    time_us = call_us if by_call else device_us or call_us
    return replace(
        case,
        median_us=call_us,
        interval=median_interval(medians),
        device_median_us=device_us,
        device_interval=median_interval(on_the_device),
        host_median_us=median(on_the_host) if on_the_host else None,
        rate_clock="call" if by_call or not device_us else "device",
        lookups_per_s=case.lookups and case.lookups / time_us * 1e6,
        gb_per_s=case.bytes.total / time_us / 1000 if case.bytes else None,
        unique_gb_per_s=case.bytes.unique_total / time_us / 1000 if case.bytes else None,
    )


def same_work(cases: Iterable[Case]) -> dict[tuple[str, str], list[Case]]:
    """The timed cases, by workload and phase."""
    timed = (case for case in cases if case.is_timed)
    return grouped(timed, lambda case: (case.workload, case.phase))


def in_fullest_phase(cases: Iterable[Case]) -> list[Case]:
    """Each backend's timed cases of a whole step, or else of its last phase."""
    timed = [case for case in cases if case.is_timed]
    steps_last = sorted(timed, key=lambda case: case.phase == "step")
    phases = {case.backend: case.phase for case in steps_last}
    return [case for case in timed if case.phase == phases[case.backend]]


def longest_calls(report: Report, cases: Iterable[Case], most: int) -> list[Case]:
    """The cases of the calls that add most to a step on any backend, in the fullest phases."""

    def added_us(case: Case) -> float:
        return case.time_us * report.workloads[case.workload].in_model.frequency

    calls = grouped(in_fullest_phase(cases), lambda case: case.workload).values()
    longest = sorted(calls, key=lambda call: -max(map(added_us, call)))
    shown = max(1, most // max(map(len, calls), default=1))
    return [case for call in longest[:shown] for case in call]


def fastest_backends(cases: Iterable[Case]) -> dict[tuple[str, str], Case | None]:
    """By workload and phase. None where the lead is within the noise."""
    winners = {}
    for key, group in same_work(cases).items():
        first, *others = sorted(group, key=lambda case: case.time_us)
        if others:
            quickest = first.interval
            leads = quickest and all(
                slower and slower.low_us > quickest.high_us * clear_lead(quickest, slower)
                for slower in (other.interval for other in others)
            )
            winners[key] = first if leads else None
    return winners
