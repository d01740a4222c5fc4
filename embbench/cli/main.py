"""The entry point: finds a command, and turns what it raises into an exit code."""

import io
import os
import re
import select
import signal
import sys
import traceback
from typing import Any

import click

from embbench.errors import UserError, suggestion
from embbench.exits import BAD_INPUT, BISECT_SKIP, INTERRUPTED
from embbench.version import VERSION

# Summaries live here so that --help imports no command.
_COMMANDS = {
    "run": "Verify and time kernels, print tables and save a report.",
    "params": "Describe a job's batch sizes and bags, or a plan, without timing.",
    "show": "Print a stored report again, in any format.",
    "compare": "Say whether one stored report is slower than another.",
    "ab": "Time two commits, backends or settings side by side.",
    "history": "Find the commits at which stored times changed.",
    "explain": "Which tables cost most, whether VBE pays, and where the time goes.",
    "dist": "Run on real ranks with torch.distributed, and find the straggler.",
    "vbe": "Run a command line written for FBGEMM's vbe benchmark.",
    "device": "The same for its device benchmark.",
    "device-with-spec": "The same for its device-with-spec benchmark.",
    "nbit-cpu": "The same for its nbit-cpu benchmark.",
    "nbit-device": "The same for its nbit-device benchmark.",
    "list": "List the presets and backends.",
    "doctor": "Check the installation, and give the command that fixes it.",
    "selftest": "Test the backends and timers here, for a bug report.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("_", "-")
        if name not in _COMMANDS:
            raise UserError(f"{cmd_name!r} is not a command. {suggestion(cmd_name, _COMMANDS)}")
        from embbench.cli.flags import ClickCommand
        from embbench.commands import catalog

        if command := getattr(catalog, "listing" if name == "list" else name, None):
            return ClickCommand(name, command)
        from embbench.cli.fbgemm import ScriptCommand

        return ScriptCommand(name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(
    cls=_LazyGroup,
    context_settings={
        "help_option_names": ["-h", "--help", "--help-all"],
        "max_content_width": 110,
    },
    epilog=(
        "\b\nExamples:\n  embbench run --batch-sizes '512,64;8,2048'\n  embbench ab git:main "
        "git:HEAD --backend my_kernel.py:pooled"
    ),
)
@click.version_option(VERSION, prog_name="embbench")
def cli() -> None:
    """Benchmark table-batched embedding kernels under a batch size for every feature and rank."""


def invoke(arguments: list[str]) -> int:
    try:
        code: int | None = cli.main(arguments, prog_name="embbench", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return BAD_INPUT
    except click.ClickException as error:
        return _refuse(error.format_message(), arguments)
    except (UserError, OSError, MemoryError) as error:  # an OSError may be a full disk
        return _refuse(str(error) or "the memory ran out", arguments)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return INTERRUPTED
    return code or 0


def _refuse(message: str, arguments: list[str]) -> int:
    from embbench.render.blocks import Text, printable
    from embbench.render.formats.plain_text import inert, to_markdown
    from embbench.system.privacy import scrub

    click.echo(inert(f"Error: {printable(message)}"), err=True)
    # A gate's Markdown is its job's summary, which must not be blank when the job fails.
    if re.match(r"(ab|compare) .*--format[= ]markdown", " ".join(arguments)):
        click.echo(to_markdown([Text(f"Error: {scrub(message)}", "bad")]), nl=False)
    # To `git bisect run`, any other code would mean that the commit is slower.
    return BISECT_SKIP if "--bisect" in arguments else BAD_INPUT


class _ForgivingFile(io.FileIO):
    """Remembers why a write failed. A reader such as `head` that leaves early is no failure."""

    error: str | None = None

    def write(self, data: Any, /) -> int:
        try:
            while (written := super().write(data)) is None:  # a non-blocking pipe is full
                select.select([], [self], [])
            return written
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.error = error.strerror
            return len(data)


def _replace_standard_streams() -> _ForgivingFile:
    """So that their failure cannot end a command, or be taken for its verdict. Returns stdout's."""
    # The next file to be opened would take a closed stream's number, and get its text.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    out, err = (_ForgivingFile(number, "w", closefd=False) for number in (1, 2))
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(file),
            getattr(original, "encoding", None),
            "backslashreplace",
            line_buffering=True,
        )
        for file, original in ((out, sys.stdout), (err, sys.stderr))
    )
    return out


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and none is needed
    for name in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(name) is signal.SIG_DFL:  # nohup's choice stands
            signal.signal(name, signal.default_int_handler)
    stdout = _replace_standard_streams()
    try:
        code = invoke(sys.argv[1:])
    except Exception as error:  # Python would exit with 1, which a gate takes for "slower"
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}, line {place.lineno}"
        cause = "a file that was read is damaged, or embbench has a bug"
        code = _refuse(f"{cause}: {error!r} ({where})", sys.argv[1:])
    sys.stdout.flush()
    if stdout.error and code != INTERRUPTED:
        code = _refuse(f"cannot write to stdout: {stdout.error}", sys.argv[1:])
    sys.exit(code)
