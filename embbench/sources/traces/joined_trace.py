"""The files of a captured model as one trace, in which each table is whole again.

A whole table, and each column shard of one, is looked up for every rank's samples. So the model's
batch is its tables' features one after another, each taken from the table's first shard.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.traces.archives import reading
from embbench.sources.traces.batch_checks import UnpackedBatch
from embbench.sources.traces.capture_file import CaptureFile
from embbench.sources.traces.captured_steps import at_steps, on_host
from embbench.sources.traces.joined_tables import (
    HeldShard,
    check_settings_agree,
    joined_tables,
    ranks_of,
)
from embbench.sources.traces.trace_files import Trace, read_trace
from embbench.workload.batches import HostBatch, split_evenly, starts_of
from embbench.workload.build import Fields
from embbench.workload.draws import Ints
from embbench.workload.sharding import select
from embbench.workload.spec import FIELDS
from embbench.workload.steps import StepSizes, check_steps
from embbench.workload.values import distinct_names


class JoinedTrace:
    """It is used as a `Trace` is. Only `job` reads whole files, and workers do not ask for it."""

    def __init__(self, files: Sequence[CaptureFile]) -> None:
        self.files = files
        self.ranks = ranks_of(files)
        self.tables = joined_tables(files, self.ranks)
        self.sha256 = hashlib.sha256(str([file.checksums for file in files]).encode()).hexdigest()
        self._first_shards = [shards[0] for shards in self.tables.values()]
        if len({(file.meta.statistics_only, file.meta.is_inference) for file in files}) > 1:
            raise UserError(
                "its files cannot be joined: only some were captured with statistics_only, or "
                "only some come from the inference module"
            )
        self.has_indices = not files[0].meta.statistics_only
        self.fields = self._fields()
        self.capture = replace(
            files[0].meta,
            fields=self.fields,
            notes={key: text for file in files for key, text in file.meta.notes.items()},
            table_dtypes=tuple(
                shard.file.meta.table_dtypes[shard.table] for shard in self._first_shards
            ),
        )

    def _fields(self) -> Fields:
        # Only a module with weights says whether they get a gradient.
        module = max((file.module for file in self.files), key=lambda module: module.weighted)
        features = [
            (table, name, shards[0], feature)
            for table, (name, shards) in enumerate(self.tables.items())
            for feature in shards[0].features
        ]
        names = [_feature_name(name, shard, feature) for _, name, shard, feature in features]
        settings = [name for name, info in FIELDS.items() if info.group == "kernel"]
        return {name: getattr(module, name) for name in settings} | {
            "table_names": tuple(self.tables),
            "rows": tuple(shard.rows for shard in self._first_shards),
            "dim": tuple(sum(shard.dim for shard in shards) for shards in self.tables.values()),
            "feature_names": tuple(distinct_names(names)),
            "feature_tables": tuple(table for table, *_ in features),
            "zipf": tuple(shard.file.module.zipf[feature] for *_, shard, feature in features),
        }

    @cached_property
    def job(self) -> StepSizes:
        """Its worst step is the one whose busiest rank had most work under the captured plan."""
        jobs = {file: file.sizes() for file in self.files}
        numbers = np.unique(np.concatenate([job.numbers for job in jobs.values()]))
        numbers = numbers[numbers < min(file.job.steps for file in self.files)]
        if not len(numbers):
            raise UserError("its files have no step in common")
        check_steps(len(numbers), len(self.fields["feature_tables"]), self.ranks)
        by_owner = np.zeros((len(numbers), self.ranks), dtype=np.int64)
        for file, job in jobs.items():
            assert job.by_owner is not None
            by_owner[:, file.rank] += at_steps(numbers, job, job.by_owner)[:, 0]
        sizes, lookups = [], []
        for shard in self._first_shards:
            own = jobs[shard.file].of_features(shard.features)
            assert own.lookups is not None
            sizes.append(self._by_rank(at_steps(numbers, own, own.sizes)))
            lookups.append(self._by_rank(at_steps(numbers, own, own.lookups)))
        return StepSizes(np.hstack(sizes), numbers, np.hstack(lookups), by_owner)

    def _by_rank(self, cells: Ints) -> Ints:
        """Without VBE, a module is told only the sum of the ranks' batches."""
        if cells.shape[-1] == self.ranks:
            return cells
        return split_evenly(cells[..., 0], self.ranks)

    @cached_property
    def _steps_without_ids(self) -> dict[CaptureFile, set[int]]:
        return {file: file.steps_with_bags() - file.kept.keys() for file in self.files}

    def files_without_ids(self, step: int) -> list[str]:
        return [file.path.name for file, steps in self._steps_without_ids.items() if step in steps]

    @cached_property
    def kept(self) -> list[int]:
        """The steps of which every module that was called kept the ids."""
        end = min(file.job.steps for file in self.files)
        steps = {step for file in self.files for step in file.kept if step < end}
        return sorted(steps.difference(*self._steps_without_ids.values()))

    @property
    def numbers(self) -> list[int]:
        if not self.kept:
            raise UserError(
                "there is no step whose ids every rank kept, so its ids cannot be joined; "
                "capture the job again with a larger max_bytes"
            )
        return self.kept

    @cached_property
    def first(self) -> UnpackedBatch:
        return self.batch(self.numbers[0])

    def batch(self, number: int) -> UnpackedBatch:
        by_file = {file: on_host(file.batch(number)) for file in self.files}
        parts = []
        for name, (first, *others) in self.tables.items():
            parts.append(select(by_file[first.file], first.features))
            for shard in others:  # only TorchRec says that tables of one name are column shards
                if shard.origin or number not in shard.file.kept or number not in first.file.kept:
                    continue
                if not _is_alike(parts[-1], select(by_file[shard.file], shard.features)):
                    raise UserError(
                        f"{first.file.path.name} and {shard.file.path.name} both have a table "
                        f"{name}, with different ids, so they are not its column shards"
                    )
        weights = None
        if self.fields["weighted"]:
            weights = np.concatenate([_weights_or_ones(part) for part in parts])
        return UnpackedBatch(
            np.concatenate([part.indices for part in parts]),
            starts_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            weights,
            np.concatenate([self._by_rank(part.matrix) for part in parts]),
        )

    def check_can_share_a_call(self, given: Fields) -> None:
        check_settings_agree(self.tables, given)
        if self.fields["layout"] == "padded" and "layout" not in given:
            bags = self.job.sizes.sum(axis=2)
            for position in np.flatnonzero(np.ptp(bags, axis=1))[:1]:
                names, own = self.fields["feature_names"], bags[position]
                raise UserError(
                    f"in step {self.job.numbers[position]}, feature {names[own.argmax()]} has "
                    f"{own.max():,} samples and {names[own.argmin()]} has {own.min():,}, which one "
                    "fixed batch cannot hold; give --layout vbe, or --layout padded to fill it up"
                )

    def notes(self) -> Iterator[Note]:
        if len({file.rank for file in self.files}) < len(self.files):
            yield InputNote.MODULES_JOINED.note()
        if any(file.source_ranks < self.ranks for file in self.files):
            yield InputNote.FIXED_BATCH_SPLIT.note()


