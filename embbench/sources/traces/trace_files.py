"""Reads .pt, .pt.gz and .npz files of batches without running anything that is in them."""

import gzip
import hashlib
import itertools
import re
import tempfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from embbench.errors import UserError, blaming
from embbench.formats import GZIP_MAGIC
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.traces.archives import check_checksums, check_size, open_archive, reading
from embbench.sources.traces.batch_checks import UnpackedBatch, check_matrix
from embbench.sources.traces.capture_meta import CaptureMeta
from embbench.sources.traces.torch_files import load_tensors
from embbench.sources.traces.unpack import has_only_sizes, listed_batches, unpack_batches
from embbench.workload.batches import Batches, HostBatch, Listed
from embbench.workload.build import Fields, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.spec import MAX_BATCHES
from embbench.workload.steps import split_evenly
from embbench.workload.summary import Shard
from embbench.workload.values import check_cells

SUFFIXES = (".pt", ".pth", ".gz", ".npz")
_TORCH_MAGIC = (b"PK", b"\x80")  # a zip archive, or a pickle
_BATCH_KEY = re.compile(r"(\d+)/(\w+)")
_NUMBERS_KEY = object()  # under which a loaded .npz has its batches' numbers
_TABLE_KEYS = ("rows", "dim", "feature_tables")
_DLRM_TABLES, _DLRM_BATCH = 856, 65_536


