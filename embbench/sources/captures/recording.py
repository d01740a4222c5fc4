"""What a capture keeps of one module, and its file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embbench.atomic import replacing
from embbench.sources.captures.finding import LocatedModule
from embbench.sources.captures.ids import is_remapping, looked_up
from embbench.sources.captures.module_facts import module_facts
from embbench.sources.captures.taps import Arguments, InverseIndices
from embbench.sources.traces.capture_meta import CaptureMeta, CapturePlace
from embbench.sources.traces.unpack import MATRIX_KEY, check_matrix, check_offsets
from embbench.units import counted, size
from embbench.workload.batches import HostBatch, starts_of
from embbench.workload.build import build, parse_fields
from embbench.workload.reuse import count_unique
from embbench.workload.spec import MAX_BATCHES
from embbench.workload.zipf import fit_exponent

_KNOWN_ARGUMENTS = {
    *("indices", "offsets", "lengths", "per_sample_weights", "feature_requires_grad", MATRIX_KEY),
    # These do not change what is looked up.
    *("hash_zch_identities", "hash_zch_runtime_meta", "vbe_output", "vbe_output_offsets"),
}


@dataclass
class Budget:
    """Shared by all the modules of one capture."""

    left_bytes: int
    statistics_only: bool


class Recording:
    def __init__(self, located: LocatedModule, budget: Budget, inverse: InverseIndices) -> None:
        if not located.can_be_recorded:
            raise TypeError(f"embbench does not replay {type(located.module).__name__}")
        self.located = located
        self.is_full = False
        self._why_empty = "it was not called, or only with empty batches"
        self._facts = facts = module_facts(located)
        self._feature_rows = [facts.real_rows[table] for table in facts.fields["feature_tables"]]
        self._budget = budget
        self._inverse = inverse
        self._batches: list[dict[str, np.ndarray]] = []
        self._call_fields: dict[str, Any] = {}
        self._repeats = ""
        self._pruned = self._out_of_range = 0
        # For each feature, the lookups and unique rows of its fullest call.
        self._reuse = [(0, 0)] * len(self._feature_rows)

    def add(self, arguments: Arguments) -> None:
        """Takes a forward's arguments, and copies them: FBGEMM's bounds check rewrites them."""
        indices, bags = arguments.get("indices"), arguments.get("offsets", arguments.get("lengths"))
        if indices is None or bags is None:
            self._why_empty = "its forward does not take indices with offsets or lengths"
            raise TypeError(self._why_empty)
        for name in arguments.keys() - _KNOWN_ARGUMENTS:
            if isinstance(arguments[name], torch.Tensor | list):
                self._why_empty = f"its forward takes {name}, which FBGEMM's own does not"
                raise TypeError(self._why_empty)
        is_empty = bags.numel() < (2 if "offsets" in arguments else 1)
        if is_empty or (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        weights = arguments.get("per_sample_weights")
        if self._facts.fields["pooling"] == "none":  # a sequence lookup ignores weights
            weights = None
        inverse = self._inverse.of(self.located)
        kept = (
            [bags, inverse] if self._budget.statistics_only else [bags, inverse, indices, weights]
        )
        if not self._reserve(sum(tensor.nbytes for tensor in kept if tensor is not None)):
            return
        given = self._host_batch(arguments, weights)
        self._check_like_the_first(arguments, given)
        effective = looked_up(self.located.module, given, self._feature_rows)
        self._pruned += effective.pruned
        self._out_of_range += effective.out_of_range
        self._keep(effective.batch, inverse)

    def _host_batch(self, arguments: Arguments, weights: torch.Tensor | None) -> HostBatch:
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
        if weights is None:
            return HostBatch(matrix, offsets, ids)
        copied_weights = _copied(weights.detach().float())[: len(ids)]
        if len(copied_weights) < len(ids) or not np.isfinite(copied_weights).all():
            raise ValueError("its per_sample_weights are too few, or hold NaN or infinity")
        return HostBatch(matrix, offsets, ids, copied_weights)

    def _check_like_the_first(self, arguments: Arguments, batch: HostBatch) -> None:
        is_vbe, is_weighted = bool(arguments.get(MATRIX_KEY)), batch.weights is not None
        kind = (batch.matrix.shape, is_weighted, is_vbe)
        if self._batches:
            if kind != self._kind:
                raise ValueError("its ranks, its having weights or its VBE differ from the first's")
            return
        self._kind: tuple[tuple[int, ...], bool, bool] = kind
        self._call_fields = {"weighted": is_weighted, "layout": "vbe" if is_vbe else "padded"}
        if is_weighted and not self._facts.is_inference:
            wanted = arguments.get("feature_requires_grad")
            self._call_fields["weight_gradients"] = wanted is None or bool(wanted.any())
        if batch.indices.dtype == np.int32 and not is_vbe:  # FBGEMM's VBE on a CPU cannot take them
            self._call_fields["index_dtype"] = "int32"

    def _keep(self, batch: HostBatch, inverse: torch.Tensor | None) -> None:
        arrays: dict[str, np.ndarray] = {"offsets": batch.offsets, MATRIX_KEY: batch.matrix}
        if inverse is not None:
            arrays["inverse_indices"] = _copied(inverse).reshape(inverse.shape)
        if self._budget.statistics_only:
            self._count_reuse(batch)
        else:
            arrays["indices"] = batch.indices
            if batch.weights is not None:
                arrays["per_sample_weights"] = batch.weights
        self._batches.append(arrays)

    def _reserve(self, needed_bytes: int) -> bool:
        self.is_full = needed_bytes > self._budget.left_bytes or len(self._batches) == MAX_BATCHES
        if self.is_full:
            self._why_empty = f"one call takes {size(needed_bytes)}, more than max_bytes has left"
        else:
            self._budget.left_bytes -= needed_bytes
        return not self.is_full

    def _count_reuse(self, batch: HostBatch) -> None:
        for feature, (most, _) in enumerate(self._reuse):
            ids = batch.indices[batch.span_of(feature)]
            if len(ids) > most:
                self._reuse[feature] = len(ids), count_unique([ids], len(ids), rows=2**62)

    def note_calls(self, calls: int, every: int) -> None:
        holders = self.located.holders
        steps = self._inverse.calls[id(holders[0])] if holders else 0
        if not steps or (each_step := calls // steps) < 2:
            return
        self._repeats = (
            f"it is called {each_step} times in a call of the model, but a rank's total counts one "
            "of its calls."
        )
        if math.gcd(every, each_step) > 1:
            self._repeats += f" With every={every}, some of them are never recorded."

    def problems(self) -> Iterator[str]:
        """Problems that the user can still fix while the job runs."""
        if self._out_of_range:
            ids = counted(self._out_of_range, "id")
            yield f"{ids} lay outside the tables; like FBGEMM's bounds check, replay reads row 0."
        if self._repeats:
            yield self._repeats
        if len(dtypes := set(self._facts.table_dtypes)) > 1:
            yield f"its tables mix {' and '.join(sorted(dtypes))}; one replay has one type."

    def _notes(self) -> dict[str, str]:
        notes = dict(self._facts.notes)
        if self._out_of_range:
            notes["out of range"] = f"At capture, {next(self.problems())}"
        if self._repeats:
            notes["repeats"] = f"{self.located.short_path}: {self._repeats}"
        if self._pruned:
            notes["pruned"] = f"Left out of their bags: {counted(self._pruned, 'pruned id')}."
        if is_remapping(self.located.module):
            notes["remapping"] = "The ids were remapped at capture, so remapping is not timed."
        return notes

    def save(self, path: Path, place: CapturePlace) -> None:
        if not self._batches:
            raise LookupError(f"nothing was recorded: {self._why_empty}")
        facts, statistics_only = self._facts, self._budget.statistics_only
        fields = facts.fields | self._call_fields
        build(parse_fields(fields))  # raises now if the capture could not be replayed
        if statistics_only:
            each_feature = zip(self._feature_rows, self._reuse, strict=True)
            fields["zipf"] = [fit_exponent(max(1, rows), *reuse) for rows, reuse in each_feature]
        dtypes = tuple(facts.table_dtypes)
        meta = CaptureMeta(
            fields, statistics_only, place, self._notes(), dtypes, facts.is_inference
        )
        arrays: dict[str, Any] = {"meta": np.array(meta.to_json())}
        for number, batch in enumerate(self._batches):
            arrays |= {f"{number}/{key}": array for key, array in batch.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.savez(file, **arrays)


def _copied(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).reshape(-1).numpy()
