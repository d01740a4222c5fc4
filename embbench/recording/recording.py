"""What a capture keeps of one call of a module in each step. It becomes one file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from embbench.recording.call_sizes import CallSizes
from embbench.recording.finding import LocatedModule
from embbench.recording.ids import is_remapping, looked_up
from embbench.recording.module_facts import ModuleFacts
from embbench.recording.taps import Arguments, InverseIndices
from embbench.sources.traces.batch_checks import MATRIX_KEY, check_matrix, check_offsets
from embbench.sources.traces.capture_meta import CapturedJob, CaptureMeta, CapturePlace
from embbench.units import counted
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.build import build, parse_fields
from embbench.workload.reuse import count_unique
from embbench.workload.zipf import fit_exponent

_KNOWN_ARGUMENTS = {
    *("indices", "offsets", "lengths", "per_sample_weights", "feature_requires_grad", MATRIX_KEY),
    # These do not change what is looked up.
    *("hash_zch_identities", "hash_zch_runtime_meta", "vbe_output", "vbe_output_offsets"),
}


@dataclass(eq=False)
class WatchedModule:
    located: LocatedModule
    facts: ModuleFacts
    place: CapturePlace
    # By whether the calls train, and how many calls of this module came before in their step.
    recordings: dict[tuple[bool, int], "Recording"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Asked now, since the job may end its process group before the last save.
        self.origins, self.replica = self.located.origins, self.located.replica


class Recording:
    def __init__(self, watched: WatchedModule, first: Arguments, statistics_only: bool) -> None:
        self.watched = watched
        self._facts = facts = watched.facts
        self._feature_rows = [facts.real_rows[table] for table in facts.fields["feature_tables"]]
        self._statistics_only = statistics_only
        self._kind = shape, is_weighted, is_vbe = self._kind_of(first)
        self._fields = facts.fields | {"weighted": is_weighted}
        self._fields["layout"] = "vbe" if is_vbe else "padded"
        if is_weighted and not facts.is_inference:
            wanted = first.get("feature_requires_grad")
            self._fields["weight_gradients"] = wanted is None or bool(wanted.any())
        if first["indices"].dtype == torch.int32:
            self._fields["index_dtype"] = "int32"
        self.sizes = CallSizes(shape, is_vbe)
        self.kept: dict[int, dict[str, np.ndarray]] = {}  # by step
        # The last call, while its ids may yet be wanted.
        self.held: tuple[Arguments, InverseIndices | None] | None = None
        self.held_step = self.most_lookups = self.largest_step = -1
        self._pruned = self._out_of_range = 0
        # For each feature, the lookups and unique rows of its fullest call.
        self._reuse = [(0, 0)] * len(self._feature_rows)

    def _kind_of(self, arguments: Arguments) -> tuple[tuple[int, int], bool, bool]:
        """The shape of the call's matrix, whether it has weights, and whether it uses VBE."""
        for name in arguments.keys() - _KNOWN_ARGUMENTS:
            if isinstance(arguments[name], torch.Tensor | list):
                raise TypeError(f"its forward takes {name}, which FBGEMM's own does not")
        matrix = arguments.get(MATRIX_KEY)
        shape = len(self._feature_rows), len(matrix[0]) if matrix else 1
        return shape, self._weights(arguments) is not None, bool(matrix)

    def _weights(self, arguments: Arguments) -> torch.Tensor | None:
        is_sequence = self._facts.fields["pooling"] == "none"  # such a lookup ignores weights
        return None if is_sequence else arguments.get("per_sample_weights")

    def rows_of(self, inverse: InverseIndices | None) -> torch.Tensor | None:
        """A row for each of the module's features."""
        config = self.watched.located.config
        if inverse is None or not config:
            return None
        rows = {key: row for row, key in enumerate(inverse[0])}
        wanted = [name.partition("@")[0] for name in config.feature_names()]
        return inverse[1][[rows[name] for name in wanted]] if rows.keys() >= set(wanted) else None

    def bytes_to_keep(self, arguments: Arguments, inverse: torch.Tensor | None) -> int:
        tensors = [arguments.get("offsets", arguments.get("lengths")), inverse]
        if not self._statistics_only:
            tensors += [arguments["indices"], self._weights(arguments)]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def keep(self, step: int, arguments: Arguments, inverse: torch.Tensor | None) -> None:
        """Copies a forward's arguments, since FBGEMM's bounds check rewrites them."""
        if self._kind_of(arguments) != self._kind:
            raise ValueError(
                "it differs from the first call in its number of ranks, or in using weights or VBE"
            )
        given = self._host_batch(arguments)
        effective = looked_up(self.watched.located.module, given, self._feature_rows)
        self._pruned += effective.pruned
        self._out_of_range += effective.out_of_range
        batch = effective.batch
        arrays: dict[str, np.ndarray] = {"offsets": batch.offsets, MATRIX_KEY: batch.matrix}
        if inverse is not None:
            arrays["inverse_indices"] = _copied(inverse).reshape(inverse.shape)
        if self._statistics_only:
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
        yield from self._losses().values()
        if len(dtypes := set(self._facts.table_dtypes)) > 1:
            yield (
                f"its tables mix {' and '.join(sorted(dtypes))} rows, and a replay can have only "
                "one of those types."
            )

    def _losses(self) -> dict[str, str]:
        losses = {}
        if self._out_of_range:
            losses["out of range"] = (
                f"{counted(self._out_of_range, 'id')} lay outside the tables; "
                "like FBGEMM's bounds check, replay reads row 0."
            )
        if self.sizes.left_out:
            losses["unlike"] = (
                f"{counted(self.sizes.left_out, 'call')} could not be recorded, as their number "
                "of ranks or their use of VBE differed from the first call's."
            )
        if self.sizes.is_full:
            losses["full"] = f"recording ended at the limit of {self.sizes.count:,} steps."
        return losses

    def _notes(self) -> dict[str, str]:
        notes = dict(self._facts.notes)
        notes |= {subject: f"At capture, {text}" for subject, text in self._losses().items()}
        if self._pruned:
            notes["pruned"] = f"Left out of their bags: {counted(self._pruned, 'pruned id')}."
        if is_remapping(self.watched.located.module):
            notes["remapping"] = "The ids were remapped at capture, so remapping is not timed."
        return notes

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
        if self._statistics_only:
            each_feature = zip(self._feature_rows, self._reuse, strict=True)
            fields["zipf"] = [fit_exponent(max(1, rows), *reuse) for rows, reuse in each_feature]
        dtypes, is_inference = tuple(self._facts.table_dtypes), self._facts.is_inference
        return CaptureMeta(
            fields, self._statistics_only, place, self._notes(), dtypes, is_inference, job=job
        )


def _copied(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).reshape(-1).numpy()
