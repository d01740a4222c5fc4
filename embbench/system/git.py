"""The commit that a report belongs to."""

import os
import subprocess
from pathlib import Path

from embbench.report.records import Git

# Inside a git hook these point at the user's own index and tree, whatever the folder.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def git(folder: Path, *arguments: str) -> str | None:
    """A git command's output, or None if it failed or there is no git."""
    command = ["git", "--no-optional-locks", *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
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
