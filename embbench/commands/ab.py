"""`ab`: open both sides, schedule them, measure in pairs, judge."""

import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from embbench.analysis.compare.case_comparison import StoppingRule
from embbench.analysis.compare.comparable import Side, check_commits_run, check_comparable
from embbench.analysis.compare.comparison import Comparison, compare
from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.plans import compares_plans
from embbench.analysis.stats.metrics import NO_DEVICE_TIME
from embbench.analysis.stats.sequential import PairDesign, design_pairs
from embbench.commands.options import MeasureOptions, PairOptions
from embbench.commands.plan_sides import slowest_rank_rule, workloads_of_sides
from embbench.commands.saving import Outcome, claimed, collect
from embbench.commands.selection import Selection, select
from embbench.commands.sides import SideSpec, leaves_out_uncommitted_work, opened, parse_side
from embbench.errors import UserError, blaming
from embbench.launch import fork_server
from embbench.launch.client import Client, Interpreter
from embbench.notes.results import RunNote
from embbench.report.records import Pairing
from embbench.report.writing import ReportFile
from embbench.runner.pairs import OpenSide, run_pairs
from embbench.runner.planning import Schedule, announce, make_schedule, preload
from embbench.runner.progress import Progress
from embbench.runner.readiness import SURVEY_TIMEOUT_S, find_device
from embbench.runner.results import Results
from embbench.sources.load import WorkloadOptions
from embbench.system import privacy
from embbench.textfile import listing_reads
from embbench.worker.messages import Service
from embbench.workload.spec import Workload


@dataclass(frozen=True)
class AbRequest:
    sides: Sequence[SideSpec]
    selections: Sequence[Selection]  # one for each side
    build: str | None
    verbose: bool
    named_phases: Sequence[str] = ()
    named_backends: bool = False


@dataclass(frozen=True)
class AbOutcome:
    outcome: Outcome
    # None after an interruption: a verdict then is one that the error rate does not allow for.
    comparison: Comparison | None


def ab(
    base: str,
    head: str,
    workloads: WorkloadOptions,
    pairs: PairOptions,
    judging: JudgeOptions,
    output: str | None,
    progress: Progress,
) -> AbOutcome:
    sides, measuring = [parse_side(base), parse_side(head)], pairs.measuring
    _check_usage(sides, pairs.build, measuring)
    with listing_reads() as inputs:
        selections = [
            _selection(side, other, own, measuring)
            for side, other, own in zip(
                sides, reversed(sides), workloads_of_sides(sides, workloads), strict=True
            )
        ]
    request = AbRequest(
        sides,
        selections,
        pairs.build,
        measuring.verbose,
        measuring.phases,
        bool(measuring.backends),
    )
    with (
        claimed(_report_paths(output), inputs) as files,
        privacy.hiding([variable for side in sides for variable in side.variables.items()]),
    ):
        try:
            return measure_sides(request, judging, files, progress)
        except UserError as error:
            raise UserError(privacy.scrub(str(error))) from None


def measure_sides(
    request: AbRequest, judging: JudgeOptions, files: Sequence[ReportFile], progress: Progress
) -> AbOutcome:
    request = replace(request, selections=list(map(_with_absolute_traces, request.selections)))
    sides, settings = request.sides, request.selections[0].request.settings
    with ExitStack() as stack:
        progress.begin("Building and starting the sides" if request.build else "Starting the sides")
        interpreters = [stack.enter_context(opened(side, sides, request.build)) for side in sides]
        clients, is_shared = stack.enter_context(_started(request, interpreters))
        schedules = _schedules(request, clients)
        design = design_pairs(settings.processes, len(schedules[1].jobs), is_shared)
        base, head = map(OpenSide, clients, _paired_results(sides, schedules, design))
        _check_something_can_be_judged(sides, base.results, head.results)
        _check_named_cases_run(request, schedules)
        check_comparable(
            Side(sides[0].label, [base.results.schedule.blank]),
            Side(sides[1].label, [head.results.schedule.blank]),
            allow_different=judging.allow_different,
        )
        rule = _stopping_rule(base.results, head.results, design, judging)
        announce(head.results.schedule, request.selections[1].request, progress)
        work = partial(run_pairs, base, head, rule)
        outcome = collect([base.results, head.results], files, work, progress)
    if outcome.is_interrupted:
        return AbOutcome(outcome, None)
    before, after = (Side(s.label, [r]) for s, r in zip(sides, outcome.reports, strict=True))
    return AbOutcome(outcome, compare(before, after, judging))


def _with_absolute_traces(selection: Selection) -> Selection:
    """A git: side's workers run in its worktree, where a relative path would lead elsewhere."""
    workloads = [
        replace(workload, trace=os.path.abspath(workload.trace)) if workload.trace else workload
        for workload in selection.request.workloads
    ]
    return replace(selection, request=replace(selection.request, workloads=workloads))


def _check_usage(sides: Sequence[SideSpec], build: str | None, measuring: MeasureOptions) -> None:
    settings = measuring.settings
    if build and all(side.kind != "git" for side in sides):
        raise UserError("--build runs in a git: side's worktree, and neither side is one")
    if 2 * (settings.time_s + settings.warm_up_s) >= settings.timeout_s:
        raise UserError(
            f"--timeout {settings.timeout_s:g} is too short for both sides to warm up and run for "
            "--time; raise it"
        )
    for side in sides:
        if side.backend and measuring.backends:
            raise UserError(
                f"--backend {measuring.backends[0]} cannot be used with the side {side.label}"
            )


def _selection(
    side: SideSpec, other: SideSpec, workloads: list[Workload], measuring: MeasureOptions
) -> Selection:
    if side.backend or other.backend:
        measuring = replace(measuring, backends=(side.value if side.backend else other.value,))
    return select(workloads, measuring, other.backend)


