"""The options of the commands. `catalog.py` says which of them each takes."""

import ast
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embbench.backends.registry import DEFAULT_BACKENDS
from embbench.errors import UserError
from embbench.options import option
from embbench.patterns import case_option
from embbench.report.settings import Settings
from embbench.worker.phases import PHASES, parse_phases
from embbench.workload.values import boolean, whole

_GUARD = "__name__ == '__main__'"
_RUN_SETTINGS = Settings(stops_when_steady=True)
_PAIR_SETTINGS = Settings(processes=40, time_s=0.15)


def name_of(backend: object) -> str:
    """Names a kernel that was passed as an object, so that a worker can import it."""
    if not callable(backend):
        return str(backend)
    if inspect.ismethod(backend):  # such as an autograd function's `apply`
        return f"{_global_name(backend.__self__)}.{backend.__name__}"
    return _global_name(backend)


def _global_name(kernel: object) -> str:
    """Where a worker can import this very object. Its own name may be that of what it wraps."""
    home = getattr(kernel, "__module__", "")
    for module in (home, *sys.modules):
        members = getattr(sys.modules.get(module), "__dict__", {})
        names = [name for name, member in list(members.items()) if member is kernel]
        is_script = members.get("__name__") == "__main__"
        if names and (place := _guarded_script() if is_script else module):
            return f"{place}:{names[0]}"
    name = getattr(kernel, "__name__", f"this {type(kernel).__name__}")
    raise UserError(
        f"workers import their backend, so {name} must stand at the top level of a module, or of a "
        f"script that calls embbench under `if {_GUARD}:`. They cannot see into a notebook"
    )


def _guarded_script() -> Path | None:
    """The running script, unless importing it would make the present call again."""
    main = vars(sys.modules["__main__"])
    script = Path(main.get("__file__", ""))
    lines = [call.lineno for call in inspect.stack(0) if call.frame.f_globals is main]
    if not (lines and script.suffix == ".py" and script.is_file()):
        return None
    for statement in ast.parse(script.read_bytes()).body:
        is_guard = isinstance(statement, ast.If) and ast.unparse(statement.test) == _GUARD
        if is_guard and statement.lineno <= lines[-1] <= (statement.end_lineno or 0):
            return script.absolute()
    return None


@dataclass(frozen=True)
class MeasureOptions:
    """Without backends or phases, a workload's own are run, or else the default ones."""

    backends: Sequence[str] = option(
        (),
        lambda backends: tuple(map(name_of, backends)),
        "A backend's name; or your function or class, as module:name or file.py:name.",
        "NAME",
        keyword="backend",
        repeatable=True,
        shown_default=", ".join(DEFAULT_BACKENDS),
    )
    phases: tuple[str, ...] = option(
        (),
        parse_phases,
        "What to time; step is forward and backward.",
        "|".join(PHASES),
        keyword="phase",
        repeatable=True,
        shown_default="all",
    )
    settings: Settings = _RUN_SETTINGS
    cases: Sequence[str] = case_option()
    verbose: bool = option(False, boolean, "Show what the kernels and their libraries print.")

    def __post_init__(self) -> None:
        if self.settings.time_s >= self.settings.timeout_s:
            raise UserError(f"--time does not fit within --timeout {self.settings.timeout_s:g}")


@dataclass(frozen=True)
class PairOptions(MeasureOptions):
    """For two sides that take turns."""

    settings: Settings = _PAIR_SETTINGS
    build: str | None = option(
        None,
        str,
        "A shell command to run in each commit's worktree before it is measured.",
        "COMMAND",
    )
    details: bool = option(
        False, boolean, "Profile every case, and show every table, column and note."
    )
    bisect: bool = option(
        False,
        boolean,
        "Exit codes for `git bisect run`: 1 slower, 0 not, 125 if undecided or broken.",
    )


@dataclass(frozen=True)
class ConfirmOptions(PairOptions):
    confirm: bool = option(
        False, boolean, "Time the doubtful cases again, side by side, at the reports' commits."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.confirm and (self.build or self.settings != _PAIR_SETTINGS):
            raise UserError("--build, --processes, --time and --timeout apply only with --confirm")


@dataclass(frozen=True)
class ExplainOptions(MeasureOptions):
    trace: Path | None = option(None, Path, "Save the profiler's trace, for Perfetto.", "FILE")
    details: bool = option(
        False,
        boolean,
        "Also measure a profile, the bandwidth, the cost of padding and VBE's break-even. It takes "
        "several times as long.",
    )


@dataclass(frozen=True)
class DistOptions(MeasureOptions):
    nproc: int | None = option(
        None,
        whole(1),
        "Local ranks to launch. A capture of up to 8 ranks, or torchrun, says how many.",
    )
