"""Every command, declared once. The command line makes its flags from these, and the Python API
its keywords. A body is imported only when it runs, so that --help, `show`, `compare` and `history`
start without torch.
"""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from embbench.analysis.compare.options import JudgeOptions
from embbench.commands.answers import Front
from embbench.commands.options import (
    ConfirmOptions,
    DistOptions,
    ExplainOptions,
    MeasureOptions,
    PairOptions,
)
from embbench.options import OptionGroup
from embbench.report.settings import Settings
from embbench.sources.options import WorkloadOptions
from embbench.workload.spec import FIELDS

_TEXT_FORMATS = ("table", "json", "markdown")
_PAGE_FORMATS = (*_TEXT_FORMATS, "csv", "html")
_REPORT_FORMATS = (*_PAGE_FORMATS, "github-benchmark", "bencher", "bencher-v1")
_SOURCES = OptionGroup(WorkloadOptions(), "Shape")
_REPORT_FILE = "The file or folder to save the report in.  [default: a new file under results/]"


@dataclass(frozen=True)
class Command:
    """Its body takes the front, the arguments, the sources if it has any, and each group of
    options, in that order. It delivers an answer, and returns the exit code.
    """

    body: str  # as module:function, in this package
    help: str
    examples: Sequence[str]  # of its arguments and flags
    arguments: Sequence[str] = ()
    sources: OptionGroup[WorkloadOptions] | None = None
    options: Sequence[OptionGroup[Any]] = ()
    takes_a_client: bool = False  # last, for workers under the settings of its last options
    # The rest is for the command line alone.
    output: str | None = None  # the help of -o
    formats: Sequence[str] = _PAGE_FORMATS
    has_details: bool = True  # as a flag that only shows more; elsewhere it measures more too
    common: str = ""  # the flags that most people need

    def keywords(self) -> list[str]:
        return [keyword for group in self.options for keyword in group.declared()]

    def parse(self, workloads: Sequence[str], given: Mapping[str, Any]) -> list[Any]:
        """What the body takes after the front. `given` holds the arguments and flags by name."""
        parsed = [given[name] for name in self.arguments]
        if self.sources:
            taken = self.keywords()  # the --trace of `explain` is not the field of that name
            fields = {
                name: os.fspath(value) if isinstance(value, os.PathLike) else value
                for name in FIELDS
                if name not in taken and (value := given.get(name)) is not None
            }
            parsed.append(replace(self.sources.parse(given), sources=workloads, overrides=fields))
        return parsed + [group.parse(given) for group in self.options]

    def run(self, front: Front, *parsed: Any) -> int:
        from embbench.textfile import listing_reads  # which --help does not need

        with ExitStack() as stack:
            front.inputs = stack.enter_context(listing_reads())
            if self.takes_a_client:  # its server imports torch while this process imports the body
                from embbench.launch.workers import start_client

                client = start_client(parsed[-1].settings.threads, parsed[-1].verbose)
                parsed += (stack.enter_context(client),)
            return int(pkgutil.resolve_name(f"embbench.commands.{self.body}")(front, *parsed))


run = Command(
    "run:run",
    """Verify and time kernels, print tables and save a report.

    WORKLOAD is a preset (see `embbench list`), or a file of your own: a table or log of batch
    sizes, a spec, a report, a capture, saved batches, an FBGEMM config, TorchRec's planner
    statistics or a Kineto trace. Flags override what it says. If you give neither a WORKLOAD nor
    batch sizes, the preset `small` runs.
    """,
    [
        "--batch-sizes '512,64;8,2048' -o sizes.json",
        "sizes.csv --backend torch --sweep dim=32,128",
        "criteo-kaggle --max-rows 200000",
        "planner.log --sweep owner=0-7 --batch-size 8 --max-rows 10000",
    ],
    sources=_SOURCES,
    options=[OptionGroup(MeasureOptions(), "Measuring")],
    output=_REPORT_FILE,
    formats=_REPORT_FORMATS,
    common="--batch-sizes --rows --dim --bag-size --sweep --backend --phase --device --format -o",
    takes_a_client=True,
)

explain = Command(
    "explain.command:explain",
    """Find what each table costs, which rank is slowest, and whether VBE pays.

    WORKLOAD may be a whole model: a capture's folder, a Kineto trace, or planner statistics.
    embbench.planner() hands the saved costs to TorchRec's planner.
    """,
    ["small --backend torch", "captures/ --owner 0"],
    sources=_SOURCES,
    options=[OptionGroup(ExplainOptions(), "Measuring", without=("case",))],
    output=_REPORT_FILE,
    common="--batch-sizes --owner --step --backend --phase --details --format -o",
    takes_a_client=True,
    has_details=False,
)

