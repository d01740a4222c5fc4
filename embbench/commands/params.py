"""`params`: what is counted of a workload without allocating its tables."""

from dataclasses import dataclass

from embbench.runner.memory import check_params_fit
from embbench.runner.progress import Progress
from embbench.sources.load import WorkloadOptions, load, load_for_ranks
from embbench.sources.plans import plan_sharding
from embbench.sources.traces.replay import typical_inputs
from embbench.workload.spec import Workload
from embbench.workload.summary import Params, Sharding

_EXPECTED = "A whole model's batch is not drawn: its bag sizes and rows are expected values."


@dataclass(frozen=True)
class Described:
    workloads: list[Workload]
    params: dict[str, Params]  # by workload name
    notes: list[str]


def asks_for_sharding(options: WorkloadOptions) -> bool:
    """With an owner, a plan asks for the params of that rank's part."""
    sweeps_owner = any(text.partition("=")[0].strip() == "owner" for text in options.sweeps)
    return bool(options.plan) and "owner" not in options.overrides and not sweeps_owner


def describe(options: WorkloadOptions, progress: Progress) -> Described:
    progress.begin("Counting the batches")
    workloads = load(options)
    notes = dict.fromkeys(note.text for workload in workloads for note in workload.notes)
    if any(workload.is_whole_model for workload in workloads):
        notes[_EXPECTED] = None
    params = {workload.name: _params_of(workload) for workload in workloads}
    progress.end_stage()
    return Described(workloads, params, list(notes))


def describe_plan(options: WorkloadOptions, progress: Progress) -> Sharding:
    workload = load_for_ranks(options)
    if not workload.is_whole_model:
        check_params_fit(workload)
    sharding = plan_sharding(workload, options.plan)
    for note in workload.notes:
        progress.say(note.text, "warning")
    return sharding


def _params_of(workload: Workload) -> Params:
    if not workload.is_whole_model:
        check_params_fit(workload)
    from embbench.params import reporter  # imports torch; bad input is refused first

    if workload.is_whole_model:
        return reporter.expected_params(workload)
    return reporter.report_params(workload, *typical_inputs(workload))
