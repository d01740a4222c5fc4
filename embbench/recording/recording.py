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
_REMAPPINGS = {  # an inference module's tensors, each with the operator that reads it
    "index_remapping_hash_table": "pruned_hashmap_lookup",
    "index_remappings_array": "pruned_array_lookup",
}


@dataclass(eq=False)
class WatchedModule:
    located: LocatedModule
    meta: CaptureMeta  # what all its files share
    job: CapturedJob
    recordings: list["Recording"] = field(default_factory=list)
    tags_in_training: set[str] = field(default_factory=set)  # also of calls that are not recorded


@dataclass(slots=True)
class Steps:
    """Steps that train and steps that do not are counted apart."""

    trains: bool
    number: int = -1  # of the current one
    model_call: int = -1
    lookups: int = 0
    most_lookups: int = -1
    largest: int = -1
    recordings: list["Recording"] = field(default_factory=list)  # of all modules


class Recording:
    """All its calls are of one kind: VBE or not, weighted or not, and for as many ranks."""

    def __init__(self, watched: WatchedModule, steps: Steps, tag: str, first: Arguments) -> None:
        self.watched, self.steps, self.tag = watched, steps, tag
        self._meta = meta = watched.meta
        shapes = watched.located.shapes
        self._feature_rows = [shapes[table][0] for table in meta.fields["feature_tables"]]
        for name in first.keys() - _KNOWN_ARGUMENTS:
            if isinstance(first[name], torch.Tensor | list):
                raise TypeError(f"its forward takes {name}, which FBGEMM's own does not")
        matrix, is_weighted = first.get(MATRIX_KEY), self._weights(first) is not None
        self.fields = meta.fields | {
            "weighted": is_weighted,
            "layout": "vbe" if matrix else "padded",
        }
        if is_weighted and not meta.is_inference:
            wanted = first.get("feature_requires_grad")
            self.fields["weight_gradients"] = wanted is None or bool(wanted.any())
        if first["indices"].dtype == torch.int32:
            self.fields["index_dtype"] = "int32"
        self.sizes = CallSizes((len(self._feature_rows), len(matrix[0]) if matrix else 1))
        self.kept: dict[int, dict[str, np.ndarray]] = {}  # by step
        # The last call, while its ids may yet be wanted.
        self.held: tuple[Arguments, InverseIndices | None] | None = None
        self.held_step = self.most_lookups = self.largest_step = -1
        self._pruned = self._out_of_range = 0
        # For each feature, the lookups and unique rows of its fullest call.
        self._reuse = [(0, 0)] * len(self._feature_rows)

    def is_largest(self, step: int) -> bool:
        """Whether the step has its largest call, or the most lookups of all modules together."""
        return step in (self.largest_step, self.steps.largest)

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
        batch = self._looked_up(self._host_batch(arguments))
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

    def _looked_up(self, batch: HostBatch) -> HostBatch:
        """The batch as FBGEMM really looks it up. A pruned id adds nothing to its bag."""
        module, ids, counts = (
            self.watched.located.module,
            batch.indices,
            np.diff(batch.index_starts),
        )
        if remap := _remapping_of(module):
            ids = self._in_range(ids, np.repeat(module.original_rows_per_table.tolist(), counts))
            # The remapping takes no pruned id.
            indices = torch.from_numpy(np.maximum(ids, 0)).to(module.current_device)
            new_ids = remap(indices, torch.from_numpy(batch.offsets).to(indices))
            ids = np.where(ids == _PRUNED, _PRUNED, new_ids.cpu().numpy())
        rows = np.repeat(self._feature_rows, counts)
        ids = self._in_range(ids, rows)
        self._pruned += int(np.count_nonzero(ids == _PRUNED))
        is_kept = (ids != _PRUNED) & (rows > 0)
        if is_kept.all():
            return replace(batch, indices=ids)
        weights = None if batch.weights is None else batch.weights[is_kept]
        return HostBatch(batch.matrix, starts_of(is_kept)[batch.offsets], ids[is_kept], weights)

    def _in_range(self, ids: Ints, rows: Ints) -> Ints:
        """An id that is out of range reads row 0, and is counted."""
        is_outside = (ids < _PRUNED) | (ids >= rows)
        self._out_of_range += int(np.count_nonzero(is_outside))
        return np.where(is_outside, 0, ids).astype(ids.dtype)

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

    def meta(self, place: CapturePlace, job: CapturedJob) -> CaptureMeta:
        fields: dict[str, Any] = dict(self.fields)
        if self._meta.statistics_only:
            each_feature = zip(self._feature_rows, self._reuse, strict=True)
            fields["zipf"] = [fit_exponent(max(1, rows), *reuse) for rows, reuse in each_feature]
        notes = dict(self._meta.notes)
        if self._out_of_range:
            notes["out of range"] = f"At capture, {self._ids_out_of_range()}"
        if self._pruned:
            notes["pruned"] = f"Left out of their bags: {counted(self._pruned, 'pruned id')}."
        if _remapping_of(self.watched.located.module):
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


def _remapping_of(module: Any) -> Any:
    """The function from indices and offsets to the module's own ids, or None if it has none."""
    if (on_host := getattr(module, "index_remapping_hash_table_cpu", None)) is not None:
        return on_host.lookup
    name = next((name for name in _REMAPPINGS if len(getattr(module, name, ()))), None)
    if name is None:
        return None
    lookup = getattr(torch.ops.fbgemm, _REMAPPINGS[name])
    return lambda *batch: lookup(*batch, getattr(module, name), getattr(module, f"{name}_offsets"))
