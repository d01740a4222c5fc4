"""An explanation as blocks."""

from embbench.render.blocks import Block, Column, Table, Text, label_column
from embbench.render.params_view import largest
from embbench.report.explanation import (
    PARTS,
    Explanation,
    Limits,
    Load,
    PaddingCost,
    Profile,
    Reuse,
)
from embbench.report.records import Case, Report
from embbench.units import duration, significant, size

_LISTED_OPERATORS, _LISTED_LOADS = 4, 10


def timed_cases(report: Report) -> list[Case]:
    return [case for case in report.cases if case.is_timed]


def explanation_view(report: Report) -> list[Block]:
    blocks: list[Block] = [_bandwidth(timed_cases(report), report.limits)] if report.limits else []
    if (explanation := report.explanation) is None:
        return blocks
    profiled = [
        (case, explanation.profiles[case.id])
        for case in report.cases
        if case.id in explanation.profiles
    ]
    blocks = ([_parts(profiled), _operators(profiled)] if profiled else []) + blocks
    blocks += [_padding(explanation.padding)] if explanation.padding else []
    return [
        *blocks,
        *_loads(explanation),
        Text("What follows", "strong"),
        *map(Text, explanation.findings),
    ]


def _parts(profiled: list[tuple[Case, Profile]]) -> Table:
    parts = [
        part
        for part in PARTS
        if any(profile.parts.get(part, 0) >= 0.005 for _, profile in profiled)
    ]
    return Table(
        "Where the time goes",
        [
            label_column("backend"),
            label_column("phase"),
            *map(Column, parts),
            Column("profiled call", expendable=1),
        ],
        [
            [
                case.backend,
                case.phase,
                *(f"{one.parts.get(part, 0):.0%}" for part in parts),
                duration(one.profiled_us),
            ]
            for case, one in profiled
        ],
        [
            "From a separate pass under the profiler, which slows many small operators more than a few large ones. "
            "A kernel that sums gradients and steps in one counts as optimizer."
        ],
    )


def _operators(profiled: list[tuple[Case, Profile]]) -> Table:
    rows: list[list[str | Text]] = []
    for case, profile in profiled:
        for where, shares in (
            (" on the GPU", profile.kernels),
            (" on the host" * bool(profile.kernels), profile.operators),
        ):
            for number, one in enumerate(shares[:_LISTED_OPERATORS]):
                rows.append(
                    [
                        f"{case.backend} {case.phase}{where}" * (number == 0),
                        f"{one.share:.1%}",
                        one.part,
                        one.name,
                    ]
                )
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
            shares = (
                achieved / limit for limit in (limits.stream_gb_per_s, limits.random_row_gb_per_s)
            )
            cells += [significant(achieved), *(f"{share:.0%}" for share in shares)]
        return cells

    against = [Column("of streaming", expendable=1), Column("of random")]
    notes = [
        f"Measured here at the same thread count on {size(limits.buffer_bytes)}: streaming "
        f"{significant(limits.stream_gb_per_s)} GB/s, random {limits.row_bytes}-byte rows "
        f"{significant(limits.random_row_gb_per_s)} GB/s."
    ]
    if any(
        (case.gb_per_s or 0) > min(limits.stream_gb_per_s, limits.random_row_gb_per_s)
        for case in cases
    ):
        notes.append(
            "A figure above 100% is the cache's doing: rows that repeat, or that stay in it between calls."
        )
    columns = [label_column("case"), Column("GB/s"), *against, Column("unique GB/s"), *against]
    return Table("How far from the limit", columns, [row(case) for case in cases], notes)


def _padding(costs: list[PaddingCost]) -> Table:
    def both(vbe: int | None, padded: int | None) -> str:
        return f"{size(vbe)} -> {size(padded)}" if vbe and padded else ""

    columns = [
        label_column("backend"),
        label_column("phase"),
        Column("VBE"),
        Column("padded"),
        Column("padded/VBE"),
    ]
    columns += [Column("interval"), Column("output", expendable=1), Column("peak memory")]
    rows: list[list[str | Text]] = [
        [
            *(
                cost.backend,
                cost.phase,
                duration(cost.vbe_us),
                duration(cost.padded_us),
                f"{significant(cost.ratio)}x",
            ),
            "none"
            if cost.low is None or cost.high is None
            else f"{significant(cost.low)} - {significant(cost.high)}",
            both(cost.vbe_output_bytes, cost.padded_output_bytes),
            both(cost.vbe_peak_bytes, cost.padded_peak_bytes),
        ]
        for cost in costs
    ]
    return Table(
        "What VBE buys: the same lookups as one fixed batch, padded with empty bags", columns, rows
    )


def _loads(explanation: Explanation) -> list[Table]:
    loads = explanation.loads
    return [
        _load("feature", loads.by_feature),
        _load("source rank", loads.by_rank),
        _reuse(loads.reuse),
    ]


def _load(kind: str, loads: list[Load]) -> Table:
    total, shown = (
        sum(load.bytes for load in loads),
        largest([load.bytes for load in loads], _LISTED_LOADS),
    )
    return Table(
        f"Load by {kind} (counted, not timed)",
        [
            label_column(kind),
            Column("bags"),
            Column("lookups"),
            Column("forward bytes"),
            Column("share"),
        ],
        [
            [
                load.name,
                f"{load.bags:,}",
                f"{load.lookups:,}",
                size(load.bytes),
                f"{load.bytes / total:.1%}",
            ]
            for load in (loads[number] for number in shown)
        ],
        [f"The {len(shown)} heaviest of {len(loads):,}; the report has them all."]
        * (len(shown) < len(loads)),
    )


def reuse_label(reuse: Reuse) -> str:
    return f"{reuse.times_from:,}" + f"-{reuse.times_to:,}" * (reuse.times_to > reuse.times_from)


def _reuse(bins: list[Reuse]) -> Table:
    total = sum(one.lookups for one in bins)
    return Table(
        "Index reuse within a batch (counted)",
        [
            Column("times looked up"),
            Column("rows"),
            Column("lookups"),
            Column("share"),
            label_column("", expendable=1),
        ],
        [
            [
                reuse_label(one),
                f"{one.rows:,}",
                f"{one.lookups:,}",
                f"{share:.1%}",
                "█" * round(30 * share),
            ]
            for one, share in ((one, one.lookups / total) for one in bins)
        ],
    )
