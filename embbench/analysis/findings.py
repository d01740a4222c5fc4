"""What follows from an explanation's measurements: a few figures, and the sentences.

Each rule says nothing unless its evidence is there.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from embbench.analysis.caveats import is_cpu_vbe
from embbench.analysis.cost_model import is_usable
from embbench.analysis.estimates import Estimate, Run, error_rate_of_each, unpaired
from embbench.analysis.job_findings import largest_saving
from embbench.lists import grouped, listed_up_to
from embbench.report.records import (
    Deduplication,
    Explanation,
    PaddingCost,
    Report,
    TableTime,
)
from embbench.units import times

_LEAST_ERROR = 0.05  # of a single table's cost, however well the calls' times are predicted


def padding_costs(report: Report, vbe: str, padded: str) -> Iterator[PaddingCost]:
    timed = {(case.workload, case.backend, case.phase): case for case in report.timed_cases}
    pairs = [
        (case, twin)
        for case in timed.values()
        if case.workload == vbe and (twin := timed.get((padded, case.backend, case.phase)))
    ]
    for case, twin in pairs:
        vbe_run, padded_run = Run.of(case), Run.of(twin)
        yield PaddingCost(
            case.backend,
            case.phase,
            vbe_run.typical_us(),
            padded_run.typical_us(),
            *unpaired([vbe_run], [padded_run], error_rate_of_each(len(pairs))).with_ends,
            case.bytes.output if case.bytes else 0,
            twin.bytes.output if twin.bytes else 0,
            case.peak_memory_bytes,
            twin.peak_memory_bytes,
        )


def never_pays(contests: Mapping[int, Estimate]) -> bool:
    return all(each.high is not None and each.high < 1 for each in contests.values())


def break_even(
    contests: Mapping[int, Estimate], repeated_lookups: int
) -> tuple[float, float, float] | None:
    """The duplication at which VBE and the repeated lookups tie, and the two ends of its interval.
    `contests` are the ratios of the repeated lookups' time to VBE's, by VBE's lookups.

    The ends are where the ends of the ratios' intervals cross 1. So there is no answer unless VBE
    was shown faster at some duplication.
    """
    lookups = sorted(contests, reverse=True)
    by_end = list(zip(*(contests[each].with_ends for each in lookups), strict=True))
    if not all(map(all, by_end)):
        return None
    middle, fewest, most = (_lookups_at_a_tie(lookups, ratios) for ratios in by_end)
    if not (middle and most and fewest):
        return None
    return repeated_lookups / middle, repeated_lookups / most, repeated_lookups / fewest


def _lookups_at_a_tie(lookups: Sequence[int], ratios: Sequence[float]) -> float | None:
    """The lookups fall. The full batch stays as it is, so between two measured points VBE's time is
    taken as linear in its lookups.
    """
    if ratios[0] >= 1:
        return lookups[0]
    points = zip(lookups, (1 / ratio for ratio in ratios), strict=True)
    for (more, slower), (fewer, quicker) in pairwise(points):
        if quicker < 1:
            return fewer + (more - fewer) * (1 - quicker) / (slower - quicker)
    return None


def findings(report: Report, explanation: Explanation) -> list[str]:
    contests, savings = explanation.deduplication, explanation.vbe_savings
    unlike_on_gpu = {case.backend for case in report.cases if is_cpu_vbe(case)}
    unlike_on_gpu |= {contest.backend for contest in contests if contest.is_cpu_vbe}
    saving = list(largest_saving(savings))
    timed = (report.workloads[contest.workload].params for contest in contests)
    if saving and all(
        each.name != savings[0].feature for call in timed for each in call.per_feature
    ):
        saving[0] += " That feature was not timed with VBE."
    verdicts = does_vbe_pay(contests, unlike_on_gpu)
    return [*costliest_tables(explanation), *saving, *verdicts]


def table_labels(tables: Sequence[TableTime]) -> list[str]:
    """A name that several of a backend's tables have comes with its module."""
    uses = Counter((time.backend, time.table) for time in tables)
    return [
        f"{time.table} of {time.module or time.workload}"
        if uses[time.backend, time.table] > 1
        else time.table
        for time in tables
    ]


def costliest_tables(explanation: Explanation) -> Iterator[str]:
    tables = grouped(explanation.tables, lambda table: table.backend)
    for backend, models in grouped(explanation.cost_models, lambda model: model.backend).items():
        worst = max(models, key=lambda model: model.error)
        if not is_usable(worst):
            yield (
                f"{backend}: the tables' costs cannot be trusted, since their model is off by "
                f"{worst.error:.0%}. Try a quieter machine or a longer --time."
            )
        elif len(tables[backend]) > 1:
            yield f"{backend}: {_costliest(tables[backend], max(worst.error, _LEAST_ERROR))}."


def _costliest(tables: Sequence[TableTime], error: float) -> str:
    """A table is named alone only if the model's error could not put another above it."""
    least_us = tables[0].median_us * (1 - error)
    leaders = [table for table in tables if table.median_us * (1 + error) >= least_us]
    share = sum(table.share for table in leaders)
    names = table_labels(tables)[: len(leaders)]
    if len(leaders) == len(tables):
        return f"cannot tell which table costs most, as each cost may be off by {error:.0%}"
    of_all = f"about {share:.0%} of the cost of the {len(tables):,} tables timed"
    if len(leaders) == 1:
        return f"table {names[0]} costs most, {of_all}"
    return f"{listed_up_to(names)} cost most, together {of_all}"


def does_vbe_pay(
    contests: Sequence[Deduplication], unlike_on_gpu: Collection[str]
) -> Iterator[str]:
    """For each backend, in its fullest phase."""
    for backend, of_backend in grouped(contests, lambda contest: contest.backend).items():
        calls = [call for call in of_backend if call.phase == "step"] or of_backend
        where = " on this CPU" if backend in unlike_on_gpu else ""
        verdicts = []
        for verdict, (call, *others) in grouped(calls, _vbe_verdict).items():
            which = f" in {1 + len(others)} of {len(calls)} calls"
            if len(calls) == 1:
                which = (
                    f", at {times(call.ratio)} the speed of looking every sample up, in "
                    f"{call.workload}, whose duplication is {times(call.duplication)}"
                )
            verdicts.append(verdict.format(where + which))
        yield f"{backend} {calls[0].phase}: {'; '.join(verdicts)}."


def _vbe_verdict(call: Deduplication) -> str:
    """With a place for where it holds."""
    if call.low and call.low > 1:
        return "VBE pays{}"
    if call.high and call.high < 1:
        return "VBE does not pay{}"
    return "cannot tell whether VBE pays{} (more --processes may)"
