"""A workload's params, taken one feature at a time and without its tables."""

import math
from collections.abc import Iterable, Sequence

from embbench.params.skew import RowUse, row_use
from embbench.params.stats import BatchSizeStats, matrix_stats, pooled, stats_of
from embbench.workload.batches import FeatureInput, draw_matrices
from embbench.workload.draws import Ints
from embbench.workload.footprint import table_bytes
from embbench.workload.spec import Workload
from embbench.workload.summary import FeatureParams, Params, Sizes, Stats
from embbench.workload.zipf import Skew, expected_rows, fit_exponent


def report_params(
    workload: Workload, matrices: Sequence[Ints], first_batch: Iterable[FeatureInput]
) -> Params:
    sizes = matrix_stats(matrices[0])
    features = []
    for feature, inputs in enumerate(first_batch):
        bag_size, rows = stats_of(inputs.lengths), workload.rows[workload.feature_tables[feature]]
        use = row_use(inputs.index_chunks, bag_size.total, rows)
        zipf = fit_exponent(rows, bag_size.total, use.unique_rows) if bag_size.total else None
        features.append(_feature_params(workload, feature, sizes, bag_size, use, zipf))
    return _params(workload, matrices, sizes, features)


def expected_params(workload: Workload) -> Params:
    """What a draw would give on average, for a whole model, whose batch is too large to draw."""
    matrices = draw_matrices(workload)
    sizes = matrix_stats(matrices[0])
    features = []
    for feature, table in enumerate(workload.feature_tables):
        mean, zipf = workload.bag_size[feature], workload.zipf[feature]
        rounding_std = math.sqrt(mean % 1 * (1 - mean % 1))
        lookups = round(mean * sizes.per_feature[feature].total)
        std = max(workload.bag_std[feature], rounding_std)
        bag_size = Stats(mean, std, math.floor(mean), math.ceil(mean), lookups)
        unique = round(expected_rows(Skew(workload.rows[table], zipf), lookups))
        use = RowUse(unique, [])
        features.append(_feature_params(workload, feature, sizes, bag_size, use, zipf))
    return _params(workload, matrices, sizes, features)


def _params(
    workload: Workload,
    matrices: Sequence[Ints],
    sizes: BatchSizeStats,
    features: list[FeatureParams],
) -> Params:
    bag_size = pooled(
        [feature.bag_size for feature in features],
        [feature.batch_size.total for feature in features],
    )
    return Params(
        features=workload.features,
        tables=workload.tables,
        ranks=workload.ranks,
        batch_size_per_feature_per_rank=matrices[0].tolist(),
        batch_size=sizes.overall,
        per_feature=features,
        per_rank=[Sizes(rank) for rank in sizes.per_rank],
        per_batch=[Sizes(stats_of(matrix)) for matrix in matrices],
        bag_size=bag_size,
        indices=bag_size.total,
        padding_waste=sizes.padding_waste,
        rank_imbalance=sizes.rank_imbalance,
        table_bytes=table_bytes(workload),
    )


def _feature_params(
    workload: Workload,
    feature: int,
    sizes: BatchSizeStats,
    bag_size: Stats,
    use: RowUse,
    zipf: float | None,
) -> FeatureParams:
    table = workload.feature_tables[feature]
    return FeatureParams(
        name=workload.feature_name(feature),
        table=table,
        rows=workload.rows[table],
        dim=workload.dim[table],
        batch_size=sizes.per_feature[feature],
        bag_size=bag_size,
        indices=bag_size.total,
        unique_rows=use.unique_rows,
        table_name=workload.table_names[table] if workload.table_names else None,
        zipf=zipf,
        hottest_share=min(1.0, round(sum(use.hottest_shares), 4)) if use.hottest_shares else None,
        hottest_rows=use.hottest_shares,
    )
