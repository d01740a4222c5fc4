"""One file of a capture. It has the sizes of every step, and the ids of some.

Version 1 has no steps without ids, and says nothing of its job.

Every rank's file may hold hundreds of megabytes of ids, so only the steps that are asked for are
read.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError, blaming
from embbench.lists import grouped
from embbench.notes import InputNote, Note
from embbench.sources.fbgemm_settings import DENSE_MODULE, substitute_notes
from embbench.sources.traces.archives import Archive, checked_archive, keys_by_batch, reading
from embbench.sources.traces.capture_meta import (
    CALLS_KEY,
    SIZES_KEY,
    CapturedJob,
    CaptureMeta,
    CapturePlace,
)
from embbench.sources.traces.growing_archive import GROWING_KEY
from embbench.sources.traces.trace import Trace
from embbench.sources.traces.unpack import MATRIX_KEY, check_matrix, unpack_batches
from embbench.system.privacy import file_name
from embbench.workload.batches import (
    Batches,
    FeatureInput,
    HostBatch,
    InverseIndices,
    borrowed,
    shared_out,
)
from embbench.workload.build import build, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.model import DATA_PARALLEL, TABLE_WISE, shard_of, whole_table
from embbench.workload.spec import BOUNDS_CHECK_MODES, DTYPE_BITS, MAX_INDICES, Fields
from embbench.workload.steps import StepSizes, check_steps
from embbench.workload.summary import Shard
from embbench.workload.values import MAX_COUNT, label

_DAMAGED = "the capture is damaged: its sizes are not as embbench writes them"
_MOST_OPEN_FILES = 64
_MOST_HELD_STEPS = 8  # of one file, which is as many as a run times unless it is told otherwise


class CaptureFile(Trace, Batches):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._archive() as archive:
            if (meta := CaptureMeta.of(archive)) is None:
                raise UserError("it is not a capture; give other traces as files")
            self._keys = keys_by_batch(archive)
            self.checksums = str([(entry.filename, entry.CRC) for entry in archive.file.infolist()])
            self.fields = parse_fields(meta.fields)
            self.module = build(self.fields)  # its tables and settings, without any batch
            is_growing = GROWING_KEY in archive
        self.meta, self.job = meta, meta.job or CapturedJob(steps=MAX_COUNT)
        self.ended_early = is_growing or self.job.ended_early
        self.capture_name, self.place = _name_and_place(path, meta.place)
        self.rank, self.end = self.place.rank or 0, self.job.steps
        self.is_of_a_rank = self.place.rank is not None
        self.model_names = [origin.feature for origin in self.job.origins]
        self.shards = list(map(self._shard, range(self.module.tables)))
        if self.job.origins:
            everyone = self.job.replica or range(self.place.world_size or 1)
            self.senders = (self.rank,) if self.shards[0].is_copy else tuple(everyone)
        self.has_ids = bool(self._keys) and not meta.statistics_only
        self._unpacked = lru_cache(_MOST_HELD_STEPS)(self._unpack)

    @property
    def shared_run(self) -> str | None:
        """Ranks without a process group cannot agree on a token for their run."""
        return self.job.run if self.place.world_size and self.job.is_run_shared else None

    def _shard(self, table: int) -> Shard:
        """Its rank is the job's. `joined.py` works out a sharding that the file does not state."""
        rows, dim, place = self.module.rows[table], self.module.dim[table], self.place
        call = place.tag.removeprefix("eval").lstrip(".")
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

    def batches(self, given: Fields) -> tuple[Batches, list[Note]]:
        notes = [InputNote.ENDED_EARLY.note()] if self.ended_early else []
        if not self.has_ids:
            notes.append((InputNote.NO_IDS if self._keys else InputNote.NO_ROOM_FOR_IDS).note())
        return self, notes

    def settings(self, features: Sequence[int]) -> tuple[Fields, list[Note]]:
        """Those that the meta holds only in words, or table by table."""
        meta, optimizer = self.meta, self.module.optimizer
        tables = {n: self.module.feature_tables[n] for n in features or range(self.module.features)}
        fields, notes = _row_type(tables, meta.table_dtypes) if meta.table_dtypes else ({}, [])
        fields["shards"] = tuple(self.shards[table] for table in dict.fromkeys(tables.values()))
        if mode := re.search(r"mode ([0-6])\b", meta.notes.get("bounds check", "")):
            fields["bounds_check_mode"] = BOUNDS_CHECK_MODES[int(mode[1])]
        if "dense" in meta.notes:
            fields |= DENSE_MODULE
        notes += substitute_notes(meta.notes, optimizer)
        if not meta.table_dtypes and "optimizer" not in self.fields:  # the earliest have no notes
            fact = "The module's optimizer is one that embbench lacked at capture"
            notes.append(InputNote.CAPTURED_OPTIMIZER.note(fact=fact, nearest=optimizer))
        if self.module.weighted and not meta.is_inference:
            # Earlier releases did not say. FBGEMM computes it, unless it is given a mask.
            fields["weight_gradients"] = self.fields.get("weight_gradients", True)
        if meta.is_inference:
            fields |= {"backends": (INFERENCE_BACKEND,), "phases": ("forward",)}
        elif not self.job.trains:
            fields["phases"] = ("forward",)
            notes.append(InputNote.NOT_TRAINED.note())
        if not meta.job and self._unpacked(min(self._keys))[0].indices.dtype == np.int32:
            fields["index_dtype"] = "int32"
        return fields, notes

    @cached_property
    def steps(self) -> StepSizes:  # type: ignore[override]
        """Where the ids were not kept, a call's lookups are shared out by each feature's bags."""
        with self._archive() as archive:
            # Each call's step and lookups, and each call's matrix.
            sizes: Any
            if self.meta.job:
                calls, sizes = _joined(archive, CALLS_KEY), _joined(archive, SIZES_KEY)
            else:
                every = self._keys.items()
                calls = np.array([(step, archive[keys["offsets"]][-1]) for step, keys in every])
                sizes = [archive[keys[MATRIX_KEY]] for _, keys in every]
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
        lookups = _lookups(job.sizes, counts, real)
        return StepSizes(job.sizes, job.numbers, lookups, counts[:, None], tuple(self._keys))

    def _unpack(self, step: int) -> tuple[HostBatch, Ints | None]:
        """With its inverse indices."""
        matrix = self.matrix(step)
        with self._archive() as archive:
            arrays = {name: archive[key] for name, key in self._keys[step].items()}
            if not self.has_ids:  # these stand-ins take no memory
                arrays["indices"] = np.broadcast_to(np.int64(0), int(arrays["offsets"][-1]))
            if not np.array_equal(arrays[MATRIX_KEY], matrix):
                raise UserError(_DAMAGED)
            (batch,) = unpack_batches(arrays)
            if (batch.per_sample_weights is not None) != (self.module.weighted and self.has_ids):
                raise UserError("the capture is damaged: its weights do not agree with its meta")
        return batch.with_matrix(matrix), batch.inverse_indices

    def feature(self, step: int, number: int) -> FeatureInput:
        if step not in self._keys:
            return borrowed(self.steps, step, number, self.feature)
        return self._unpacked(step)[0].feature(number)

    def inverse_indices(self, step: int) -> InverseIndices | None:
        inverse = self._unpacked(step)[1] if step in self._keys else None
        return None if inverse is None else (self.rank, inverse)


