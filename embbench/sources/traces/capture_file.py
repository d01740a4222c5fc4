"""One file of a capture. It has the sizes of every step, and the ids of some.

Every rank's file may hold hundreds of megabytes of ids, so only the steps that are asked for are
read.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import cast

import numpy as np

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote
from embbench.sources.traces.archives import Archive, checked_archive, reading
from embbench.sources.traces.batch_checks import MATRIX_KEY, UnpackedBatch, check_matrix
from embbench.sources.traces.capture_meta import CALLS_KEY, SIZES_KEY, CaptureMeta
from embbench.sources.traces.growing_archive import GROWING_KEY
from embbench.sources.traces.trace_files import Trace, add_blank_ids, keys_by_batch
from embbench.sources.traces.unpack import unpack_batches
from embbench.workload.batches import (
    Batches,
    FeatureInput,
    Filled,
    HostBatch,
    InverseIndices,
    shared_out,
)
from embbench.workload.build import Fields, build, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.model import DATA_PARALLEL, TABLE_WISE, shard_of, whole_table
from embbench.workload.spec import MAX_INDICES
from embbench.workload.steps import StepSizes, check_steps
from embbench.workload.summary import Shard

_DAMAGED = "the capture is damaged: its sizes are not as embbench writes them"
_MOST_OPEN_FILES = 64
_MOST_HELD_STEPS = 8  # of one file, which is as many as a run times unless it is told otherwise


class CaptureFile(Trace, Batches):
    meta: CaptureMeta

    def __init__(self, path: Path, meta: CaptureMeta) -> None:
        assert meta.job
        self.path, self.meta, self.job, self.place = path, meta, meta.job, meta.place
        self.rank = meta.place.rank or 0
        self.fields = parse_fields(meta.fields)
        self.module = build(self.fields)  # its tables and settings, without any batch
        self.shards = list(map(self._shard, range(self.module.tables)))
        self._unpacked = lru_cache(_MOST_HELD_STEPS)(self._unpack)
        with self._archive() as archive:
            self._keys = keys_by_batch(archive)
            self.checksums = str([(entry.filename, entry.CRC) for entry in archive.file.infolist()])
            self.notes = [InputNote.ENDED_EARLY.note()] if GROWING_KEY in archive else []
        self.kept = self._keys.keys()
        self.has_ids = bool(self.kept) and not meta.statistics_only
        if not self.has_ids:
            self.notes.append((InputNote.NO_IDS if self.kept else InputNote.NO_ROOM_FOR_IDS).note())

    def _shard(self, table: int) -> Shard:
        """Its rank is the job's. `joined.py` works out a sharding that the file does not state."""
        rows, dim, place = self.module.rows[table], self.module.dim[table], self.place
        call = "".join(re.findall(r"call\d+", place.tag))
        module = place.short_module
        if not self.job.origins:
            whole = whole_table(self.module.table_name(table), module, rows, dim, call)
            return replace(whole, rank=self.rank)
        if place.module and f"{module}." not in f"{place.module}.":
            module = re.sub(r"\.\d+$", "", module)  # which numbers one TorchRec module's calls
        origin = self.job.origins[self.module.feature_tables.index(table)]
        whole = whole_table(origin.table, module, origin.rows, origin.dim, call)
        row, column = origin.first_row or 0, origin.first_column
        is_copy = origin.first_row is None
        return shard_of(
            whole,
            DATA_PARALLEL if is_copy else origin.sharding or TABLE_WISE,
            self.rank,
            (row, row + rows),
            (column, column + dim),
            (len(self.job.replica) or place.world_size or 1) if is_copy else 1,
        )

    @contextmanager
    def _archive(self) -> Iterator[Archive]:
        with blaming(self.path.name), reading(self.path):
            yield _kept_open(self)

    def batches(self, given: Fields) -> Batches:
        return self

    @cached_property
    def steps(self) -> StepSizes:  # type: ignore[override]
        """Where the ids were not kept, a call's lookups are shared out by each feature's bags."""
        with self._archive() as archive:
            calls, sizes = _joined(archive, CALLS_KEY), _joined(archive, SIZES_KEY)
            if calls.shape[1:] != (2,) or calls.min() < 0 or calls.max() > MAX_INDICES:
                raise UserError(_DAMAGED)
            numbers, counts = calls.astype(np.int64).T
            job = StepSizes.checked(sizes, numbers)
            is_in_order = np.array_equal(job.numbers, numbers) and numbers[-1] < self.job.steps
            if not is_in_order or job.sizes.shape[1] != self.module.features:
                raise UserError(_DAMAGED)
            real = {}
            for number, keys in self._keys.items():
                position, offsets = job.position_of(number), archive[keys["offsets"]]
                check_matrix(job.sizes[position], offsets)
                real[position] = HostBatch(job.sizes[position], offsets, offsets).lookups_by_cell()
                if real[position].min() < 0 or real[position].sum() > counts[position]:
                    raise UserError(_DAMAGED)
        return replace(job, lookups=_lookups(job.sizes, counts, real), by_owner=counts[:, None])

    def _unpack(self, step: int) -> UnpackedBatch:
        matrix = self.matrix(step)
        with self._archive() as archive:
            arrays = {name: archive[key] for name, key in self._keys[step].items()}
            if not self.has_ids:
                add_blank_ids(arrays)
            if not np.array_equal(arrays[MATRIX_KEY], matrix):
                raise UserError(_DAMAGED)
            (batch,) = unpack_batches(arrays)
            if (batch.per_sample_weights is not None) != (self.module.weighted and self.has_ids):
                raise UserError("the capture is damaged: its weights do not agree with its meta")
            return batch

    def features(self, step: int, chosen: Sequence[int] | None = None) -> Iterator[FeatureInput]:
        if step not in self._keys:
            return Filled(self.steps, self, self._keys).features(step, chosen)
        batch = self._unpacked(step)
        indices = cast(Ints, batch.indices)
        whole = HostBatch(self.matrix(step), batch.offsets, indices, batch.per_sample_weights)
        return whole.features(chosen)

    def inverse_indices(self, step: int) -> InverseIndices | None:
        inverse = self._unpacked(step).inverse_indices if step in self._keys else None
        return None if inverse is None else (self.rank, inverse)


