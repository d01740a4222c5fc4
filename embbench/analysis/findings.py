"""The sentences that follow from an explanation's measurements.

Each rule says nothing unless its evidence is there.
"""

import math
from collections.abc import Collection, Iterator, Sequence

from embbench.analysis.caveats import is_cpu_vbe
from embbench.analysis.stats.estimates import Run, unpaired
from embbench.analysis.stats.sequential import error_rate_of_each
from embbench.report.explanation import (
    Deduplication,
    Explanation,
    Limits,
    Load,
    Loads,
    PaddingCost,
    Profile,
    TableTime,
)
from embbench.report.records import Case, Report
from embbench.units import duration

_FORWARD = "forward"  # the phase that the findings on bandwidth and on padding are about
_DOMINANT_SHARE = 0.4
_NEAR_LIMIT = 0.7
_FAR_FROM_LIMIT = 0.3
_REUSED = 0.8  # unique bytes over all bytes, below which the cache can explain a figure
_UNEVEN = 1.25
_ADVICE = {
    "metadata": "that is bookkeeping, so smaller rows or faster memory will not help",
    "bounds check": ("if the indices are known to be valid, --bounds-check-mode none turns it off"),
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
    sentences: list[str] = []
    if len({case.workload for case in report.cases} - {explanation.twin}) > 1:
        sentences.append(
            f"The profile, bandwidth, padding and load are of the heaviest call, "
            f"{explanation.workload}."
        )
    has_passes = any(case.phase != "step" for case in cases)  # which say the same as their sum
    for case in cases:
        if case.id in explanation.profiles and not (has_passes and case.phase == "step"):
            sentences += dominant_part(case, explanation.profiles[case.id])
    forward = [case for case in cases if case.phase == _FORWARD]
    if report.limits and forward:
        fastest = max(forward, key=lambda case: case.gb_per_s or 0)
        sentences += distance_from_limit(fastest, report.limits)
    for cost in explanation.padding:
        if cost.phase == _FORWARD:
            sentences += what_padding_costs(cost)
    sentences += uneven_load(explanation.loads, is_timed=bool(explanation.tables))
    sentences += costliest_tables(explanation.tables)
    unlike_on_gpu = {case.backend for case in report.cases if is_cpu_vbe(case)}
    sentences += does_vbe_pay(explanation.deduplication, unlike_on_gpu)
    return sentences


def costliest_tables(tables: Sequence[TableTime]) -> Iterator[str]:
    is_model = len({table.workload for table in tables}) > 1
    for backend in dict.fromkeys(table.backend for table in tables):
        first, *others = [table for table in tables if table.backend == backend]
        if not others:
            continue
        name, runner_up = (
            f"{timed.table} of {timed.workload}" if is_model else timed.table
            for timed in (first, others[0])
        )
        is_clear = first.low_us and first.low_us > (others[0].high_us or math.inf)
        doubt = "" if is_clear else f", though {runner_up} is within the noise"
        yield (
            f"For {backend} {first.phase}, table {name} costs most: "
            f"{first.share:.0%} of the {len(others) + 1} timed tables' time, for "
            f"{first.bytes_share:.0%} of their bytes{doubt}."
        )


def does_vbe_pay(
    comparisons: Sequence[Deduplication], unlike_on_gpu: Collection[str]
) -> Iterator[str]:
    """For each backend: in the fullest phase, and the workload where most time is at stake."""
    is_model = len({comparison.workload for comparison in comparisons}) > 1
    for backend in dict.fromkeys(comparison.backend for comparison in comparisons):
        own = [comparison for comparison in comparisons if comparison.backend == backend]
        largest = max(
            own, key=lambda call: (call.phase == "step", abs(call.repeated_us - call.vbe_us))
        )
        if largest.low is not None and largest.low > 1:
            verdict = f"VBE pays: it is {largest.ratio:.1f}x as fast as repeating the lookups"
        elif largest.high is not None and largest.high < 1:
            verdict = f"VBE does not pay: repeating the lookups is {1 / largest.ratio:.1f}x as fast"
        else:
            verdict = "VBE and repeating the lookups cannot be told apart"
        break_even = "no duplication would make it pay"
        if largest.break_even_duplication:
            break_even = f"they break even at {largest.break_even_duplication:.1f}x"
        where = f" of {largest.workload}" if is_model else ""
        caveat = " Its VBE on a GPU is unlike this." if backend in unlike_on_gpu else ""
        source = "the captured" if largest.is_captured else "an assumed"
        yield (
            f"For {backend} {largest.phase}{where}, {verdict}, at {source} duplication of "
            f"{largest.duplication:.1f}x; {break_even}.{caveat}"
        )
        if len(calls := [call for call in own if call.phase == largest.phase]) > 1:
            yield _all_calls_together(calls)


def _all_calls_together(calls: Sequence[Deduplication]) -> str:
    vbe_us, repeated_us = (
        sum(call.vbe_us for call in calls),
        sum(call.repeated_us for call in calls),
    )
    paying = sum(call.low is not None and call.low > 1 for call in calls)
    return (
        f"For {calls[0].backend} {calls[0].phase}, the {len(calls)} calls together take "
        f"{duration(vbe_us)} with VBE and {duration(repeated_us)} with repeated lookups; "
        f"VBE pays in {paying} of them."
    )


def dominant_part(case: Case, profile: Profile) -> Iterator[str]:
    part, share = max(profile.parts.items(), key=lambda item: item[1])
    if part in _ADVICE and share >= _DOMINANT_SHARE:
        operators = profile.kernels or profile.operators
        largest = next((operator.name for operator in operators if operator.part == part), None)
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


def what_padding_costs(cost: PaddingCost) -> Iterator[str]:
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
            f"For {cost.backend} {cost.phase}, padding with empty bags needs {larger}, "
            "and its time is within the noise of VBE's."
        )


def uneven_load(loads: Loads, *, is_timed: bool = False) -> Iterator[str]:
    feature, share = _heaviest(loads.by_feature)
    is_dominant = len(loads.by_feature) > 2 and share >= max(0.25, 2 / len(loads.by_feature))
    if is_dominant and not is_timed:  # or else the tables' times say it better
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
