"""Files that survive a kill at any moment: they are replaced all at once or not at all.

Whatever embbench makes for a while is locked as long as it is in use. Linux drops a lock however
its process ends, so anything that can be locked was left by a killed run, and may be removed.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SIDE_FILE_PREFIX = ".embbench-"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The new file has the old one's mode."""
    path = path.resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    for earlier_draft in abandoned(path.parent, side_file(path, "*.tmp").name):
        earlier_draft.unlink()
    draft = side_file(path, f"{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            lock(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def side_file(path: Path, ending: str) -> Path:
    """A hidden file beside `path`. Its name is short, however long that of `path` is."""
    key = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]
    return path.with_name(f"{SIDE_FILE_PREFIX}{key}.{ending}")


def lock(descriptor: int) -> bool:
    """False if it is locked already. Where the file system has no locks, it counts as taken."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_still_there(descriptor: int, path: Path) -> bool:
    """Between making a file and locking it, another run may have removed it as abandoned."""
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def abandoned(folder: Path, pattern: str) -> Iterator[Path]:
    """This user's files or folders that no process holds. Each stays locked while it is removed."""
    for path in folder.glob(pattern):
        with suppress(OSError):
            descriptor = os.open(
                path, os.O_NOFOLLOW | (os.O_RDONLY if path.is_dir() else os.O_RDWR)
            )
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_uid == os.getuid() and is_still_there(descriptor, path):
                    yield path
            finally:
                os.close(descriptor)
