"""The Python API. Keywords are the flags' names with underscores; a repeatable flag takes a list.

These functions print nothing, save nothing without `output`, and raise UserError for bad input.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, overload

from embbench.analysis.compare.sizes import SizeComparison
from embbench.analysis.upgrade import upgrade
from embbench.api.ranks import run_on_ranks
from embbench.api.results import (
    ComparisonResult,
    DescribedResult,
    HistoryResult,
    ParamsResult,
    ReportResult,
    ShardingResult,
    SizeComparisonResult,
    SuiteResult,
)
from embbench.commands import ab as ab_command
from embbench.commands import params as params_command
from embbench.commands import run as run_command
from embbench.commands import stored
from embbench.commands.explain import command as explain_command
from embbench.commands.options import AB, AB_JUDGING, COMPARE, CONFIRM, DIST, EXPLAIN, HISTORY, RUN
from embbench.commands.saving import Outcome
from embbench.errors import UserError, blaming, suggestion
from embbench.options import OptionGroup, repeated
from embbench.report import records
from embbench.report.reading import read_report
from embbench.report.stored_params import StoredParams
from embbench.runner.progress import Progress
from embbench.sources.entries import Reading
from embbench.sources.load import WorkloadOptions
from embbench.workload.spec import FIELDS
from embbench.workload.sweeps import sweep_texts
from embbench.workload.values import boolean

T = TypeVar("T")
FilePath = str | os.PathLike[str]
Workloads = FilePath | Sequence[FilePath]
Reports = DescribedResult | records.Report | FilePath | Sequence[records.Report | FilePath]

_WORKLOAD = (*FIELDS, "sweep", "plan", "match", "restarted")


def run(*workloads: Workloads, output: FilePath | None = None, **keywords: Any) -> ReportResult:
    """Verify and time kernels on presets or files, as `embbench run` does.

    A kernel that fails is a case with the status "failed", not an exception.
    """
    _check_known(keywords, RUN, also=_WORKLOAD)
    sources = _workload_options(workloads, keywords)
    return _reports(run_command.run(sources, _parsed(RUN, keywords), _text(output), Progress()))[0]


def explain(
    workload: Workloads | None = None,
    *more: Workloads,
    output: FilePath | None = None,
    **keywords: Any,
) -> ReportResult:
    """Run a workload or a model and take it apart, as `embbench explain` does."""
    _check_known(keywords, EXPLAIN, also=_WORKLOAD)
    options = _parsed(EXPLAIN, keywords)
    keywords.pop("trace", None)  # here it is the flag, and not the field of a spec
    sources = _workload_options([*repeated(workload), *more], keywords)
    return _reports(explain_command.explain(sources, options, _text(output), Progress()))[0]


def dist(
    workload: Workloads | None = None,
    *more: Workloads,
    output: FilePath | None = None,
    **keywords: Any,
) -> ReportResult:
    """Measure on `nproc` local ranks, as `embbench dist` does."""
    _check_known(keywords, DIST, also=_WORKLOAD)
    sources = _workload_options([*repeated(workload), *more], keywords)
    return ReportResult(**vars(run_on_ranks(sources, _parsed(DIST, keywords), _text(output))))


def ab(
    base: str, head: str, *workloads: Workloads, output: FilePath | None = None, **keywords: Any
) -> ComparisonResult:
    """Measure two sides in turn and judge them, as `embbench ab` does."""
    _check_known(keywords, AB, AB_JUDGING, also=_WORKLOAD)
    result = ab_command.ab(
        str(base),
        str(head),
        _workload_options(workloads, keywords),
        _parsed(AB, keywords),
        _parsed(AB_JUDGING, keywords),
        _text(output),
        Progress(),
    )
    reports = tuple(_reports(result.outcome))
    assert result.comparison, "only an interrupted run has none"
    return ComparisonResult(**vars(result.comparison), reports=reports)


@overload
def compare(base: records.Report, head: records.Report, **keywords: Any) -> ComparisonResult: ...
@overload
def compare(base: Reports, head: Reports, **keywords: Any) -> Any: ...  # a path may hold params
def compare(base: Reports, head: Reports, **keywords: Any) -> Any:
    """Judge reports or params, as `embbench compare` does. A list of reports is pooled."""
    _check_known(keywords, COMPARE, CONFIRM)
    judging, confirming = _parsed(COMPARE, keywords), _parsed(CONFIRM, keywords)
    sides = [
        side.described.stored if isinstance(side, DescribedResult) else side
        for side in (base, head)
    ]
    result = stored.compare(sides[0], sides[1], judging, confirming, Progress())
    if isinstance(result, SizeComparison):
        return SizeComparisonResult(**vars(result))
    return ComparisonResult(**vars(result))


def history(folder: FilePath, **keywords: Any) -> HistoryResult:
    """Follow each case through the reports in a folder, as `embbench history` does."""
    _check_known(keywords, HISTORY)
    return HistoryResult(**vars(stored.history(Path(folder), _parsed(HISTORY, keywords))))


def describe(
    *workloads: Workloads, output: FilePath | None = None, **keywords: Any
) -> ParamsResult | SuiteResult | ShardingResult:
    """What `embbench params` prints: of one workload, of several, or of one under a `plan`."""
    _check_known(keywords, also=_WORKLOAD)
    options = _workload_options(workloads, keywords)
    if params_command.asks_for_sharding(options):
        return ShardingResult(
            **vars(params_command.describe_plan(options, _text(output), Progress()))
        )
    described = params_command.describe(options, _text(output), Progress())
    by_name = {}
    for workload, (name, params) in zip(
        described.workloads, described.stored.workloads.items(), strict=True
    ):
        alone = params_command.Described(
            [workload], StoredParams({name: params}, described.stored.caveats)
        )
        by_name[name] = ParamsResult(**vars(params), name=name, described=alone)
    if len(by_name) == 1:
        return replace(by_name.popitem()[1], described=described)
    return SuiteResult(workloads=by_name, described=described)


def load_report(path: FilePath) -> ReportResult:
    return ReportResult(**vars(upgrade(read_report(Path(path)))))


def _check_known(
    keywords: dict[str, Any], *groups: OptionGroup[Any], also: Sequence[str] = ()
) -> None:
    known = [*also, *(keyword for group in groups for keyword in group.declared())]
    for name in keywords:
        if name not in known:
            raise UserError(f"{name!r} is not a keyword here. {suggestion(name, known)}")


def _parsed(group: OptionGroup[T], keywords: dict[str, Any]) -> T:
    return group.parse(**{keyword: keywords.get(keyword) for keyword in group.declared()})


def _workload_options(workloads: Sequence[Workloads], keywords: dict[str, Any]) -> WorkloadOptions:
    fields = {name: keywords[name] for name in _WORKLOAD if keywords.get(name) is not None}
    sources = tuple(str(source) for given in workloads for source in repeated(given))
    sweeps = sweep_texts(fields.pop("sweep", ()))
    plan = _text(fields.pop("plan", None))
    match = fields.pop("match", None)
    with blaming("--restarted"):
        restarted = boolean(fields.pop("restarted", False))
    reading = Reading(None if match is None else str(getattr(match, "pattern", match)), restarted)
    if isinstance(fields.get("batch_sizes"), os.PathLike):
        fields["batch_sizes"] = os.fspath(fields["batch_sizes"])
    return WorkloadOptions(sources, fields, sweeps, plan, reading)


def _text(path: FilePath | None) -> str | None:
    return None if path is None else os.fspath(path)


def _reports(outcome: Outcome) -> list[ReportResult]:
    if outcome.is_interrupted:
        raise KeyboardInterrupt
    outcome.check_saved()
    return [ReportResult(**vars(report)) for report in outcome.reports]
