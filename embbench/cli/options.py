"""Flags that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from embbench.backends.registry import DEFAULT_BACKENDS
from embbench.errors import UserError, blaming
from embbench.report.records import PHASES, Settings
from embbench.workload import values
from embbench.workload.spec import FIELDS, Workload, flag

F = TypeVar("F", bound=Callable[..., Any])
Flags = dict[str, Any]
FORMATS = ("table", "json", "markdown", "csv")
PAGE_FORMATS = (*FORMATS, "html")
REPORT_FORMATS = (*PAGE_FORMATS, "github-benchmark", "bencher")


class GroupedOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section


class SectionedCommand(click.Command):
    """Lists its many flags under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def option(section: str, *names: str, **keywords: Any) -> Callable[[F], F]:
    return click.option(*names, cls=GroupedOption, section=section, **keywords)


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(_: click.Context, parameter: click.Parameter, value: Any) -> Any:
        with blaming(parameter.opts[-1]):
            return None if value is None else parse(value)

    return callback


def _all_of(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for one in reversed(options):
            command = one(command)
        return command

    return decorate


def _field_option(name: str) -> Callable[[F], F]:
    info, default = FIELDS[name], getattr(Workload, name)
    if isinstance(default, bool):
        names = f"{flag(name)}/--no-{flag(name)[2:]}"
        return option(info.group.title(), names, default=None, help=info.help)
    return option(info.group.title(), flag(name), metavar=info.metavar, help=info.help)


def workload_options(command: F) -> F:
    fields: list[Callable[[F], F]] = [
        _field_option(name) for name in FIELDS if FIELDS[name].group != "file"
    ]
    text = "Run each value of any workload field, such as dim=32,64. Repeatable, for every combination."
    return _all_of(
        *fields, option("Shape", "--sweep", "sweeps", multiple=True, metavar="FIELD=A,B", help=text)
    )(command)


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise UserError(f"{text!r} is none of auto, cpu, cuda and cuda:N")
    return text


def _setting(
    name: str, field: str, parse: Callable[[Any], Any], metavar: str, help: str, default: Any
) -> Any:
    keywords = {"metavar": metavar, "help": help, "show_default": True, "type": str}
    return option("Measuring", name, field, default=default, callback=parsed_by(parse), **keywords)


def measuring_options(
    defaults: Settings, processes_help: str = "Fresh processes for each case."
) -> Callable[[F], F]:
    backend_help = (
        f"A backend's name, or module:Class. Repeatable.  [default: {', '.join(DEFAULT_BACKENDS)}]"
    )
    cache_help = (
        "cold flushes the cache before each sample; auto is cold on a GPU and warm on a CPU."
    )
    rows = [
        ("--device", "device", _device, "auto|cpu|cuda[:N]", "Where to run."),
        ("--threads", "threads", values.whole(1, 4096), "N", "CPU threads in a worker."),
        ("--processes", "processes", values.whole(1, 10_000), "N", processes_help),
        (
            "--time",
            "time_s",
            values.number(0, 86_400),
            "SECONDS",
            "Sampling time for each case and process.",
        ),
        ("--cache", "cache", values.choice("auto", "cold", "warm"), "auto|cold|warm", cache_help),
        (
            "--timeout",
            "timeout_s",
            values.number(0.001, 10**6),
            "SECONDS",
            "Limit for each case and process.",
        ),
    ]
    return _all_of(
        option(
            "Measuring", "--backend", "backends", multiple=True, metavar="NAME", help=backend_help
        ),
        option(
            "Measuring",
            "--phase",
            "phases",
            multiple=True,
            type=click.Choice(PHASES),
            help="[default: both]",
        ),
        *(_setting(*row, default=getattr(defaults, row[1])) for row in rows),
        option(
            "Output",
            "--verbose",
            is_flag=True,
            help="Pass on what workers and their libraries print.",
        ),
    )


def format_option(*formats: str) -> Callable[[F], F]:
    choices = click.Choice(formats or FORMATS)
    return option(
        "Output",
        "--format",
        "output_format",
        type=choices,
        default="table",
        help="What goes to stdout.",
    )


def output_option(command: F) -> F:
    text = "The file or folder to save the report in.  [default: a new file under results/]"
    return option("Output", "-o", "--output", metavar="FILE", help=text)(command)


def plan_option(default: str | None) -> Callable[[F], F]:
    text = "Which rank owns each table: balanced by counted bytes, round-robin, or as a file says."
    return option(
        "Ranks",
        "--plan",
        default=default,
        show_default=True,
        metavar="balanced|round-robin|FILE",
        help=text,
    )


def tolerance_option(command: F) -> F:
    text = "The change that counts, in percent. PATTERN=PERCENT sets it for matching case ids. Repeatable.  [default: 5]"
    return option(
        "Judging",
        "--tolerance",
        "tolerances",
        multiple=True,
        metavar="[PATTERN=]PERCENT",
        help=text,
    )(command)


def judging_options(command: F) -> F:
    different = "Judge even if hardware, threads, cache mode or inputs differ."
    decorate: Callable[[F], F] = _all_of(
        tolerance_option,
        option(
            "Judging", "--strict", is_flag=True, help="Exit with 3 if a verdict is inconclusive."
        ),
        option("Judging", "--allow-different", is_flag=True, help=different),
    )
    return decorate(command)


PATH = click.Path(path_type=Path)
