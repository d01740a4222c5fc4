"""A case's headline figures and warnings, from its raw samples.

One process's samples are not independent, so each process counts once, by its median.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from embbench.analysis.medians import median_interval, process_medians
from embbench.analysis.models import model_times
from embbench.analysis.stragglers import find_straggler
from embbench.report.records import Case, GpuActivity, Report

CPU_VBE_NOTE = (
    "FBGEMM's VBE time on a CPU is mostly metadata work, and does not predict its time on a GPU."
)
NOISY = "noisy"
_NOISY_SPREAD = 1.25
_DRIFT = 1.1
_LAUNCH_BOUND_SHARE = 0.8
_FAR_SLOWER_UNSEEN = 1.5


def summarise(report: Report) -> Report:
    cases = [summarise_case(case) if case.status == "ok" else case for case in report.cases]
    if report.sharding:
        cases = [
            replace(case, straggler=find_straggler(case, report.sharding)) if case.ranks else case
            for case in cases
        ]
    warnings = list(report.warnings)
    if any(is_fbgemm_vbe_on_cpu(case, report) for case in cases):
        warnings.append(CPU_VBE_NOTE)
    report = replace(report, cases=cases, warnings=list(dict.fromkeys(warnings)))
    return replace(report, models=model_times(report))


def is_fbgemm_vbe_on_cpu(case: Case, report: Report) -> bool:
    is_vbe = report.workloads[case.workload].spec.get("layout") == "vbe"
    is_timed_fbgemm = case.backend == "fbgemm" and case.status == "ok"
    return is_timed_fbgemm and is_vbe and report.environment.device == "cpu"


def without_copies(reports: Sequence[Report]) -> list[Report]:
    """A copy of a report is not more evidence."""
    distinct = {}
    for report in reports:
        medians = tuple(case.median_us for case in report.cases)
        distinct[report.created, report.environment.git, medians] = report
    return list(distinct.values())


def summarise_case(case: Case) -> Case:
    medians = process_medians(case)
    median_us = round(median(medians), 4)
    host_medians = [median(activity.host_us) for activity in case.gpu_activity]
    device_medians = [median(samples) for samples in case.device_samples_us]
    device_us = round(median(device_medians), 4) if device_medians else None
    working_us = device_us or median_us
    case = replace(
        case,
        device_median_us=device_us,
        device_interval=median_interval(device_medians),
        median_us=median_us,
        interval=median_interval(medians),
        host_median_us=median(host_medians) if host_medians else None,
        lookups_per_s=None if case.lookups is None else case.lookups / working_us * 1e6,
        gb_per_s=case.bytes.total / working_us / 1000 if case.bytes else None,
        unique_gb_per_s=case.bytes.unique_total / working_us / 1000 if case.bytes else None,
    )
    return replace(
        case, warnings=list(dict.fromkeys([*case.warnings, *_warnings(case, median_us)]))
    )


def _warnings(case: Case, median_us: float) -> Iterator[str]:
    if case.simulated:
        yield "verified under an interpreter, so its times are meaningless"
        return
    if case.interval is None:
        yield "one process gives no interval; use --processes 5"
    elif (spread := case.interval.high_us / case.interval.low_us) > _NOISY_SPREAD:
        yield (
            f"{NOISY}: the interval's ends are {spread:.2f}x apart; "
            "use more --processes or a quieter machine"
        )
    if is_faster_on_seen_batches(case):
        yield (
            f"an unseen batch took {(case.unseen_us or 0) / median_us:.1f}x as long as the timed "
            "ones, which repeat; if the kernel caches work, the median flatters it"
        )
    if drift := _drift(case.samples_us):
        yield f"samples still drifted by {drift - 1:+.0%} within a process; raise --time"
    if case.host_median_us and case.host_median_us >= _LAUNCH_BOUND_SHARE * median_us:
        yield (
            "launch-bound: the host takes about as long to enqueue the work as the whole call takes"
        )
    if case.gpu_activity and not case.device_samples_us:
        yield (
            "no device time: the backend waits for the GPU inside its call, "
            "so GB/s and verdicts go by the call's time"
        )
    yield from _throttling(case.gpu_activity)


def is_faster_on_seen_batches(case: Case) -> bool:
    """Against the slow end of the interval, so that a noisy machine alone is no reason."""
    usual_us = case.interval.high_us if case.interval else case.median_us
    return bool(case.unseen_us and usual_us and case.unseen_us > _FAR_SLOWER_UNSEEN * usual_us)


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


def _throttling(processes: Sequence[GpuActivity]) -> Iterator[str]:
    if processes and not any(process.clock_mhz for process in processes):
        yield "NVML did not answer, so the GPU's clock and throttling were not watched"
    if throttled := sum(len(process.throttled_samples) for process in processes):
        reasons = ", ".join(
            sorted({reason for process in processes for reason in process.throttle_reasons})
        )
        total = sum(len(process.host_us) for process in processes)
        yield (
            f"the GPU was throttled ({reasons}) in {throttled:,} of {total:,} samples; "
            "they are kept"
        )
