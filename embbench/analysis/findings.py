"""The sentences that follow from an explanation's measurements.

Each rule says nothing unless its evidence is there.
"""

from collections.abc import Iterator

from embbench.analysis.estimates import Run, unpaired
from embbench.analysis.sequential import error_rate_of_each
from embbench.report.explanation import Explanation, Limits, Load, Loads, PaddingCost, Profile
from embbench.report.records import Case, Report

_FORWARD = "forward"  # the phase that the findings on bandwidth and on padding are about
_DOMINANT_SHARE = 0.4
_NEAR_LIMIT = 0.7
_FAR_FROM_LIMIT = 0.3
_REUSED = 0.8  # unique bytes over all bytes, below which the cache can explain a figure
_UNEVEN = 1.25
_ADVICE = {
    "metadata": "that is bookkeeping, so smaller rows or faster memory will not help",
    "bounds check": (
        "if the indices are known to be valid, FBGEMM_TBE_BOUNDS_CHECK_MODE=3 turns it off"
    ),
    "layout": "that is copying blocks into the output's order, which a fused kernel avoids",
    "optimizer": (
        "that grows with the distinct rows touched, "
        "and --optimizer sgd shows how much of it is state"
    ),
    "host overhead": "that is Python and launches, which larger batches spread over more work",
}


def padding_costs(report: Report, vbe: str, padded: str) -> list[PaddingCost]:
    timed = [case for case in report.cases if case.is_timed]
    twins = {(case.backend, case.phase): case for case in timed if case.workload == padded}
    pairs = [
        (case, twins[case.backend, case.phase])
        for case in timed
        if case.workload == vbe and (case.backend, case.phase) in twins
    ]
    return [_padding_cost(case, twin, error_rate_of_each(len(pairs))) for case, twin in pairs]


def _padding_cost(vbe: Case, padded: Case, error_rate: float) -> PaddingCost:
    vbe_run, padded_run = Run.of(vbe), Run.of(padded)
    estimate = unpaired([vbe_run], [padded_run], error_rate)
    return PaddingCost(
        vbe.backend,
        vbe.phase,
        vbe_run.typical_us(),
        padded_run.typical_us(),
        estimate.ratio,
        estimate.low,
        estimate.high,
        _output_bytes(vbe),
        _output_bytes(padded),
        vbe.peak_memory_bytes,
        padded.peak_memory_bytes,
    )


def _output_bytes(case: Case) -> int:
    return case.bytes.output if case.bytes else 0


def findings(report: Report, explanation: Explanation) -> list[str]:
    cases = [
        case for case in report.cases if case.workload == explanation.workload and case.is_timed
    ]
    found: list[str] = []
    for case in cases:
        if case.id in explanation.profiles:
            found += dominant_part(case, explanation.profiles[case.id])
    forward = [case for case in cases if case.phase == _FORWARD]
    if report.limits and forward:
        fastest = max(forward, key=lambda case: case.gb_per_s or 0)
        found += distance_from_limit(fastest, report.limits)
    for cost in explanation.padding:
        if cost.phase == _FORWARD:
            found += what_vbe_buys(cost)
    found += uneven_load(explanation.loads)
    return found


def dominant_part(case: Case, profile: Profile) -> Iterator[str]:
    part, share = max(profile.parts.items(), key=lambda item: item[1])
    if part in _ADVICE and share >= _DOMINANT_SHARE:
        operators = profile.kernels or profile.operators
        largest = next((one.name for one in operators if one.part == part), None)
        chiefly = f", chiefly {largest}" if largest and part != "host overhead" else ""
        yield f"{case.backend} {case.phase} is {share:.0%} {part}{chiefly}; {_ADVICE[part]}."


def distance_from_limit(case: Case, limits: Limits) -> Iterator[str]:
    every, unique = case.gb_per_s or 0, case.unique_gb_per_s or 0
    share = every / limits.random_row_gb_per_s
    who = f"The fastest {case.phase}, {case.backend},"
    if share > 1:
        peak = "streaming" if every > limits.stream_gb_per_s else "random-row"
        cause = (
            "repeated rows come from cache"
            if unique < _REUSED * every
            else "its rows fit in cache or lie close together"
        )
        yield (
            f"{who} exceeds the {peak} bandwidth because {cause}; counting each row once, "
            "it reaches "
            f"{unique / limits.random_row_gb_per_s:.0%} of the random-row bandwidth."
        )
    elif unique / limits.random_row_gb_per_s >= _NEAR_LIMIT:
        yield (
            f"{who} is at {share:.0%} of the random-row bandwidth, so fewer bytes help most: "
            "try smaller rows."
        )
    elif share < _FAR_FROM_LIMIT:
        yield (
            f"{who} reaches only {share:.0%} of the random-row bandwidth, "
            "so memory is not what limits it."
        )


def what_vbe_buys(cost: PaddingCost) -> Iterator[str]:
    larger = f"{cost.padded_output_bytes / max(1, cost.vbe_output_bytes):.1f}x the output memory"
    if cost.high is not None and cost.high < 1:
        yield (
            f"For {cost.backend} {cost.phase}, "
            f"--layout padded is {1 / cost.ratio:.1f}x as fast as VBE, for {larger}."
        )
    elif cost.low is not None and cost.low > 1:
        yield (
            f"For {cost.backend} {cost.phase}, VBE is {cost.ratio:.1f}x as fast as padding, "
            f"which also needs {larger}."
        )
    else:
        yield (
            f"For {cost.backend} {cost.phase}, VBE and padding cannot be told apart in time; "
            f"padding needs {larger}."
        )


def uneven_load(loads: Loads) -> Iterator[str]:
    feature, share = _heaviest(loads.by_feature)
    if len(loads.by_feature) > 2 and share >= max(0.25, 2 / len(loads.by_feature)):
        yield (
            f"Feature {feature.name} moves {share:.0%} of the bytes, "
            "so its dim and bag size matter most."
        )
    rank, share = _heaviest(loads.by_rank)
    if (times := share * len(loads.by_rank)) >= _UNEVEN:
        yield f"Samples from rank {rank.name[1:]} move {times:.1f}x the mean rank's bytes."


def _heaviest(loads: list[Load]) -> tuple[Load, float]:
    heaviest = max(loads, key=lambda load: load.bytes)
    return heaviest, heaviest.bytes / sum(load.bytes for load in loads)
