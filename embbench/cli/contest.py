"""The steps of `ab`: open both sides, plan them, measure in pairs, judge."""

import secrets
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from embbench.analysis.comparison import Side, check_comparable, compare, compare_case
from embbench.analysis.verdicts import ERROR_RATE, Tolerances
from embbench.backends.registry import target_of
from embbench.cli.measuring import announce, collect, conclude
from embbench.cli.options import Flags
from embbench.cli.output import say
from embbench.cli.verdict import deliver
from embbench.errors import UserError, blaming
from embbench.launch.fork_server import Server
from embbench.report.records import Case, Pairing
from embbench.report.writing import DEFAULT_FOLDER, ReportFile, new_path
from embbench.runner import pairs
from embbench.runner.planning import Request, find_device, make_plan, preload
from embbench.runner.results import Results
from embbench.runner.sides import SideSpec, leaves_out_uncommitted_work, opened


def hold_contest(sides: list[SideSpec], request: Request, flags: Flags) -> int:
    tolerances = Tolerances.parse(flags["tolerances"])
    requests = _requests(sides, request, flags)
    with ExitStack() as stack:
        files = [stack.enter_context(closing(file)) for file in _report_files(flags["output"])]
        interpreters = [stack.enter_context(opened(side, flags["build"])) for side in sides]
        start = partial(Server, request.settings.threads, verbose=flags["verbose"])
        servers = [
            stack.enter_context(start(interpreter=interpreter)) for interpreter in interpreters
        ]
        base, head = _planned(sides, servers, requests)
        blanks = [
            Side(side.label, [one.results.plan.blank])
            for side, one in zip(sides, (base, head), strict=True)
        ]
        check_comparable(*blanks, allow_different=flags["allow_different"])
        is_decided = _stopping_rule(head.results, tolerances)
        announce(head.results.plan, request, printed_later=False)
        for side in filter(leaves_out_uncommitted_work, sides):
            say(
                f"{side.label} lacks your uncommitted changes; a python: side runs the working tree.",
                "warning",
            )
        reports, is_interrupted = collect(
            [base.results, head.results], files, partial(pairs.run_pairs, base, head, is_decided)
        )
    if is_interrupted:  # a verdict now would be a look that the error rate does not allow for
        return conclude(reports, files, is_interrupted)
    judged = [Side(side.label, [report]) for side, report in zip(sides, reports, strict=True)]
    comparison = compare(judged[0], judged[1], tolerances, allow_different=flags["allow_different"])
    code = deliver(comparison, flags["output_format"], strict=flags["strict"])
    return conclude(reports, files, is_interrupted) or code


def _requests(sides: list[SideSpec], request: Request, flags: Flags) -> list[Request]:
    if flags["build"] and all(side.kind != "git" for side in sides):
        raise UserError("--build runs in a git: side's worktree, and neither side is one")
    if 2.5 * request.settings.time_s >= request.settings.timeout_s:
        raise UserError(
            f"--timeout {request.settings.timeout_s:g} must hold both sides' --time, and their warm-up"
        )
    named = [side.backend for side in sides if side.backend]
    if named and flags["backends"]:
        raise UserError(
            f"--backend {flags['backends'][0]} cannot be used with the side backend:{named[0]}"
        )
    backends = [side.backend or named[0] for side in sides] if named else []
    chosen = [{name: target_of(name)} for name in backends] or [request.backends] * 2
    # Named, so that a backend which does not load on one side shows as missing.
    return [replace(request, backends=one, backends_were_named=True, copies=2) for one in chosen]


def _report_files(output: str | None) -> list[ReportFile]:
    given = Path(output) if output else new_path(DEFAULT_FOLDER, "ab", suffix="")
    names = ("base.json", "head.json")
    with blaming("-o"):
        return [
            ReportFile(given.with_suffix(f".{name}") if given.suffix == ".json" else given / name)
            for name in names
        ]


def _planned(
    sides: list[SideSpec], servers: list[Server], requests: list[Request]
) -> list[pairs.Contestant]:
    for side, server, request in zip(sides, servers, requests, strict=True):
        with blaming(side.label):
            preload(
                server, request, find_device(server, request.settings.device)
            )  # both import at once
    session, looks = secrets.token_hex(8), len(pairs.looks_after(requests[0].settings.processes))
    contestants: list[pairs.Contestant] = []
    for side, server, request in zip(sides, servers, requests, strict=True):
        with blaming(side.label):
            plan = make_plan(server, request)
            pairing = Pairing(
                session,
                "head" if contestants else "base",
                side.label,
                looks,
                side.backend,
                plan.checkout_unused,
            )
            results = Results(replace(plan, blank=replace(plan.blank, pairing=pairing)))
            results.check_something_can_run()
        contestants.append(pairs.Contestant(server, results))
    return contestants


def _stopping_rule(head: Results, tolerances: Tolerances) -> pairs.IsDecided:
    case_ids = [job.case_id(phase) for job in head.plan.jobs for phase in head.open_phases(job)]
    tolerances.check_all_match(case_ids)
    error_rate = (
        ERROR_RATE / len(case_ids) / len(pairs.looks_after(head.plan.blank.settings.processes))
    )

    def is_decided(before: Case, after: Case) -> bool:
        judged = compare_case(
            [before], [after], tolerances.of(after.id), error_rate, is_paired=True
        )
        return judged.verdict != "inconclusive"

    return is_decided
