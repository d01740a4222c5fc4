"""`run`: load, plan, measure in rounds, save."""

from collections.abc import Sequence

from embbench.commands.answers import Front
from embbench.commands.options import MeasureOptions
from embbench.commands.saving import claimed, collect
from embbench.commands.selection import select
from embbench.launch.fork_server import Client
from embbench.runner.planning import announce, plan, with_early_batches
from embbench.runner.readiness import prepare_device
from embbench.runner.results import Results
from embbench.sources.load import load
from embbench.sources.options import WorkloadOptions
from embbench.worker.messages import Task


def run(front: Front, sources: WorkloadOptions, measuring: MeasureOptions, client: Client) -> int:
    front.begin("Preparing the workloads")
    tasks = select(load(sources), measuring)
    with claimed(front, tasks[0].workload.name) as files:
        results = planned(client, tasks, front)
        outcome = collect([results], files, front)
    return outcome.conclude(front)


def planned(client: Client, tasks: Sequence[Task], front: Front) -> Results:
    tasks = with_early_batches(tasks)
    device = prepare_device(client, tasks[0].settings, [task.backend for task in tasks])
    results = plan(client, tasks, device)
    results.check_something_can_run()
    announce(results, tasks[0].settings, front)
    return results