AnyTrace = Trace | JoinedTrace


def open_trace(path: str, files: Sequence[str], *, needs_all_batches: bool = False) -> AnyTrace:
    """A workload's `trace`, which is a folder if it has `trace_files`."""
    if not files:
        return read_trace(Path(path), needs_all_batches=needs_all_batches)
    return read_joined(path, files)


def read_joined(folder: str | Path, files: Sequence[str]) -> JoinedTrace:
    return _joined(tuple(_version(Path(folder, name)) for name in files))


def _version(path: Path) -> tuple[Path, int, int]:
    with blaming(path.name), reading(path):
        return path.absolute(), path.stat().st_mtime_ns, path.stat().st_size


@lru_cache(maxsize=2)
def _joined(versions: tuple[tuple[Path, int, int], ...]) -> JoinedTrace:
    """`versions` key the cache, so a changed file is read again."""
    return JoinedTrace([CaptureFile.read(path) for path, *_ in versions])


def _feature_name(table: str, shard: HeldShard, feature: int) -> str:
    if origins := shard.file.job.origins:
        return origins[feature].feature
    return shard.file.module.feature_names[feature] if shard.file.module.feature_names else table


def _is_alike(first: HostBatch, other: HostBatch) -> bool:
    same_bags = np.array_equal(first.offsets, other.offsets)
    return same_bags and np.array_equal(first.indices, other.indices)


def _weights_or_ones(batch: HostBatch) -> np.ndarray:
    return np.ones(len(batch.indices), np.float32) if batch.weights is None else batch.weights
