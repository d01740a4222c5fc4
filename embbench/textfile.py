"""Text files as editors, spreadsheets and shells really save them."""

import codecs
from pathlib import Path

from embbench.errors import UserError
from embbench.units import size

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            known = path.stat().st_size
            content = (
                b"" if known > limit_bytes else file.read(known or limit_bytes + 1)
            )  # a pipe has no size
    except OSError as error:
        raise UserError(f"cannot read it: {error.strerror}") from None
    if max(known, len(content)) > limit_bytes:
        raise UserError(f"the file is larger than the limit of {size(limit_bytes)}")
    text = _decode(content)
    if "\0" in text:
        raise UserError("it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _decode(content: bytes) -> str:
    marked = [encoding for mark, encoding in _MARKS if content.startswith(mark)]
    if not marked and b"\0" in content[:2]:
        marked = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            return content.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise UserError("it is not text in UTF-8, UTF-16 or Windows-1252")
