"""A call's ids as FBGEMM really looks them up: remapped, pruned and checked for bounds."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.draws import Ints

_PRUNED = -1


@dataclass(frozen=True)
class LookedUp:
    batch: HostBatch
    pruned: int
    out_of_range: int


def is_remapping(module: Any) -> bool:
    return getattr(module, "index_remapping_hash_table_cpu", None) is not None or any(
        getattr(module, name, torch.empty(0)).numel()
        for name in ("index_remapping_hash_table", "index_remappings_array")
    )


def looked_up(module: Any, batch: HostBatch, feature_rows: list[int]) -> LookedUp:
    """A pruned id adds nothing to its bag, and one that is out of range reads row 0."""
    counts = np.diff(batch.index_starts)
    ids, out_of_range = batch.indices, 0
    if is_remapping(module):
        ids, out_of_range = _in_range(
            ids, np.repeat(module.original_rows_per_table.tolist(), counts)
        )
        ids = _remapped(module, ids, batch.offsets)
    rows = np.repeat(feature_rows, counts)
    ids, more_out_of_range = _in_range(ids, rows)
    effective = replace(batch, indices=ids)
    is_kept = (ids != _PRUNED) & (rows > 0)
    if not is_kept.all():
        weights = None if batch.weights is None else batch.weights[is_kept]
        offsets = starts_of(is_kept.astype(np.int64))[batch.offsets]
        effective = HostBatch(batch.matrix, offsets, ids[is_kept], weights)
    return LookedUp(
        effective, int(np.count_nonzero(ids == _PRUNED)), out_of_range + more_out_of_range
    )


def _in_range(ids: Ints, rows: Ints) -> tuple[Ints, int]:
    is_outside = (ids < _PRUNED) | (ids >= rows)
    return np.where(is_outside, 0, ids).astype(ids.dtype), int(np.count_nonzero(is_outside))


def _remapped(module: Any, ids: Ints, offsets: Ints) -> Ints:
    # The lookups take no pruned id.
    indices = torch.from_numpy(np.maximum(ids, 0)).to(module.current_device)
    bounds = torch.from_numpy(offsets).to(indices)
    if module.index_remapping_hash_table_cpu is not None:
        new_ids = module.index_remapping_hash_table_cpu.lookup(indices, bounds)
    elif module.index_remapping_hash_table.numel():
        table = module.index_remapping_hash_table, module.index_remapping_hash_table_offsets
        new_ids = torch.ops.fbgemm.pruned_hashmap_lookup(indices, bounds, *table)
    else:
        array = module.index_remappings_array, module.index_remappings_array_offsets
        new_ids = torch.ops.fbgemm.pruned_array_lookup(indices, bounds, *array)
    remapped: Ints = np.where(ids == _PRUNED, _PRUNED, new_ids.cpu().numpy())
    return remapped
