"""A case's time and its interval, from the medians of its processes.

On a GPU a case has two times, or metrics: the whole call's, and the device's share of it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import median, stdev
from typing import Literal

from embbench.errors import UserError
from embbench.report.records import Case, Interval

_CONFIDENCE = 0.95
_LEAST_STEADY_ERROR = 0.01
Metric = Literal["call", "device"]
_LAUNCH_BOUND_SHARE = 0.8
_GPU_PROBE = "copy"
NO_DEVICE_TIME = (
    "--metric device: no case has a device time. It needs a GPU, and a backend that does not "
    "wait for it"
)


def process_medians(*cases: Case) -> list[float]:
    return [median(samples) for case in cases for samples in case.samples_us]


def median_interval(medians: Sequence[float]) -> Interval | None:
    """The narrowest pair of order statistics that holds the true median with 95% confidence.

    It assumes nothing about the distribution. Too few processes give their range: five, at 94%.
    """
    count = len(medians)
    if count < 2:
        return None
    # How many processes fall below the true median is binomial. SciPy is too slow to import here.
    chances = (math.comb(count, below) / 2**count for below in range(count // 2))
    confidences = [1 - 2 * at_most for at_most in accumulate(chances)]
    trimmed = max(0, sum(confidence > _CONFIDENCE for confidence in confidences) - 1)
    confidence = confidences[trimmed]
    ordered = sorted(medians)
    return Interval(round(ordered[trimmed], 4), round(ordered[-1 - trimmed], 4), confidence)


def steady_error(processes: Sequence[Sequence[float]]) -> float:
    """Half the relative spread of the processes' medians, which is what sets a case's interval.

    It is never less than a percent, since even a quiet machine's runs differ by more than that.
    """
    logs = [math.log(median(samples)) for samples in processes]
    return max(_LEAST_STEADY_ERROR, stdev(logs) / 2 if len(logs) > 1 else 0)


def metrics_to_judge(cases: Sequence[Case], wanted: str) -> list[Metric]:
    """Empty if the device's time is wanted, and one of the cases lacks it."""
    has_device_time = all(case.device_samples_us for case in cases)
    if wanted == "device":
        return ["device"] if has_device_time else []
    return ["call", "device"] if wanted == "both" and has_device_time else ["call"]


def check_available(cases: Sequence[Case], wanted: str) -> None:
    timed = [case for case in cases if case.status == "ok"]
    if wanted == "device" and timed and not any(case.device_samples_us for case in timed):
        raise UserError(NO_DEVICE_TIME)


def is_launch_bound(case: Case) -> bool:
    """Whether the host takes about as long to enqueue the work as the whole call takes.

    A backend that waits for the GPU has no device time. Its host time holds the GPU's work too, and
    so does not show what launching costs.
    """
    host_us = case.host_median_us if case.device_samples_us else None
    return host_us is not None and host_us >= _LAUNCH_BOUND_SHARE * case.time_us


def by_metric(case: Case, metric: Metric) -> Case:
    """The case with that time as its samples, and with only the probes that bear on that time.

    On a GPU, the host's speed bears only on the call time of a launch-bound case. Runs are compared
    by the probes that they all have, so it counts only if every one of them is launch-bound.
    """
    is_on_gpu = bool(case.gpu_activity) or _GPU_PROBE in case.probes_us
    if metric == "call" and (not is_on_gpu or is_launch_bound(case)):
        return case
    samples_us = case.samples_us if metric == "call" else case.device_samples_us
    probes_us = {name: times for name, times in case.probes_us.items() if name == _GPU_PROBE}
    return replace(case, samples_us=samples_us, probes_us=probes_us, core_wait_share=[])
