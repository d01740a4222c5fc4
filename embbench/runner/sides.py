"""The sides of an `ab`: another Python, a git revision or a backend."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from embbench.errors import UserError, suggestion
from embbench.launch.client import Interpreter
from embbench.system import worktree
from embbench.system.git import checked_out
from embbench.system.privacy import scrub

_KINDS = ("python", "git", "backend")


@dataclass(frozen=True)
class SideSpec:
    label: str
    kind: str
    value: str  # an interpreter's path, a commit or a backend's name

    @property
    def backend(self) -> str | None:
        return self.value if self.kind == "backend" else None


def parse_side(text: str) -> SideSpec:
    kind, _, value = text.partition(":")
    if kind not in _KINDS or not value:
        raise UserError(
            f"{text!r} is not a side: python:PATH, git:REV or backend:NAME. "
            f"{suggestion(kind, _KINDS)}"
        )
    if kind == "python":
        value = _find_python(text, value)
    elif kind == "git":
        value = worktree.resolve(value)
    return SideSpec(scrub(text), kind, value)


def leaves_out_uncommitted_work(side: SideSpec) -> bool:
    here = checked_out(Path.cwd()) if side.kind == "git" else None
    return here is not None and here.dirty and here.commit == side.value


def _find_python(side: str, path: str) -> str:
    path = os.path.expanduser(path)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if found is None:
        raise UserError(f"{side}: there is no Python or virtual environment at that path")
    try:
        check = subprocess.run(
            [found, "-P", "-c", "print('ok')"], capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise UserError(f"{side}: cannot run it: {error.strerror}") from None
    if check.stdout.strip() != b"ok":  # -P came with 3.11
        raise UserError(f"{side}: a worker needs Python 3.11 or newer")
    return os.path.abspath(found)  # not resolved: a virtual environment's python is a link


@contextmanager
def opened(side: SideSpec, build_command: str | None) -> Iterator[Interpreter]:
    if side.kind != "git":
        yield Interpreter(side.value) if side.kind == "python" else Interpreter()
        return
    with worktree.temporary(side.value) as root:
        here = root / worktree.current_prefix()
        here = here if here.is_dir() else root
        if build_command:
            worktree.build(build_command, here, side.label)
        folders: list[Path] = [here, here / "src", root, root / "src"]
        yield Interpreter(
            checkout=root, import_path=tuple(dict.fromkeys(filter(Path.is_dir, folders)))
        )
