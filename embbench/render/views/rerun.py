"""The shell command that runs one case of a stored report alone.

A report holds every workload whole, so it stands in for whatever flags and files made them.
"""

import shlex
from operator import attrgetter

from embbench.options import flag_of
from embbench.render.blocks import Text
from embbench.report.records import Case, Report
from embbench.report.settings import Settings
from embbench.system.privacy import HIDDEN, shell_line, withheld_paths


def rerun_lines(report: Report, case: Case, path: str, build: str | None = None) -> list[Text]:
    """`path` is where the report is stored, and `build` is the --build of its `ab`."""
    stored = f"./{path}" if path.startswith("-") else path  # or it would be taken for a flag
    words = ["embbench", *_command(report, case, stored, build)]
    words += ["--backend", withheld_paths.get(case.backend, case.backend)]
    # A pass that only `explain` makes fails all the phases at once, and may need any of them.
    fault = attrgetter("workload", "backend", "reason")
    for failed in report.cases if words[1] == "explain" else [case]:
        if fault(failed) == fault(case):
            words += ["--phase", failed.phase]
    words += _settings(report)
    variables = [_assignment(*switch) for switch in report.environment.switches.items()]
    return [
        Text(f"To run {case.id} again:"),
        Text(" ".join([*variables, shell_line(words)]), "command"),
    ]


def _command(report: Report, case: Case, stored: str, build: str | None) -> list[str]:
    if report.sharding:
        return ["dist", stored, "--nproc", str(report.sharding.world_size), "--plan", stored]
    # A case may have failed in one of the passes that only `explain` makes.
    if report.explanation and case.workload != report.explanation.twin:
        return ["explain", stored, *(["--details"] if report.explanation.twin else [])]
    source = [stored, "--case", case.id] if len(report.workloads) > 1 else [stored]
    # Only `ab` can open another commit or another Python, so that side meets itself.
    side, git = report.pairing.label if report.pairing else "", report.git
    if side.startswith("python:"):
        return ["ab", side, side, *source]
    if side.startswith("git:"):
        side = f"git:{git.shortened(git.commit)}" if git else side
        return ["ab", side, side, *source, *(["--build", build] if build else [])]
    return ["run", *source]


def _settings(report: Report) -> list[str]:
    settings = report.settings
    # `dist` chooses each rank's GPU.
    words = ["--device", settings.device.partition(":")[0] if report.sharding else settings.device]
    if settings.cache not in ("auto", "warm" if settings.device == "cpu" else "cold"):
        words += ["--cache", settings.cache]
    # In `ab`, --processes is a limit on the pairs.
    for name in ["threads", "time_s", "timeout_s"] + ["processes"] * (not report.pairing):
        if (value := getattr(settings, name)) != getattr(Settings, name):
            words += [flag_of(name.removesuffix("_s")), f"{value:g}"]
    return words


def _assignment(name: str, value: str) -> str:
    """Where the report hides a value, the shell stops unless the variable is set."""
    if value == HIDDEN and name.isidentifier():
        return f'{name}="${{{name}:?}}"'
    return f"{shlex.quote(name)}={shlex.quote(value)}"
