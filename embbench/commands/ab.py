"""`ab`: load each side's workloads, start it, plan its cases, measure them in pairs and judge
them. Then profile those that changed.
"""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from embbench import exits
from embbench.analysis.compare import confirmation
from embbench.analysis.compare.case_comparison import pooled_us
from embbench.analysis.compare.comparison import Comparison, compare
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.sides import (
    CommitsNotRunError,
    Side,
    aligned,
    check_commits_run,
    check_comparable,
    matches,
)
from embbench.analysis.compare.stopping import PairDesign, design_pairs
from embbench.analysis.models import Total, with_totals
from embbench.analysis.times import NO_DEVICE_TIME
from embbench.backends.registry import BUILT_IN
from embbench.commands import sides
from embbench.commands.answers import Front, of_comparison
from embbench.commands.options import PairOptions
from embbench.commands.run import Outcome, claimed, collect, save, select
from embbench.errors import UserError, blaming
from embbench.launch import fork_server
from embbench.launch.workers import CALL_FAILURES, remote
from embbench.lists import distinct
from embbench.notes import InputNote, RunNote
from embbench.render.views.rerun import rerun_lines
from embbench.report.records import Case, Git, Pairing
from embbench.report.writing import DEFAULT_FOLDER, ReportFile, new_path
from embbench.runner.pairs import run_pairs
from embbench.runner.planning import announce, plan, with_early_batches
from embbench.runner.readiness import SURVEY_TIMEOUT_S, prepare_device
from embbench.runner.results import Results, SideName
from embbench.sources.load import load, stored_workload
from embbench.sources.options import WorkloadOptions
from embbench.system import privacy
from embbench.system.git import checked_out
from embbench.units import counted
from embbench.worker.messages import Task

_SHARED = {"EMBBENCH_SHARED_SERVER": "1"}  # tells the server to enter neither side itself


class AbSide:
    """Base or head. Each step adds what it has made of the side, in the order of these fields."""

    tasks: list[Task]
    interpreter: fork_server.Interpreter
    client: fork_server.Client
    results: Results

    def __init__(self, name: SideName, spec: sides.SideSpec) -> None:
        self.name, self.spec = name, spec

    def start(self, client: fork_server.Client) -> None:
        self.client = replace(client, interpreter=self.interpreter)
        with blaming(self.spec.label):
            backends = [task.backend for task in self.tasks]
            self.device = prepare_device(self.client, self.tasks[0].settings, backends)

    def replaces_a_library(self) -> bool:
        """Whether its commit has another version of a module that the server has imported."""
        return self.spec.kind == "git" and self.client.call(
            SURVEY_TIMEOUT_S,
            remote.users_code.replaces_loaded_modules,
            self.interpreter.import_path,
        )

    def plan(self, session: str, design: PairDesign) -> None:
        spec = self.spec
        with blaming(spec.label):
            self.results = plan(self.client, self.tasks, self.device, side=self.name)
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
        blank = self.results.blank
        here = checked_out(Path.cwd()) if spec.kind == "git" else None
        if here and here.dirty and here.commit == spec.value:
            blank.caveats.append(RunNote.UNCOMMITTED_WORK.note())
        environment = replace(blank.environment, switches=privacy.switches(spec.variables))
        self.results.blank = replace(blank, pairing=pairing, environment=environment)

    def profile(self, case: Case) -> None:
        """In a fresh worker. If that fails, the case gets a note and keeps its verdict."""
        planned = next(one for one in self.results.tasks if one.task.case_id(case.phase) == case.id)
        measured, call_us = planned.cases[case.phase], pooled_us([case]) or 0
        try:
            operators_us = planned.profile(remote.operator_times, case.phase, call_us)
            measured.record = replace(measured.record, operators_us=operators_us)
        except CALL_FAILURES as error:
            caveats = [*measured.record.caveats, RunNote.NOT_PROFILED.note(case="it", reason=error)]
            measured.record = replace(measured.record, caveats=caveats)

    def as_planned(self) -> Side:
        """With all its cases, which have no times yet."""
        return Side(self.spec.label, [replace(self.results.blank, cases=self.results.records())])

    def as_measured(self) -> Side:
        return Side(self.spec.label, [self.results.report(is_complete=True)])


def ab(
    front: Front,
    base_text: str,
    head_text: str,
    sources: WorkloadOptions,
    options: PairOptions,
    judging: JudgeOptions,
) -> int:
    base = AbSide("base", sides.parse_side(base_text))
    head = AbSide("head", sides.parse_side(head_text))
    _check_usage(base, head, options)
    _choose_tasks(base, head, sources, options)
    variables = [*base.spec.variables.items(), *head.spec.variables.items()]
    with claimed(front, "ab", _report_paths(front)) as files, privacy.hiding(variables):
        try:
            comparison, outcome = measure_sides(base, head, options, judging, files, front)
        except UserError as error:
            raise UserError(privacy.scrub(str(error))) from None
    head_report, build = outcome.reports[1], options.build and privacy.scrub(options.build)
    reruns = {
        case.id: rerun_lines(head_report, case, str(outcome.saved[1]), build)
        for case in head_report.cases
        if case.status == "failed" and len(outcome.saved) == 2
    }
    front.deliver(of_comparison(comparison, front, reruns), (comparison, outcome.reports))
    outcome.announce_saved(front)
    return _bisect_code(comparison) if options.bisect else comparison.gate.exit_code


