"""`ab`: start both sides, plan their cases, measure them in pairs, judge."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from embbench.analysis.compare.comparable import (
    Side,
    check_commits_run,
    check_comparable,
    compares_plans,
    with_slowest_ranks,
)
from embbench.analysis.compare.comparison import Comparison, compare
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.stopping import PairDesign, design_pairs
from embbench.analysis.stats.times import NO_DEVICE_TIME
from embbench.commands import sides
from embbench.commands.options import MeasureOptions, PairOptions
from embbench.commands.saving import Outcome, claimed, collect
from embbench.commands.selection import select
from embbench.errors import UserError, blaming
from embbench.launch import fork_server
from embbench.launch.workers import remote
from embbench.notes.results import RunNote
from embbench.report.records import Pairing
from embbench.report.writing import ReportFile
from embbench.runner.pairs import run_pairs
from embbench.runner.planning import announce, plan, preload
from embbench.runner.progress import Progress
from embbench.runner.readiness import SURVEY_TIMEOUT_S, find_device
from embbench.runner.results import Results, SideName
from embbench.sources.load import WorkloadOptions
from embbench.system import privacy
from embbench.textfile import listing_reads
from embbench.worker.messages import Task
from embbench.workload.spec import Workload

_SHARED = {"EMBBENCH_SHARED_SERVER": "1"}  # tells the server to enter neither side itself


@dataclass
class AbSide:
    """Base or head. Each step of `measure_sides` adds what it has made of the side."""

    name: SideName
    spec: sides.SideSpec
    tasks: list[Task]
    interpreter: fork_server.Interpreter = field(init=False)
    results: Results = field(init=False)

    def start(self, client: fork_server.Client) -> None:
        self.client = replace(client, interpreter=self.interpreter)
        with blaming(self.spec.label):
            self.device = find_device(self.client, self.tasks[0].settings)
            preload(self.client, self.tasks, self.device)

    def replaces_a_library(self) -> bool:
        """Whether its commit has another version of a module that the server has imported."""
        return self.spec.kind == "git" and self.client.call(
            SURVEY_TIMEOUT_S,
            remote.users_code.replaces_loaded_modules,
            self.interpreter.import_path,
        )

    def plan(self) -> None:
        with blaming(self.spec.label):
            self.results = plan(self.client, self.tasks, self.device, side=self.name)

    def mark_as_paired(self, session: str, design: PairDesign) -> None:
        spec, blank = self.spec, self.results.blank
        runs_its_commit = any(case.uses_checkout for case in self.results.cases)
        pairing = Pairing(
            session,
            self.name,
            spec.label,
            len(design.analyses),
            spec.backend,
            checkout_unused=spec.kind == "git" and not runs_its_commit,
            pairs_per_server=design.pairs_per_server,
        )
        if sides.leaves_out_uncommitted_work(spec):
            blank.caveats.append(RunNote.UNCOMMITTED_WORK.note())
        environment = replace(blank.environment, switches=privacy.switches(spec.variables))
        self.results.blank = replace(blank, pairing=pairing, environment=environment)

    def so_far(self, is_complete: bool = False) -> Side:
        return Side(self.spec.label, [self.results.report(is_complete)])


@dataclass(frozen=True)
class AbOutcome:
    outcome: Outcome
    # None after an interruption: a verdict then is one that the error rate does not allow for.
    comparison: Comparison | None


def ab(
    base: str,
    head: str,
    workloads: WorkloadOptions,
    options: PairOptions,
    judging: JudgeOptions,
    output: str | None,
    progress: Progress,
) -> AbOutcome:
    base_spec, head_spec = specs = sides.parse_side(base), sides.parse_side(head)
    _check_usage(specs, options)
    with listing_reads() as inputs:
        of_base, of_head = sides.workloads_of_sides(specs, workloads)
        base_side = AbSide("base", base_spec, _select(base_spec, head_spec, of_base, options))
        head_side = AbSide("head", head_spec, _select(head_spec, base_spec, of_head, options))
    variables = [variable for spec in specs for variable in spec.variables.items()]
    with claimed(_report_paths(output), inputs) as files, privacy.hiding(variables):
        try:
            return measure_sides(base_side, head_side, options, judging, files, progress)
        except UserError as error:
            raise UserError(privacy.scrub(str(error))) from None


def measure_sides(
    base: AbSide,
    head: AbSide,
    options: PairOptions,
    judging: JudgeOptions,
    files: Sequence[ReportFile],
    progress: Progress,
) -> AbOutcome:
    settings = head.tasks[0].settings
    if len(base.tasks) != len(head.tasks):
        raise UserError(
            "the sides do not have the same workloads; a set: side must not set a field that is "
            "swept"
        )
    with ExitStack() as stack:
        progress.begin("Building and starting the sides" if options.build else "Starting the sides")
        for side in (base, head):
            opened = sides.opened(side.spec, [base.spec, head.spec], options.build)
            side.interpreter = stack.enter_context(opened)
        _start(base, head, options.measuring.verbose, stack)

        design = design_pairs(settings.processes, len(head.tasks), head.client.shares_its_server)
        session = secrets.token_hex(8)
        for side in (base, head):
            side.plan()
            side.mark_as_paired(session, design)
        _check_something_can_be_judged(base, head)
        _check_named_cases_run(base, head, options.measuring)
        check_comparable(base.so_far(), head.so_far(), allow_different=judging.allow_different)
        _check_judging(base, head, judging)
        announce(head.results, settings, progress)

        work = partial(run_pairs, base.results, head.results, design, judging)
        outcome = collect([base.results, head.results], files, work, progress)
    if outcome.is_interrupted:
        return AbOutcome(outcome, None)
    return AbOutcome(outcome, compare(base.so_far(True), head.so_far(True), judging))


def _check_usage(specs: Sequence[sides.SideSpec], options: PairOptions) -> None:
    settings, backends = options.measuring.settings, options.measuring.backends
    if options.build and all(spec.kind != "git" for spec in specs):
        raise UserError("--build runs in a git: side's worktree, and neither side is one")
    if 2 * (settings.time_s + settings.warm_up_s) >= settings.timeout_s:
        raise UserError(
            f"--timeout {settings.timeout_s:g} is too short for both sides to warm up and run for "
            "--time; raise it"
        )
    for spec in specs:
        if spec.backend and backends:
            raise UserError(f"--backend {backends[0]} cannot be used with the side {spec.label}")


def _select(
    spec: sides.SideSpec, other: sides.SideSpec, workloads: list[Workload], options: PairOptions
) -> list[Task]:
    measuring = options.measuring
    if spec.backend or other.backend:
        measuring = replace(measuring, backends=(spec.value if spec.backend else other.value,))
    return select(workloads, measuring, other.backend)


def _report_paths(output: str | None) -> list[Path]:
    if output is None:
        return []
    given, names = Path(output), ("base.json", "head.json")
    if given.suffix == ".json":
        return [given.with_suffix(f".{name}") for name in names]
    return [given / name for name in names]


def _start(base: AbSide, head: AbSide, verbose: bool, stack: ExitStack) -> None:
    """The sides share a server if they can, so that torch is imported only once."""
    start = partial(fork_server.start_client, head.tasks[0].settings.threads, verbose)
    python, variables = base.interpreter.python, base.spec.variables
    if (python, variables) == (head.interpreter.python, head.spec.variables):
        shared = fork_server.Interpreter(python, variables=variables | _SHARED)
        with ExitStack() as attempt:
            client = attempt.enter_context(start(shared))
            base.start(client)
            head.start(client)
            if not (base.replaces_a_library() or head.replaces_a_library()):
                stack.push(attempt.pop_all())
                return
    # Both servers import torch while the first side starts.
    clients = {side.name: stack.enter_context(start(side.interpreter)) for side in (base, head)}
    for side in (base, head):
        side.start(clients[side.name])


def _check_something_can_be_judged(base: AbSide, head: AbSide) -> None:
    """A head that can run nothing fails, and one that mends a commit passes. Both are verdicts."""
    if not (head.spec.kind == "git" and base.results.records("ok")):
        with blaming(head.spec.label):
            head.results.check_something_can_run()
    not_loaded = base.results.records("failed")
    if base.spec.kind == "git" and not_loaded:
        return
    with blaming(base.spec.label):
        base.results.check_something_can_run()
        if not_loaded:
            raise UserError(f"{not_loaded[0].id}: {not_loaded[0].reason}")
    check_commits_run([base.results.blank.pairing, head.results.blank.pairing])


def _check_named_cases_run(base: AbSide, head: AbSide, measuring: MeasureOptions) -> None:
    """Or the gate would pass on the other cases, without judging what a flag asked for."""
    cases_by_flag = defaultdict(list)
    for case in base.results.records() + head.results.records():
        if case.phase in measuring.phases:
            cases_by_flag[f"--phase {case.phase}"].append(case)
        if measuring.backends:
            cases_by_flag[f"--backend {case.backend}"].append(case)
    for flag, cases in cases_by_flag.items():
        if all(case.status == "unsupported" for case in cases):
            raise UserError(
                f"{flag} cannot be judged, since neither side runs it: {cases[0].reason}"
            )


def _check_judging(base: AbSide, head: AbSide, judging: JudgeOptions) -> None:
    """What `compare` would refuse only once everything has been measured."""
    if judging.metric == "device" and not head.device.gpu:
        raise UserError(NO_DEVICE_TIME)
    judged = replace(head.results.blank, cases=head.results.records())
    if compares_plans([base.results.blank, judged]):
        judged = with_slowest_ranks(judged)
    judging.tolerances.check_all_match([case.id for case in judged.cases])
