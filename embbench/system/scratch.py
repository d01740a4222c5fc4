"""Temporary folders. The next run removes those that a killed one has left."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embbench import atomic
from embbench.system.git import git

WORKTREE = "tree"  # a git worktree in a folder must have this name, so that git is told of its end
PREFIX = "embbench-scratch-"


@contextmanager
def folder() -> Iterator[Path]:
    remove_abandoned()
    while True:
        path = Path(tempfile.mkdtemp(prefix=PREFIX)).resolve()
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:  # another process took it for abandoned, as it had no lock yet
            continue
        if atomic.lock(descriptor) and atomic.is_still_there(descriptor, path):
            break
        os.close(descriptor)
    try:
        yield path
    finally:
        _remove(path)
        os.close(descriptor)


def remove_abandoned() -> None:
    with suppress(OSError):  # a run may not need a temporary folder at all
        for path in atomic.abandoned(Path(tempfile.gettempdir()), f"{PREFIX}*"):
            _remove(path)


def _remove(path: Path) -> None:
    if (tree := path / WORKTREE).exists():
        git(tree, "worktree", "remove", "--force", "--force", str(tree))
    shutil.rmtree(path, ignore_errors=True)
