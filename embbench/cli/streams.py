"""Standard streams whose failure cannot end a command, or be taken for its verdict."""

import io
import os
import select
import sys
from typing import Any, TextIO


class ForgivingFile(io.FileIO):
    """Remembers why a write failed. A reader such as `head` that leaves early is no failure."""

    error: str | None = None

    def write(self, data: Any, /) -> int:
        try:
            while (written := super().write(data)) is None:  # a non-blocking pipe is full
                select.select([], [self], [])
            return written
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.error = error.strerror
            return len(data)


def replace_standard_streams() -> ForgivingFile:
    """Returns the file under stdout."""
    # The next file to be opened would take a closed stream's number, and get its text.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    out, err = (ForgivingFile(number, "w", closefd=False) for number in (1, 2))
    sys.stdout, sys.stderr = _as_text(out, sys.stdout), _as_text(err, sys.stderr)
    return out


def _as_text(file: ForgivingFile, original: TextIO | None) -> TextIO:
    encoding = original.encoding if original else None
    return io.TextIOWrapper(
        io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True
    )