def _stopping_rule(
    base: Results, head: Results, design: PairDesign, judging: JudgeOptions
) -> StoppingRule:
    is_on_gpu = head.schedule.device.gpu is not None
    if judging.metric == "device" and not is_on_gpu:
        raise UserError(NO_DEVICE_TIME)
    if compares_plans([base.schedule.blank, head.schedule.blank]):
        return slowest_rank_rule(base, head, design, judging)
    case_ids = [job.case_id(phase) for job in head.schedule.jobs for phase in job.phases]
    judging.tolerances.check_all_match(case_ids)
    return StoppingRule(head.open_case_ids(), design, judging, is_on_gpu)


def _report_paths(output: str | None) -> list[Path]:
    if output is None:
        return []
    given, names = Path(output), ("base.json", "head.json")
    if given.suffix == ".json":
        return [given.with_suffix(f".{name}") for name in names]
    return [given / name for name in names]


@contextmanager
def _started(
    request: AbRequest, interpreters: Sequence[Interpreter]
) -> Iterator[tuple[list[Client], bool]]:
    """Each side's client, and whether they share a server, which imports torch only once."""
    (base, head), threads = request.sides, request.selections[0].request.settings.threads
    if interpreters[0].python == interpreters[1].python and base.variables == head.variables:
        with fork_server.start_shared(
            threads, interpreters, base.variables, verbose=request.verbose
        ) as clients:
            _import_libraries(request, clients)
            if not any(map(_replaces_a_library, clients)):
                yield clients, True
                return
    start = partial(fork_server.start_client, threads, verbose=request.verbose)
    with start(interpreter=interpreters[0]) as first, start(interpreter=interpreters[1]) as second:
        _import_libraries(request, [first, second])
        yield [first, second], False


def _import_libraries(request: AbRequest, clients: Sequence[Client]) -> None:
    for side, client, selection in zip(request.sides, clients, request.selections, strict=True):
        with blaming(side.label):
            device = find_device(client, selection.request.settings.device)
            preload(client, selection.request, device)


def _replaces_a_library(client: Client) -> bool:
    side = client.interpreter
    return side.checkout is not None and client.call(
        SURVEY_TIMEOUT_S, Service.replaces_loaded_modules, side.import_path
    )


def _schedules(request: AbRequest, clients: Sequence[Client]) -> list[Schedule]:
    schedules = []
    for side, client, selection in zip(request.sides, clients, request.selections, strict=True):
        with blaming(side.label):
            both_at_once = replace(selection.request, keeps_unloaded=True, copies=2)
            schedules.append(selection.applied_to(make_schedule(client, both_at_once)))
    if len(schedules[0].jobs) != len(schedules[1].jobs):
        raise UserError(
            "the sides do not have the same workloads; a set: side must not set a field that is "
            "swept"
        )
    return schedules


def _paired_results(
    sides: Sequence[SideSpec], schedules: Sequence[Schedule], design: PairDesign
) -> list[Results]:
    session = secrets.token_hex(8)
    by_side: list[Results] = []
    for side, schedule in zip(sides, schedules, strict=True):
        pairing = Pairing(
            session,
            "head" if by_side else "base",
            side.label,
            len(design.analyses),
            side.backend,
            checkout_unused=side.kind == "git" and not _runs_its_commit(schedule),
            pairs_per_server=design.pairs_per_server,
        )
        environment = schedule.blank.environment
        environment = replace(environment, switches=privacy.switches(side.variables))
        caveats = list(schedule.blank.caveats)
        if leaves_out_uncommitted_work(side):
            caveats.append(RunNote.UNCOMMITTED_WORK.note())
        blank = replace(schedule.blank, pairing=pairing, environment=environment, caveats=caveats)
        by_side.append(Results(replace(schedule, blank=blank)))
    return by_side


def _runs_its_commit(schedule: Schedule) -> bool:
    """A backend that fails to load counts, since the commit may be why."""
    return bool(schedule.not_loaded) or any(
        schedule.surveys[job.backend].uses_checkout
        for job in schedule.jobs
        if any(job.case_id(phase) not in schedule.declined for phase in job.phases)
    )


def _check_something_can_be_judged(sides: Sequence[SideSpec], base: Results, head: Results) -> None:
    """A head that can run nothing fails, and one that mends a commit passes. Both are verdicts."""
    base_is_commit = sides[0].kind == "git"
    head_fails = base.open_case_ids() and not head.open_case_ids()
    if not (head_fails and sides[1].kind == "git"):
        with blaming(sides[1].label):
            head.check_something_can_run()
    with blaming(sides[0].label):
        if base_is_commit and base.schedule.not_loaded:
            return
        base.check_something_can_run()
        for case_id, reason in base.schedule.not_loaded.items():
            raise UserError(f"{case_id}: {reason}")
    check_commits_run([side.schedule.blank.pairing for side in (base, head)])


def _check_named_cases_run(request: AbRequest, schedules: Sequence[Schedule]) -> None:
    """Or the gate would pass on the other cases, without judging what a flag asked for."""
    reasons_by_flag: dict[str, list[str | None]] = defaultdict(list)
    for schedule in schedules:
        for job in schedule.jobs:
            for phase in job.phases:
                reason = schedule.declined.get(job.case_id(phase))
                if phase in request.named_phases:
                    reasons_by_flag[f"--phase {phase}"].append(reason)
                if request.named_backends:
                    reasons_by_flag[f"--backend {job.backend}"].append(reason)
    for flag, reasons in reasons_by_flag.items():
        if None not in reasons:
            raise UserError(f"{flag} cannot be judged, since neither side runs it: {reasons[0]}")
