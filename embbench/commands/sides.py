"""The sides of an `ab`: another Python, a commit, a backend, a variable or a workload field."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from embbench.analysis.compare.case_comparison import pooled_us
from embbench.analysis.compare.sides import Side
from embbench.analysis.compare.stopping import PairDesign
from embbench.backends.registry import shown_name
from embbench.errors import UserError, blaming
from embbench.launch.fork_server import Interpreter
from embbench.launch.workers import CALL_FAILURES, Client, remote
from embbench.notes import RunNote
from embbench.report.records import Case, Pairing
from embbench.runner.planning import plan
from embbench.runner.readiness import SURVEY_TIMEOUT_S, prepare_device
from embbench.runner.results import Results, SideName
from embbench.sources.load import load
from embbench.sources.options import WorkloadOptions
from embbench.system import privacy, worktree
from embbench.system.git import checked_out, git
from embbench.worker.messages import Task
from embbench.workload.spec import Workload, field_name


class AbSide:
    """Base or head. Each step adds what it has made of the side, in the order of these fields."""

    tasks: list[Task]
    interpreter: Interpreter
    client: Client
    results: Results

    def __init__(self, name: SideName, text: str) -> None:
        self.name, self.python = name, sys.executable
        self.commit = self.backend = None
        self.plan: str | None = None
        self.backends: Sequence[str] = ()  # its backend, as it was typed
        self.variables: dict[str, str] = {}
        self.overrides: dict[str, str] = {}  # by workload field
        self.kind, _, value = text.partition(":")
        match value and self.kind:
            case "python":
                self.python = _find_python(text, value)
            case "git":
                self.commit = worktree.resolve(value)
            case "backend":
                self.backends, self.backend = [value], shown_name(value)
                text = f"backend:{self.backend}"
            case "env" | "set":
                text = self._assign(text, *value.partition("="))
            case _:
                raise UserError(
                    f"{text!r} is not a side: write git:REV, python:PATH, backend:NAME, "
                    "env:NAME=VALUE or set:FIELD=VALUE"
                )
        self.label = privacy.without_folders_of_user(text)

    def _assign(self, text: str, name: str, equals: str, value: str) -> str:
        """Gives the text as it may be shown."""
        with blaming(f"{self.kind}:{name}"):
            if not equals or not re.fullmatch(r"[A-Za-z_][\w-]*", name) or "\0" in value:
                raise UserError(f"write {self.kind}:NAME=VALUE")
            if self.kind == "env":
                self.variables[name] = value
                return f"env:{name}={privacy.shown_value(name, value)}"
            if name == "plan":
                if not value:
                    raise UserError("name a plan or its file, as --plan does")
                self.plan = value
            elif (name := field_name(name, ["plan"])) == "name":
                raise UserError("a side cannot set the name, since cases are matched by it")
            else:
                self.overrides[name] = value
        return text

    def workloads(self, options: WorkloadOptions) -> dict[str, Workload]:
        overrides = {**options.overrides, **self.overrides}
        calls = load(replace(options, plan=self.plan or options.plan, overrides=overrides))
        return {call.name: call for call in calls}

    def open(self, commits: Sequence[str], build: str | None, folders: ExitStack) -> None:
        """Makes its caches, and checks out and builds its commit. `commits` are of both sides."""
        variables = folders.enter_context(worktree.private_caches()) | self.variables
        if not self.commit:
            self.interpreter = Interpreter(self.python, variables=variables)
            return
        root = folders.enter_context(worktree.temporary(self.commit))
        working_tree = worktree.working_tree()
        here = root / (git(Path.cwd(), "rev-parse", "--show-prefix") or "")
        here = here if here.is_dir() else root
        if build:
            worktree.build(build, here, self.label, variables)
        variables |= {
            "EMBBENCH_WORKING_TREE": str(working_tree),
            "EMBBENCH_CHANGED_NAMES": ",".join(worktree.changed_names(working_tree, commits, root)),
            "EMBBENCH_FOLDER": str(here),
        }
        path = dict.fromkeys(filter(Path.is_dir, [here, here / "src", root, root / "src"]))
        self.interpreter = Interpreter(checkout=root, import_path=tuple(path), variables=variables)

    def start(self, client: Client) -> None:
        self.client = replace(client, interpreter=self.interpreter)
        with blaming(self.label):
            backends = [task.backend for task in self.tasks]
            self.device = prepare_device(self.client, self.tasks[0].settings, backends)

    def replaces_a_library(self) -> bool:
        """Whether its commit has another version of a module that the server has imported."""
        return bool(self.commit) and self.client.call(
            SURVEY_TIMEOUT_S,
            remote.users_code.replaces_loaded_modules,
            self.interpreter.import_path,
        )

    def plan_cases(self, session: str, design: PairDesign) -> None:
        with blaming(self.label):
            self.results = plan(self.client, self.tasks, self.device, side=self.name)
        runs_its_commit = any(case.uses_checkout for case in self.results.cases)
        pairing = Pairing(
            session,
            self.name,
            self.label,
            len(design.analyses),
            self.backend,
            checkout_unused=bool(self.commit) and not runs_its_commit,
            pairs_per_server=design.pairs_per_server,
        )
        blank = self.results.blank
        here = checked_out(Path.cwd()) if self.commit else None
        if here and here.dirty and here.commit == self.commit:
            blank.caveats.append(RunNote.UNCOMMITTED_WORK.note())
        environment = replace(blank.environment, switches=privacy.switches(self.variables))
        self.results.blank = replace(blank, pairing=pairing, environment=environment)

    def profile(self, case: Case) -> None:
        """In a fresh worker. If that fails, the case gets a note and keeps its verdict."""
        planned = next(one for one in self.results.tasks if one.task.case_id(case.phase) == case.id)
        measured, call_us = planned.cases[case.phase], pooled_us([case]) or 0
        try:
            operators_us = planned.profile(remote.operator_times, case.phase, call_us)
            measured.record = replace(measured.record, operators_us=operators_us)
        except CALL_FAILURES as error:
            caveats = [*measured.record.caveats, RunNote.NOT_PROFILED.note(case="it", reason=error)]
            measured.record = replace(measured.record, caveats=caveats)

    def as_planned(self) -> Side:
        """With all its cases, which have no times yet."""
        return Side(self.label, [replace(self.results.blank, cases=self.results.records())])

    def as_measured(self) -> Side:
        return Side(self.label, [self.results.report(is_complete=True)])


def _find_python(side: str, path: str) -> str:
    path = os.path.expanduser(path)
    python = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if python:
        probe = [python, "-P", "-c", "print('ok')"]  # -P came with 3.11
        with suppress(OSError):
            if subprocess.run(probe, capture_output=True, input=b"").stdout.strip() == b"ok":
                return os.path.abspath(python)  # not resolved, as a virtual environment's is a link
    raise UserError(f"{side}: there is no Python 3.11 or newer that runs at that path")