def _bisect_code(comparison: Comparison) -> int:
    """A commit that is broken or undecided is skipped, not blamed."""
    verdicts = {case.verdict for case in comparison.cases} - {"new"}
    if "slower" in verdicts:
        return exits.FAILED
    is_cleared = comparison.passed and verdicts and verdicts <= {"unchanged", "faster"}
    return exits.OK if is_cleared else exits.BISECT_SKIP


def _check_usage(base: AbSide, head: AbSide, options: PairOptions) -> None:
    settings = options.settings
    if options.build and "git" not in (base.spec.kind, head.spec.kind):
        raise UserError("--build runs in a git: side's worktree, and neither side is one")
    if 2 * (settings.time_s + settings.warm_up_s) >= settings.timeout_s:
        raise UserError(
            f"--timeout {settings.timeout_s:g} is too short for both sides to warm up and run for "
            "--time; raise it"
        )
    if options.backends and (base.spec.backend or head.spec.backend):
        raise UserError("--backend cannot be used with a backend: side, which names its own")


def _choose_tasks(
    base: AbSide, head: AbSide, workloads: WorkloadOptions, measuring: PairOptions
) -> None:
    """The sides get as many tasks, in the same order, since they are measured task by task."""
    by_plans = base.spec.sets_plan or head.spec.sets_plan
    if by_plans:
        workloads = replace(workloads, plan=workloads.plan or "captured")
    loaded = {side.name: load(side.spec.workloads(workloads)) for side in (base, head)}
    of_either = {call.name: call for calls in loaded.values() for call in calls}
    for side, other in ((base, head.spec), (head, base.spec)):
        calls = loaded[side.name]
        if by_plans:  # a side declines a call that only the other's plan makes
            made = {call.name: call for call in calls}
            calls = [
                made.get(name)
                or replace(call, notes=(InputNote.IDLE_RANK.note(name=name, side=side.spec.label),))
                for name, call in of_either.items()
            ]
        named = [spec.value for spec in (side.spec, other) if spec.backend]
        backends = named[:1] or measuring.backends
        side.tasks = select(calls, replace(measuring, backends=backends), other.backend)
    if len(base.tasks) != len(head.tasks):
        raise UserError(
            "the sides do not have the same workloads; a set: side must not set a field that is "
            "swept"
        )


def _report_paths(front: Front) -> list[Path]:
    if not (front.output or front.default_folder):
        return []
    given = Path(front.output or new_path(DEFAULT_FOLDER, "ab", suffix=""))
    names = ("base.json", "head.json")
    if given.suffix == ".json":
        return [given.with_suffix(f".{name}") for name in names]
    return [given / name for name in names]


def measure_sides(
    base: AbSide,
    head: AbSide,
    options: PairOptions,
    judging: JudgeOptions,
    files: Sequence[ReportFile],
    front: Front,
) -> tuple[Comparison, Outcome]:
    """The sides have their tasks. An interruption leaves the times saved, and gives no verdict,
    since the error rate does not allow for one at that point.
    """
    settings = head.tasks[0].settings
    with ExitStack() as stack:
        front.begin("Building and starting the sides" if options.build else "Starting the sides")
        for side in (base, head):
            opened = sides.opened(side.spec, [base.spec, head.spec], options.build)
            side.interpreter = stack.enter_context(opened)
        _start(base, head, options.verbose, stack)

        design = design_pairs(settings.processes, len(head.tasks), head.client.shares_its_server)
        session = secrets.token_hex(8)
        for side in (base, head):
            side.plan(session, design)
        _check_something_can_be_judged(base, head)
        _check_named_cases_run(base, head, options)
        _check_judging(*aligned(base.as_planned(), head.as_planned(), judging.cases), judging)
        announce(head.results, settings, front)

        work = partial(run_pairs, design=design, judging=judging)
        outcome = collect([base.results, head.results], files, front, work)
        try:
            if outcome.is_interrupted:
                raise KeyboardInterrupt
            _profile(base, head, judging, front, every_case=options.details)
        except KeyboardInterrupt:
            outcome.announce_saved(front)
            raise
    before, after = base.as_measured(), head.as_measured()
    return compare(before, after, judging), save([*before.reports, *after.reports], files)


