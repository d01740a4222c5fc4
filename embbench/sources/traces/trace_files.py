"""Reads .pt, .pt.gz and .npz files of batches without running anything that is in them."""

import gzip
import hashlib
import itertools
import re
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from embbench.errors import UserError
from embbench.formats import GZIP_MAGIC
from embbench.sources.traces.archives import check_checksums, check_size, open_archive, reading
from embbench.sources.traces.batch_checks import UnpackedBatch
from embbench.sources.traces.capture_meta import SIZES_KEY, CaptureMeta
from embbench.sources.traces.captured_steps import borrowed_batch, stored_calls, stored_job
from embbench.sources.traces.torch_files import load_tensors
from embbench.sources.traces.unpack import has_only_sizes, listed_batches, unpack_batches
from embbench.workload.build import Fields, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.spec import MAX_BATCHES
from embbench.workload.steps import StepSizes

SUFFIXES = (".pt", ".pth", ".gz", ".npz")
_TORCH_MAGIC = (b"PK", b"\x80")  # a zip archive, or a pickle
_BATCH_KEY = re.compile(r"(\d+)/(\w+)")
_NUMBERS_KEY = object()  # under which a loaded .npz has its batches' numbers
_TABLE_KEYS = ("rows", "dim", "feature_tables")


@dataclass(frozen=True)
class Trace:
    batches: dict[int, UnpackedBatch]  # by the number of their step
    fields: Fields  # what the file says of its tables and kernel
    sha256: str
    capture: CaptureMeta | None = None
    stored_batches: int = 1  # in the file; `batches` holds at most MAX_BATCHES of them
    job: StepSizes | None = None  # of a capture: every step, with or without its batch

    @property
    def kept(self) -> list[int]:
        return list(self.batches)

    @property
    def numbers(self) -> list[int]:
        """Of the stored batches; or if a capture had room for none, of its first steps."""
        if self.batches or self.job is None:
            return list(self.batches)
        return list(self.job.numbers[self.job.sizes.any(axis=(1, 2))][:MAX_BATCHES].tolist())

    @property
    def first(self) -> UnpackedBatch:
        return self.batch(self.numbers[0])

    def batch(self, number: int) -> UnpackedBatch:
        if number in self.batches:
            return self.batches[number]
        if self.job is None:
            raise UserError("the file has no such step")
        return borrowed_batch(self.job, number, self.batches)

    @property
    def has_indices(self) -> bool:
        return bool(self.batches) and not (self.capture and self.capture.statistics_only)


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


def read_calls(path: Path) -> Ints:
    """A row for each call in a capture: its step, its lookups and its bags."""
    if not ((meta := read_capture_meta(path)) and meta.job):
        batches = read_trace(path).batches.items()
        return np.array([(n, len(batch.indices), len(batch.offsets) - 1) for n, batch in batches])
    with open_archive(path) as archive:
        bags = [archive[key].sum(axis=(1, 2)) for key in archive if key.startswith(SIZES_KEY)]
        return np.column_stack([stored_calls(archive), np.concatenate(bags).astype(np.int64)])


def read_trace(path: Path, *, needs_all_batches: bool = False) -> Trace:
    with reading(path):
        if needs_all_batches and path.suffix.lower() == ".npz":  # a zip lists them unread
            with open_archive(path) as archive:
                _check_batches(len(keys_by_batch(archive)))
        trace = _content(path)
        if not isinstance(trace, Trace):
            raise UserError("it holds batch sizes and no ids; give it as a WORKLOAD")
        if needs_all_batches:
            _check_batches(trace.stored_batches)
        return trace


def holds_sizes_alone(path: Path) -> bool:
    with suppress(UserError):  # the reader of batches says what is wrong with it
        return holds_batches(path) and saved_sizes(path) is not None
    return False


def saved_sizes(path: Path) -> Any:
    """What the file holds, if that is batch sizes without ids. None for any other file."""
    with reading(path):
        if path.suffix.lower() == ".npz":
            with open_archive(path) as archive:
                keys = list(archive)
            has_names = len(keys) != 1 and "arr_0" not in keys
            if has_names and not has_only_sizes(dict.fromkeys(keys)):
                return None
        content = _content(path)
        return None if isinstance(content, Trace) else content


def _check_batches(batches: int) -> None:
    if batches > MAX_BATCHES:
        raise UserError(
            f"its {batches:,} batches are above the limit of {MAX_BATCHES:,}; "
            "--batches N takes the first N"
        )


def _content(path: Path) -> object:
    """A Trace, or sizes as they were saved."""
    status = path.stat()
    check_size(status.st_size, status.st_size)
    return _read(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
def _read(path: Path, *_version: int) -> object:
    """`_version` keys the cache, so a changed file is read again."""
    content = _load_npz(path) if path.suffix.lower() == ".npz" else _load_pt(path)
    if has_only_sizes(content):
        return content
    extras = content if isinstance(content, Mapping) else {}
    meta = CaptureMeta.of(extras)
    captured_fields = meta.fields if meta else {}
    fields = parse_fields({key: extras.get(key) for key in _TABLE_KEYS} | captured_fields)
    if meta and meta.statistics_only:
        for batch in extras.get("batches", ()):
            add_blank_ids(batch)
    stored = listed_batches(content)
    has_every_step = bool(meta and meta.job)
    unpacked = []
    if stored or not has_every_step:
        unpacked = unpack_batches(stored[:MAX_BATCHES] if stored else content)
    numbered = zip(extras.get(_NUMBERS_KEY, itertools.count()), unpacked, strict=False)
    batches = {number: batch for number, batch in numbered if len(batch.offsets) > 1}
    job = stored_job(extras, batches, meta) if meta and meta.job else None
    if not batches and not job:
        raise UserError("it holds no bags")
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return Trace(batches, fields, sha256, meta, len(stored or unpacked), job)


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
