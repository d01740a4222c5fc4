"""`run`: load, schedule, measure in rounds, save."""

from collections.abc import Sequence

from embbench.commands.options import MeasureOptions
from embbench.commands.saving import Outcome, claimed, collect, report_path
from embbench.commands.selection import Selection, select
from embbench.launch import fork_server
from embbench.launch.client import Client
from embbench.report.writing import ReportFile
from embbench.runner.planning import announce, make_schedule
from embbench.runner.progress import Progress
from embbench.runner.results import Results
from embbench.runner.rounds import Advance, Team, run_rounds
from embbench.sources.load import WorkloadOptions, load
from embbench.textfile import listing_reads


def run(
    workloads: WorkloadOptions, measuring: MeasureOptions, output: str | None, progress: Progress
) -> Outcome:
    with fork_server.start_client(measuring.settings.threads, verbose=measuring.verbose) as client:
        progress.begin("Preparing the workloads")
        with listing_reads() as inputs:
            selection = select(load(workloads), measuring)
        paths = report_path(output, selection.request.workloads[0].name)
        with claimed(paths, inputs) as files:
            return measure(client, scheduled(client, selection, progress), files, progress)


def scheduled(client: Client, selection: Selection, progress: Progress) -> Results:
    results = Results(selection.applied_to(make_schedule(client, selection.request)))
    results.check_something_can_run()
    announce(results.schedule, selection.request, progress)
    return results


def measure(
    client: Client,
    results: Results,
    files: Sequence[ReportFile],
    progress: Progress,
    *,
    goes_on: bool = False,
) -> Outcome:
    """With `goes_on`, the caller has more to add, so the report is saved as incomplete."""

    def work(advance: Advance) -> None:
        run_rounds(client, results, Team(), advance)
        results.complete &= not goes_on

    return collect([results], files, work, progress)
