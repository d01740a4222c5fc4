"""The sides of an `ab`: another Python, a commit, a backend, a variable or a workload field."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from embbench.backends.registry import shown_name
from embbench.errors import UserError, blaming
from embbench.launch.fork_server import Interpreter
from embbench.sources.options import WorkloadOptions
from embbench.system import privacy, worktree
from embbench.system.git import git
from embbench.workload.spec import field_name

_KINDS = ("python", "git", "backend", "env", "set")


@dataclass(frozen=True)
class SideSpec:
    label: str
    kind: str
    value: str  # an interpreter's path, a commit, a backend's name, or what `name` is set to
    name: str = ""  # a variable, or a workload field
    switches: tuple[tuple[str, str], ...] = ()  # variables that a stored report was measured with

    @property
    def backend(self) -> str | None:
        return shown_name(self.value) if self.kind == "backend" else None

    @property
    def variables(self) -> dict[str, str]:
        return {self.name: self.value} if self.kind == "env" else dict(self.switches)

    @property
    def sets_plan(self) -> bool:
        return (self.kind, self.name) == ("set", "plan")

    def workloads(self, options: WorkloadOptions) -> WorkloadOptions:
        if self.sets_plan:
            return replace(options, plan=self.value)
        if self.kind != "set":
            return options
        return replace(options, overrides={**options.overrides, self.name: self.value})


def parse_side(text: str) -> SideSpec:
    kind, _, value = text.partition(":")
    if kind not in _KINDS or not value:
        raise UserError(
            f"{text!r} is not a side: write git:REV, python:PATH, backend:NAME, env:NAME=VALUE "
            "or set:FIELD=VALUE"
        )
    if kind in ("env", "set"):
        with blaming(f"{kind}:{value.partition('=')[0]}"):
            return _assignment(kind, value)
    if kind == "python":
        value = _find_python(text, value)
    elif kind == "git":
        value = worktree.resolve(value)
    elif kind == "backend":
        text = f"backend:{shown_name(value)}"
    return SideSpec(privacy.without_folders_of_user(text), kind, value)


def _assignment(kind: str, text: str) -> SideSpec:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][\w-]*", name) or "\0" in value:
        raise UserError(f"write {kind}:NAME=VALUE")
    if kind == "env":
        return SideSpec(f"env:{name}={privacy.shown_value(name, value)}", kind, value, name)
    if name == "plan" and not value:
        raise UserError("name a plan or its file, as --plan does")
    if name != "plan" and (name := field_name(name, ["plan"])) == "name":
        raise UserError("a side cannot set the name, since cases are matched by it")
    return SideSpec(privacy.without_folders_of_user(f"set:{text}"), kind, value, name)


def _find_python(side: str, path: str) -> str:
    path = os.path.expanduser(path)
    python = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if python:
        probe = [python, "-P", "-c", "print('ok')"]  # -P came with 3.11
        with suppress(OSError):
            if subprocess.run(probe, capture_output=True, input=b"").stdout.strip() == b"ok":
                return os.path.abspath(python)  # not resolved, as a virtual environment's is a link
    raise UserError(f"{side}: there is no Python 3.11 or newer that runs at that path")


@contextmanager
def opened(side: SideSpec, sides: Sequence[SideSpec], build: str | None) -> Iterator[Interpreter]:
    with worktree.private_caches() as caches:
        variables = caches | side.variables
        if side.kind != "git":
            yield Interpreter(
                side.value if side.kind == "python" else sys.executable, variables=variables
            )
            return
        with worktree.temporary(side.value) as root:
            working_tree = worktree.working_tree()
            here = root / (git(Path.cwd(), "rev-parse", "--show-prefix") or "")
            here = here if here.is_dir() else root
            if build:
                worktree.build(build, here, side.label, variables)
            commits = [each.value for each in sides if each.kind == "git"]
            variables |= {
                "EMBBENCH_WORKING_TREE": str(working_tree),
                "EMBBENCH_CHANGED_NAMES": ",".join(
                    worktree.changed_names(working_tree, commits, root)
                ),
                "EMBBENCH_FOLDER": str(here),
            }
            folders = dict.fromkeys(filter(Path.is_dir, [here, here / "src", root, root / "src"]))
            yield Interpreter(checkout=root, import_path=tuple(folders), variables=variables)
