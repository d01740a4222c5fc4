"""Flags that several commands share. Each group reaches its command as one typed argument."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from embbench.backends.registry import DEFAULT_BACKENDS
from embbench.commands.options import (
    AB_DEFAULTS,
    CONFIRM_FLAGS,
    SETTING_FLAGS,
    ConfirmOptions,
    MeasureOptions,
    repeated,
)
from embbench.report.records import Settings
from embbench.worker.phases import PHASES
from embbench.workload.spec import FIELDS, Workload, flag

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

FORMATS = ("table", "json", "markdown", "csv")
PAGE_FORMATS = (*FORMATS, "html")
REPORT_FORMATS = (*PAGE_FORMATS, "github-benchmark", "bencher", "bencher-v1")
PATH = click.Path(path_type=Path)
PAIRS_HELP = "Most pairs of fresh processes for each case."
_SETTINGS_HELP = {
    "device": ("auto|cpu|cuda[:N]", "Where to run."),
    "threads": ("N", "CPU threads in a worker."),
    "processes": ("N", "Fresh processes for each case."),
    "time": ("SECONDS", "Sampling time for each case and process."),
    "cache": (
        "auto|cold|warm",
        "cold flushes the cache before each sample; auto is cold on a GPU and warm on a CPU.",
    ),
    "timeout": ("SECONDS", "Limit for each case and process."),
}


class _SectionedOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section


class SectionedCommand(click.Command):
    """Lists its many flags under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def command(name: str, *examples: str, **keywords: Any) -> Decorator:
    """`examples` are its arguments."""
    lines = "".join(f"\n  embbench {name} {example}".rstrip() for example in examples)
    epilog = f"\b\n{'Examples' if len(examples) > 1 else 'Example'}:{lines}"
    return click.command(name, epilog=epilog, **({"cls": SectionedCommand} | keywords))


def option(section: str, *names: str, **keywords: Any) -> Decorator:
    return click.option(*names, cls=_SectionedOption, section=section, **keywords)


