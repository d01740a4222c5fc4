"""`compare`: judge stored reports, and if asked, confirm the suspects."""

from embbench.analysis.compare import comparison
from embbench.analysis.compare.options import JudgeOptions
from embbench.commands.options import ConfirmOptions
from embbench.commands.stored import read_sides
from embbench.runner.progress import Progress


def compare(
    base: object,
    head: object,
    judging: JudgeOptions,
    confirming: ConfirmOptions,
    progress: Progress,
) -> comparison.Comparison:
    before, after = read_sides(base, head, judging.cases)
    if not confirming.confirm:
        return comparison.compare(before, after, judging)

    from embbench.commands.confirm import confirm  # judging alone needs none of its slow imports

    return confirm(before, after, judging, confirming.pairs, progress)
