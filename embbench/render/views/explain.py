"""The evidence for `explain`'s findings."""

from collections.abc import Iterator
from itertools import chain, starmap

from embbench.analysis.findings import table_labels
from embbench.render.blocks import (
    BACKEND,
    CASE,
    PHASE,
    Cells,
    Label,
    Table,
    if_known,
    ratio_interval,
    table_of,
)
from embbench.report.records import (
    Case,
    Deduplication,
    Explanation,
    Limits,
    Load,
    PaddingCost,
    Profile,
    Report,
    TableTime,
)
from embbench.units import duration, significant, size, times

_MOST_OWNERS = 4
_LISTED_OPERATORS = 4
_LISTED_LOADS = 10


def table_costs(explanation: Explanation, most_rows: int) -> Table:
    rows = map(_cost, table_labels(explanation.tables), explanation.tables)
    title = "Each table in a call of its own"  # as up to 0.2
    note = "Each time holds a call's fixed cost, so they add up to more than the whole."
    if errors := [model.error for model in explanation.cost_models]:
        title = "What each whole table adds to the mean step, by a cost model"
        note = (
            "A call's fixed cost is left out. The median error on held-back calls is "
            f"{'at most ' * (len(errors) > 1)}{max(errors):.1%}."
        )
    return table_of(title, rows, [note], most_rows, shared_by=[BACKEND])


def _cost(label: str, table: TableTime) -> Cells:
    ranks = table.owners
    return {
        BACKEND: table.backend,
        Label("table"): label,
        "on rank": f"{len(ranks)} ranks" if ranks[_MOST_OWNERS:] else ", ".join(map(str, ranks)),
        "lookups": table.lookups,
        "forward": if_known(duration, table.forward_us),
        "backward": if_known(duration, table.backward_us),
        "timed alone": None if table.cost_model else f"{table.phase} {duration(table.median_us)}",
        "share": f"{table.share:.1%}",
    }


def vbe_contests(contests: list[Deduplication], most_rows: int) -> Table:
    def row(contest: Deduplication) -> Cells:
        return {
            BACKEND: contest.backend,
            Label("call"): contest.workload,
            PHASE: contest.phase,
            "duplication": times(contest.duplication),
            "with VBE": duration(contest.vbe_us),
            "without": duration(contest.repeated_us),
            "speed-up": times(contest.ratio),
            "interval": ratio_interval(contest.low, contest.high),
            "breaks even at": _break_even(contest),
        }

    longest_first = sorted(contests, key=lambda contest: -contest.vbe_us)
    title = "VBE with its expansion to the full batch, against looking every sample up"
    assumed = [f"The repeats are {each.basis}." for each in contests if not each.is_captured]
    return table_of(title, map(row, longest_first), assumed[:1], most_rows, shared_by=[BACKEND])


def _break_even(contest: Deduplication) -> str:
    if tie := contest.break_even_duplication:
        interval = ratio_interval(contest.break_even_low, contest.break_even_high)
        return f"{times(tie)} ({interval or 'no interval'})"
    return "never" if contest.never_pays else ""


def detailed_passes(report: Report, explanation: Explanation) -> Iterator[Table]:
    """What `explain` measures only under --details, on the call that looks up most."""
    profiles, name = explanation.profiles.items(), explanation.workload
    note = (
        "From a separate pass under the profiler, which slows many small operators more than a few "
        "large ones. A kernel that sums gradients and steps in one counts as optimizer."
    )
    yield table_of("Where the time goes", starmap(_parts, profiles), [note])
    rows = chain(*starmap(_operators, profiles))
    yield table_of("The largest operators with what they call, or on a GPU its kernels", rows)
    if report.limits:
        yield _bandwidth(report.timed_cases, report.limits)
    title = f"What padding costs {name}: its lookups as one fixed batch, padded with empty bags"
    yield table_of(title, map(_padding, explanation.padding))
    if loads := explanation.loads:
        yield _load(name, "feature", loads.by_feature)
        yield _load(name, "source rank", loads.by_rank)


def _parts(case_id: str, profile: Profile) -> Cells:
    shares: Cells = {part: f"{share:.0%}" if share else "" for part, share in profile.parts.items()}
    return {CASE: case_id, "profiled call": duration(profile.profiled_us), **shares}


def _operators(case_id: str, profile: Profile) -> Iterator[Cells]:
    for operator in (profile.kernels or profile.operators)[:_LISTED_OPERATORS]:
        yield {
            CASE: case_id,
            "share": f"{operator.share:.1%}",
            Label("part"): operator.part,
            Label("name"): operator.name,
        }


def _bandwidth(cases: list[Case], limits: Limits) -> Table:
    stream, random = limits.stream_gb_per_s, limits.random_row_gb_per_s

    def row(case: Case) -> Cells:
        every, unique = case.gb_per_s or 0, case.unique_gb_per_s or 0
        return {
            CASE: case.id,
            "of streaming": f"{every / stream:.0%}",
            "of random": f"{every / random:.0%}",
            "of random, with each row once": f"{unique / random:.0%}",
        }

    note = (
        f"Measured here at the same thread count on {size(limits.buffer_bytes)}: streaming "
        f"{significant(stream)} GB/s, random {limits.row_bytes}-byte rows {significant(random)} "
        "GB/s. Rows that repeat, or stay in the cache between calls, can exceed 100%."
    )
    return table_of("How far from the limit", map(row, cases), [note])


def _padding(cost: PaddingCost) -> Cells:
    output = f"{size(cost.vbe_output_bytes)} -> {size(cost.padded_output_bytes)}"
    return {
        BACKEND: cost.backend,
        PHASE: cost.phase,
        "padded/VBE": times(cost.ratio),
        "interval": ratio_interval(cost.low, cost.high),
        "output": output if cost.vbe_output_bytes else "",
    }


def _load(workload: str, kind: str, loads: list[Load]) -> Table:
    total = sum(load.bytes for load in loads)
    rows: list[Cells] = [
        {
            Label(kind): load.name,
            "bags": load.bags,
            "lookups": load.lookups,
            "forward bytes": size(load.bytes),
            "share of bytes": f"{load.bytes / total:.1%}",
        }
        for load in sorted(loads, key=lambda load: -load.bytes)
    ]
    return table_of(
        f"Load of {workload} by {kind}, counted and not timed", rows, most=_LISTED_LOADS
    )
