"""`compare`: judge stored reports, and if asked, confirm the suspects."""

from dataclasses import replace

from embbench.analysis.compare import comparison
from embbench.analysis.compare.confirmation import gated_as_pairs
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.sizes import SizeComparison, feature_changes
from embbench.commands.options import ConfirmOptions
from embbench.commands.stored import Given, matched_sides, read_given
from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.report.stored_params import StoredParams
from embbench.runner.progress import Progress


def compare(
    base: object,
    head: object,
    judging: JudgeOptions,
    confirming: ConfirmOptions,
    progress: Progress,
) -> comparison.Comparison | SizeComparison:
    given = read_given(base, "base"), read_given(head, "head")
    if all(isinstance(side.stored[0], StoredParams) for side in given):
        if confirming.confirm or judging.cases.patterns:
            raise UserError(
                "--confirm and --case are for reports of times, but these files come from "
                "`params -o`"
            )
        return _compare_sizes(*given, judging)
    before, after = matched_sides(*given, judging.cases)
    if not confirming.confirm:
        return comparison.compare(before, after, judging)

    from embbench.commands.confirm import confirm  # judging alone needs none of its slow imports

    folders = [*given[1].folders, *given[0].folders]
    confirmed = confirm(before, after, folders, judging, confirming.pairs, progress)
    return gated_as_pairs(confirmed, strict=judging.strict)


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
    return SizeComparison(base.label, head.label, features, list(dict.fromkeys(caveats)))


def _one_params(side: Given) -> StoredParams:
    first, *others = side.stored
    if others or not isinstance(first, StoredParams):
        raise UserError(f"{side.label} holds several params, which cannot be pooled; give one")
    return first
