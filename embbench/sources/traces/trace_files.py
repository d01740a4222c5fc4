"""Reads .pt, .pt.gz and .npz files of batches without running anything that is in them."""

import glob
import gzip
import hashlib
import itertools
import re
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from embbench.errors import UserError
from embbench.formats import GZIP_MAGIC, check_not_lfs_pointer
from embbench.sources.traces.batch_checks import UnpackedBatch, check_entries
from embbench.sources.traces.capture_meta import CaptureMeta
from embbench.sources.traces.captured_steps import (
    SIZES_KEY,
    borrowed_batch,
    stored_calls,
    stored_job,
)
from embbench.sources.traces.growing_archive import intact_part
from embbench.sources.traces.torch_files import load_tensors
from embbench.sources.traces.unpack import has_only_sizes, listed_batches, unpack_batches
from embbench.units import size
from embbench.workload.build import Fields, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.spec import MAX_BATCHES, MAX_INDICES
from embbench.workload.steps import StepSizes

SUFFIXES = (".pt", ".pth", ".gz", ".npz")
MAX_TRACE_BYTES = 64 * 10**9
_MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES = 500, 256 * 10**6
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
    with reading(path):
        _check_archive(path)
        with np.load(intact_part(path), allow_pickle=False) as archive:
            return CaptureMeta.parse(archive.get("meta"))


def read_calls(path: Path) -> Ints:
    """A row for each call in a capture: its step, its lookups and its bags."""
    if not ((meta := read_capture_meta(path)) and meta.job):
        batches = read_trace(path).batches.items()
        return np.array([(n, len(batch.indices), len(batch.offsets) - 1) for n, batch in batches])
    with reading(path), np.load(intact_part(path), allow_pickle=False) as archive:
        bags = [archive[key].sum(axis=(1, 2)) for key in archive if key.startswith(SIZES_KEY)]
        return np.column_stack([stored_calls(archive), np.concatenate(bags).astype(np.int64)])


def read_trace(path: Path, *, needs_all_batches: bool = False) -> Trace:
    with reading(path):
        if needs_all_batches and path.suffix.lower() == ".npz":  # a zip lists them unread
            with zipfile.ZipFile(intact_part(path)) as archive:
                _check_batches(len(keys_by_batch(archive.namelist())))
        trace = _content(path)
        if not isinstance(trace, Trace):
            raise UserError("it holds batch sizes and no ids; give it as a WORKLOAD")
        if needs_all_batches:
            _check_batches(trace.stored_batches)
        return trace


def saved_sizes(path: Path) -> Any:
    """What the file holds, if that is batch sizes without ids. None for any other file."""
    with reading(path):
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(intact_part(path)) as archive:
                keys = [name.removesuffix(".npy") for name in archive.namelist()]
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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        with path.open("rb") as file:
            check_not_lfs_pointer(file.read(64))
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        parts = sorted(file.name for file in path.parent.glob(f"{glob.escape(path.stem)}.*.npz"))
        problem = f"cannot read it: {error.strerror}"
        if parts:
            problem += (
                ". A capture has a file for each module and rank; give their folder, or one of "
                f"{', '.join(parts[:4])}"
            )
        raise UserError(problem) from None
    except MemoryError:
        raise UserError("it does not fit in memory") from None
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None


def _content(path: Path) -> object:
    """A Trace, or sizes as they were saved."""
    status = path.stat()
    _check_size(status.st_size, status.st_size)
    return _read(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
def _read(path: Path, *_version: int) -> object:
    """`_version` keys the cache, so a changed file is read again."""
    content = _load_npz(path) if path.suffix.lower() == ".npz" else _load_pt(path)
    if has_only_sizes(content):
        return content
    extras = content if isinstance(content, Mapping) else {}
    meta = CaptureMeta.parse(extras.get("meta"))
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
    job = stored_job(extras, batches) if has_every_step else None
    if not batches and not job:
        raise UserError("it holds no bags")
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return Trace(batches, fields, sha256, meta, len(stored or unpacked), job)


def add_blank_ids(batch: dict[str, np.ndarray]) -> None:
    """Stand-ins for the ids of a capture that has none. They take no memory."""
    batch["indices"] = np.broadcast_to(np.int64(0), (int(batch["offsets"][-1]),))


def _check_size(packed: int, unpacked: int) -> None:
    if unpacked > MAX_TRACE_BYTES:
        raise UserError(f"it is larger, unpacked, than the limit of {size(MAX_TRACE_BYTES)}")
    if unpacked > max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION * packed):
        raise UserError(f"it unpacks to more than the limit of {_MAX_EXPANSION} times its size")


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(intact_part(path)) as archive:
        _check_size(path.stat().st_size, sum(member.file_size for member in archive.infolist()))


def _load_npz(path: Path) -> Any:
    _check_archive(path)
    with np.load(intact_part(path), allow_pickle=False) as archive:
        for member in archive.zip.infolist():
            if member.file_size > MAX_INDICES:
                check_entries(member.filename, stored_shape(archive.zip, member))
        arrays = {key: archive[key] for key in archive.files if not _BATCH_KEY.fullmatch(key)}
        batch_keys = keys_by_batch(archive.files)
        batches = [
            {name: archive[key] for name, key in keys.items()}
            for keys in itertools.islice(batch_keys.values(), MAX_BATCHES)
        ]
    if len(arrays) == 1 and not batches and has_only_sizes(*arrays.values()):
        return arrays.popitem()[1]
    if "arr_0" in arrays:  # numpy.savez without names
        return tuple(arrays.values())
    return {**arrays, "batches": batches, _NUMBERS_KEY: list(batch_keys)} if batches else arrays


def keys_by_batch(keys: list[str]) -> dict[int, dict[str, str]]:
    """For each batch in the order of their numbers, the key of each of its arrays."""
    batches: dict[int, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if numbered := _BATCH_KEY.fullmatch(key.removesuffix(".npy")):
            batches[int(numbered[1])][numbered[2]] = key
    return dict(sorted(batches.items()))


def stored_shape(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    with archive.open(member) as stream:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        if is_first_version:
            return np.lib.format.read_array_header_1_0(stream)[0]
        return np.lib.format.read_array_header_2_0(stream)[0]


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
            _check_size(packed.tell(), unpacked.tell())
    unpacked.flush()


def _torch_load(path: Path) -> Any:
    if is_archive := zipfile.is_zipfile(path):
        _check_archive(path)
    return load_tensors(path, mmap=is_archive)
