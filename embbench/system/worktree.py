"""Temporary git worktrees. The user's own working tree, index and branches are never touched."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from embbench.errors import UserError
from embbench.system.git import git

_PREFIX = "embbench-ab-"


def resolve(revision: str) -> str:
    if git(Path.cwd(), "rev-parse", "--git-dir") is None:
        raise UserError(f"git:{revision} needs git, and a repository around the current folder")
    commit = git(
        Path.cwd(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"
    )
    if not commit:
        problem = f"git:{revision}: there is no such commit"
        if git(Path.cwd(), "rev-parse", "--is-shallow-repository") == "true":
            problem += "; this clone is shallow, so fetch it or run `git fetch --unshallow`"
        raise UserError(problem)
    return commit


def current_prefix() -> str:
    return git(Path.cwd(), "rev-parse", "--show-prefix") or ""


@contextmanager
def temporary(commit: str) -> Iterator[Path]:
    _remove_abandoned()
    holder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    tree = holder / "tree"
    without_hooks = ("-c", f"core.hooksPath={os.devnull}")
    with _lock(holder):
        try:
            added = git(
                Path.cwd(), *without_hooks, "worktree", "add", "--detach", str(tree), commit
            )
            if added is None:
                raise UserError(f"git cannot check out {commit[:8]} into {holder}")
            yield tree
        finally:
            _remove(holder)


def _lock(holder: Path) -> AbstractContextManager[object]:
    """Held while the worktree is in use. Entering it raises OSError if another run holds it."""
    import filelock  # slow to import, and only git: sides need it

    return filelock.FileLock(holder / "lock", blocking=False, thread_local=False)


def _remove(holder: Path) -> None:
    git(Path.cwd(), "worktree", "remove", "--force", "--force", str(holder / "tree"))
    shutil.rmtree(holder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Those left by a run that was killed outright: nothing holds their lock."""
    listing = git(Path.cwd(), "worktree", "list", "--porcelain") or ""
    for line in listing.splitlines():
        if not line.startswith("worktree "):
            continue
        tree = Path(line.removeprefix("worktree "))
        holder = tree.parent
        if tree.name != "tree" or not holder.name.startswith(_PREFIX):
            continue
        if holder.exists():
            with suppress(OSError), _lock(holder):
                _remove(holder)
        else:  # the system has cleared its temporary folder
            _remove(holder)


def build(command: str, folder: Path, label: str) -> None:
    with subprocess.Popen(
        command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
    ) as process:
        try:
            code = process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if code:
        raise UserError(f"--build {command!r} exited with {code} for {label}")