dist = Command(
    "dist:dist",
    """Place the tables on real ranks, exchange their outputs, and find the straggler.

    The matrix needs a column for each rank. Without --plan, the tables are balanced, or stay where
    a captured job or planner statistics had them. Across machines, start it as
    `torchrun ... -m embbench dist ...`.
    """,
    ["captures/", "small --nproc 4 --plan column-wise"],
    sources=replace(_SOURCES, without=("sweep",)),
    options=[OptionGroup(DistOptions(), "Measuring", without=("case",))],
    output=_REPORT_FILE,
    formats=_REPORT_FORMATS,
    common="--nproc --plan --batch-sizes --backend --phase --device --format -o",
)

params = Command(
    "params:params",
    """Statistics of batch sizes over every step, feature and rank. No tables are allocated.

    WORKLOAD is anything that `run` takes. With --plan, it shows how much work and traffic each
    rank would get. --format fbgemm writes the workload as a TBEDataConfig.
    """,
    [
        "--batch-sizes '[[1,2],[3,4]]'",
        "train.log -o this-week.json",
        "rank0.log rank1.log --format html > sizes.html",
    ],
    sources=_SOURCES,
    output="Save the statistics for `compare`, or a plan for --plan.",
    formats=(*_PAGE_FORMATS, "fbgemm"),
    common="--batch-sizes --step --match --restarted --plan --details --format -o",
)

ab = Command(
    "ab:ab",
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
    """,
    [
        "git:main git:HEAD suite.toml --backend my_kernel.py:pooled",
        "set:weights_dtype=fp32 set:weights_dtype=fp16 --backend torch",
    ],
    arguments=("base", "head"),
    sources=_SOURCES,
    options=[
        OptionGroup(PairOptions(), "Measuring"),
        OptionGroup(JudgeOptions(), "Judging", without=("case",)),
    ],
    output="A folder for base.json and head.json, or NAME.json for two files.  "
    "[default: a new folder under results/]",
    has_details=False,
    common="--backend --phase --batch-sizes --tolerance --processes --build --details --format -o",
)

compare = Command(
    "stored:compare",
    """Say whether the report HEAD is slower than the report BASE.

    BASE and HEAD may be folders of reports, which are pooled. --confirm measures the doubtful cases
    again, side by side. The exit code is 1 if a case is slower, fails or is missing in HEAD, and 3
    if one looks slower without proof, or the reports are too incomplete to tell.

    Given two files of `params -o`, it says which features grew or shrank, and exits with 1 if
    any did.
    """,
    ["base.json head.json --tolerance 10", "yesterday.json today.json --confirm"],
    arguments=("base", "head"),
    options=[
        OptionGroup(JudgeOptions(), "Judging"),
        # The device, the threads, the cache mode and the cases are those of the reports.
        OptionGroup(
            ConfirmOptions(),
            "Confirming",
            only=("confirm", "build", "processes", "time", "timeout"),
        ),
    ],
)

history = Command(
    "stored:history",
    """Follow each case through the reports in FOLDER and below it, and say where it changed.""",
    ["reports/ --format html > history.html"],
    arguments=("folder",),
    options=[OptionGroup(JudgeOptions(), "Judging", without=("strict", "allow_different"))],
)

show = Command(
    "stored:show",
    """Print a stored report or stored params again, in any format.""",
    ["report.json --case '*/step' --format markdown"],
    arguments=("report",),
    options=[OptionGroup(JudgeOptions(), "Options", only=("case",))],
    formats=_REPORT_FORMATS,
)

listing = Command(
    "answers:list_names",
    """List the presets and backends.""",
    ["--format json"],
    formats=(*_TEXT_FORMATS, "csv"),
    has_details=False,
)

doctor = Command(
    "doctor:doctor",
    """Check the installation. Exits with 1 if it needs a fix, and gives the command for that.""",
    [""],
    formats=_TEXT_FORMATS,
    has_details=False,
)

selftest = Command(
    "selftest:selftest",
    """Check the timers, verify and benchmark every built-in backend, and sum up for a bug report.

    Exits with 1 if a check fails, and with 2 if the device is not there.
    """,
    ["--device cuda -o selftest.json"],
    options=[OptionGroup(Settings(), "Options", only=("device",))],
    output=_REPORT_FILE,
    formats=_TEXT_FORMATS,
)
