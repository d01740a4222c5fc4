"""The layout of --help."""

import inspect
import textwrap
from typing import Any

import click


class SectionedOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section


class SectionedCommand(click.Command):
    """Its help leads with examples and the `common` flags, and only names the other flags."""

    def __init__(self, *arguments: Any, common: str = "", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.common = common.split()
        if common:
            self.params.append(
                click.Option(
                    ["--help-all"],
                    is_flag=True,
                    is_eager=True,
                    expose_value=False,
                    callback=_print_all_help,
                    help="Describe every flag.",
                    hidden=True,
                )
            )

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        summary, _, description = inspect.cleandoc(self.help or "").partition("\n\n")
        formatter.write_paragraph()
        formatter.write_text(summary)
        formatter.write_paragraph()
        formatter.write_text(self.epilog or "")
        if description:
            formatter.write_paragraph()
            formatter.write_text(description)
        flags = [flag for flag in self.params if isinstance(flag, click.Option) and not flag.hidden]
        by_name = {name: flag for flag in flags for name in flag.opts}
        common = [by_name[name] for name in self.common]
        sections: dict[str, list[click.Option]] = {}
        for flag in flags:
            if flag not in common:
                sections.setdefault(getattr(flag, "section", "Options"), []).append(flag)
        if common:
            _describe(ctx, formatter, "Most used", common)
        if common and not ctx.meta.get("help_all"):
            with formatter.section("Other flags, which --help-all describes"):
                _name(formatter, sections)
            return
        for title, own in sections.items():
            _describe(ctx, formatter, title, own)


def _describe(
    ctx: click.Context, formatter: click.HelpFormatter, title: str, flags: list[click.Option]
) -> None:
    with formatter.section(title):
        formatter.write_dl(
            [row for flag in flags if (row := flag.get_help_record(ctx))], col_max=22
        )


def _name(formatter: click.HelpFormatter, sections: dict[str, list[click.Option]]) -> None:
    for title, flags in sections.items():
        names = " ".join(flag.opts[-1] for flag in flags)
        # click's own wrapping would break a flag at its hyphens.
        lines = textwrap.wrap(
            f"  {title}: {names}", formatter.width, subsequent_indent="    ", break_on_hyphens=False
        )
        formatter.write("\n".join(lines) + "\n")


def _print_all_help(ctx: click.Context, _flag: click.Parameter, is_given: bool) -> None:
    if is_given:
        ctx.meta["help_all"] = True
        click.echo(ctx.get_help())
        ctx.exit()
