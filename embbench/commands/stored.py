"""`show`, `compare` and `history`: reading stored reports. Nothing here imports torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from embbench.analysis.compare import comparison
from embbench.analysis.compare.narrowing import narrowed, renamed, renames
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.earlier_releases import with_typed_notes
from embbench.analysis.history.lineage import Ancestry
from embbench.analysis.history.series import History, build_history
from embbench.errors import UserError, brief
from embbench.options import repeated
from embbench.patterns import CaseFilter
from embbench.report.reading import read_report, read_reports
from embbench.report.records import Git, Report
from embbench.system.git import first_parent_line
from embbench.system.privacy import scrub


def show(path: Path, cases: CaseFilter) -> Report:
    return _narrowed([read_report(path)], cases)[0]


def history(folder: Path, judging: JudgeOptions) -> History:
    reports = _narrowed(read_reports(folder, recursive=True), judging.cases)
    return build_history(reports, judging, _ancestry(reports))


def read_sides(
    base: object, head: object, cases: CaseFilter
) -> tuple[comparison.Side, comparison.Side]:
    """A side is a report, a file or a folder, or a list of them to pool."""
    before, after = _reports(base, "base"), _reports(head, "head")
    new_names = renames(before, after)
    before = [renamed(report, new_names) for report in before]
    cases.check_each_matches([case.id for report in (*after, *before) for case in report.cases])
    cases = _for_both_backends(cases, before[0], after[0])
    before, after = ([narrowed(report, cases) for report in side] for side in (before, after))
    return (
        comparison.Side(_label(base, "base"), before, new_names),
        comparison.Side(_label(head, "head"), after),
    )


def _for_both_backends(cases: CaseFilter, base: Report, head: Report) -> CaseFilter:
    """Between the backend: sides of an `ab`, a case that is named brings its counterpart."""
    if not cases.patterns or not all(
        report.pairing and report.pairing.backend for report in (base, head)
    ):
        return cases
    both = [*base.cases, *head.cases]
    named = {(case.workload, case.phase) for case in both if cases.keeps(case.id)}
    return CaseFilter(tuple(case.id for case in both if (case.workload, case.phase) in named))


def _narrowed(reports: Sequence[Report], cases: CaseFilter) -> list[Report]:
    cases.check_each_matches([case.id for report in reports for case in report.cases])
    return [with_typed_notes(narrowed(report, cases)) for report in reports]


def _reports(given: object, name: str) -> list[Report]:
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
    return list(map(with_typed_notes, reports))


def _label(given: object, name: str) -> str:
    return scrub(str(given)) if isinstance(given, str | os.PathLike) else name


def _ancestry(reports: Sequence[Report]) -> Ancestry:
    """Reports name only their nearest parents, and the oldest name none."""
    head_line = first_parent_line(Path.cwd(), "HEAD")
    known = set(head_line)
    commits = {report.environment.git for report in reports if report.environment.git}
    if not any(Git.shortened(git.commit) in known for git in commits):
        return Ancestry()  # another repository, or none
    other_lines = []
    for git in commits:
        if not git.first_parents and Git.shortened(git.commit) not in known:
            other_lines.append(first_parent_line(Path.cwd(), git.commit))
            known.update(other_lines[-1])
    return Ancestry(head_line, other_lines)
