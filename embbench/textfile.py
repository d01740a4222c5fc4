"""Text files as editors, spreadsheets and shells really save them."""

import gzip
import io
import math
import zlib
from pathlib import Path

import charset_normalizer

from embbench.errors import UserError
from embbench.formats import GZIP_MAGIC, check_not_lfs_pointer
from embbench.units import size

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_DOS_END_OF_FILE = "\x1a"


def read_text(path: Path, limit_bytes: int) -> str:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError("a workbook cannot be read; save the sheet as CSV")
    matches = charset_normalizer.from_bytes(
        _read_bytes(path, limit_bytes),
        cp_isolation=_ENCODINGS,
        threshold=math.inf,  # the default suits prose, and rejects tables full of punctuation
        preemptive_behaviour=False,  # a comment that names an encoding declares nothing
    )
    if not matches:
        raise UserError("it is not text in UTF-8, UTF-16 or Windows-1252")
    text = str(min(matches, key=_unlikeliness))
    if "\0" in text:
        raise UserError("it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix(_DOS_END_OF_FILE)


def content_suffix(path: Path) -> str:
    """That of what the file holds, packed or not."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unlikeliness(match: charset_normalizer.CharsetMatch) -> tuple[bool, ...]:
    """The library ranks by language, which a table of numbers lacks, so the common come first."""
    fits = match.could_be_from_charset
    return "\0" in str(match), not match.bom, "utf_8" not in fits, "cp1252" not in fits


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
