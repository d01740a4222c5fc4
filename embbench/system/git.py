"""Git commands, and the commit that a report belongs to."""

import os
import subprocess
from pathlib import Path

from embbench.report.records import Git

# Inside a git hook these point at the user's own index and tree, whatever the folder.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
_STORED_PARENTS = 100


class GitError(Exception):
    """Holds git's own reason, on one line."""


def run_git(folder: Path, *arguments: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env=environment | {"LC_ALL": "C"},
            capture_output=True,
            stdin=subprocess.DEVNULL,
        )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from None
    if done.returncode:
        raise GitError(" ".join(os.fsdecode(done.stderr).split()))
    return os.fsdecode(done.stdout).strip()


def git(folder: Path, *arguments: str) -> str | None:
    """The output, or None if the command failed."""
    try:
        return run_git(folder, *arguments)
    except GitError:
        return None


def why_git_declines(folder: Path) -> str | None:
    """The reason, if there is a repository that git will not read, such as another user's."""
    try:
        run_git(folder, "rev-parse", "--git-dir")
    except GitError as error:
        if not any(words in str(error) for words in ("not a git repository", "cannot run git")):
            return str(error)
    return None


def checked_out(folder: Path) -> Git | None:
    head = git(folder, "log", "-1", "--no-show-signature", "--format=%H %ct")
    if not head:
        return None
    commit, committed_at = head.split()
    is_shallow = git(folder, "rev-parse", "--is-shallow-repository") == "true"
    depth = None if is_shallow else git(folder, "rev-list", "--count", "HEAD")
    dirty = bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    parents = first_parent_line(folder, "HEAD", _STORED_PARENTS + 1)[1:] or _named_parent(folder)
    return Git(commit, dirty, int(committed_at), int(depth) if depth else None, tuple(parents))


def first_parent_line(folder: Path, revision: str, most: int = -1) -> list[str]:
    """The commit and its first parents, newest first and shortened. Empty if git lacks it."""
    arguments = ("--first-parent", f"--max-count={most}", "--end-of-options", revision)
    return [Git.shortened(sha) for sha in (git(folder, "rev-list", *arguments) or "").split()]


def _named_parent(folder: Path) -> list[str]:
    """A shallow clone lacks the parent, but the commit still names it."""
    headers = (git(folder, "cat-file", "commit", "HEAD") or "").partition("\n\n")[0].splitlines()
    return [Git.shortened(line.split()[1]) for line in headers if line.startswith("parent ")][:1]
