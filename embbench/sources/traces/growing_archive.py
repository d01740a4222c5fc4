"""An .npz that is written while a job runs, and opens whenever the job is killed.

New arrays go after the end of the file, followed by a new table of contents. Nothing is
overwritten, so a write that was cut short leaves the previous table intact, and the reader goes
back to it. When most of the file is out of date, it is replaced as a whole.
"""

import io
import mmap
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from embbench.atomic import replacing

GROWING_KEY = "growing"  # marks such a file
_FIRST_NAME_AT = 30  # in any zip file
_END = b"the end of an embbench capture so far"  # the zip comment, which ends each table
# What comes before that comment: a zip's last record, which ends with the comment's length.
_LAST_RECORD, _LAST_RECORD_BYTES = re.compile(b"PK\5\6.{16}%c\0" % len(_END), re.DOTALL), 22
_ALLOWED_WASTE_BYTES = 2**20


class GrowingArchive:
    def __init__(self, path: Path, check_replaceable: Callable[[Path], None]) -> None:
        self.path = path
        self._check_replaceable = check_replaceable
        self._written: dict[str, tuple[np.ndarray, zipfile.ZipInfo]] = {}
        self._inode_and_size = (0, 0)

    def update(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Makes the file hold these arrays. One that was written before must not have changed."""
        arrays = {GROWING_KEY: np.array(True), **arrays}
        in_use_bytes = sum(entry.file_size for _, entry in self._written.values())
        if self.path.exists() and self._inode_and_size[1] < 2 * in_use_bytes + _ALLOWED_WASTE_BYTES:
            with self.path.open("r+b") as file:
                if self._written and _inode_and_size(file) == self._inode_and_size:
                    file.seek(0, os.SEEK_END)
                    self._write(file, arrays, _END)
                    os.fsync(file.fileno())
                    return
        self._replace(arrays, _END)

    def finish(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Leaves an ordinary .npz."""
        self._replace(arrays, b"")

    def _replace(self, arrays: Mapping[str, np.ndarray], comment: bytes) -> None:
        self._check_replaceable(self.path)
        self._written = {}
        with replacing(self.path) as file:
            self._write(file, arrays, comment)

    def _write(self, file: BinaryIO, arrays: Mapping[str, np.ndarray], comment: bytes) -> None:
        written = {}
        with zipfile.ZipFile(file, "w") as archive:  # which starts where the file stands
            for key, array in arrays.items():
                if key in self._written and self._written[key][0] is array:
                    archive.filelist.append(self._written[key][1])
                else:
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
                written[key] = array, archive.filelist[-1]
            archive.comment = comment  # last, so that the table after an error is not marked
        file.flush()
        self._written, self._inode_and_size = written, _inode_and_size(file)


def _inode_and_size(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size


def intact_part(path: Path) -> Path | io.BytesIO:
    """Any file as it is, except a growing one whose last write was cut short."""
    with path.open("rb") as file:
        if file.read(_FIRST_NAME_AT + len(GROWING_KEY))[_FIRST_NAME_AT:] != GROWING_KEY.encode():
            return path
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.rfind(_END)
            is_whole = _LAST_RECORD.match(content[-_LAST_RECORD_BYTES - len(_END) :])
            if is_whole or start < 0:
                return path
            # zipfile would go back to an earlier table, and lose steps without a word.
            if not _LAST_RECORD.match(content[start - _LAST_RECORD_BYTES : start]):
                raise zipfile.BadZipFile("its table of contents is damaged")
            return io.BytesIO(content[: start + len(_END)])
