"""`run`, whose steps the other commands share: choose the cases, plan, measure and save them.

Reports are saved as their results arrive, and however the work ends.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path

from embbench import exits
from embbench.analysis.models import total_name
from embbench.backends.registry import DEFAULT_BACKENDS, shown_name, targets_by_name
from embbench.commands.answers import Answer, Front, of_report
from embbench.commands.options import MeasureOptions
from embbench.errors import UserError, blaming
from embbench.launch.fork_server import Client
from embbench.lists import distinct
from embbench.patterns import chosen_ids
from embbench.report.records import Report
from embbench.report.writing import ReportFile, check_not_an_input, new_path
from embbench.runner.planning import announce, plan, with_early_batches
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
        # Workers need no sizes of the whole job, and the report says which of its steps are timed.
        notes = distinct(filter(None, [*workload.notes, workload.note_on_steps]))
        workload = replace(workload, job=None, notes=tuple(notes))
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


@dataclass(frozen=True)
class Outcome:
    """A failure to save is told here and not raised, so that the results are still shown."""

    reports: list[Report]
    is_interrupted: bool = False
    saved: list[Path] = field(default_factory=list)
    save_error: str | None = None

    def announce_saved(self, front: Front) -> None:
        if self.save_error:
            raise UserError(self.save_error)
        for path in self.saved:
            front.say(f"Saved {path}")

    def conclude(self, front: Front, answer: Answer | None = None) -> int:
        """Shows the answer, or else the report. Says how the run ended, and gives its exit code."""
        path = str(self.saved[0]) if self.saved else None
        front.deliver(answer or of_report(self.reports[0], front, path))
        self.announce_saved(front)
        if self.is_interrupted:
            front.say("Interrupted.", "warning")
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
def claimed(
    front: Front, label: str, paths: list[Path] | None = None
) -> Iterator[list[ReportFile]]:
    """The files for the command's reports. Without `paths` it has one, named after `label`."""
    with ExitStack() as stack:
        with blaming("-o"):
            paths = paths or report_path(front.output or front.default_folder, label)
            for path in paths:
                check_not_an_input(path, front.inputs)
            files = [stack.enter_context(closing(ReportFile(path))) for path in paths]
        yield files


def collect(
    results: Sequence[Results],
    files: Sequence[ReportFile],
    front: Front,
    work: Callable[..., None] = run_rounds,
    *,
    goes_on: bool = False,
) -> Outcome:
    """Calls `work` with the results and a function that announces each case.

    `files` has one for each of `results`, or none.

    With `goes_on`, the caller has more to add, so the reports are saved as incomplete.
    """

    def reports(is_complete: bool) -> list[Report]:
        return [each.report(is_complete) for each in results]

    def begin(doing: str) -> None:
        if files and all(file.is_due() for file in files):
            save(reports(is_complete=False), files)
        front.begin(doing)

    is_complete = is_interrupted = False
    try:
        with suppress(RankLostError):  # which has failed its case, and says why there
            work(*results, begin)
            is_complete = not goes_on
    except KeyboardInterrupt:
        is_interrupted = True
    finally:
        with _uninterrupted():
            outcome = save(reports(is_complete), files, is_interrupted)
    return outcome


def save(
    reports: list[Report], files: Sequence[ReportFile], is_interrupted: bool = False
) -> Outcome:
    for report, file in zip(reports, files, strict=False):
        # An earlier file is not replaced until there is something to put in its place.
        if report.complete or any(case.status != "unsupported" for case in report.cases):
            file.save(report)
    errors = [f"the results are not saved: {file.error}" for file in files if file.error]
    saved = [file.saved_to for file in files if file.saved_to]
    return Outcome(reports, is_interrupted, saved, errors[0] if errors else None)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cost the results. Only the main thread hears one."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if callable(signal.getsignal(name)):
                    stack.callback(signal.signal, name, signal.signal(name, signal.SIG_IGN))
        yield
