"""Saves reports, so that the file always holds a whole one."""

import hashlib
import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embbench.atomic import replacing
from embbench.errors import UserError
from embbench.formats import REPORT_FORMAT
from embbench.report.records import Report

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_FOLDER = Path("results")
_FORMAT_KEY_BYTES = 256  # every file that embbench writes begins with its format


def to_json(value: Any, indent: str | None = "  ") -> str:
    """Strict JSON in ASCII, on one line if `indent` is None. NaN raises ValueError."""
    return json.dumps(value, indent=indent, allow_nan=False, default=_dataclass_fields)


def _dataclass_fields(record: Any) -> dict[str, Any]:
    # dataclasses.asdict would copy every sample.
    return {item.name: getattr(record, item.name) for item in fields(record)}


def new_path(folder: Path, label: str, suffix: str = ".json") -> Path:
    slug = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[:40] or "run"
    return folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{slug}-{secrets.token_hex(3)}{suffix}"


def check_not_an_input(path: Path, inputs: Iterable[Path]) -> None:
    if any(os.path.exists(path) and path.samefile(given) for given in inputs):
        raise UserError(f"{path} is an input of this command, so it cannot be its output too")


def check_writable(path: Path, kind: str) -> None:
    """Refuse a destination before any work is done, and without touching it.

    Only a file that embbench wrote is replaced, and only by one of the same `kind` of format.
    """
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.exists(path) and not (path.is_file() and os.access(path, os.W_OK)):
        raise UserError(f"cannot write {path}: it is not a writable file")
    try:
        with tempfile.TemporaryFile(dir=folder), suppress(FileNotFoundError):
            with path.open("rb") as file:  # a name that is too long fails here
                start = file.read(_FORMAT_KEY_BYTES)
            if start and not re.match(rb'\s*{\s*"format":\s*"%b"' % kind.encode(), start):
                raise UserError(
                    f"{path} is there already, and is not an {kind.replace('.', ' ')} file. "
                    "Choose another name, or remove it first"
                )
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def save_json(path: Path, keys: dict[str, Any]) -> None:
    """`keys` begin with their format."""
    check_writable(path, keys["format"])
    _write(path, to_json(keys))


def _write(path: Path, text: str) -> None:
    try:
        with replacing(path) as file:
            file.write(text.encode() + b"\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


class ReportFile:
    """Where one run keeps its report.

    A failure to save is remembered, not raised, so that the results still get printed.
    """

    def __init__(self, path: Path) -> None:
        check_writable(path, REPORT_FORMAT)
        self.path = path
        self.error: str | None = None
        self.saved = False
        self._lock = _claim(path)
        self._next_save = 0.0

    def is_due(self) -> bool:
        """Whether to save now, given that saving may take at most a thirtieth of the run."""
        return time.monotonic() >= self._next_save

    def save(self, report: Report) -> None:
        started = time.monotonic()
        try:
            # Indented, each sample would take a line and more than double the file.
            _write(self.path, to_json(report, indent=None))
            self.saved, self.error = True, None
        except UserError as error:
            self.error = str(error)
        self._next_save = started + 30 * (time.monotonic() - started)

    def close(self) -> None:
        if self._lock:
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release()
            self._lock = None


def _claim(path: Path) -> "BaseFileLock | None":
    """A lock that ends with this process, however it ends."""
    import filelock  # slow to import, and commands that only print need no lock

    key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    lock_path = Path(tempfile.gettempdir(), f"embbench-{os.getuid()}-{key}.lock")
    lock = filelock.FileLock(lock_path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another run is writing {path}") from None
    except OSError:
        return None  # an unusable temporary folder is no reason to refuse the run
    return lock
