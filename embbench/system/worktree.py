"""Temporary git worktrees. The user's own working tree, index and branches are never touched."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embbench.errors import UserError
from embbench.system import scratch
from embbench.system.git import GitError, git, run_git, why_git_declines

_WITHOUT_HOOKS = ("-c", f"core.hooksPath={os.devnull}")
_SUBMODULE_MODE = "160000"
# Runs $1 beside a watcher, which kills both once the caller's end of stdin closes, as it does even
# when the caller is killed outright.
_UNTIL_STDIN_CLOSES = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec sh -c "$1" 3<&-'


def resolve(revision: str) -> str:
    if reason := why_git_declines(Path.cwd()):
        raise UserError(f"git:{revision}: {reason}")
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


def working_tree() -> Path:
    return Path(run_git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()


@contextmanager
def temporary(commit: str) -> Iterator[Path]:
    with scratch.folder() as holder:
        _forget_vanished()
        _check_out(commit, holder / scratch.WORKTREE)
        yield holder / scratch.WORKTREE


def _check_out(commit: str, tree: Path) -> None:
    try:
        run_git(Path.cwd(), *_WITHOUT_HOOKS, "worktree", "add", "--detach", str(tree), commit)
        _check_out_submodules(working_tree(), tree)
    except GitError as error:
        raise UserError(f"git cannot check out {commit[:8]}: {error}") from None


def _check_out_submodules(source: Path, tree: Path) -> None:
    """Fill the submodules from the user's own copies, with no network. One that they have not
    fetched stays empty.
    """
    for entry in filter(None, run_git(tree, "ls-files", "--stage", "-z").split("\0")):
        description, _, name = entry.partition("\t")
        mode, commit, _ = description.split()
        if mode != _SUBMODULE_MODE or not (source / name / ".git").exists():
            continue
        try:
            run_git(tree, "clone", "--shared", "--no-checkout", "--", str(source / name), name)
            run_git(tree / name, *_WITHOUT_HOOKS, "checkout", "--detach", commit)
        except GitError as error:
            raise GitError(f"submodule {name}, which may need a `git fetch`: {error}") from None
        _check_out_submodules(source / name, tree / name)


def _forget_vanished() -> None:
    """Git still lists the worktree of a killed run once the system has cleared its folder."""
    for line in (git(Path.cwd(), "worktree", "list", "--porcelain") or "").splitlines():
        tree = Path(line.removeprefix("worktree "))
        if tree.parent.name.startswith(scratch.PREFIX) and not tree.exists():
            git(Path.cwd(), "worktree", "remove", "--force", "--force", str(tree))


def build(command: str, folder: Path, label: str, variables: dict[str, str]) -> None:
    watched = ["/bin/sh", "-c", _UNTIL_STDIN_CLOSES, "sh", command]
    with subprocess.Popen(
        watched,
        cwd=folder,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=2,
        start_new_session=True,
    ) as process:
        try:
            code = process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if code:
        raise UserError(f"--build exited with {code} for {label}")
