"""`ab`: load each side's workloads, start it, plan its cases, measure them in pairs and judge
them. Then profile those that changed.
"""

import secrets
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from embbench import exits
from embbench.analysis.compare import confirmation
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
from embbench.analysis.compare.stopping import design_pairs
from embbench.analysis.models import Total, with_totals
from embbench.analysis.times import NO_DEVICE_TIME
from embbench.backends.registry import BUILT_IN
from embbench.commands.answers import Front, of_comparison
from embbench.commands.options import PairOptions
from embbench.commands.run import Collector, claimed, select
from embbench.commands.sides import AbSide
from embbench.errors import UserError, blaming
from embbench.launch.fork_server import Interpreter
from embbench.launch.workers import start_client
from embbench.lists import distinct
from embbench.notes import InputNote
from embbench.render.views.rerun import rerun_lines
from embbench.report.records import Git
from embbench.report.writing import DEFAULT_FOLDER, new_path
from embbench.runner.pairs import run_pairs
from embbench.runner.planning import with_kept_batches
from embbench.sources.load import stored_workload
from embbench.sources.options import WorkloadOptions
from embbench.system import privacy
from embbench.units import counted
from embbench.worker.messages import Task

_SHARED = {"EMBBENCH_SHARED_SERVER": "1"}  # tells the server to enter neither side itself


def ab(
    front: Front,
    base_text: str,
    head_text: str,
    sources: WorkloadOptions,
    options: PairOptions,
    judging: JudgeOptions,
) -> int:
    base, head = AbSide("base", base_text), AbSide("head", head_text)
    _check_usage(base, head, options)
    _choose_tasks(base, head, sources, options)
    variables = [*base.variables.items(), *head.variables.items()]
    with claimed(front, "ab", _report_paths(front)) as collector, privacy.hiding(variables):
        try:
            comparison = measure_sides(base, head, options, judging, collector)
        except UserError as error:
            raise UserError(privacy.scrub(str(error))) from None
    if collector.is_interrupted:  # no verdict, since the error rate does not allow for one here
        collector.announce_saved()
        raise KeyboardInterrupt
    head_report, build = collector.reports[1], options.build and privacy.scrub(options.build)
    reruns = {
        case.id: rerun_lines(head_report, case, collector.saved[1], build)
        for case in head_report.cases
        if case.status == "failed" and len(collector.saved) == 2
    }
    front.deliver(of_comparison(comparison, front, reruns), (comparison, collector.reports))
    collector.announce_saved()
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
    if options.build and not (base.commit or head.commit):
        raise UserError("--build runs in a git: side's worktree, and neither side is one")
    if 2 * (settings.time_s + settings.warm_up_s) >= settings.timeout_s:
        raise UserError(
            f"--timeout {settings.timeout_s:g} is too short for both sides to warm up and run for "
            "--time; raise it"
        )
    if options.backends and (base.backend or head.backend):
        raise UserError("--backend cannot be used with a backend: side, which names its own")


def _choose_tasks(
    base: AbSide, head: AbSide, workloads: WorkloadOptions, measuring: PairOptions
) -> None:
    """The sides get as many tasks, in the same order, since they are measured task by task."""
    by_plans = base.plan or head.plan
    if by_plans:
        workloads = replace(workloads, plan=workloads.plan or "captured")
    loaded = {side: side.workloads(workloads) for side in (base, head)}
    of_either = loaded[base] | loaded[head]
    for side, other in ((base, head), (head, base)):
        calls = loaded[side]
        if by_plans:  # a side declines a call that only the other's plan makes
            calls = {
                name: calls.get(name)
                or replace(call, notes=(InputNote.IDLE_RANK.note(name=name, side=side.label),))
                for name, call in of_either.items()
            }
        backends = side.backends or other.backends or measuring.backends
        side.tasks = select(
            list(calls.values()), replace(measuring, backends=backends), other.backend
        )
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
    base: AbSide, head: AbSide, options: PairOptions, judging: JudgeOptions, collector: Collector
) -> Comparison:
    """The sides have their tasks."""
    front = collector.front
    with ExitStack() as folders, ExitStack() as servers:
        front.begin("Building and starting the sides" if options.build else "Starting the sides")
        commits = [side.commit for side in (base, head) if side.commit]
        for side in (base, head):
            side.open(commits, options.build, folders)
        _start(base, head, options.verbose, servers)

        design = design_pairs(
            options.settings.processes, len(head.tasks), head.client.shares_its_server
        )
        session = secrets.token_hex(8)
        for side in (base, head):
            side.plan_cases(session, design)
        _check_something_can_be_judged(base, head)
        _check_named_cases_run(base, head, options)
        _check_judging(*aligned(base.as_planned(), head.as_planned(), judging.cases), judging)

        work = partial(run_pairs, design=design, judging=judging)
        collector.collect([base.results, head.results], work)
        _profile(base, head, judging, front, every_case=options.details)
    before, after = base.as_measured(), head.as_measured()
    collector.save([*before.reports, *after.reports])
    return compare(before, after, judging)


def _start(base: AbSide, head: AbSide, verbose: bool, servers: ExitStack) -> None:
    """The sides share a server if they can, so that torch is imported only once."""

    def start_under(*interpreters: Interpreter) -> None:
        threads = head.tasks[0].settings.threads
        clients = [
            servers.enter_context(start_client(threads, verbose, each)) for each in interpreters
        ]
        _draw_batches(base, head)
        base.start(clients[0])
        head.start(clients[-1])

    if (base.python, base.variables) == (head.python, head.variables):
        start_under(Interpreter(base.python, variables=base.variables | _SHARED))
        if not (base.replaces_a_library() or head.replaces_a_library()):
            return
        servers.close()
    start_under(base.interpreter, head.interpreter)


def _draw_batches(base: AbSide, head: AbSide) -> None:
    """While a server starts. The sides share them, unless one sets a field and so has others."""
    if "set" in (base.kind, head.kind):
        base.tasks, head.tasks = with_kept_batches(base.tasks), with_kept_batches(head.tasks)
    else:
        tasks = with_kept_batches(base.tasks + head.tasks)
        base.tasks, head.tasks = tasks[: len(base.tasks)], tasks[len(base.tasks) :]


def _check_something_can_be_judged(base: AbSide, head: AbSide) -> None:
    """A head that can run nothing fails, and one that mends a commit passes. Both are verdicts."""
    if not (head.commit and base.results.records("ok")):
        with blaming(head.label):
            head.results.check_something_can_run()
    not_loaded = base.results.records("failed")
    if base.commit and not_loaded:
        return
    with blaming(base.label):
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
        base = AbSide("base", f"git:{Git.shortened(str(before.commit))}")
        head = AbSide("head", f"git:{Git.shortened(str(after.commit))}")
        known = {name: value for name, value in switches if value != privacy.HIDDEN}
        base.variables = head.variables = known
        base.tasks = head.tasks = _tasks_of_suspects(after, folders, suspects, options)
        tolerances = judging.tolerances.among(suspects)
        judging = replace(judging, tolerances=tolerances, cases=suspects)
        try:
            in_pairs = measure_sides(base, head, options, judging, Collector(front))
        except CommitsNotRunError:
            if standing := confirmation.without_the_commits_code(stored):
                return standing
            raise
    unlike = confirmation.unlike_the_report(after.reports[0], head.results.blank)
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
