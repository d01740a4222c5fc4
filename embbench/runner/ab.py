"""`ab`: open both sides, schedule them, measure in pairs, judge."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from embbench.analysis.case_comparison import StoppingRule
from embbench.analysis.comparison import (
    Comparison,
    Side,
    check_comparable,
    compare,
)
from embbench.analysis.metrics import NO_DEVICE_TIME
from embbench.analysis.sequential import interim_analyses
from embbench.analysis.verdicts import JudgeOptions
from embbench.backends.registry import target_of
from embbench.errors import UserError, blaming
from embbench.launch import fork_server
from embbench.launch.client import Client
from embbench.report.records import Pairing
from embbench.runner.options import MeasureOptions
from embbench.runner.pairs import OpenSide, run_pairs
from embbench.runner.planning import Request, announce, find_device, make_schedule, preload
from embbench.runner.progress import Progress
from embbench.runner.results import Results
from embbench.runner.saving import Outcome, claimed, collect
from embbench.runner.sides import SideSpec, leaves_out_uncommitted_work, opened, parse_side
from embbench.sources.load import WorkloadOptions, check_spares_inputs, load


@dataclass(frozen=True)
class SideOptions:
    base: str
    head: str
    build: str | None = None


@dataclass(frozen=True)
class AbOutcome:
    outcome: Outcome
    # None after an interruption: a verdict then is one that the error rate does not allow for.
    comparison: Comparison | None


def ab(
    side_options: SideOptions,
    workloads: WorkloadOptions,
    measuring: MeasureOptions,
    judging: JudgeOptions,
    output: str | None,
    progress: Progress,
) -> AbOutcome:
    sides = [parse_side(side_options.base), parse_side(side_options.head)]
    _check_usage(sides, side_options.build, measuring)
    check_spares_inputs("-o", output, workloads)
    requests = _requests(sides, Request.of(load(workloads), measuring))
    with claimed(_report_paths(output)) as files, ExitStack() as stack:
        interpreters = [stack.enter_context(opened(side, side_options.build)) for side in sides]
        start = partial(
            fork_server.start_client, measuring.settings.threads, verbose=measuring.verbose
        )
        clients = [stack.enter_context(start(interpreter=one)) for one in interpreters]
        base, head = _scheduled(sides, clients, requests)
        blanks = [Side(sides[0].label, [base.results.schedule.blank])]
        blanks.append(Side(sides[1].label, [head.results.schedule.blank]))
        check_comparable(blanks[0], blanks[1], allow_different=judging.allow_different)
        rule = _stopping_rule(head.results, judging)
        announce(head.results.schedule, requests[1], progress)
        for side in filter(leaves_out_uncommitted_work, sides):
            advice = "a python: side runs the working tree"
            progress.say(f"{side.label} lacks your uncommitted changes; {advice}.", "warning")
        work = partial(run_pairs, base, head, rule)
        outcome = collect([base.results, head.results], files, work, progress)
    if outcome.is_interrupted:
        return AbOutcome(outcome, None)
    before, after = (Side(s.label, [r]) for s, r in zip(sides, outcome.reports, strict=True))
    return AbOutcome(outcome, compare(before, after, judging))


def _check_usage(sides: Sequence[SideSpec], build: str | None, measuring: MeasureOptions) -> None:
    settings = measuring.settings
    if build and all(side.kind != "git" for side in sides):
        raise UserError("--build runs in a git: side's worktree, and neither side is one")
    if 2.5 * settings.time_s >= settings.timeout_s:
        raise UserError(
            f"--timeout {settings.timeout_s:g} must hold both sides' --time, and their warm-up"
        )
    for side in sides:
        if side.backend and measuring.backends:
            raise UserError(
                f"--backend {measuring.backends[0]} cannot be used with the side {side.label}"
            )


def _requests(sides: Sequence[SideSpec], request: Request) -> list[Request]:
    request = replace(request, keeps_unloaded=True, copies=2)
    named = [side.backend for side in sides if side.backend]
    if not named:
        return [request, request]
    request = replace(request, backends_were_named=True)
    backends = [side.backend or named[0] for side in sides]
    return [replace(request, backends={name: target_of(name)}) for name in backends]


def _stopping_rule(head: Results, judging: JudgeOptions) -> StoppingRule:
    is_on_gpu = head.schedule.device.gpu is not None
    if judging.metric == "device" and not is_on_gpu:
        raise UserError(NO_DEVICE_TIME)
    most_pairs = head.schedule.blank.settings.processes
    return StoppingRule(head.open_case_ids(), most_pairs, judging, is_on_gpu)


def _report_paths(output: str | None) -> list[Path]:
    if output is None:
        return []
    given, names = Path(output), ("base.json", "head.json")
    if given.suffix == ".json":
        return [given.with_suffix(f".{name}") for name in names]
    return [given / name for name in names]


def _scheduled(
    sides: Sequence[SideSpec], clients: Sequence[Client], requests: Sequence[Request]
) -> list[OpenSide]:
    each_side = list(zip(sides, clients, requests, strict=True))
    for side, client, request in each_side:  # first, so that both import at once
        with blaming(side.label):
            preload(client, request, find_device(client, request.settings.device))
    session = secrets.token_hex(8)
    analyses = len(interim_analyses(requests[0].settings.processes))
    open_sides: list[OpenSide] = []
    for side, client, request in each_side:
        with blaming(side.label):
            schedule = make_schedule(client, request)
            uses_checkout = any(survey.uses_checkout for survey in schedule.surveys.values())
            pairing = Pairing(
                session,
                "head" if open_sides else "base",
                side.label,
                analyses,
                side.backend,
                checkout_unused=side.kind == "git" and not uses_checkout,
            )
            results = Results(replace(schedule, blank=replace(schedule.blank, pairing=pairing)))
            results.check_something_can_run()
        open_sides.append(OpenSide(client, results))
    return open_sides
