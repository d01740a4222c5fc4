"""The params reporter's findings as blocks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from embbench.render.blocks import Block, Column, Grid, Table, Text, label_column, without_columns
from embbench.units import counted, figure, percent, size, times
from embbench.workload.summary import HOTTEST_ROWS, BagStats, Params, Stats

_GRID_ROWS, _GRID_COLUMNS = 32, 8
_LISTED_FEATURES, _LISTED_RANKS = 40, 16
_DETAILED = ("table", "rows", "dim", "bag std", f"top {HOTTEST_ROWS}")
_STATS_COLUMNS = [Column("mean"), Column("std"), Column("min"), Column("max"), Column("total")]


def overall_table(name: str, alike: Sequence[Params], *, with_unevenness: bool = True) -> Table:
    """`alike` are workloads with the same batches, whose tables may differ in size."""
    params = alike[0]
    notes = [sentence] if with_unevenness and (sentence := unevenness(params)) else []
    if params.worst:
        notes.append(
            f"Batch sizes are over the {params.steps:,} timed steps. The other figures are from "
            f"the typical step, number {params.typical_step}."
        )
    elif len(totals := {batch.batch_size.total for batch in params.per_batch}) > 1:
        notes.append(
            f"This is the first of {len(params.per_batch)} batches, which hold {min(totals):,} to "
            f"{max(totals):,} bags."
        )
    shape = f"{counted(params.features, 'feature')} x {counted(params.ranks, 'rank')}"
    if params.steps == 1 and params.typical_step:  # one step was picked from a job
        shape = f"step {params.typical_step}, {shape}"
    if table_bytes := [each.table_bytes for each in alike if each.table_bytes is not None]:
        ends = dict.fromkeys(map(size, (min(table_bytes), max(table_bytes))))
        shape += f", {counted(params.tables, 'table')} ({' to '.join(ends)} in all)"
    rows: list[list[str | Text]] = [["batch size", *_stats(params.batch_size)]]
    if params.bag_size:
        rows.append(["bag size", *_stats(params.bag_size)])
    return Table(f"Workload {name}: {shape}", [label_column(""), *_STATS_COLUMNS], rows, notes)


def unevenness(params: Params) -> str:
    """Padding waste and rank imbalance, where there is any."""
    sentences = []
    if params.padding_waste:
        sentences.append(
            f"Padded to one batch size, {percent(params.padding_waste)} of the bags would be empty."
        )
    if params.rank_imbalance > 1:
        sentences.append(
            f"The largest rank has {times(params.rank_imbalance)} the mean rank's bags."
        )
    return " ".join(sentences)


def params_view(
    name: str, params: Params, *, details: bool, with_unevenness: bool = True
) -> list[Block]:
    overall = overall_table(name, [params], with_unevenness=with_unevenness)
    features = feature_table(params, details=details)
    if params.ranks == 1:
        return [overall, features]
    return [overall, size_grid(params), features, _ranks(params)]


def suite_table(
    params: Mapping[str, Params],
    kernels: Mapping[str, str] | None = None,
    *,
    title: str = "Batch sizes of each workload",
) -> Table:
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
        Column("lookups"),
        Column("tables", expendable=4),
        Column("size", expendable=2),
    ]
    rows: list[list[str | Text]] = [
        [
            name,
            f"{own.features:,} x {own.ranks:,}",
            *_stats(own.batch_size),
            _count(own.indices),
            *(["", ""] if own.table_bytes is None else [f"{own.tables:,}", size(own.table_bytes)]),
        ]
        for name, own in params.items()
    ]
    if kernels and any(kernels.values()):
        columns.append(label_column("kernel", expendable=1))
        rows = [[*row, kernels[name]] for name, row in zip(params, rows, strict=True)]
    return _without_unknown(Table(title, columns, rows))


def _stats(stats: Stats | BagStats) -> list[str]:
    std = "" if stats.std is None else figure(stats.std)
    return [figure(stats.mean), std, *map(_count, (stats.min, stats.max, stats.total))]


def _count(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _without_unknown(table: Table, also: Sequence[str] = ()) -> Table:
    cells = zip(table.columns, *table.rows, strict=True)
    return without_columns(
        table, [*also, *(column.title for column, *row in cells if not any(row))]
    )


def size_grid(params: Params, most_rows: int = _GRID_ROWS) -> Grid:
    matrix = params.batch_size_per_feature_per_rank
    rows, columns = _bins(params.features, most_rows), _bins(params.ranks, _GRID_COLUMNS)

    def block_mean(features: range, ranks: range) -> float:
        total = sum(sum(matrix[feature][ranks.start : ranks.stop]) for feature in features)
        return total / len(features) / len(ranks)

    means = [[block_mean(features, ranks) for ranks in columns] for features in rows]
    notes = []
    if len(rows) < params.features or len(columns) < params.ranks:
        notes.append(
            "A cell is the mean over its features and ranks; --format json has the whole matrix."
        )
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


def feature_table(params: Params, *, details: bool) -> Table:
    indices = [
        feature.indices or 0 if params.indices else feature.batch_size.total
        for feature in params.per_feature
    ]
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
        Column("lookups"),
        Column("unique rows"),
        Column("zipf"),
        Column(f"top {HOTTEST_ROWS}"),
    ]
    rows: list[list[str | Text]] = [
        [
            feature.name,
            feature.table_name or (f"{feature.table:,}" if feature.rows else ""),
            _count(feature.rows),
            _count(feature.dim),
            *_stats(feature.batch_size),
            *(_stats(feature.bag_size)[:2] if feature.bag_size else ["", ""]),
            _count(feature.indices),
            _count(feature.unique_rows),
            "" if feature.zipf is None else f"{feature.zipf:.2f}",
            "" if feature.hottest_share is None else f"{feature.hottest_share:.0%}",
        ]
        for feature in shown
    ]
    most = "indices" if params.indices else "bags"
    notes = cut_note(len(shown), params.features, f"features with the most {most}")
    if any(feature.zipf is not None for feature in shown):
        notes.append("zipf is the skew that best fits the ids; 0 is uniform.")
    if details and any(feature.hottest_share for feature in shown):
        notes.append(
            f"top {HOTTEST_ROWS} is the share of lookups in the {HOTTEST_ROWS} hottest rows."
        )
    if params.worst:
        notes.append(f"The columns from total on are of the typical step, {params.typical_step}.")
    return _without_unknown(
        Table("Per feature", columns, rows, notes), () if details else _DETAILED
    )


def _of_the_typical_step(params: Params) -> str:
    return f" in the typical step, {params.typical_step}" if params.worst else ""


def _ranks(params: Params) -> Table:
    shown = largest([rank.batch_size.total for rank in params.per_rank], _LISTED_RANKS)
    return Table(
        "Batch size per rank",
        [label_column("rank"), *_STATS_COLUMNS],
        [[f"r{rank}", *_stats(params.per_rank[rank].batch_size)] for rank in shown],
        cut_note(len(shown), params.ranks, "ranks with the most bags"),
    )


def cut_note(shown: int, count: int, which: str) -> list[str]:
    if shown >= count:
        return []
    return [f"The {shown} {which} are shown; --format json has all {count:,}."]
