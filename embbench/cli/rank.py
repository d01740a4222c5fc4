"""One rank under torchrun. Every rank plans and measures its own share; rank 0 also saves and prints."""

import ctypes
import os
import signal
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import distributed

from embbench.cli import exits
from embbench.cli.measuring import announce, collect, conclude, report_file
from embbench.cli.options import Flags
from embbench.cli.output import emit_report, say
from embbench.cli.torchrun import EXIT_FILE
from embbench.errors import UserError, blaming
from embbench.launch.fork_server import Server
from embbench.launch.peers import Peers, PeersLostError
from embbench.report.writing import ReportFile
from embbench.runner.memory import check_fits
from embbench.runner.planning import Plan, Request, make_plan
from embbench.runner.ranks import run_ranks
from embbench.runner.results import Results
from embbench.workload.sharding import features_by_owner, part_of
from embbench.workload.summary import Sharding

_PLANNING_S, _PARTING_S = 1800.0, 10.0
_PR_SET_PDEATHSIG = 1


def be_a_rank(request: Request, sharding: Sharding, flags: Flags) -> int:
    if sys.platform == "linux":  # do not outlive a launcher that is killed outright
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    with Server(request.settings.threads, verbose=flags["verbose"]) as server:
        store, rank, world_size = next(distributed.rendezvous("env://"))
        peers = Peers(
            store, rank, world_size, f"embbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        )
        try:
            code = _take_part(server, peers, request, sharding, flags)
        except (UserError, PeersLostError) as error:
            code = exits.BAD_INPUT if isinstance(error, UserError) else exits.FAILED
            if rank == 0 or isinstance(error, PeersLostError):
                say(f"Error: {error}")
    if rank == 0 and EXIT_FILE in os.environ:
        Path(os.environ[EXIT_FILE]).write_text(str(code))
    if code == exits.INTERRUPTED:
        return code
    with suppress(
        PeersLostError
    ):  # no rank leaves before rank 0 has printed, or torchrun would stop it
        code = peers.gather(code, _PARTING_S if code else _PLANNING_S)[0]
        return exits.OK if EXIT_FILE in os.environ else code
    return code or exits.FAILED


def _take_part(
    server: Server, peers: Peers, request: Request, sharding: Sharding, flags: Flags
) -> int:
    with ExitStack() as stack:
        files: list[ReportFile] = []
        try:
            if peers.rank == 0:
                files.append(
                    stack.enter_context(
                        closing(report_file(flags["output"], request.workloads[0].name))
                    )
                )
            with blaming(f"rank {peers.rank}"):
                plan: Plan | UserError = _own_plan(server, peers.rank, request, sharding)
        except UserError as error:
            plan = error
        results = Results(_agreed(peers, plan, sharding))
        results.check_something_can_run()
        work = partial(run_ranks, server, results, peers, sharding.owners)
        if peers.rank:
            work(lambda doing, share: None)
            return exits.OK if results.complete else exits.FAILED
        announce(results.plan, request, printed_later=False)
        (report,), is_interrupted = collect([results], files, work)
        emit_report(report, flags["output_format"])
        return conclude([report], files, is_interrupted)


def _own_plan(server: Server, rank: int, request: Request, sharding: Sharding) -> Plan:
    (workload,), local_rank = request.workloads, int(os.environ["LOCAL_RANK"])
    owned = features_by_owner(workload, sharding.owners)
    # Asked without opening a device, or every rank would take memory on the first GPU.
    on_gpu = request.settings.device != "cpu" and server.call(_PLANNING_S, "why_no_gpu") is None
    settings = (
        replace(request.settings, device=f"cuda:{local_rank}") if on_gpu else request.settings
    )
    own = [part_of(workload, owned[rank]).workload] if owned[rank] else []
    plan = make_plan(server, replace(request, settings=settings, allocated=own))
    neighbours = owned[rank - local_rank :][: int(os.environ.get("LOCAL_WORLD_SIZE", "1"))]
    if not on_gpu and any(neighbours):
        with blaming("with the other ranks on its machine"):
            together = part_of(
                workload, [feature for features in neighbours for feature in features]
            )
            check_fits(together.workload, trains="backward" in request.phases)
    return plan


def _agreed(peers: Peers, plan: Plan | UserError, sharding: Sharding) -> Plan:
    """What every rank can run, once it is known that they all hold the same inputs."""
    if isinstance(plan, UserError):
        peers.gather({"error": str(plan)}, _PLANNING_S)
        raise plan
    inputs = [record.inputs_sha256 for record in plan.blank.workloads.values()]
    same = [
        inputs,
        sharding.owners,
        plan.device.gpu is not None,
        plan.blank.settings.processes,
        plan.blank.settings.time_s,
    ]
    cases = [job.case_id(phase) for job in plan.jobs for phase in job.phases]
    everyone = peers.gather({"same": [*same, cases], "declined": plan.declined}, _PLANNING_S)
    for rank, theirs in enumerate(everyone):
        if "error" in theirs:
            raise UserError(theirs["error"])
        if theirs["same"] != everyone[0]["same"]:
            raise UserError(
                f"rank {rank} and rank 0 differ in inputs, plan, device, flags or working backends"
            )
    declined = {case: reason for theirs in everyone for case, reason in theirs["declined"].items()}
    return replace(plan, declined=declined, blank=replace(plan.blank, sharding=sharding))
