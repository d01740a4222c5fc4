"""The commit that a report belongs to."""

import os
import subprocess
from pathlib import Path

from embbench.report.records import Git


def git(folder: Path, *arguments: str) -> str | None:
    """A git command's output, or None if it failed or there is no git."""
    command = ["git", "--no-optional-locks", *arguments]
    # Inside a git hook these point at the user's own index and tree, whatever the folder.
    environment = {
        k: v
        for k, v in os.environ.items()
        if k not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.decode(errors="surrogateescape").strip()


def checked_out(folder: Path) -> Git | None:
    head = git(folder, "log", "-1", "--no-show-signature", "--format=%H %ct")
    if not head:
        return None
    commit, committed_at = head.split()
    is_shallow = git(folder, "rev-parse", "--is-shallow-repository") == "true"
    depth = None if is_shallow else git(folder, "rev-list", "--count", "HEAD")
    dirty = bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    return Git(commit, dirty, int(committed_at), int(depth) if depth else None)
