"""A case's two times on a GPU: the whole call's, and the device's share of it."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Literal

from embbench.analysis.stats.medians import process_medians
from embbench.errors import UserError
from embbench.report.records import Case

Metric = Literal["call", "device"]
_LAUNCH_BOUND_SHARE = 0.8
_GPU_PROBE = "copy"
NO_DEVICE_TIME = (
    "--metric device: no case has a device time. It needs a GPU, and a backend that does not "
    "wait for it"
)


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
    if not case.gpu_activity or not case.device_samples_us:
        return False
    host_us = median(median(activity.host_us) for activity in case.gpu_activity)
    return host_us >= _LAUNCH_BOUND_SHARE * median(process_medians(case))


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
