"""One file of a captured model, of which only the steps that are asked for are read.

Every rank's file may hold hundreds of megabytes of ids, and a run times a few steps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from embbench.errors import UserError, blaming
from embbench.sources.traces.archives import Archive, open_archive
from embbench.sources.traces.batch_checks import MATRIX_KEY, UnpackedBatch
from embbench.sources.traces.capture_meta import SIZES_KEY, CapturedJob, CaptureMeta
from embbench.sources.traces.trace_files import add_blank_ids, keys_by_batch, read_calls, read_trace
from embbench.sources.traces.unpack import unpack_batches
from embbench.workload.build import build, parse_fields
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes


@dataclass(frozen=True, eq=False)
class CaptureFile:
    path: Path
    meta: CaptureMeta
    job: CapturedJob
    module: Workload  # its tables and settings, without any batch
    source_ranks: int  # the columns of its matrix, which is 1 for a fixed batch
    kept: dict[int, dict[str, str]]  # for each step that has ids, the keys of its arrays
    checksums: str  # of its arrays, as the archive lists them

    @classmethod
    def read(cls, path: Path) -> Self:
        with _opened(path) as archive:
            meta = CaptureMeta.of(archive)
            sizes = [key for key in archive if key.startswith(SIZES_KEY)]
            if not (meta and meta.job and sizes):
                raise UserError(
                    "captures before embbench 0.3 do not say which step a call belongs to, so "
                    "their files cannot be joined; capture the job again"
                )
            return cls(
                path,
                meta,
                meta.job,
                build(parse_fields(meta.fields)),
                archive.shape(sizes[0])[-1],
                keys_by_batch(archive),
                str([(member.filename, member.CRC) for member in archive.file.infolist()]),
            )

    @property
    def rank(self) -> int:
        return self.meta.place.rank or 0

    def steps_with_bags(self) -> set[int]:
        with blaming(self.path.name):
            steps, _, bags = read_calls(self.path).T
        return set(steps[bags > 0].tolist())

    def sizes(self) -> StepSizes:
        """This reads the whole file, since the kept ids say how a call's lookups are shared out."""
        with blaming(self.path.name):
            job = read_trace(self.path).job
        assert job is not None
        return job

    def batch(self, step: int) -> UnpackedBatch:
        """It has no bags if the module was not called in that step."""
        shape = self.module.features, self.source_ranks
        if step in self.kept:
            with _opened(self.path) as archive:
                arrays = {name: archive[key] for name, key in self.kept[step].items()}
                if self.meta.statistics_only:
                    add_blank_ids(arrays)
                if arrays[MATRIX_KEY].shape != shape:
                    raise UserError(f"the capture is damaged: step {step} has another shape")
                return unpack_batches(arrays)[0]
        if step in self.steps_with_bags():
            return read_trace(self.path).batch(step)
        matrix = np.zeros(shape, dtype=np.int64)
        return UnpackedBatch(np.zeros(0, dtype=np.int32), np.zeros(1, dtype=np.int64), None, matrix)


@contextmanager
def _opened(path: Path) -> Iterator[Archive]:
    with blaming(path.name), open_archive(path) as archive:
        yield archive
