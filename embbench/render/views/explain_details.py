"""What `explain` measures and shows only under --details."""

from embbench.render.blocks import Block, Column, Table, Text, label_column
from embbench.render.views.params import largest
from embbench.report.explanation import (
    PARTS,
    Limits,
    Load,
    Loads,
    PaddingCost,
    Profile,
    Reuse,
)
from embbench.report.records import Case, Report
from embbench.units import duration, significant, size

_LISTED_OPERATORS = 4
_LISTED_LOADS = 10
_VISIBLE_SHARE = 0.005  # anything less would print as 0%
_BAR_WIDTH = 30


def timed_cases(report: Report) -> list[Case]:
    return [case for case in report.cases if case.is_timed]


def background(report: Report) -> list[Block]:
    bandwidth: list[Block] = []
    if report.limits:
        bandwidth.append(_bandwidth(timed_cases(report), report.limits))
    explanation = report.explanation
    if explanation is None:
        return bandwidth
    profiles = explanation.profiles
    profiled = [(case, profiles[case.id]) for case in report.cases if case.id in profiles]
    blocks: list[Block] = []
    if profiled:
        blocks += [_parts(profiled), _operators(profiled)]
    blocks += bandwidth
    if explanation.padding:
        blocks.append(_padding(explanation.padding))
    if explanation.loads:
        blocks += _loads(explanation.loads)
    return blocks


def ratio_interval(low: float | None, high: float | None) -> str:
    return "none" if low is None or high is None else f"{significant(low)} - {significant(high)}"


def _parts(profiled: list[tuple[Case, Profile]]) -> Table:
    parts = [
        part
        for part in PARTS
        if any(profile.parts.get(part, 0) >= _VISIBLE_SHARE for _, profile in profiled)
    ]
    columns = [label_column("backend"), label_column("phase")]
    columns += [Column(part) for part in parts]
    columns.append(Column("profiled call", expendable=1))
    rows: list[list[str | Text]] = []
    for case, profile in profiled:
        shares = [f"{profile.parts.get(part, 0):.0%}" for part in parts]
        rows.append([case.backend, case.phase, *shares, duration(profile.profiled_us)])
    note = (
        "From a separate pass under the profiler, which slows many small operators more than a few "
        "large ones. A kernel that sums gradients and steps in one counts as optimizer."
    )
    return Table("Where the time goes", columns, rows, [note])


def _operators(profiled: list[tuple[Case, Profile]]) -> Table:
    rows: list[list[str | Text]] = []
    for case, profile in profiled:
        name = f"{case.backend} {case.phase}"
        if profile.kernels:
            groups = {
                f"{name} on the GPU": profile.kernels,
                f"{name} on the host": profile.operators,
            }
        else:
            groups = {name: profile.operators}
        for heading, shares in groups.items():
            for number, operator in enumerate(shares[:_LISTED_OPERATORS]):
                label = heading if number == 0 else ""
                rows.append([label, f"{operator.share:.1%}", operator.part, operator.name])
    columns = [
        label_column("case"),
        Column("share"),
        label_column("part", expendable=1),
        label_column("operator or kernel"),
    ]
    return Table("The largest operators, with what they call", columns, rows)


def _bandwidth(cases: list[Case], limits: Limits) -> Table:
    def row(case: Case) -> list[str | Text]:
        cells: list[str | Text] = [case.id]
        for achieved in (case.gb_per_s or 0, case.unique_gb_per_s or 0):
            of_streaming = achieved / limits.stream_gb_per_s
            of_random = achieved / limits.random_row_gb_per_s
            cells += [significant(achieved), f"{of_streaming:.0%}", f"{of_random:.0%}"]
        return cells

    against = [Column("of streaming", expendable=1), Column("of random")]
    notes = [
        f"Measured here at the same thread count on {size(limits.buffer_bytes)}: streaming "
        f"{significant(limits.stream_gb_per_s)} GB/s, random {limits.row_bytes}-byte rows "
        f"{significant(limits.random_row_gb_per_s)} GB/s."
    ]
    lower_limit = min(limits.stream_gb_per_s, limits.random_row_gb_per_s)
    if any((case.gb_per_s or 0) > lower_limit for case in cases):
        notes.append(
            "A figure above 100% is the cache's doing: rows that repeat, "
            "or that stay in it between calls."
        )
    columns = [label_column("case"), Column("GB/s"), *against, Column("unique GB/s"), *against]
    return Table("How far from the limit", columns, [row(case) for case in cases], notes)


def _padding(costs: list[PaddingCost]) -> Table:
    columns = [
        label_column("backend"),
        label_column("phase"),
        Column("VBE"),
        Column("padded"),
        Column("padded/VBE"),
        Column("interval"),
        Column("output", expendable=1),
        Column("peak memory", expendable=1),
    ]
    title = "What padding costs: the same lookups as one fixed batch, padded with empty bags"
    return Table(title, columns, [_padding_row(cost) for cost in costs])


def _padding_row(cost: PaddingCost) -> list[str | Text]:
    def both(vbe: int | None, padded: int | None) -> str:
        return f"{size(vbe)} -> {size(padded)}" if vbe and padded else ""

    return [
        cost.backend,
        cost.phase,
        duration(cost.vbe_us),
        duration(cost.padded_us),
        f"{significant(cost.ratio)}x",
        ratio_interval(cost.low, cost.high),
        both(cost.vbe_output_bytes, cost.padded_output_bytes),
        both(cost.vbe_peak_bytes, cost.padded_peak_bytes),
    ]


def _loads(loads: Loads) -> list[Table]:
    tables = [_load("feature", loads.by_feature), _load("source rank", loads.by_rank)]
    if loads.reuse:
        tables.append(_reuse(loads.reuse))
    return tables


def _load(kind: str, loads: list[Load]) -> Table:
    weights = [load.bytes for load in loads]
    shown = [loads[number] for number in largest(weights, _LISTED_LOADS)]
    columns = [
        label_column(kind),
        Column("bags"),
        Column("lookups"),
        Column("forward bytes"),
        Column("share"),
    ]
    rows: list[list[str | Text]] = []
    for load in shown:
        share = f"{load.bytes / sum(weights):.1%}"
        rows.append([load.name, f"{load.bags:,}", f"{load.lookups:,}", size(load.bytes), share])
    notes = []
    if len(shown) < len(loads):
        notes.append(f"The {len(shown)} heaviest of {len(loads):,}; the report has them all.")
    return Table(f"Load by {kind} (counted, not timed)", columns, rows, notes)


def reuse_label(reuse: Reuse) -> str:
    if reuse.times_to > reuse.times_from:
        return f"{reuse.times_from:,}-{reuse.times_to:,}"
    return f"{reuse.times_from:,}"


def _reuse(bins: list[Reuse]) -> Table:
    total = sum(reuse.lookups for reuse in bins)
    columns = [
        Column("times looked up"),
        Column("rows"),
        Column("lookups"),
        Column("share"),
        label_column("", expendable=1),
    ]
    rows: list[list[str | Text]] = []
    for counts in bins:
        share = counts.lookups / total
        bar = "█" * round(_BAR_WIDTH * share)
        rows.append(
            [reuse_label(counts), f"{counts.rows:,}", f"{counts.lookups:,}", f"{share:.1%}", bar]
        )
    return Table("Index reuse within a batch (counted)", columns, rows)