@lru_cache(_MOST_OPEN_FILES)
def _kept_open(file: CaptureFile) -> Archive:
    """Opening one checks its whole table of contents, which takes longer than reading a step."""
    return checked_archive(file.path)


def _joined(archive: Archive, prefix: str) -> np.ndarray:
    parts = [archive[key] for key in archive if key.startswith(prefix)]
    if not parts or any(part.dtype.kind not in "iu" or part.ndim < 2 for part in parts):
        raise UserError(_DAMAGED)
    if parts[0].ndim == 3:
        check_steps(sum(map(len, parts)), *parts[0].shape[1:])
    return np.concatenate(parts)


def _lookups(sizes: Ints, counts: Ints, real: dict[int, Ints]) -> Ints:
    """For each cell of each step, from the steps' `counts` and the `real` cells of some."""
    bag_sizes, share_looked_up = np.ones(sizes.shape[1]), 1.0
    if real:
        bags = sizes[list(real)].sum(axis=(0, 2))
        real_lookups = np.sum(list(real.values()), axis=(0, 2))
        overall = real_lookups.sum() / bags.sum() or 1.0
        bag_sizes = np.where(bags, real_lookups / np.maximum(bags, 1), overall)
        # Pruned ids, and ids beyond the last offset, are passed but not looked up.
        share_looked_up = min(1.0, (real_lookups.sum() + 1) / (counts[list(real)].sum() + 1))
    lookups = np.empty_like(sizes)
    for position, (matrix, count) in enumerate(zip(sizes, counts, strict=True)):
        weights = matrix * bag_sizes[:, None]
        total = round(count * share_looked_up)
        lookups[position] = shared_out(total, weights if weights.any() else matrix)
    for position, cells in real.items():
        lookups[position] = cells
    return lookups