def _start(base: AbSide, head: AbSide, verbose: bool, stack: ExitStack) -> None:
    """The sides share a server if they can, so that torch is imported only once."""
    start = partial(fork_server.start_client, head.tasks[0].settings.threads, verbose)
    python, variables = base.interpreter.python, base.spec.variables
    if (python, variables) == (head.interpreter.python, head.spec.variables):
        shared = fork_server.Interpreter(python, variables=variables | _SHARED)
        with ExitStack() as attempt:
            client = attempt.enter_context(start(shared))
            _draw_batches(base, head)
            base.start(client)
            head.start(client)
            if not (base.replaces_a_library() or head.replaces_a_library()):
                stack.push(attempt.pop_all())
                return
    # Both servers import torch while the first side starts.
    clients = {side.name: stack.enter_context(start(side.interpreter)) for side in (base, head)}
    _draw_batches(base, head)
    for side in (base, head):
        side.start(clients[side.name])


def _draw_batches(base: AbSide, head: AbSide) -> None:
    """While a server starts. The sides share them, unless one sets a field and so has others."""
    if "set" in (base.spec.kind, head.spec.kind):
        base.tasks, head.tasks = with_early_batches(base.tasks), with_early_batches(head.tasks)
    else:
        tasks = with_early_batches(base.tasks + head.tasks)
        base.tasks, head.tasks = tasks[: len(base.tasks)], tasks[len(base.tasks) :]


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
    check_commits_run(base.as_planned(), head.as_planned())


def _check_named_cases_run(base: AbSide, head: AbSide, measuring: PairOptions) -> None:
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


def _check_judging(base: Side, head: Side, judging: JudgeOptions) -> None:
    """What `compare` would refuse only once everything has been measured."""
    check_comparable(base, head, allow_different=judging.allow_different)
    if judging.metric == "device" and not head.reports[0].gpu:
        raise UserError(NO_DEVICE_TIME)
    judging.tolerances.check_all_match([case.id for case in head.cases])


def _profile(
    base: AbSide, head: AbSide, judging: JudgeOptions, front: Front, *, every_case: bool
) -> None:
    """The cases that changed. Of a model's total, those are the calls of its slowest rank."""
    measured = base.as_measured(), head.as_measured()
    changed = {
        case.id
        for case in compare(*measured, judging).cases
        if case.has_changed or (every_case and case.ratio)
    }
    matched = [
        match for match in matches(*aligned(*measured, judging.cases)) if match.id in changed
    ]
    calls = {
        (side.name, call.id): (side, call)
        for match in matched
        for side, (case,) in ((base, match.base), (head, match.head))
        for call in (case.slowest_calls if isinstance(case, Total) else [case])
    }
    for side, call in calls.values():
        front.begin(f"Profiling {call.id}")
        side.profile(call)


def confirm(
    stored: Comparison,
    before: Side,
    after: Side,
    folders: list[Path],
    judging: JudgeOptions,
    options: PairOptions,
    front: Front,
) -> Comparison:
    """`compare --confirm`: the stored comparison finds the suspects, and pairs at the reports'
    commits judge them. The reports lie in `folders`, and so may their traces.
    """
    if not (suspects := confirmation.suspects(stored)):
        return stored
    if why := confirmation.why_not_confirmable(before, after):
        return confirmation.unconfirmed(stored, why)
    if before.commit == after.commit:
        cases = [case for report in after.reports for case in with_totals(report).cases]
        built_in = {case.id for case in cases if case.backend in BUILT_IN}
        return confirmation.at_the_same_commit(stored, built_in)
    front.say(f"Measuring {counted(len(suspects), 'case')} again, in pairs.")
    with blaming("--confirm"):
        switches = after.reports[0].environment.switches.items()
        known = tuple((name, value) for name, value in switches if value != privacy.HIDDEN)
        base_spec, head_spec = (
            replace(sides.parse_side(f"git:{Git.shortened(str(side.commit))}"), switches=known)
            for side in (before, after)
        )
        base, head = AbSide("base", base_spec), AbSide("head", head_spec)
        base.tasks = head.tasks = _tasks_of_suspects(after, folders, suspects, options)
        tolerances = judging.tolerances.among(suspects)
        judging = replace(judging, tolerances=tolerances, cases=suspects)
        try:
            in_pairs, outcome = measure_sides(base, head, options, judging, [], front)
        except CommitsNotRunError:
            if standing := confirmation.without_the_commits_code(stored):
                return standing
            raise
    unlike = confirmation.unlike_the_report(after.reports[0], outcome.reports[1])
    return confirmation.confirmed(stored, in_pairs, unlike)


def _tasks_of_suspects(
    head: Side, folders: list[Path], suspects: list[str], measuring: PairOptions
) -> list[Task]:
    cases = [case for case in head.cases if case.id in suspects]
    workloads = []
    for name in dict.fromkeys(case.workload for case in cases):
        record = head.workloads[name]
        workload, swept = stored_workload(record.spec, folders), tuple(record.swept.items())
        workloads.append(replace(workload, name=name, part=record.in_model, swept=swept))
    stored = head.reports[0].settings
    settings = replace(
        measuring.settings, device=stored.device, threads=stored.threads, cache=stored.cache
    )
    backends, wanted = distinct(case.backend for case in cases), [case.id for case in cases]
    return select(workloads, replace(measuring, settings=settings, backends=backends, cases=wanted))
