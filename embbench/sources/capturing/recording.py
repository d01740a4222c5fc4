"""What a capture keeps of one module, and its file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embbench.atomic import replacing
from embbench.formats import CAPTURE_FORMAT, VERSIONS
from embbench.sources.unpack import MATRIX_KEY, check_matrix, check_offsets
from embbench.units import size
from embbench.workload.batches import HostBatch
from embbench.workload.reuse import count_unique
from embbench.workload.spec import DTYPE_BITS, MAX_BATCHES
from embbench.workload.zipf import fit_exponent

_OPTIMIZERS = {
    "EXACT_SGD": "sgd",
    "EXACT_ROWWISE_ADAGRAD": "rowwise-adagrad",
    "EXACT_ADAGRAD": "adagrad",
    "ADAM": "adam",
}
_OUTPUT_DTYPES = {0: "fp32", 1: "fp16", 5: "bf16"}  # SparseType.as_int()


@dataclass
class Budget:
    """Shared by all the modules of one capture."""

    left_bytes: int


class Recording:
    def __init__(self, module: Any, budget: Budget, statistics_only: bool) -> None:
        self.is_full = False
        self._why_empty = "it was not called, or only with empty batches"
        self._fields = _module_fields(module)
        self._budget = budget
        self._statistics_only = statistics_only
        self._batches: list[dict[str, np.ndarray]] = []
        # For each feature, the lookups and unique rows of its fullest call.
        self._reuse = [(0, 0)] * len(self._fields["feature_tables"])

    def add(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
        feature_requires_grad: object = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        *_: object,
        **__: object,
    ) -> None:
        """Takes FBGEMM's forward arguments, and copies them: its bounds check rewrites them."""
        if len(offsets) < 2 or (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        kept = [offsets] if self._statistics_only else [offsets, indices, per_sample_weights]
        if not self._reserve(sum(tensor.nbytes for tensor in kept if tensor is not None)):
            return
        features = len(self._reuse)
        fixed = [[(len(offsets) - 1) // features]] * features
        matrix = np.array(batch_size_per_feature_per_rank or fixed, dtype=np.int64)
        bounds = _copied(offsets)
        ids = _copied(indices)[: bounds[-1]]
        check_offsets(bounds, len(ids))
        check_matrix(matrix, bounds)
        if self._batches and (matrix.shape, per_sample_weights is not None) != self._kind:
            raise ValueError("its ranks or its having weights differ from the first call's")
        self._kind: tuple[tuple[int, ...], bool] = (matrix.shape, per_sample_weights is not None)
        self._fields["weighted"] = per_sample_weights is not None
        if batch_size_per_feature_per_rank or "layout" not in self._fields:
            self._fields["layout"] = "vbe" if batch_size_per_feature_per_rank else "padded"
        batch = {"offsets": bounds, MATRIX_KEY: matrix}
        if self._statistics_only:
            self._count_reuse(HostBatch(matrix, bounds, ids))
        else:
            batch["indices"] = ids
            if per_sample_weights is not None:
                weights = _copied(per_sample_weights.detach().float())
                batch["per_sample_weights"] = weights[: len(ids)]
        self._batches.append(batch)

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

    def save(self, path: Path) -> None:
        if not self._batches:
            raise LookupError(f"nothing was recorded: {self._why_empty}")
        fields = dict(self._fields)
        if self._statistics_only:
            rows = [fields["rows"][table] for table in fields["feature_tables"]]
            fields["zipf"] = [
                fit_exponent(count, *reuse) for count, reuse in zip(rows, self._reuse, strict=True)
            ]
        meta = {
            "format": CAPTURE_FORMAT,
            "version": VERSIONS["capture"],
            "statistics_only": self._statistics_only,
        }
        arrays: dict[str, Any] = {"meta": np.array(json.dumps(meta | {"fields": fields}))}
        for number, batch in enumerate(self._batches):
            arrays |= {f"{number}/{key}": array for key, array in batch.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.savez(file, **arrays)


def _copied(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).reshape(-1).numpy()


def _module_fields(module: Any) -> dict[str, Any]:
    specs = module.embedding_specs
    is_inference = isinstance(specs[0][0], str)  # its specs start with a name
    precision = specs[0][3] if is_inference else getattr(module, "weights_precision", None)
    dtype = getattr(precision, "value", None)
    rows_at = 1 if is_inference else 0
    feature_tables = getattr(module, "feature_table_map", None) or range(len(specs))
    return {
        "rows": [int(spec[rows_at]) for spec in specs],
        "dim": [int(spec[rows_at + 1]) for spec in specs],
        "feature_tables": [int(table) for table in feature_tables],
        "pooling": ("sum", "mean", "none")[int(module.pooling_mode)],
        "weights_dtype": dtype if dtype in DTYPE_BITS else None,
        "output_dtype": _OUTPUT_DTYPES.get(getattr(module, "output_dtype", 0)),
        "optimizer": _OPTIMIZERS.get(getattr(getattr(module, "optimizer", None), "name", "")),
        "stochastic_rounding": getattr(module, "stochastic_rounding", None),
    }
