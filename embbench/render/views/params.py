"""The params reporter's findings as blocks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from embbench.render.blocks import Block, Column, Grid, Table, Text, label_column
from embbench.units import counted, size
from embbench.workload.summary import HOTTEST_ROWS, Params, Stats

_GRID_ROWS, _GRID_COLUMNS = 32, 8
_LISTED_FEATURES, _LISTED_RANKS = 40, 16
_STATS_COLUMNS = [Column("mean"), Column("std"), Column("min"), Column("max"), Column("total")]


def params_overview(name: str, params: Params) -> list[Block]:
    shape = f"{counted(params.features, 'feature')} x {counted(params.ranks, 'rank')}"
    notes = [
        f"Padding waste {params.padding_waste:.1%} (empty bags, "
        "were every feature padded to the largest). "
        f"Rank imbalance {params.rank_imbalance:.2f} (largest rank over the mean)."
    ]
    if params.worst:
        notes.append(
            f"Batch sizes are over {params.steps:,} steps. Totals, bag sizes, waste and imbalance "
            f"are those of the typical one, step {params.typical_step}."
        )
    elif len(totals := {batch.batch_size.total for batch in params.per_batch}) > 1:
        notes.append(
            f"This is the first batch; all {len(params.per_batch)} hold {min(totals):,} to "
            f"{max(totals):,} bags."
        )
    overall = Table(
        f"Workload {name}: {shape}, "
        f"{counted(params.tables, 'table')} of {size(params.table_bytes)} in all",
        [label_column(""), *_STATS_COLUMNS],
        [["batch size", *_stats(params.batch_size)], ["bag size", *_stats(params.bag_size)]],
        notes,
    )
    return [overall, size_grid(params)]


def params_view(name: str, params: Params) -> list[Block]:
    return [*params_overview(name, params), feature_table(params), _ranks(params)]


def suite_table(params: Mapping[str, Params], kernels: Mapping[str, str] | None = None) -> Table:
    """A line for each workload. `kernels` are the settings in which they differ."""
    columns = [label_column("workload"), Column("features x ranks", expendable=1)]
    columns += [
        Column("mean"),
        Column("std"),
        Column("min", expendable=3),
        Column("max", expendable=3),
    ]
    columns += [
        Column("bags"),
        Column("indices"),
        Column("tables", expendable=4),
        Column("size", expendable=2),
    ]
    rows: list[list[str | Text]] = [
        [
            name,
            f"{own.features:,} x {own.ranks:,}",
            *_stats(own.batch_size, 2),
            f"{own.indices:,}",
            f"{own.tables:,}",
            size(own.table_bytes),
        ]
        for name, own in params.items()
    ]
    if kernels and any(kernels.values()):
        columns.append(label_column("kernel", expendable=1))
        rows = [[*row, kernels[name]] for name, row in zip(params, rows, strict=True)]
    return Table("Batch sizes of each workload (--details has the rest)", columns, rows)


def _stats(stats: Stats, decimals: int = 4) -> list[str]:
    moments = [f"{value:,.{decimals}f}" for value in (stats.mean, stats.std)]
    return [*moments, f"{stats.min:,}", f"{stats.max:,}", f"{stats.total:,}"]


def size_grid(params: Params, most_rows: int = _GRID_ROWS) -> Grid:
    matrix = params.batch_size_per_feature_per_rank
    rows, columns = _bins(params.features, most_rows), _bins(params.ranks, _GRID_COLUMNS)

    def block_mean(features: range, ranks: range) -> float:
        total = sum(sum(matrix[feature][ranks.start : ranks.stop]) for feature in features)
        return total / len(features) / len(ranks)

    means = [[block_mean(features, ranks) for ranks in columns] for features in rows]
    notes = []
    if len(rows) < params.features or len(columns) < params.ranks:
        notes.append("Each cell is the mean of a block; --format json has the whole matrix.")
    return Grid(
        f"Batch size by feature and rank{_of_the_typical_step(params)}",
        [
            params.per_feature[row.start].name if len(row) == 1 else f"f{row.start}-{row[-1]}"
            for row in rows
        ],
        [
            f"r{column.start}" if len(column) == 1 else f"r{column.start}-{column[-1]}"
            for column in columns
        ],
        means,
        notes,
    )


def _bins(count: int, most: int) -> list[range]:
    bins = min(count, most)
    return [
        range(start, stop)
        for start, stop in pairwise(count * number // bins for number in range(bins + 1))
    ]


def largest(weights: Sequence[float], most: int) -> list[int]:
    """The positions of the largest few, in their own order."""
    return sorted(sorted(range(len(weights)), key=lambda number: -weights[number])[:most])


def feature_table(params: Params) -> Table:
    indices = [feature.indices for feature in params.per_feature]
    shown = [params.per_feature[number] for number in largest(indices, _LISTED_FEATURES)]
    columns = [
        label_column("feature"),
        Column("table", expendable=4),
        Column("rows", expendable=2),
        Column("dim", expendable=3),
        Column("batch mean"),
        Column("std", expendable=1),
        Column("min", expendable=5),
        Column("max", expendable=5),
        Column("total"),
        Column("bag mean"),
        Column("bag std", expendable=1),
        Column("indices"),
        Column("unique rows"),
        Column("zipf"),
        Column(f"top {HOTTEST_ROWS}"),
    ]
    rows: list[list[str | Text]] = [
        [
            feature.name,
            feature.table_name or f"{feature.table:,}",
            f"{feature.rows:,}",
            f"{feature.dim:,}",
            *_stats(feature.batch_size, 2),
            f"{feature.bag_size.mean:,.2f}",
            f"{feature.bag_size.std:,.2f}",
            f"{feature.indices:,}",
            f"{feature.unique_rows:,}",
            "" if feature.zipf is None else f"{feature.zipf:.2f}",
            "" if feature.hottest_share is None else f"{feature.hottest_share:.0%}",
        ]
        for feature in shown
    ]
    notes = cut_note(len(shown), params.features, "features with the most indices")
    if any(feature.hottest_share for feature in shown):
        notes.append(
            f"zipf is fitted to the unique rows; top {HOTTEST_ROWS} is the hottest rows' share "
            "of the lookups."
        )
    if params.worst:
        notes.append(f"Totals and all that needs ids are those of step {params.typical_step}.")
    return Table("Per feature", columns, rows, notes)


def _of_the_typical_step(params: Params) -> str:
    return f" in the typical step, {params.typical_step}" if params.worst else ""


def _ranks(params: Params) -> Table:
    shown = largest([rank.batch_size.total for rank in params.per_rank], _LISTED_RANKS)
    return Table(
        "Batch size per rank",
        [label_column("rank"), *_STATS_COLUMNS],
        [[f"r{rank}", *_stats(params.per_rank[rank].batch_size, 2)] for rank in shown],
        cut_note(len(shown), params.ranks, "ranks with the most bags"),
    )


def cut_note(shown: int, count: int, which: str) -> list[str]:
    if shown >= count:
        return []
    return [f"The {shown} {which}, of {count:,}; --format json has them all."]
