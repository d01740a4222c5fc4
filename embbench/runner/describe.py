"""`params`: what is counted of a workload without allocating its tables."""

from dataclasses import dataclass

from embbench.runner.memory import check_params_fit
from embbench.runner.progress import Progress
from embbench.sources.load import WorkloadOptions, load, load_one
from embbench.sources.plans import plan_sharding
from embbench.sources.replay import first_batch
from embbench.workload.spec import Workload
from embbench.workload.summary import Params, Sharding


@dataclass(frozen=True)
class Described:
    params: dict[str, Params]  # by workload name
    notes: list[str]


def describe(options: WorkloadOptions) -> Described:
    workloads = load(options)
    notes = dict.fromkeys(note for workload in workloads for note in workload.notes)
    return Described({workload.name: _params_of(workload) for workload in workloads}, list(notes))


def describe_plan(options: WorkloadOptions, plan: str, progress: Progress) -> Sharding:
    workload = load_one(options)
    check_params_fit(workload)
    sharding = plan_sharding(workload, plan)
    for note in workload.notes:
        progress.say(note, "warning")
    return sharding


def _params_of(workload: Workload) -> Params:
    check_params_fit(workload)

    from embbench.params.reporter import report_params  # imports torch; bad input is refused first

    return report_params(workload, *first_batch(workload))
