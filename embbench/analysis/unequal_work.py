"""Where backends that ran one workload still did different work."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from embbench.report.records import Case, Report
from embbench.workload.summary import Traffic

_NO_BOUNDS_CHECK = "3"  # FBGEMM's BoundsCheckMode.NONE


def unequal_work(
    backends: Collection[str],
    spec: Mapping[str, Any],
    switches: Mapping[str, str],
    device: str,
    traffic: Traffic | None,
) -> list[str]:
    """A clause for each known difference that lies inside the time of a call with this traffic."""
    names = set(backends)
    if len(names) < 2 or traffic is None:
        return []
    found = []
    if traffic.output:
        found += _bounds_check(names, switches) + _narrow_sums(names, spec)
    if traffic.weights_written:
        found += _stochastic_rounding(names, spec, device)
    return found


def _bounds_check(names: set[str], switches: Mapping[str, str]) -> list[str]:
    checking = names & {"fbgemm", "fbgemm-nbit"}
    if switches.get("FBGEMM_TBE_BOUNDS_CHECK_MODE") == _NO_BOUNDS_CHECK:
        checking.discard("fbgemm")  # the inference module does not read the switch
    if checking == names:
        return []
    return [f"{name} checks bounds in a separate pass" for name in sorted(checking)]


def _narrow_sums(names: set[str], spec: Mapping[str, Any]) -> list[str]:
    rows = spec.get("weights_dtype")
    # With an output of the rows' type, every backend rounds its sums to it.
    is_narrowed = rows in ("fp16", "bf16") and spec.get("output_dtype") != rows
    if "torch" in names and is_narrowed and spec.get("pooling") != "none":
        return [f"torch rounds its sums to {rows}"]
    return []


def _stochastic_rounding(names: set[str], spec: Mapping[str, Any], device: str) -> list[str]:
    is_asked_for = spec.get("weights_dtype") == "fp16" and spec.get("stochastic_rounding", True)
    # FBGEMM's CPU kernels take the setting, and round to nearest all the same.
    if "fbgemm" in names and is_asked_for and device != "cpu":
        return ["fbgemm rounds updated rows stochastically"]
    return []


def unequal_work_among(cases: Iterable[Case], report: Report) -> list[str]:
    """For timed cases of the report's workloads, set against each other phase by phase."""
    compared: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in cases:
        if case.is_timed and case.workload in report.workloads:
            compared[case.workload, case.phase].append(case)
    switches, device = report.environment.switches, report.environment.device
    found = []
    for (workload, _), group in compared.items():
        backends, spec = [case.backend for case in group], report.workloads[workload].spec
        found += unequal_work(backends, spec, switches, device, group[0].bytes)
    return list(dict.fromkeys(found))
