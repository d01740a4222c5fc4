"""Saves reports, so that the file always holds a whole one."""

import fcntl
import hashlib
import json
import os
import re
import secrets
import tempfile
import time
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from embbench.atomic import replacing
from embbench.errors import UserError
from embbench.report.records import Report

DEFAULT_FOLDER = Path("results")


def to_json(value: Any, indent: str = "") -> str:
    """Indented JSON that keeps each list of numbers on one line."""
    if is_dataclass(value):
        value = {item.name: getattr(value, item.name) for item in fields(value)}
    inner = indent + "  "
    if isinstance(value, dict) and not all(
        isinstance(item, int | float) for item in value.values()
    ):
        lines = [f"{inner}{to_json(key)}: {to_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return "[\n" + ",\n".join(inner + to_json(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)


def new_path(folder: Path, label: str, suffix: str = ".json") -> Path:
    slug = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[:40] or "run"
    return folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{slug}-{secrets.token_hex(3)}{suffix}"


def check_writable(path: Path) -> None:
    """Refuse a destination before any work is done, and without touching it."""
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if os.path.exists(path) and not (path.is_file() and os.access(path, os.W_OK)):
        raise UserError(f"cannot write {path}: it is not a writable file")
    try:
        with tempfile.TemporaryFile(dir=folder), suppress(FileNotFoundError):
            path.stat()  # a name that is too long fails here
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


class ReportFile:
    """Where one run keeps its report. A failure to save is remembered, not raised: the results still get printed."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self.path = path
        self.error: str | None = None
        self.saved = False
        self._lock = _claim(path)
        self._next_save = 0.0

    def is_due(self) -> bool:
        """Whether to save now, given that saving may take at most a tenth of the run."""
        return time.monotonic() >= self._next_save

    def save(self, report: Report) -> None:
        started = time.monotonic()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(to_json(report).encode() + b"\n")
            self.saved, self.error = True, None
        except OSError as error:
            self.error = f"cannot write {self.path}: {error.strerror}"
        self._next_save = started + 10 * (time.monotonic() - started)

    def close(self) -> None:
        if self._lock:
            Path(self._lock.name).unlink(missing_ok=True)
            self._lock.close()


def _claim(path: Path) -> IO[bytes] | None:
    """A lock that ends with this process, however it ends."""
    key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    try:
        lock = Path(tempfile.gettempdir(), f"embbench-{os.getuid()}-{key}.lock").open("ab")  # noqa: SIM115
    except OSError:
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise UserError(f"another run is writing {path}") from None
    return lock
