"""Flags that several commands share. Each group reaches its command as one typed argument."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from embbench.cli.help import SectionedCommand, SectionedOption
from embbench.options import Option, OptionGroup, flag_of, repeated
from embbench.workload.spec import FIELDS, Workload, flag

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

FORMATS = ("table", "json", "markdown", "csv")
PAGE_FORMATS = (*FORMATS, "html")
REPORT_FORMATS = (*PAGE_FORMATS, "github-benchmark", "bencher", "bencher-v1")
PATH = click.Path(path_type=Path)


def command(name: str, *examples: str, **keywords: Any) -> Decorator:
    """`examples` are its arguments. The keyword `common` names the flags that most people need."""
    lines = "".join(f"\n  embbench {name} {example}".rstrip() for example in examples)
    epilog = f"\b\n{'Examples' if len(examples) > 1 else 'Example'}:{lines}"
    return click.command(name, epilog=epilog, **({"cls": SectionedCommand} | keywords))


def option(section: str, *names: str, **keywords: Any) -> Decorator:
    return click.option(*names, cls=SectionedOption, section=section, **keywords)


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


def workload_options(*, sweeps: bool = True) -> Decorator:
    """The WORKLOAD argument and the flags that override it, as `workloads`."""
    sources = click.argument("sources", metavar="[WORKLOAD]...", nargs=-1)
    flags = {name: _field_option(name) for name, info in FIELDS.items() if info.group != "file"}
    sweep = option(
        "Shape",
        "--sweep",
        multiple=True,
        metavar="FIELD=A,B",
        help="Try several values of a workload flag, such as dim=32,64. Give it twice for every "
        "combination.",
        hidden=not sweeps,
    )
    plan = option(
        "Shape",
        "--plan",
        metavar="balanced|round-robin|column-wise|captured|FILE",
        help="How to place the tables on the ranks. balanced and column-wise even out the bytes "
        "that each rank moves; captured is what a captured job ran under.",
    )
    flags["match"] = option(
        "Shape",
        "--match",
        metavar="REGEX",
        help="Read only the lines of a log that match. Groups named step and rank say where "
        "those are.",
    )
    flags["restarted"] = option(
        "Shape",
        "--restarted",
        is_flag=True,
        help="Where a log or table has differing copies of a step, the last one counts.",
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
    sources: tuple[str, ...],
    sweep: tuple[str, ...],
    plan: str | None,
    match: str | None,
    restarted: bool,
    **fields: object,
) -> object:
    # These import numpy, which --help does not need.
    from embbench.sources.entries import Reading
    from embbench.sources.load import WorkloadOptions

    overrides = {name: value for name, value in fields.items() if value is not None}
    return WorkloadOptions(sources, overrides, sweep, plan, Reading(match, restarted))


def declared(argument: str, options: OptionGroup[Any]) -> Decorator:
    """The flags of a group of options, which its command gets as `argument`."""
    flags = {
        keyword: _declared_flag(options.title, keyword, declaration, default)
        for keyword, (declaration, default) in options.declared().items()
    }
    return group(argument, options.parse, flags)


def _declared_flag(section: str, keyword: str, declaration: Option, default: Any) -> Decorator:
    if isinstance(default, bool):
        return option(section, flag_of(keyword), is_flag=True, default=None, help=declaration.help)
    text = declaration.help + (" Repeatable." if declaration.repeatable else "")
    shown = declaration.shown_default
    if isinstance(default, float | int):
        shown = f"{default:g}"
    elif default and isinstance(default, str | tuple):
        shown = ", ".join(repeated(default))
    return option(
        section,
        flag_of(keyword),
        metavar=declaration.metavar,
        multiple=declaration.repeatable,
        help=f"{text}  [default: {shown}]" if shown else text,
    )


def format_option(formats: Sequence[str] = FORMATS) -> Decorator:
    return option(
        "Output",
        "--format",
        type=click.Choice(formats),
        default="table",
        metavar="FORMAT",
        help=f"Print as {', '.join(formats[:-1])} or {formats[-1]}.  [default: table]",
    )


@dataclass(frozen=True)
class OutputOptions:
    format: str
    details: bool = False


def printing_options(formats: Sequence[str]) -> Decorator:
    """As `printing`."""
    text = "Show every table, column and note."
    flags = {
        "format": format_option(formats),
        "details": option("Output", "--details", is_flag=True, help=text),
    }
    return group("printing", OutputOptions, flags)


output_option = option(
    "Output",
    "-o",
    "--output",
    metavar="FILE",
    default="results/",
    help="The file or folder to save the report in.  [default: a new file under results/]",
)
