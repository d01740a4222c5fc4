"""Progress on stderr: a bar on a terminal, and in a log a line for each stage."""

import sys

import rich.progress

from embbench.cli.output import say
from embbench.render.blocks import Tone, printable
from embbench.render.terminal import console_for
from embbench.runner.progress import Progress

_FORMATS_WITH_WARNINGS = ("table", "markdown", "html")


class PrintedProgress(Progress):
    def __init__(self, report_format: str | None = None) -> None:
        """Warnings are not said early if a report in `report_format` is going to show them."""
        self._warns_early = report_format not in _FORMATS_WITH_WARNINGS
        self._stage = ""
        self._bar: rich.progress.Progress | None = None

    def say(self, message: str, tone: Tone = "plain") -> None:
        say(message, tone)

    def warn_early(self, warning: str) -> None:
        if self._warns_early:
            say(warning, "warning")

    def advance(self, stage: str, detail: str, share_done: float) -> None:
        if sys.stderr.isatty():
            bar = self._bar = self._bar or _started_bar()
            doing = printable(f"{stage}: {detail}")
            bar.update(bar.task_ids[0], description=doing, completed=share_done, refresh=True)
        elif stage != self._stage:
            say(f"Measuring, {stage}")
        self._stage = stage

    def end_stage(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


def _started_bar() -> rich.progress.Progress:
    bar = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console_for(sys.stderr),
        transient=True,
        auto_refresh=False,  # a refresh thread would compete with the kernel for a core
    )
    bar.add_task("", total=1)
    bar.start()
    return bar
