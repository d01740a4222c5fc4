"""Text files as editors, spreadsheets and shells really save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from embbench.errors import UserError
from embbench.formats import GZIP_MAGIC, check_not_lfs_pointer
from embbench.units import size

_DOS_END_OF_FILE = "\x1a"


_files_read: ContextVar[list[Path]] = ContextVar("files_read")


@contextmanager
def listing_reads() -> Iterator[list[Path]]:
    """Every text file that is read in the block, also those that another file names."""
    token = _files_read.set([])
    try:
        yield _files_read.get()
    finally:
        _files_read.reset(token)


def read_text(path: Path, limit_bytes: int) -> str:
    _files_read.get([]).append(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError("a workbook cannot be read; save the sheet as CSV")
    content = _read_bytes(path, limit_bytes)
    try:
        # A byte order mark or the zeros in the first bytes tell UTF-16 and UTF-32 from UTF-8.
        # Nothing tells Windows-1252 from another code page or from damage, so it is refused.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8" and b"\0" in content:
            raise UserError("it is not a text file") from None
        lines = re.split(r"\r\n?|\n", error.object[: error.start].decode(error.encoding))
        raise UserError(
            f"line {len(lines)}, character {len(lines[-1]) + 1}: the byte "
            f"0x{error.object[error.start]:02X} is not {error.encoding.upper()}. The file is "
            "damaged, or in a code page such as Windows-1252; save it as UTF-8 (in Excel, as CSV "
            "UTF-8)"
        ) from None
    if "\0" in text:
        raise UserError("it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix(_DOS_END_OF_FILE)


def content_suffix(path: Path) -> str:
    """The suffix of what the file holds, which is .csv for sizes.csv.gz too."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_bytes(path: Path, limit_bytes: int) -> bytes:
    too_large = f"the file is larger than the limit of {size(limit_bytes)}"
    try:
        with path.open("rb") as file:
            file_bytes = path.stat().st_size
            if file_bytes > limit_bytes:
                raise UserError(too_large)
            content = file.read(file_bytes or limit_bytes + 1)  # a pipe has no size
        check_not_lfs_pointer(content)
        if content.startswith(GZIP_MAGIC):
            with gzip.open(io.BytesIO(content)) as unpacked:
                content = unpacked.read(limit_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > limit_bytes:
        raise UserError(too_large)
    return content
