"""`compare` and `history`: judging stored reports. Nothing here imports torch."""

import os
from pathlib import Path

from embbench.analysis import comparison
from embbench.analysis.history import History, build_history
from embbench.analysis.verdicts import JudgeOptions
from embbench.errors import UserError, brief
from embbench.report.reading import read_reports
from embbench.report.records import Report
from embbench.runner.options import repeated


def compare(base: object, head: object, judging: JudgeOptions) -> comparison.Comparison:
    """A side is a report, a file or a folder, or a list of them to pool."""
    return comparison.compare(_side(base, "base"), _side(head, "head"), judging)


def history(folder: Path, judging: JudgeOptions) -> History:
    return build_history(read_reports(folder, recursive=True), judging)


def _side(given: object, name: str) -> comparison.Side:
    reports: list[Report] = []
    for item in repeated(given):
        if isinstance(item, Report):
            reports.append(item)
        elif isinstance(item, str | os.PathLike):
            reports += read_reports(Path(item))
        else:
            raise UserError(f"{name}: {brief(item)} is neither a report nor a path")
    if not reports:
        raise UserError(f"{name} holds no report")
    is_path = isinstance(given, str | os.PathLike)
    return comparison.Side(str(given) if is_path else name, reports)
