"""What a capture keeps of one call of a module in each step. It becomes one file."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from embbench.recording.modules import LocatedModule
from embbench.recording.taps import Arguments, InverseIndices
from embbench.sources.traces.capture_meta import (
    CALLS_KEY,
    SIZES_KEY,
    CapturedJob,
    CaptureMeta,
    CapturePlace,
)
from embbench.sources.traces.unpack import MATRIX_KEY, check_matrix, check_offsets, in_order_of
from embbench.units import counted
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.build import build, parse_fields
from embbench.workload.draws import Ints, count_unique, fit_exponent
from embbench.workload.steps import MAX_CELLS_OF_ALL_STEPS, MAX_STEPS

_KNOWN_ARGUMENTS = {
    *("indices", "offsets", "lengths", "per_sample_weights", "feature_requires_grad", MATRIX_KEY),
    # These do not change what is looked up.
    *("hash_zch_identities", "hash_zch_runtime_meta", "vbe_output", "vbe_output_offsets"),
}

# A call's step, its lookups, its bags, and the cells of its matrix if it has one.
Call = tuple[int, int, int, list[int]]
_CELLS_AT_ONCE = 2**14  # converting them keeps other threads out of Python for about 0.3 ms

_PRUNED = -1


@dataclass(eq=False)
class WatchedModule:
    located: LocatedModule
    meta: CaptureMeta  # what all its files share
    job: CapturedJob
    # By whether the calls train, and their tag.
    recordings: dict[tuple[bool, str], "Recording"] = field(default_factory=dict)
    tags_in_training: set[str] = field(default_factory=set)  # also of calls that are not recorded


class Recording:
    """All its calls are of one kind: VBE or not, weighted or not, and for as many ranks."""

    def __init__(self, watched: WatchedModule, first: Arguments) -> None:
        self.watched = watched
        self._meta = meta = watched.meta
        shapes = watched.located.shapes
        self._feature_rows = [shapes[table][0] for table in meta.fields["feature_tables"]]
        for name in first.keys() - _KNOWN_ARGUMENTS:
            if isinstance(first[name], torch.Tensor | list):
                raise TypeError(f"its forward takes {name}, which FBGEMM's own does not")
        matrix, is_weighted = first.get(MATRIX_KEY), self._weights(first) is not None
        self._fields = meta.fields | {"weighted": is_weighted}
        self._fields["layout"] = "vbe" if matrix else "padded"
        if is_weighted and not meta.is_inference:
            wanted = first.get("feature_requires_grad")
            self._fields["weight_gradients"] = wanted is None or bool(wanted.any())
        if first["indices"].dtype == torch.int32:
            self._fields["index_dtype"] = "int32"
        self.sizes = CallSizes((len(self._feature_rows), len(matrix[0]) if matrix else 1))
        self.kept: dict[int, dict[str, np.ndarray]] = {}  # by step
        # The last call, while its ids may yet be wanted.
        self.held: tuple[Arguments, InverseIndices | None] | None = None
        self.held_step = self.most_lookups = self.largest_step = -1
        self._pruned = self._out_of_range = 0
        # For each feature, the lookups and unique rows of its fullest call.
        self._reuse = [(0, 0)] * len(self._feature_rows)

    def _weights(self, arguments: Arguments) -> torch.Tensor | None:
        is_sequence = self._meta.fields["pooling"] == "none"  # such a lookup ignores weights
        return None if is_sequence else arguments.get("per_sample_weights")

    def rows_of(self, inverse: InverseIndices | None) -> torch.Tensor | None:
        """A row for each of the module's features."""
        config = self.watched.located.config
        names = config.feature_names() if config and inverse else ()
        rows: torch.Tensor | None = in_order_of([name.partition("@")[0] for name in names], inverse)
        return rows

    def bytes_to_keep(self, arguments: Arguments, inverse: torch.Tensor | None) -> int:
        tensors = [arguments.get("offsets", arguments.get("lengths")), inverse]
        if not self._meta.statistics_only:
            tensors += [arguments["indices"], self._weights(arguments)]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def keep(self, step: int, arguments: Arguments, inverse: torch.Tensor | None) -> None:
        """Copies a forward's arguments, since FBGEMM's bounds check rewrites them."""
        given = self._host_batch(arguments)
        batch, pruned, out_of_range = _looked_up(
            self.watched.located.module, given, self._feature_rows
        )
        self._pruned += pruned
        self._out_of_range += out_of_range
        arrays: dict[str, np.ndarray] = {"offsets": batch.offsets, MATRIX_KEY: batch.matrix}
        if inverse is not None:
            arrays["inverse_indices"] = _copied(inverse).reshape(inverse.shape)
        if self._meta.statistics_only:
            self._count_reuse(batch)
        else:
            arrays["indices"] = batch.indices
            if batch.weights is not None:
                arrays["per_sample_weights"] = batch.weights
        self.kept[step] = arrays

    def _host_batch(self, arguments: Arguments) -> HostBatch:
        if "offsets" in arguments:
            offsets = _copied(arguments["offsets"])
        else:
            offsets = starts_of(_copied(arguments["lengths"]))
        features = len(self._feature_rows)
        fixed = [[(len(offsets) - 1) // features]] * features
        matrix = np.array(arguments.get(MATRIX_KEY) or fixed, dtype=np.int64)
        ids = _copied(arguments["indices"])[: offsets[-1]]
        check_offsets(offsets, len(ids))
        check_matrix(matrix, offsets)
        if (weights := self._weights(arguments)) is None:
            return HostBatch(matrix, offsets, ids)
        copied_weights = _copied(weights.detach().float())[: len(ids)]
        if len(copied_weights) < len(ids) or not np.isfinite(copied_weights).all():
            raise ValueError("its per_sample_weights are too few, or hold NaN or infinity")
        return HostBatch(matrix, offsets, ids, copied_weights)

    def _count_reuse(self, batch: HostBatch) -> None:
        for feature, (most, _) in enumerate(self._reuse):
            ids = batch.indices[batch.span_of(feature)]
            if len(ids) > most:
                self._reuse[feature] = len(ids), count_unique([ids], len(ids), rows=2**62)

    def problems(self) -> Iterator[str]:
        if self._out_of_range:
            yield self._ids_out_of_range()
        if self.sizes.is_full:
            yield f"recording ended at the limit of {self.sizes.count:,} steps."

    def _ids_out_of_range(self) -> str:
        return (
            f"{counted(self._out_of_range, 'id')} lay outside the tables; "
            "like FBGEMM's bounds check, replay reads row 0."
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """All of the file but its meta. Training may go on meanwhile."""
        kept = self.kept.copy()  # before the sizes, so that those include every kept step
        arrays = self.sizes.arrays()
        for step, batch in kept.items():
            if step <= self.sizes.last_step:
                arrays |= {f"{step}/{key}": array for key, array in batch.items()}
        return arrays

    def check_replayable(self) -> None:
        build(parse_fields(self._fields))

    def meta(self, place: CapturePlace, job: CapturedJob) -> CaptureMeta:
        fields: dict[str, Any] = dict(self._fields)
        if self._meta.statistics_only:
            each_feature = zip(self._feature_rows, self._reuse, strict=True)
            fields["zipf"] = [fit_exponent(max(1, rows), *reuse) for rows, reuse in each_feature]
        notes = dict(self._meta.notes)
        if self._out_of_range:
            notes["out of range"] = f"At capture, {self._ids_out_of_range()}"
        if self._pruned:
            notes["pruned"] = f"Left out of their bags: {counted(self._pruned, 'pruned id')}."
        if _is_remapping(self.watched.located.module):
            notes["remapping"] = "The ids were remapped at capture, so remapping is not timed."
        return replace(self._meta, fields=fields, place=place, notes=notes, job=job)


def _copied(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).reshape(-1).numpy()


class CallSizes:
    """The sizes of every call. Training only queues them; the writing thread makes the arrays."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.queue: deque[Call] = deque()
        self.count = 0
        self.last_step = -1
        self._shape = shape
        self._cells = shape[0] * shape[1]
        self._most = min(MAX_STEPS, MAX_CELLS_OF_ALL_STEPS // self._cells)
        self._chunks: list[tuple[np.ndarray, np.ndarray]] = []  # of calls, and of their matrices

    @property
    def is_full(self) -> bool:
        return self.count == self._most

    def arrays(self) -> dict[str, np.ndarray]:
        """Of all calls so far. Most are the same objects as last time, and need no writing."""
        waiting = min(len(self.queue), self._most - self.count)
        at_once = max(1, _CELLS_AT_ONCE // (self._cells + 3))
        for start in range(0, waiting, at_once):
            self._add([self.queue.popleft() for _ in range(min(at_once, waiting - start))])
        arrays: dict[str, np.ndarray] = {}
        for calls, matrices in self._chunks:
            arrays |= {f"{CALLS_KEY}{calls[0, 0]}": calls, f"{SIZES_KEY}{calls[0, 0]}": matrices}
        return arrays

    def _add(self, queued: list[Call]) -> None:
        calls = np.array([call[:3] for call in queued], dtype=np.int64)
        cells = np.fromiter(chain.from_iterable(call[3] for call in queued), np.int64)
        if not len(cells):  # fixed batches, of which an empty one may have no offsets at all
            cells = np.repeat(np.maximum(calls[:, 2], 0) // self._cells, self._cells)
        matrices = cells.reshape(len(calls), *self._shape).astype(np.min_scalar_type(cells.max()))
        calls = calls[:, :2]
        self.count += len(calls)
        self.last_step = int(calls[-1, 0])
        # Chunks merge as the digits of a binary counter do, so they are few and seldom change.
        while self._chunks and len(self._chunks[-1][0]) < 2 * len(calls):
            earlier_calls, earlier_matrices = self._chunks.pop()
            calls = np.concatenate([earlier_calls, calls])
            matrices = np.concatenate([earlier_matrices, matrices])
        self._chunks.append((calls, matrices))


def _is_remapping(module: Any) -> bool:
    return getattr(module, "index_remapping_hash_table_cpu", None) is not None or any(
        getattr(module, name, torch.empty(0)).numel()
        for name in ("index_remapping_hash_table", "index_remappings_array")
    )


def _looked_up(
    module: Any, batch: HostBatch, feature_rows: list[int]
) -> tuple[HostBatch, int, int]:
    """The batch as FBGEMM really looks it up, and how many ids were pruned and out of range.

    A pruned id adds nothing to its bag, and one that is out of range reads row 0.
    """
    counts = np.diff(batch.index_starts)
    ids, out_of_range = batch.indices, 0
    if _is_remapping(module):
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
        offsets = starts_of(is_kept)[batch.offsets]
        effective = HostBatch(batch.matrix, offsets, ids[is_kept], weights)
    return effective, int(np.count_nonzero(ids == _PRUNED)), out_of_range + more_out_of_range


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
