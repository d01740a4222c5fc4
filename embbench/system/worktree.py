"""A commit as a side of `ab`: its temporary worktree, its build, its compilers' caches, and what it
changed. The user's working tree, index and branches are never touched.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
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
_CACHE_VARIABLES = (
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "CYTHON_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "TILELANG_CACHE_DIR",
    "TVM_FFI_CACHE_DIR",
    # For any other tool, and for a kernel that builds itself.
    "XDG_CACHE_HOME",
    "TMPDIR",
)
_CACHES_IN_THE_HOME = (".cache", ".pyxbld")  # the second is that of Cython's pyximport
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".rs")
_BUILD_FILES = ("CMakeLists.txt", "setup.py")


def resolve(revision: str) -> str:
    if reason := why_git_declines(Path.cwd()):
        raise UserError(f"git:{revision}: {reason}")
    wanted = f"{revision}^{{commit}}"
    if commit := git(Path.cwd(), "rev-parse", "--verify", "--quiet", "--end-of-options", wanted):
        return commit
    problem = "there is no such commit"
    match git(Path.cwd(), "rev-parse", "--is-shallow-repository"):
        case None:
            problem = "it needs git, and a repository around the current folder"
        case "true":
            problem += "; this clone is shallow, so fetch it or run `git fetch --unshallow`"
    raise UserError(f"git:{revision}: {problem}")


def working_tree() -> Path:
    return Path(run_git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()


@contextmanager
def temporary(commit: str) -> Iterator[Path]:
    with scratch.folder() as holder:
        _forget_vanished()
        tree = holder / scratch.WORKTREE
        try:
            run_git(Path.cwd(), *_WITHOUT_HOOKS, "worktree", "add", "--detach", str(tree), commit)
            _check_out_submodules(working_tree(), tree)
        except GitError as error:
            raise UserError(f"git cannot check out {commit[:8]}: {error}") from None
        yield tree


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


@contextmanager
def private_caches() -> Iterator[dict[str, str]]:
    """Variables that send compilers' caches to folders that start empty, and are removed after.

    Many such caches go by a kernel's name or path and not by its source, so two commits that shared
    one would load each other's binaries.
    """
    with scratch.folder() as root:
        folders = {name: Path(root, name.lower()) for name in _CACHE_VARIABLES}
        for folder in folders.values():
            folder.mkdir()
        folders["HOME"] = _home_without_caches(Path(root, "home"))
        yield {name: str(folder) for name, folder in folders.items()}


def _home_without_caches(home: Path) -> Path:
    """For a tool that spells out ~/.cache. All else in the user's home is reached by links."""
    home.mkdir()
    with suppress(OSError, RuntimeError):  # there may be no home
        for entry in Path.home().absolute().iterdir():
            if entry.name not in _CACHES_IN_THE_HOME:
                (home / entry.name).symlink_to(entry)
    return home


def changed_names(working_tree: Path, commits: Sequence[str], checkout: Path) -> list[str]:
    """The importable names whose code may differ between the commits: top-level packages, and
    single modules as NAME.py. A single commit is compared with the working tree.
    """
    changed = _files(working_tree, "diff", "--name-only", "-z", *commits, "--")
    names = set()
    if any(
        (checkout / file).is_dir() or file.suffix in _COMPILED or file.name in _BUILD_FILES
        for file in changed
    ):
        # The changed file or submodule may be built into any of the packages.
        changed += _files(checkout, "ls-files", "-z", "*/__init__.py")
    for file in changed:
        names.add(_name_of(checkout, file))
        if ((submodule := checkout / file) / ".git").exists():
            names |= {_name_of(submodule, each) for each in _files(submodule, "ls-files", "-z")}
            if (submodule / "__init__.py").exists():
                names.add(submodule.name)
    return sorted(name for name in names if _is_importable(name.removesuffix(".py")))


def _files(folder: Path, *arguments: str) -> list[Path]:
    return [Path(name) for name in (git(folder, *arguments) or "").split("\0") if name]


def _name_of(root: Path, file: Path) -> str:
    """Empty for a file that is neither a module nor in a package."""
    packages = [folder for folder in file.parents[:-1] if (root / folder / "__init__.py").exists()]
    if packages:
        return packages[-1].name
    return file.name if file.suffix == ".py" else ""


def _is_importable(name: str) -> bool:
    return name.isidentifier() and name not in sys.stdlib_module_names