class Trace(ABC):
    """Stored batches, with what their file says of its tables and its kernel."""

    path: Path
    fields: Fields
    meta: CaptureMeta | None = None
    shards: Sequence[Shard] = ()  # what each table is a part of
    notes: Sequence[Note] = ()

    @abstractmethod
    def batches(self, given: Fields) -> Batches:
        """`given` may say how many to take, and how to divide those that have no matrix."""

    def division(self, given: Fields) -> tuple[Fields, list[Note]]:
        """`given`, with the flags that divide a batch without a matrix under their own names."""
        return given, []

    @cached_property
    def sha256(self) -> str:
        with reading(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class SavedBatches(Trace):
    """A file that is read whole: anything but a capture that has the sizes of every step."""

    def __init__(self, path: Path, content: Any) -> None:
        if has_only_sizes(content):
            raise UserError("it holds batch sizes and no ids; give it as a WORKLOAD")
        extras = content if isinstance(content, Mapping) else {}
        self.path, self.meta = path, CaptureMeta.of(extras)
        self._has_ids = not (self.meta and self.meta.statistics_only)
        if not self._has_ids:
            self.notes = [InputNote.NO_IDS.note()]
            for batch in extras.get("batches", ()):
                add_blank_ids(batch)
        stored = listed_batches(content)
        unpacked = unpack_batches(stored[:MAX_BATCHES] if stored else content)
        numbers = extras.get(_NUMBERS_KEY, range(len(stored or unpacked)))
        self._count = len(numbers)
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
        of_tables = {key: extras.get(key) for key in _TABLE_KEYS}
        captured = parse_fields(self.meta.fields if self.meta else {})
        self.fields = parse_fields(of_first_batch | of_tables) | captured

    def division(self, given: Fields) -> tuple[Fields, list[Note]]:
        is_divided = given.keys() & {"trace_features", "trace_batch_sizes"}
        if is_divided or self._first.batch_size_per_feature_per_rank is not None:
            return given, []
        given = dict(given)
        if "batch_sizes" in given:
            given["trace_batch_sizes"] = given.pop("batch_sizes")
            return given, []
        is_dlrm = len(self._first.offsets) - 1 == _DLRM_TABLES * _DLRM_BATCH
        assumed = "dlrm_datasets' 856 features are" if is_dlrm else "one feature is"
        notes = [] if "features" in given else [InputNote.NO_MATRIX.note(assumed=assumed)]
        given["trace_features"] = given.pop("features", _DLRM_TABLES if is_dlrm else 1)
        return given, notes

    def batches(self, given: Fields) -> Batches:
        if self._count > MAX_BATCHES and "batches" not in given:
            raise UserError(
                f"its {self._count:,} batches are above the limit of {MAX_BATCHES:,}; "
                "--batches N takes the first N"
            )
        takes_first = "steps" not in given and "step" not in given
        numbers = list(self._batches)[: given.get("batches") if takes_first else None]
        batches: dict[int, HostBatch] = {}
        for number in numbers:
            with blaming(f"batch {number}"):
                batches[number] = batch = _divided(self._batches[number], given, len(numbers))
                first = batches[numbers[0]]
                has_same_weighting = (batch.weights is None) == (first.weights is None)
                if batch.matrix.shape != first.matrix.shape or not has_same_weighting:
                    raise UserError(
                        "it differs from batch 0 in its features, its ranks or its use of weights"
                    )
        rank = (self.meta and self.meta.place.rank) or 0
        inverse = {
            number: (rank, batch.inverse_indices)
            for number, batch in self._batches.items()
            if batch.inverse_indices is not None
        }
        return Listed(batches, inverse, has_ids=self._has_ids)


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
    return HostBatch(matrix, batch.offsets, cast(Ints, batch.indices), batch.per_sample_weights)


def holds_batches(path: Path) -> bool:
    """A .gz may also be a packed text, such as a profile or a log."""
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        return False
    if path.suffix.lower() != ".gz" or Path(path.stem).suffix.lower() in SUFFIXES:
        return True
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as stream:
        return stream.read(2).startswith(_TORCH_MAGIC)
    return False


def read_capture_meta(path: Path) -> CaptureMeta | None:
    """What a capture says of itself, without reading its batches. None for any other file."""
    if path.suffix.lower() != ".npz":
        return None
    with open_archive(path) as archive:
        return CaptureMeta.of(archive)


def load_saved(path: Path) -> Any:
    """What the file holds, be it batches or only their sizes."""
    with reading(path):
        check_size(path.stat().st_size, path.stat().st_size)
        return _load_npz(path) if path.suffix.lower() == ".npz" else _load_pt(path)


def add_blank_ids(batch: dict[str, np.ndarray]) -> None:
    """Stand-ins for the ids of a capture that has none. They take no memory."""
    batch["indices"] = np.broadcast_to(np.int64(0), (int(batch["offsets"][-1]),))


def _load_npz(path: Path) -> Any:
    with open_archive(path) as archive:
        arrays = {key: archive[key] for key in archive if not _BATCH_KEY.fullmatch(key)}
        batch_keys = keys_by_batch(archive)
        batches = [
            {name: archive[key] for name, key in keys.items()}
            for keys in itertools.islice(batch_keys.values(), MAX_BATCHES)
        ]
    if len(arrays) == 1 and not batches and has_only_sizes(*arrays.values()):
        return arrays.popitem()[1]
    if "arr_0" in arrays:  # numpy.savez without names
        return tuple(arrays.values())
    return {**arrays, "batches": batches, _NUMBERS_KEY: list(batch_keys)} if batches else arrays


def keys_by_batch(keys: Iterable[str]) -> dict[int, dict[str, str]]:
    """For each batch in the order of their numbers, the key of each of its arrays."""
    batches: dict[int, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if numbered := _BATCH_KEY.fullmatch(key):
            batches[int(numbered[1])][numbered[2]] = key
    return dict(sorted(batches.items()))


def _load_pt(path: Path) -> Any:
    with path.open("rb") as packed:
        if packed.read(2) != GZIP_MAGIC:
            return _torch_load(path)
        packed.seek(0)
        # Nameless, so that not even a kill leaves it behind.
        with tempfile.TemporaryFile() as unpacked:
            _gunzip(packed, unpacked)
            return _torch_load(Path(f"/dev/fd/{unpacked.fileno()}"))


def _gunzip(packed: IO[bytes], unpacked: IO[bytes]) -> None:
    with gzip.open(packed) as stream:
        if not stream.peek(2).startswith(_TORCH_MAGIC):
            raise UserError("what it unpacks to was not written by torch.save")
        while piece := stream.read(2**24):
            unpacked.write(piece)
            check_size(packed.tell(), unpacked.tell())
    unpacked.flush()


def _torch_load(path: Path) -> Any:
    if is_archive := zipfile.is_zipfile(path):
        check_checksums(path)
    return load_tensors(path, mmap=is_archive)
