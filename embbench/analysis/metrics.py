"""A case's two times on a GPU: the whole call's, and the device's share of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from embbench.errors import UserError
from embbench.report.records import Case

Metric = Literal["call", "device"]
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


def by_metric(case: Case, metric: Metric) -> Case:
    """The case with that time as its samples."""
    if metric == "call":
        return case
    # The host's speed says nothing about the device's.
    probes_us = {name: times for name, times in case.probes_us.items() if name == "copy"}
    return replace(case, samples_us=case.device_samples_us, probes_us=probes_us)
