import click

from embbench import exits
from embbench.cli import options
from embbench.errors import blaming
from embbench.runner.options import parse_device


@click.command("selftest")
@click.option(
    "--device", metavar="auto|cpu|cuda[:N]", default="auto", help="Where to run.  [default: auto]"
)
@options.format_option(("table", "json", "markdown"))
@options.output_option
def command(device: str, output_format: str, output: str) -> int:
    """Check the timers, verify and benchmark every built-in backend, and sum up for a bug report.

    Exits with 1 if a check fails, and with 2 if the device is not there.

    \b
    Example:
      embbench selftest --device cuda -o selftest.json
    """
    from embbench.cli.delivery import conclude
    from embbench.cli.output import Printable, emit
    from embbench.cli.progress import PrintedProgress
    from embbench.render.selftest_view import selftest_view
    from embbench.runner.selftest import selftest

    with blaming("--device"):
        device = parse_device(device)
    result, outcome = selftest(device, output, PrintedProgress(output_format))
    emit(Printable(result, lambda: selftest_view(result), list), output_format)
    return conclude(outcome) or (exits.OK if result.passed else exits.FAILED)