def group(argument: str, parse: Callable[..., object], flags: dict[str, Decorator]) -> Decorator:
    """Adds `flags` to a command, which gets `parse(**their values)` as its `argument`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**given: Any) -> Any:
            values = {name: given.pop(name) for name in flags}
            return command(**given, **{argument: parse(**values)})

        decorated: Command = with_options
        for add_flag in reversed(flags.values()):
            decorated = add_flag(decorated)
        return decorated

    return decorate


def workload_options(*, several: bool, sweeps: bool = True) -> Decorator:
    """The WORKLOAD argument and the flags that override it, as `workloads`."""
    if several:
        sources = click.argument("sources", metavar="[WORKLOAD]...", nargs=-1)
    else:
        sources = click.argument("sources", metavar="[WORKLOAD]", required=False)
    flags = {name: _field_option(name) for name, info in FIELDS.items() if info.group != "file"}
    sweep = option(
        "Shape",
        "--sweep",
        multiple=True,
        metavar="FIELD=A,B",
        help="Run each value of any workload field, such as dim=32,64. Repeatable, for every "
        "combination.",
        hidden=not sweeps,
    )
    plan = option(
        "Shape",
        "--plan",
        metavar="balanced|round-robin|column-wise|FILE",
        help="Which rank owns each table or column shard. balanced and column-wise go by counted "
        "bytes.",
    )
    all_flags = {"sources": sources, **flags, "plan": plan, "sweep": sweep}
    return group("workloads", _parse_workloads, all_flags)


def _field_option(name: str) -> Decorator:
    info = FIELDS[name]
    if isinstance(getattr(Workload, name), bool):
        on_and_off = f"{flag(name)}/--no-{flag(name)[2:]}"
        return option(info.group.title(), on_and_off, default=None, help=info.help)
    return option(info.group.title(), flag(name), metavar=info.metavar, help=info.help)


def _parse_workloads(
    sources: tuple[str, ...] | str | None,
    sweep: tuple[str, ...],
    plan: str | None,
    **fields: object,
) -> object:
    from embbench.sources.load import WorkloadOptions  # imports numpy, which --help does not need

    overrides = {name: value for name, value in fields.items() if value is not None}
    return WorkloadOptions(tuple(repeated(sources)), overrides, sweep, plan)


def measuring_options(
    defaults: Settings,
    processes_help: str | None = None,
    *,
    picks_cases: bool = False,
    backends: str = ", ".join(DEFAULT_BACKENDS),
) -> Decorator:
    """As `measuring`. `backends` are the default ones, for --help."""

    flags = {
        "backend": option(
            "Measuring",
            "--backend",
            multiple=True,
            metavar="NAME",
            help=f"A backend's name, or module:Class. Repeatable.  [default: {backends}]",
        ),
        "phase": option(
            "Measuring",
            "--phase",
            multiple=True,
            type=click.Choice(list(PHASES)),
            help="What is timed. Repeatable.  [default: all]",
        ),
        **{name: _setting("Measuring", name, defaults, processes_help) for name in _SETTINGS_HELP},
        "verbose": option(
            "Output",
            "--verbose",
            is_flag=True,
            help="Pass on what workers and their libraries print.",
        ),
    }
    if picks_cases:
        flags["case"] = case_option("Measuring")
    return group("measuring", functools.partial(MeasureOptions.parse, defaults), flags)


def _setting(section: str, name: str, defaults: Settings, processes_help: str | None) -> Decorator:
    metavar, text = _SETTINGS_HELP[name]
    if name == "processes" and processes_help:
        text = processes_help
    default = getattr(defaults, SETTING_FLAGS[name][0])
    shown = f"{default:g}" if isinstance(default, float) else default
    return option(section, f"--{name}", metavar=metavar, help=f"{text}  [default: {shown}]")


def judging_options(*, gates: bool, picks_cases: bool = True) -> Decorator:
    """As `judging`. A command that `gates` has an exit code for its verdicts."""
    flags = {
        "tolerance": option(
            "Judging",
            "--tolerance",
            multiple=True,
            metavar="[PATTERN=]PERCENT",
            help="The change that counts, in percent. PATTERN=PERCENT sets it for matching case "
            "ids. Repeatable.  [default: 5]",
        ),
        "metric": option(
            "Judging",
            "--metric",
            type=click.Choice(("call", "device", "both")),
            default="both",
            help="Which time to judge on a GPU: the whole call's, or the device's without launch "
            "delays.  [default: both, where there are both]",
        ),
    }
    if picks_cases:
        flags["case"] = case_option("Judging")
    if gates:
        flags["strict"] = option(
            "Judging",
            "--strict",
            is_flag=True,
            help="Exit with 3 unless every case has ruled out a slowdown of the tolerance itself.",
        )
        flags["allow_different"] = option(
            "Judging",
            "--allow-different",
            is_flag=True,
            help="Judge even if hardware, threads, cache mode, method or inputs differ.",
        )
    return group("judging", _parse_judging, flags)


def case_option(section: str) -> Decorator:
    return option(
        section,
        "--case",
        multiple=True,
        metavar="PATTERN",
        help="Only the cases whose id, workload/backend/phase, matches; * and ? are wildcards. "
        "Repeatable.",
    )


def build_option(section: str) -> Decorator:
    text = "A shell command to run in each commit's worktree before it is measured."
    return option(section, "--build", metavar="COMMAND", help=text)


def confirming_options() -> Decorator:
    """As `confirming`."""
    text = "Measure the suspect cases again, in pairs, at the two reports' commits."
    flags = {
        "confirm": option("Confirming", "--confirm", is_flag=True, help=text),
        "build": build_option("Confirming"),
    }
    for name in CONFIRM_FLAGS:
        flags[name] = _setting("Confirming", name, AB_DEFAULTS, PAIRS_HELP)
    return group("confirming", ConfirmOptions.parse, flags)


def _parse_judging(**flags: Any) -> object:
    from embbench.analysis.compare.verdicts import JudgeOptions  # imports numpy

    return JudgeOptions.parse(**flags)


def format_option(formats: Sequence[str] = FORMATS) -> Decorator:
    return option(
        "Output",
        "--format",
        "output_format",
        type=click.Choice(formats),
        default="table",
        help="What goes to stdout.  [default: table]",
    )


@dataclass(frozen=True)
class OutputOptions:
    format: str
    details: bool


def printing_options(formats: Sequence[str]) -> Decorator:
    """As `printing`."""
    text = "Every params table and note, also for a suite."
    flags = {
        "output_format": format_option(formats),
        "details": option("Output", "--details", is_flag=True, help=text),
    }
    return group(
        "printing", lambda output_format, details: OutputOptions(output_format, details), flags
    )


output_option = option(
    "Output",
    "-o",
    "--output",
    metavar="FILE",
    default="results/",
    help="The file or folder to save the report in.  [default: a new file under results/]",
)
