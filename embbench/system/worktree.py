"""Temporary git worktrees. The user's own working tree, index and branches are never touched."""

import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        is_shallow = git(Path.cwd(), "rev-parse", "--is-shallow-repository") == "true"
        advice = "; this clone is shallow, so fetch it or run `git fetch --unshallow`" * is_shallow
        raise UserError(f"git:{revision}: there is no such commit{advice}")
    return commit


def current_prefix() -> str:
    return git(Path.cwd(), "rev-parse", "--show-prefix") or ""


@contextmanager
def temporary(commit: str) -> Iterator[Path]:
    _remove_abandoned()
    holder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    with (holder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            add = [
                "-c",
                f"core.hooksPath={os.devnull}",
                "worktree",
                "add",
                "--detach",
                str(holder / "tree"),
                commit,
            ]
            if git(Path.cwd(), *add) is None:
                raise UserError(f"git cannot check out {commit[:8]} into {holder}")
            yield holder / "tree"
        finally:
            _remove(holder)


def _remove(holder: Path) -> None:
    git(Path.cwd(), "worktree", "remove", "--force", "--force", str(holder / "tree"))
    shutil.rmtree(holder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Those left by a run that was killed outright: nothing holds their lock."""
    for line in (git(Path.cwd(), "worktree", "list", "--porcelain") or "").splitlines():
        tree = Path(line.removeprefix("worktree "))
        if (
            line.startswith("worktree ")
            and tree.name == "tree"
            and tree.parent.name.startswith(_PREFIX)
        ):
            if not tree.parent.exists():  # the system has cleared its temporary folder
                _remove(tree.parent)
            with suppress(OSError), (tree.parent / "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(tree.parent)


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
