"""`show`, `compare` and `history`: reading stored reports. Nothing here imports torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from embbench import exits
from embbench.analysis.compare import comparison
from embbench.analysis.compare.confirmation import gated_as_pairs
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.sides import Side, narrowed
from embbench.analysis.compare.sizes import SizeComparison, feature_changes
from embbench.analysis.history import Ancestry, History, build_history
from embbench.analysis.models import model_times, with_totals
from embbench.analysis.upgrade import upgrade
from embbench.commands.answers import Answer, Front, of_comparison, of_params, of_report
from embbench.commands.options import ConfirmOptions
from embbench.errors import UserError, brief
from embbench.lists import distinct
from embbench.notes import InputNote
from embbench.options import repeated
from embbench.patterns import chosen_ids
from embbench.render.views.history import history_rows, history_view
from embbench.render.views.size_comparison import size_comparison_rows, size_comparison_view
from embbench.report.reading import read_all, read_stored
from embbench.report.records import Git, Report
from embbench.report.stored_params import StoredParams
from embbench.system.git import first_parent_line
from embbench.system.privacy import without_folders_of_user

Stored = Report | StoredParams


def show(front: Front, path: str, judging: JudgeOptions) -> int:
    stored = upgrade(read_stored(Path(path)))
    if isinstance(stored, StoredParams):
        front.deliver(of_params(stored, front, {}))
        return exits.OK
    if judging.cases:
        (report,) = _narrowed([stored], judging.cases)
        stored = replace(report, models=model_times(report))
    front.deliver(of_report(stored, front, path))
    return exits.OK


def history(front: Front, folder: str, judging: JudgeOptions) -> int:
    stored = _only_reports(list(map(upgrade, read_all(Path(folder), recursive=True))))
    reports = _narrowed(list(map(with_totals, stored)), judging.cases)
    front.deliver(of_history(build_history(reports, judging, _ancestry(reports)), front))
    return exits.OK


def of_history(history: History, front: Front) -> Answer:
    view = partial(history_view, history, details=front.details)
    return Answer(history, view, partial(history_rows, history))


def of_sizes(sizes: SizeComparison, front: Front) -> Answer:
    return Answer(sizes, partial(size_comparison_view, sizes), partial(size_comparison_rows, sizes))


@dataclass(frozen=True)
class Given:
    """One side of `compare`, as it was read."""

    label: str
    stored: list[Stored]
    folders: list[Path]  # that its files lie in


def read_given(given: object, name: str) -> Given:
    """A side is a report, params, a file or a folder, or a list of reports to pool."""
    stored: list[Stored] = []
    folders = [Path()]
    for item in repeated(given):
        if isinstance(item, Stored):
            stored.append(item)
        elif isinstance(item, str | os.PathLike):
            stored += map(upgrade, read_all(Path(item)))
            folders.append(Path(item) if os.path.isdir(item) else Path(item).parent)
        else:
            raise UserError(f"{name}: {brief(item)} is neither a report nor a path")
    if not stored:
        raise UserError(f"{name} holds no report")
    return Given(
        without_folders_of_user(str(given)) if isinstance(given, str | os.PathLike) else name,
        stored,
        folders,
    )


def _narrowed(reports: list[Report], patterns: Sequence[str]) -> list[Report]:
    kept = chosen_ids(patterns, [case.id for report in reports for case in report.cases])
    return [narrowed(report, kept) for report in reports]


def _only_reports(stored: Sequence[Stored]) -> list[Report]:
    reports = [item for item in stored if isinstance(item, Report)]
    if len(reports) < len(stored):
        raise UserError(
            "params hold no times, so a file of `params -o` can be compared only with another one"
        )
    return reports


def _ancestry(reports: Sequence[Report]) -> Ancestry:
    """Asks git for the commits' order, since a report names at most its nearest parents."""
    head_line = first_parent_line(Path.cwd(), "HEAD")
    known = set(head_line)
    commits = {report.git for report in reports if report.git}
    if not any(Git.shortened(git.commit) in known for git in commits):
        return Ancestry()  # another repository, or none
    other_lines = []
    for git in commits:
        if not git.first_parents and Git.shortened(git.commit) not in known:
            other_lines.append(first_parent_line(Path.cwd(), git.commit))
            known.update(other_lines[-1])
    return Ancestry(head_line, other_lines)


def compare(
    front: Front, base: object, head: object, judging: JudgeOptions, options: ConfirmOptions
) -> int:
    given = read_given(base, "base"), read_given(head, "head")
    if all(isinstance(side.stored[0], StoredParams) for side in given):
        if options.confirm or judging.cases:
            raise UserError("--confirm and --case are for reports of times, and these are params")
        sizes = _compare_sizes(*given, judging)
        front.deliver(of_sizes(sizes, front))
        return sizes.exit_code
    before, after = (Side(side.label, _only_reports(side.stored)) for side in given)
    result = comparison.compare(before, after, judging)
    if options.confirm:
        from embbench.commands.ab import confirm  # judging alone needs none of its imports

        folders = [*given[1].folders, *given[0].folders]
        result = confirm(result, before, after, folders, judging, options, front)
        result = gated_as_pairs(result, strict=judging.strict)
    front.deliver(of_comparison(result, front))
    return result.gate.exit_code


def _compare_sizes(base: Given, head: Given, judging: JudgeOptions) -> SizeComparison:
    before, after = map(_one_params, (base, head))
    sides = before.workloads, after.workloads
    # A whole model's features keep their names when the sharding plan changes.
    if all(side.models or len(side.workloads) == 1 for side in (before, after)):
        sides = before.models or before.workloads, after.models or after.workloads
    features = feature_changes(*sides, judging.tolerances)
    judging.tolerances.check_all_match([feature.name for feature in features])
    caveats = [
        replace(note, text=f"{side.label}: {note.text}")
        for side, stored in ((base, before), (head, after))
        for note in stored.caveats
    ]
    ranks = [max(params.ranks for params in side.values()) for side in sides]
    if ranks[0] != ranks[1]:
        caveats.append(InputNote.OTHER_RANKS.note(base=ranks[0], head=ranks[1]))
    return SizeComparison(base.label, head.label, features, distinct(caveats))


def _one_params(side: Given) -> StoredParams:
    first, *others = side.stored
    if others or not isinstance(first, StoredParams):
        raise UserError(f"{side.label} holds several params, which cannot be pooled; give one")
    return first
