"""Who carries a workload's load, and how often its rows are reused."""

import numpy as np

from embbench.report.explanation import Load, Loads, Reuse
from embbench.sources.traces.replay import typical_batch
from embbench.workload.batches import HostBatch
from embbench.workload.spec import Workload
from embbench.workload.traffic import forward_bytes


def count_load(workload: Workload) -> Loads:
    batch = typical_batch(workload)
    bags = batch.matrix
    lookups = batch.lookups_by_cell()
    cells = np.stack([bags, lookups, forward_bytes(workload, bags, lookups)], axis=2)
    return Loads(
        [
            Load(workload.feature_name(feature), *sums)
            for feature, sums in enumerate(cells.sum(axis=1).tolist())
        ],
        [Load(f"r{rank}", *sums) for rank, sums in enumerate(cells.sum(axis=0).tolist())],
        _reuse(workload, batch),
    )


def _reuse(workload: Workload, batch: HostBatch) -> list[Reuse]:
    """Rows in bins of 1, 2-3, 4-7, ... lookups."""
    by_table = (
        np.concatenate([batch.indices[batch.span_of(f)] for f in features])
        for features in workload.features_by_table()
    )
    times = np.concatenate([np.unique(indices, return_counts=True)[1] for indices in by_table])
    bins = np.frexp(times)[1] - 1
    counted = zip(np.bincount(bins), np.bincount(bins, times), strict=True)
    return [
        Reuse(2**n, 2 ** (n + 1) - 1, int(rows), int(lookups))
        for n, (rows, lookups) in enumerate(counted)
    ]