@lru_cache(_MOST_OPEN_FILES)
def _kept_open(file: CaptureFile) -> Archive:
    """Opening one checks its whole table of contents, which takes longer than reading a step."""
    return checked_archive(file.path)


def _name_and_place(path: Path, place: CapturePlace) -> tuple[str, CapturePlace]:
    """The earliest captures say their rank and module only in the file's name."""
    name = file_name(path.stem.removesuffix(place.name_ending))
    if place.modules is None:
        name = name.partition(".")[0]
    if place.rank is None and (in_the_name := re.search(r"\.rank(\d{1,9})$", path.stem)):
        name, place = name.replace(in_the_name[0], ""), replace(place, rank=int(in_the_name[1]))
    return label(name), place


def _row_type(tables: dict[int, int], dtypes: Sequence[str]) -> tuple[Fields, list[Note]]:
    """`tables` are by feature. The inference module's may differ in type, and a workload's not."""
    features_of = grouped(tables, lambda feature: dtypes[tables[feature]])
    known = [dtype for dtype in features_of if dtype in DTYPE_BITS]
    nearest = max(known, key=lambda dtype: len(features_of[dtype]), default="fp16")
    advice = "".join(
        f" --select-features {','.join(map(str, features_of[dtype]))} replays the {dtype} tables "
        "alone."
        for dtype in known
    )
    found = " and ".join(sorted(features_of))
    note = InputNote.CAPTURED_DTYPES.note(dtypes=found, nearest=nearest, advice=advice)
    return {"weights_dtype": nearest}, [] if found == nearest else [note]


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
