"""The Python API. Keywords are the flags' names with underscores; a repeatable flag takes a list.

These functions print nothing, save nothing without `output`, and raise UserError for bad input.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from embbench.analysis.caveats import with_typed_notes
from embbench.analysis.compare.verdicts import JudgeOptions
from embbench.api.results import Comparison, Params, Report, Sharding, Suite
from embbench.commands import ab as ab_command
from embbench.commands import compare as compare_command
from embbench.commands import params as params_command
from embbench.commands import run as run_command
from embbench.commands.options import (
    AB_DEFAULTS,
    CONFIRM_FLAGS,
    SETTING_FLAGS,
    ConfirmOptions,
    MeasureOptions,
    repeated,
)
from embbench.commands.saving import Outcome
from embbench.errors import UserError, suggestion
from embbench.report import records
from embbench.report.reading import read_report
from embbench.runner.progress import Progress
from embbench.sources.load import WorkloadOptions
from embbench.workload.spec import FIELDS
from embbench.workload.sweeps import sweep_texts

FilePath = str | os.PathLike[str]
Workloads = FilePath | Sequence[FilePath]
Reports = records.Report | FilePath | Sequence[records.Report | FilePath]

_WORKLOAD = (*FIELDS, "sweep", "plan")
_MEASURING = (*SETTING_FLAGS, "backend", "phase", "case", "verbose")
_JUDGING = ("tolerance", "strict", "allow_different", "metric")


def run(*workloads: Workloads, output: FilePath | None = None, **keywords: Any) -> Report:
    """Verify and time kernels on presets or files, as `embbench run` does.

    A kernel that fails is a case with the status "failed", not an exception.
    """
    fields, measuring = _split(keywords, _WORKLOAD, _MEASURING)
    outcome = run_command.run(
        _workload_options(workloads, fields),
        MeasureOptions.parse(records.Settings(), **measuring),
        _text(output),
        Progress(),
    )
    return _reports(outcome)[0]


def ab(
    base: str,
    head: str,
    *workloads: Workloads,
    build: str | None = None,
    output: FilePath | None = None,
    **keywords: Any,
) -> Comparison:
    """Measure two sides in turn and judge them, as `embbench ab` does."""
    fields, measuring, judging = _split(keywords, _WORKLOAD, _MEASURING, _JUDGING)
    judge_options = _judge_options(judging)
    result = ab_command.ab(
        ab_command.SideOptions(str(base), str(head), build),
        _workload_options(workloads, fields),
        MeasureOptions.parse(AB_DEFAULTS, **measuring),
        judge_options,
        _text(output),
        Progress(),
    )
    reports = tuple(_reports(result.outcome))
    assert result.comparison, "only an interrupted run has none"
    return Comparison(**vars(result.comparison), reports=reports)


def compare(
    base: Reports,
    head: Reports,
    *,
    confirm: bool = False,
    build: str | None = None,
    **keywords: Any,
) -> Comparison:
    """Judge reports, files or folders, as `embbench compare` does. A list of them is pooled."""
    judging, measuring = _split(keywords, (*_JUDGING, "case"), CONFIRM_FLAGS)
    judge_options = _judge_options(judging)
    confirming = ConfirmOptions.parse(confirm=confirm, build=build, **measuring)
    found = compare_command.compare(base, head, judge_options, confirming, Progress())
    return Comparison(**vars(found))


def describe(
    *workloads: Workloads, plan: FilePath | None = None, **keywords: Any
) -> Params | Suite | Sharding:
    """What `embbench params` prints: of one workload, of several, or of one under a `plan`."""
    (fields,) = _split(keywords | {"plan": plan}, _WORKLOAD)
    options = _workload_options(workloads, fields)
    if params_command.asks_for_sharding(options):
        return Sharding(**vars(params_command.describe_plan(options, Progress())))
    described = params_command.describe(options, Progress())
    found = {
        name: Params(**vars(params), name=name, notes=described.notes)
        for name, params in described.params.items()
    }
    return Suite(found) if len(found) > 1 else found.popitem()[1]


def load_report(path: FilePath) -> Report:
    return Report(**vars(with_typed_notes(read_report(Path(path)))))


def _split(keywords: dict[str, Any], *groups: Sequence[str]) -> list[dict[str, Any]]:
    known = [name for group in groups for name in group]
    for name in keywords:
        if name not in known:
            raise UserError(f"{name!r} is not a keyword here. {suggestion(name, known)}")
    given = {name: value for name, value in keywords.items() if value is not None}
    return [{name: given[name] for name in group if name in given} for group in groups]


def _workload_options(workloads: Sequence[Workloads], fields: dict[str, Any]) -> WorkloadOptions:
    sources = tuple(str(source) for given in workloads for source in repeated(given))
    sweeps = sweep_texts(fields.pop("sweep", ()))
    plan = _text(fields.pop("plan", None))
    if isinstance(fields.get("batch_sizes"), os.PathLike):
        fields["batch_sizes"] = os.fspath(fields["batch_sizes"])
    return WorkloadOptions(sources, fields, sweeps, plan)


def _judge_options(keywords: dict[str, Any]) -> JudgeOptions:
    tolerance = [str(value) for value in repeated(keywords.pop("tolerance", ()))]
    case = [str(value) for value in repeated(keywords.pop("case", ()))]
    return JudgeOptions.parse(tolerance=tolerance, case=case, **keywords)


def _text(path: FilePath | None) -> str | None:
    return None if path is None else os.fspath(path)


def _reports(outcome: Outcome) -> list[Report]:
    if outcome.is_interrupted:
        raise KeyboardInterrupt
    outcome.check_saved()
    return [Report(**vars(report)) for report in outcome.reports]
