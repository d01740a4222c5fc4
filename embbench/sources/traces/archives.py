"""Opens .npz and .pt files, so that damage anywhere in one is a UserError and never a wrong value.

A zip has a checksum for each member but none for its table of contents, and neither numpy.load nor
torch.load makes sure to test the checksums.
"""

import glob
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from embbench.errors import UserError
from embbench.formats import check_not_lfs_pointer
from embbench.sources.traces.batch_checks import check_entries
from embbench.sources.traces.growing_archive import intact_part
from embbench.units import size
from embbench.workload.spec import MAX_INDICES

MAX_TRACE_BYTES = 64 * 10**9
_MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES = 500, 256 * 10**6
_ENTRY_MAGIC = b"PK\1\2"  # starts each entry in the table of contents


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in decoding a file is the file's fault."""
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
    except Exception as error:
        # Some messages quote a long run of the file's bytes.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:120]
        raise UserError(f"cannot read it: {reason or 'it is cut off'}") from None


def check_size(packed: int, unpacked: int) -> None:
    if unpacked > MAX_TRACE_BYTES:
        raise UserError(f"it is larger, unpacked, than the limit of {size(MAX_TRACE_BYTES)}")
    if unpacked > max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION * packed):
        raise UserError(f"it unpacks to more than the limit of {_MAX_EXPANSION} times its size")


class Archive(Mapping[str, np.ndarray]):
    """An array is read, and tested against its checksum, when it is asked for."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self._members = {
            name.removesuffix(".npy"): file.getinfo(name)
            for name in file.namelist()
            if name.endswith(".npy")
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, key: str) -> np.ndarray:
        if self._members[key].file_size > MAX_INDICES:
            check_entries(f"{key}.npy", self.shape(key))
        with self.file.open(self._members[key]) as stream:
            array: np.ndarray = np.lib.format.read_array(stream, allow_pickle=False)
            if stream.read(1):  # zipfile tests the checksum only at the member's end
                raise UserError(f"it is damaged: {key} is longer than its shape")
        return array

    def shape(self, key: str) -> tuple[int, ...]:
        with self.file.open(self._members[key]) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                return np.lib.format.read_array_header_1_0(stream)[0]
            return np.lib.format.read_array_header_2_0(stream)[0]


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with reading(path), (archive := checked_archive(path)).file:
        yield archive


def checked_archive(path: Path) -> Archive:
    """Call it, and use its result, within `reading`."""
    file = zipfile.ZipFile(intact_part(path))
    check_size(path.stat().st_size, sum(member.file_size for member in file.infolist()))
    for member in file.infolist():
        file.open(member).close()  # which compares the entry with the member's own header
        if _ENTRY_MAGIC in member.extra + member.comment:  # a wrong length hides later entries
            raise UserError("it is damaged: its table of contents is incomplete")
    return Archive(file)


def check_checksums(path: Path) -> None:
    """For a file that another library is to read. torch.save can be told to write zeros as them."""
    with open_archive(path) as archive:
        has_checksums = any(member.CRC for member in archive.file.infolist())
        if has_checksums and (damaged := archive.file.testzip()):
            raise UserError(f"it is damaged: {damaged} does not match its checksum")
