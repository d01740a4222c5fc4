"""A workload's params, taken one feature at a time and without its tables."""

from collections.abc import Iterable, Sequence

from embbench.params.stats import matrix_stats, pooled, stats_of
from embbench.workload.batches import FeatureInput
from embbench.workload.draws import Ints
from embbench.workload.footprint import table_bytes
from embbench.workload.reuse import count_unique
from embbench.workload.spec import Workload
from embbench.workload.summary import FeatureParams, Params, Sizes, Stats


def report_params(
    workload: Workload, matrices: Sequence[Ints], first_batch: Iterable[FeatureInput]
) -> Params:
    sizes = matrix_stats(matrices[0])
    features = [
        _feature_params(workload, feature, sizes.per_feature[feature], inputs)
        for feature, inputs in enumerate(first_batch)
    ]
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
    workload: Workload, feature: int, batch_size: Stats, inputs: FeatureInput
) -> FeatureParams:
    table = workload.feature_tables[feature]
    bag_size = stats_of(inputs.lengths)
    return FeatureParams(
        name=workload.feature_name(feature),
        table=table,
        rows=workload.rows[table],
        dim=workload.dim[table],
        batch_size=batch_size,
        bag_size=bag_size,
        indices=bag_size.total,
        unique_rows=count_unique(inputs.index_chunks, bag_size.total, workload.rows[table]),
        table_name=workload.table_names[table] if workload.table_names else None,
    )
