from embbench import exits
from embbench.cli import options
from embbench.commands.options import SELFTEST
from embbench.report.settings import Settings


@options.command("selftest", "--device cuda -o selftest.json")
@options.declared("settings", SELFTEST)
@options.printing_options(("table", "json", "markdown"))
@options.output_option
def command(settings: Settings, printing: options.OutputOptions, output: str) -> int:
    """Check the timers, verify and benchmark every built-in backend, and sum up for a bug report.

    Exits with 1 if a check fails, and with 2 if the device is not there.
    """
    from embbench.cli.delivery import conclude
    from embbench.cli.output import emit
    from embbench.cli.progress import PrintedProgress
    from embbench.commands.selftest.command import selftest
    from embbench.render.views.selftest import selftest_view

    progress = PrintedProgress(printing.format)
    progress.begin("Checking the timers and the backends")
    result, outcome = selftest(settings.device, output, progress)
    progress.end_stage()
    emit(printing, result, lambda: selftest_view(result, details=printing.details))
    return conclude(outcome) or (exits.OK if result.passed else exits.FAILED)
