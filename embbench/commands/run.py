"""`run`, whose steps the other commands share: choose the cases, plan, measure and save them.

Reports are saved as their results arrive, and however the work ends.
"""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path

from embbench import exits
from embbench.analysis.models import total_name
from embbench.backends.registry import DEFAULT_BACKENDS, shown_name, targets_by_name
from embbench.commands.answers import Answer, Front, of_report
from embbench.commands.options import MeasureOptions
from embbench.errors import UserError, blaming
from embbench.launch.workers import Client
from embbench.lists import distinct
from embbench.patterns import chosen_ids
from embbench.report.records import Report
from embbench.report.writing import ReportFile, check_not_an_input, new_path
from embbench.runner.planning import plan, with_kept_batches
from embbench.runner.ranks import RankLostError
from embbench.runner.readiness import prepare_device
from embbench.runner.results import Results
from embbench.runner.rounds import run_rounds
from embbench.sources.load import load
from embbench.sources.options import WorkloadOptions
from embbench.worker.messages import Task, case_id
from embbench.worker.phases import PHASES, parse_phases
from embbench.workload.spec import Workload
from embbench.workload.sweeps import swept_model


def run(front: Front, sources: WorkloadOptions, measuring: MeasureOptions, client: Client) -> int:
    front.begin("Preparing the workloads")
    tasks = select(load(sources), measuring)
    with claimed(front, tasks[0].workload.name) as collector:
        collector.collect([planned(client, tasks)])
    return collector.conclude()


def planned(client: Client, tasks: Sequence[Task]) -> Results:
    tasks = with_kept_batches(tasks)
    device = prepare_device(client, tasks[0].settings, [task.backend for task in tasks])
    results = plan(client, tasks, device)
    results.check_something_can_run()
    return results


def select(
    workloads: Sequence[Workload], options: MeasureOptions, other_backend: str | None = None
) -> list[Task]:
    """A case is also kept if --case names its model's slowest rank, or names it under
    `other_backend`, the other side's in an `ab`.
    """
    asked = [options.backends or workload.backends or DEFAULT_BACKENDS for workload in workloads]
    names = {backend: shown_name(backend) for backend in distinct(chain(*asked))}
    offered = []  # each workload and backend, with the ids that choose each of its phases
    for workload, backends in zip(workloads, asked, strict=True):
        with blaming(f"workload {workload.name}: phase"):
            wanted = options.phases or parse_phases(workload.phases) or PHASES
        titles = [workload.name]
        if workload.part.owner is not None:
            titles.append(total_name(swept_model(workload.part, dict(workload.swept))))
        # The report says which of the job's steps are timed.
        notes = distinct(filter(None, [*workload.notes, workload.note_on_steps]))
        workload = replace(workload.without_job(), notes=tuple(notes))
        for backend in filter(backends.__contains__, names):
            sides = [names[backend], other_backend or names[backend]]
            # In the order of PHASES, so that inference is measured before the tables are trained.
            ids = {
                case_id(title, side, phase): phase
                for phase, side, title in product(PHASES, sides, titles)
                if phase in wanted
            }
            offered.append((workload, backend, ids))
    kept = chosen_ids(options.cases, [name for *_, ids in offered for name in ids])
    targets = targets_by_name(distinct(backend for _, backend, ids in offered if kept & ids.keys()))
    is_default = not (options.backends or any(workload.backends for workload in workloads))
    tasks = {}
    for workload, backend, ids in offered:
        name = names[backend]  # which two spellings of a file's path share
        if phases := tuple(distinct(phase for one, phase in ids.items() if one in kept)):
            task = Task(workload, name, targets[name], phases, options.settings, is_default)
            tasks[workload.name, name] = task
    return list(tasks.values())


@dataclass
class Collector:
    """A command's reports, and the file of each if it saves them.

    A failure to save is raised only at the end, so that the results are still shown.
    """

    front: Front
    files: Sequence[ReportFile] = ()
    reports: Sequence[Report] = ()
    is_interrupted: bool = False

    def collect(
        self,
        results: Sequence[Results],
        work: Callable[..., None] = run_rounds,
        *,
        goes_on: bool = False,
    ) -> None:
        """Calls `work` with the results and a function that announces each case.

        With `goes_on`, the caller has more to add, so the reports are saved as incomplete.
        """

        def begin(doing: str) -> None:
            if self.files and all(file.is_due() for file in self.files):
                self.save([each.report() for each in results])
            self.front.begin(doing)

        if results[-1].chose_the_device:
            device = results[-1].device
            self.front.say(f"--device auto chose {device.device}: {device.why}.")
        is_complete = False
        try:
            with suppress(RankLostError):  # which has failed its case, and says why there
                work(*results, begin)
                is_complete = not goes_on
        finally:
            with _uninterrupted():
                self.save([each.report(is_complete) for each in results])

    def save(self, reports: Sequence[Report]) -> None:
        self.reports = reports
        for report, file in zip(reports, self.files, strict=False):
            # An earlier file is not replaced until there is something to put in its place.
            if report.complete or any(case.status != "unsupported" for case in report.cases):
                file.save(report)

    @property
    def saved(self) -> list[str]:
        return [str(file.saved_to) for file in self.files if file.saved_to]

    def announce_saved(self) -> None:
        for file in self.files:
            if file.error:
                raise UserError(f"the results are not saved: {file.error}")
        for path in self.saved:
            self.front.say(f"Saved {path}")

    def conclude(self, answer: Answer | None = None) -> int:
        """Shows the answer, or else the report. Says how the run ended, and gives its exit code."""
        self.front.deliver(answer or of_report(self.reports[0], self.front, *self.saved))
        self.announce_saved()
        if self.is_interrupted:
            self.front.say("Interrupted.", "warning")
            return exits.INTERRUPTED
        statuses = {case.status for report in self.reports for case in report.cases}
        return exits.FAILED if "failed" in statuses else exits.OK


def report_path(output: str | None, label: str) -> list[Path]:
    """`output` is a file, a folder for a new file, or None to save nothing."""
    if output is None:
        return []
    if os.path.isdir(output) or output.endswith("/"):
        return [new_path(Path(output), label)]
    return [Path(output)]


@contextmanager
def claimed(front: Front, label: str, paths: list[Path] | None = None) -> Iterator[Collector]:
    """Without `paths` the collector has one file, named after `label`. Once it has begun to
    measure, Ctrl-C ends only the block.
    """
    with ExitStack() as stack:
        with blaming("-o"):
            paths = paths or report_path(front.output or front.default_folder, label)
            for path in paths:
                check_not_an_input(path, front.inputs)
            files = [stack.enter_context(closing(ReportFile(path))) for path in paths]
        collector = Collector(front, files)
        try:
            yield collector
        except KeyboardInterrupt:
            if not collector.reports:
                raise
            collector.is_interrupted = True


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cost the results. Only the main thread hears one."""
    with ExitStack() as stack:
        for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if callable(signal.getsignal(name)):
                with suppress(ValueError):  # in another thread
                    stack.callback(signal.signal, name, signal.signal(name, signal.SIG_IGN))
        yield
