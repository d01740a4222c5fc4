from typing import TYPE_CHECKING

import click

from embbench.analysis.compare.options import JudgeOptions
from embbench.cli import options
from embbench.commands.options import AB, AB_JUDGING, PairOptions

if TYPE_CHECKING:
    from embbench.sources.load import WorkloadOptions


@options.command(
    "ab",
    "git:main git:HEAD suite.toml --backend my_kernel.py:pooled",
    "set:weights_dtype=fp32 set:weights_dtype=fp16 --backend torch",
    common="--backend --phase --batch-sizes --tolerance --processes --build --format -o",
)
@click.argument("base")
@click.argument("head")
@options.workload_options()
@options.declared("pairs", AB)
@options.declared("judging", AB_JUDGING)
@options.option(
    "Judging",
    "--bisect",
    is_flag=True,
    help="Exit codes for `git bisect run`: 1 slower, 0 not slower, 125 if undecided or broken.",
)
@options.printing_options(options.PAGE_FORMATS)
@options.option(
    "Output",
    "-o",
    "--output",
    metavar="PATH",
    help="A folder for base.json and head.json, or NAME.json for two files.",
)
def command(
    base: str,
    head: str,
    workloads: "WorkloadOptions",
    pairs: PairOptions,
    judging: JudgeOptions,
    bisect: bool,
    printing: options.OutputOptions,
    output: str | None,
) -> int:
    """Time BASE and HEAD side by side on the same inputs, and say whether HEAD is slower.

    \b
    BASE and HEAD are each one of:
      git:REV          a commit of the current repository
      python:PATH      another Python environment, which need not have embbench
      backend:NAME     a backend
      env:NAME=VALUE   an environment variable
      set:FIELD=VALUE  a workload flag
      set:plan=PLAN    a --plan, which is judged by its slowest rank

    The exit code is 1 if a case is slower, fails or is missing in HEAD. It is 0 if no case can be
    slower by more than twice the tolerance, and 3 if the noise leaves that open.
    """
    from embbench.cli.delivery import announce_saved
    from embbench.cli.progress import PrintedProgress
    from embbench.cli.verdicts import bisect_code, deliver_comparison
    from embbench.commands.ab import ab
    from embbench.render.views.rerun import rerun_lines
    from embbench.report.writing import DEFAULT_FOLDER, new_path
    from embbench.system.privacy import scrub

    output = output or str(new_path(DEFAULT_FOLDER, "ab", suffix=""))
    result = ab(base, head, workloads, pairs, judging, output, PrintedProgress())
    if result.comparison is None:
        announce_saved(result.outcome)
        raise KeyboardInterrupt
    saved, head_report = result.outcome.saved, result.outcome.reports[1]
    build = pairs.build and scrub(pairs.build)
    reruns = {
        case.id: rerun_lines(head_report, case, str(saved[1]), build)
        for case in head_report.cases
        if case.status == "failed" and len(saved) == 2
    }
    code = deliver_comparison(result.comparison, printing, reruns)
    announce_saved(result.outcome)
    return bisect_code(result.comparison) if bisect else code
