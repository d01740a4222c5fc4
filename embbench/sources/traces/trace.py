"""A trace is a file of real batches. Here is the plain kind, which a user's own code saved."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming
from embbench.notes import InputNote, Note
from embbench.sources.traces.archives import NUMBERS_KEY, reading
from embbench.sources.traces.unpack import (
    UnpackedBatch,
    check_matrix,
    has_only_sizes,
    listed_batches,
    unpack_batches,
)
from embbench.workload.batches import Batches, HostBatch, Listed
from embbench.workload.build import parse_fields
from embbench.workload.spec import MAX_BATCHES, Fields
from embbench.workload.steps import split_evenly
from embbench.workload.values import MAX_COUNT, check_cells

_TABLE_KEYS = ("rows", "dim", "feature_tables")
_DLRM_TABLES, _DLRM_BATCH = 856, 65_536


class Trace(ABC):
    """Stored batches, with what their file says of its tables and its kernel."""

    path: Path
    fields: Fields
    # Each feature's name in its model, where those of `fields` are numbered to keep them apart.
    model_names: Sequence[str] = ()
    is_of_a_rank = False  # of a distributed job
    end = MAX_COUNT  # it knows nothing of its job's steps from this one on

    @abstractmethod
    def batches(self, given: Fields) -> tuple[Batches, list[Note]]:
        """`given` may say how many to take, and how to divide those that have no matrix."""

    def settings(self, features: Sequence[int]) -> tuple[Fields, list[Note]]:
        """For some features or all: further fields, and notes on what no field can say."""
        return {}, []

    @cached_property
    def sha256(self) -> str:
        with reading(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class SavedBatches(Trace):
    def __init__(self, path: Path, content: Any) -> None:
        if has_only_sizes(content):
            raise UserError("it holds batch sizes and no ids; give it as a WORKLOAD")
        extras = content if isinstance(content, Mapping) else {}
        stored = listed_batches(content)
        unpacked = unpack_batches(stored[:MAX_BATCHES] if stored else content)
        numbers = extras.get(NUMBERS_KEY, range(len(stored or unpacked)))
        self.path, self._count = path, len(numbers)
        numbered = zip(numbers, unpacked, strict=False)
        self._batches = {number: batch for number, batch in numbered if len(batch.offsets) > 1}
        if not self._batches:
            raise UserError("it holds no bags")
        self._first = first = next(iter(self._batches.values()))
        of_first_batch = {
            "feature_names": first.feature_names or None,
            "weighted": first.per_sample_weights is not None or None,
            "index_dtype": "int32" if first.indices.dtype == np.int32 else None,
        }
        self.fields = parse_fields(of_first_batch | {key: extras.get(key) for key in _TABLE_KEYS})

    def batches(self, given: Fields) -> tuple[Batches, list[Note]]:
        if self._count > MAX_BATCHES and "batches" not in given:
            raise UserError(
                f"its {self._count:,} batches are above the limit of {MAX_BATCHES:,}; "
                "--batches N takes the first N"
            )
        notes = self._rename_division(given)
        own = self._first.batch_size_per_feature_per_rank
        own_ranks = len((given.get("trace_batch_sizes", [[0]]) if own is None else own)[0])
        if given.get("ranks", own_ranks) != own_ranks and "batch_scale" not in given:
            notes.append(InputNote.RANKS_EVEN.note())
        takes_first = "steps" not in given and "step" not in given
        numbers = list(self._batches)[: given.get("batches") if takes_first else None]
        batches, kinds, inverse = {}, set(), {}
        for number in numbers:
            saved = self._batches[number]
            with blaming(f"batch {number}"):
                batches[number] = batch = _divided(saved, given, len(numbers))
                kinds.add((batch.matrix.shape, batch.weights is None, saved.feature_names))
                if len(kinds) > 1:
                    raise UserError(
                        "it differs from batch 0 in its features, its ranks or its use of weights"
                    )
            if saved.inverse_indices is not None:
                inverse[number] = 0, saved.inverse_indices
        return Listed(batches, inverse), notes

    def _rename_division(self, given: Fields) -> list[Note]:
        """--batch-sizes and --features divide a batch that has no matrix. They move to keys of
        their own, since a stored spec has those two for the batch after its selection.
        """
        is_divided = given.keys() & {"trace_features", "trace_batch_sizes"}
        if is_divided or self._first.batch_size_per_feature_per_rank is not None:
            return []
        if "batch_sizes" in given:
            given["trace_batch_sizes"] = given.pop("batch_sizes")
            return []
        is_dlrm = len(self._first.offsets) - 1 == _DLRM_TABLES * _DLRM_BATCH
        assumed = "dlrm_datasets' 856 features are" if is_dlrm else "one feature is"
        notes = [] if "features" in given else [InputNote.NO_MATRIX.note(assumed=assumed)]
        given["trace_features"] = given.pop("features", _DLRM_TABLES if is_dlrm else 1)
        return notes


def _divided(batch: UnpackedBatch, given: Fields, count: int) -> HostBatch:
    """With a matrix. It gets the wanted ranks here, where their lookups can be counted."""
    matrix, bags = batch.batch_size_per_feature_per_rank, len(batch.offsets) - 1
    if matrix is None and (features := given.get("trace_features")):
        if bags % features:
            raise UserError(
                f"its {bags:,} bags do not divide among {features:,} features; give --batch-sizes"
            )
        matrix = np.full((features, 1), bags // features, dtype=np.int64)
    elif matrix is None:
        if "trace_batch_sizes" not in given:
            raise UserError("it has no matrix, though batch 0 has one")
        matrix = np.array(given["trace_batch_sizes"], dtype=np.int64)
        check_matrix(matrix, batch.offsets)
    ranks: int = given.get("ranks") or matrix.shape[1]
    if ranks != matrix.shape[1] and "batch_scale" not in given:
        check_cells(len(matrix), ranks, count)
        matrix = split_evenly(matrix.sum(axis=1), ranks)
    return batch.with_matrix(matrix)
