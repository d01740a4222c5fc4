"""The commands' options, and which each takes. The CLI and the Python API both read these."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from embbench.analysis.compare.options import JudgeOptions
from embbench.backends.registry import DEFAULT_BACKENDS
from embbench.commands.kernel_names import name_of
from embbench.errors import UserError
from embbench.options import OptionGroup, option
from embbench.patterns import CaseFilter, case_option
from embbench.report.settings import Settings
from embbench.worker.phases import PHASES, parse_phases
from embbench.workload.values import boolean, whole

_PAIR_SETTINGS = Settings(processes=40, time_s=0.15)


def _backend_names(backends: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(name_of, backends))


@dataclass(frozen=True)
class MeasureOptions:
    """Without backends or phases, a workload's own are run, or else the default ones."""

    backends: tuple[str, ...] = option(
        (),
        _backend_names,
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
    settings: Settings = field(default_factory=lambda: Settings(stops_when_steady=True))
    cases: CaseFilter = case_option()
    verbose: bool = option(False, boolean, "Show what the kernels and their libraries print.")

    def __post_init__(self) -> None:
        time_s, timeout_s = self.settings.time_s, self.settings.timeout_s
        if time_s >= timeout_s:
            raise UserError(f"--time {time_s:g} does not fit within --timeout {timeout_s:g}")


@dataclass(frozen=True)
class PairOptions:
    """For two sides that take turns."""

    measuring: MeasureOptions = field(
        default_factory=lambda: MeasureOptions(settings=_PAIR_SETTINGS)
    )
    build: str | None = option(
        None,
        str,
        "A shell command to run in each commit's worktree before it is measured.",
        "COMMAND",
    )


@dataclass(frozen=True)
class ConfirmOptions:
    confirm: bool = option(
        False, boolean, "Time the doubtful cases again, side by side, at the reports' commits."
    )
    pairs: PairOptions = field(default_factory=PairOptions)

    def __post_init__(self) -> None:
        if not self.confirm and self.pairs != PairOptions():
            raise UserError("--build, --processes, --time and --timeout apply only with --confirm")


@dataclass(frozen=True)
class ExplainOptions:
    measuring: MeasureOptions = field(default_factory=MeasureOptions)
    profiler_trace: Path | None = option(
        None, Path, "Save the profiler's trace, for Perfetto.", "FILE", keyword="trace"
    )
    details: bool = option(False, boolean, "Also measure the profile, the bandwidth and padding.")


@dataclass(frozen=True)
class DistOptions:
    nproc: int | None = option(
        None, whole(1), "Local ranks to launch; not needed for a capture, or under torchrun."
    )
    measuring: MeasureOptions = field(default_factory=MeasureOptions)


RUN = OptionGroup(MeasureOptions(), "Measuring")
EXPLAIN = OptionGroup(ExplainOptions(), "Measuring", without=("case",))
DIST = OptionGroup(DistOptions(), "Measuring", without=("case",))
SELFTEST = OptionGroup(Settings(), "Options", only=("device",))
AB = OptionGroup(PairOptions(), "Measuring")
AB_JUDGING = OptionGroup(JudgeOptions(), "Judging", without=("case",))
COMPARE = OptionGroup(JudgeOptions(), "Judging")
# The device, the threads, the cache mode and the cases are those of the reports.
CONFIRM = OptionGroup(
    ConfirmOptions(), "Confirming", only=("confirm", "build", "processes", "time", "timeout")
)
HISTORY = OptionGroup(JudgeOptions(), "Judging", without=("strict", "allow_different"))
SHOW = OptionGroup(JudgeOptions(), "Options", only=("case",))
