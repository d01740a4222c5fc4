"""`dist`: launch ranks, or be one. Each measures its own share; rank 0 also saves and prints."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from embbench import exits
from embbench.commands.options import DistOptions, MeasureOptions
from embbench.commands.saving import Outcome, claimed, collect, report_path
from embbench.commands.selection import select
from embbench.errors import UserError, blaming
from embbench.launch import fork_server, torchrun
from embbench.launch.client import Client, Interpreter
from embbench.launch.local_ranks import run_local_ranks
from embbench.launch.peers import Peers, PeersLostError, Place
from embbench.report.writing import ReportFile
from embbench.runner.memory import check_fits, check_params_fit, uses_of
from embbench.runner.planning import Request, Schedule, announce, make_schedule, survey_backends
from embbench.runner.progress import Progress
from embbench.runner.ranks import Ranks
from embbench.runner.results import Results
from embbench.runner.rounds import run_rounds
from embbench.sources.load import WorkloadOptions, load_for_ranks
from embbench.sources.plan_files import was_captured_on_ranks
from embbench.sources.plans import plan_sharding
from embbench.textfile import listing_reads
from embbench.worker.messages import Service
from embbench.workload.sharding import features_by_owner, part_of, split_columns
from embbench.workload.summary import Sharding

_SCHEDULING_S = 1800.0
_PARTING_S = 10.0
_MOST_RANKS_UNASKED = 8  # a larger job was captured on several machines

Deliver = Callable[[Outcome], int]  # prints on rank 0, and gives the exit code of all ranks


@dataclass(frozen=True)
class _DistJob:
    request: Request
    sharding: Sharding
    output: str | None
    inputs: list[Path]


def dist(
    workloads: WorkloadOptions,
    options: DistOptions,
    output: str | None,
    progress: Progress,
    deliver: Deliver,
) -> int:
    """Returns the exit code, since the ranks must agree on it before any of them leaves."""
    measuring = options.measuring
    place = torchrun.own_place()
    world_size = place.world_size if place else options.nproc
    job = _prepared(workloads, measuring, world_size, output)
    run_rank = partial(_run_rank, job, measuring.verbose, progress, deliver)
    if place:
        return run_rank(place, None)
    with claimed(report_path(output, job.request.workloads[0].name), job.inputs):
        pass  # a bad -o is refused before any rank has started
    return run_local_ranks(job.sharding.world_size, run_rank)


def _prepared(
    workloads: WorkloadOptions,
    measuring: MeasureOptions,
    world_size: int | None,
    output: str | None,
) -> _DistJob:
    if ":" in (device := measuring.settings.device):
        raise UserError(f"--device {device}: each rank takes a GPU of its own; use --device cuda")
    if "owner" in workloads.overrides:
        raise UserError("`dist` runs every rank; `embbench run --owner N` runs one")
    with listing_reads() as inputs:
        workload = load_for_ranks(workloads)
    if world_size is None:
        if not was_captured_on_ranks(workload) or workload.ranks > _MOST_RANKS_UNASKED:
            raise UserError(
                f"give --nproc {workload.ranks} to launch local ranks, "
                "or start this command with torchrun"
            )
    elif workload.ranks != world_size:
        raise UserError(
            f"the matrix has {workload.ranks} ranks, but the world size is {world_size}; "
            f"--ranks {world_size} makes a matrix that fits"
        )
    check_params_fit(workload)
    request = select([workload], measuring).request
    with listing_reads() as plan_files:
        sharding = plan_sharding(workload, workloads.plan)
    return _DistJob(request, sharding, output, [*inputs, *plan_files])


def _run_rank(
    job: _DistJob,
    verbose: bool,
    progress: Progress,
    deliver: Deliver,
    place: Place,
    peers: Peers | None,
) -> int:
    threads, interpreter = job.request.settings.threads, Interpreter(variables=place.variables)
    with fork_server.start_client(threads, verbose=verbose, interpreter=interpreter) as client:
        peers = peers or torchrun.join_peers()  # it imports torch while the fork server does
        try:
            outcome = _measure(
                client, peers, place, job, progress if peers.rank == 0 else Progress()
            )
            if peers.rank == 0:
                code = deliver(outcome)
            elif outcome.is_interrupted:
                code = exits.INTERRUPTED
            else:
                code = exits.OK if outcome.reports[0].complete else exits.FAILED
        except UserError as error:
            code = exits.BAD_INPUT
            if peers.rank == 0:  # the others have the same error
                progress.fail(str(error))
        except PeersLostError as error:
            code = exits.FAILED
            progress.fail(str(error))
    return _agreed_exit_code(peers, code)


def _agreed_exit_code(peers: Peers, code: int) -> int:
    if code == exits.INTERRUPTED:
        return code
    # No rank leaves before rank 0 has printed, or torchrun would stop it.
    with suppress(PeersLostError):
        return int(peers.gather(code, _PARTING_S if code else _SCHEDULING_S)[0])
    return code or exits.FAILED


def _measure(
    client: Client, peers: Peers, place: Place, job: _DistJob, progress: Progress
) -> Outcome:
    with ExitStack() as stack:
        progress.begin("Starting the ranks")
        files: list[ReportFile] = []
        try:
            if peers.rank == 0:
                paths = report_path(job.output, job.request.workloads[0].name)
                files = stack.enter_context(claimed(paths, job.inputs))
            with blaming(f"rank {peers.rank}"):
                own = _own_schedule(client, peers.rank, place, job)
        except UserError as error:
            peers.gather({"error": str(error)}, _SCHEDULING_S)
            raise
        results = Results(_agreed_schedule(peers, own, job.sharding))
        results.check_something_can_run()
        announce(results.schedule, job.request, progress)
        team = Ranks(peers, job.sharding.shard_owners, place.meeting_folder)
        work = partial(run_rounds, client, results, team)
        return collect([results], files, work, progress)


def _own_schedule(client: Client, rank: int, place: Place, job: _DistJob) -> Schedule:
    request = job.request
    shards = split_columns(request.workloads[0], job.sharding.shard_owners)
    workload = shards.workload
    owned = features_by_owner(workload, shards.owners)
    settings = request.settings
    # Asked without opening a device, or every rank would take memory on the first GPU.
    is_on_gpu = settings.device != "cpu" and not client.call(_SCHEDULING_S, Service.why_no_gpu, 0)
    if is_on_gpu:
        settings = replace(settings, device=f"cuda:{place.local_rank}")
        _check_own_gpu(client, place)
    own = [part_of(workload, owned[rank]).workload] if owned[rank] else []
    schedule = make_schedule(client, replace(request, settings=settings, allocated=own))
    first_here = rank - place.local_rank
    ranks_here = owned[first_here : first_here + place.local_world_size]
    features_here = [feature for features in ranks_here for feature in features]
    if features_here and not is_on_gpu:
        with blaming("with the other ranks on its machine"):
            here = part_of(workload, features_here).workload
            surveys, _ = survey_backends(
                client, replace(request, workloads=[here]), schedule.device
            )
            check_fits(here, uses_of(here, request.phases, surveys))
    return schedule


def _check_own_gpu(client: Client, place: Place) -> None:
    if reason := client.call(_SCHEDULING_S, Service.why_no_gpu, place.local_rank):
        fitting = place.local_rank  # the lowest rank's error is the one that is printed
        raise UserError(
            f"each of the {place.local_world_size} ranks on this machine needs a GPU of its own, "
            f"and {reason}. Use --device cpu, or --nproc {fitting} --ranks {fitting}"
        )


def _agreed_schedule(peers: Peers, own: Schedule, sharding: Sharding) -> Schedule:
    """What every rank can run, once it is known that they all hold the same inputs."""
    must_be_equal = {
        "inputs": [record.inputs_sha256 for record in own.blank.workloads.values()],
        "owners": sharding.shard_owners,
        "is on a GPU": own.device.gpu is not None,
        "settings": str(replace(own.blank.settings, device="")),
        "not loaded": sorted(own.not_loaded),
        "cases": [job.case_id(phase) for job in own.jobs for phase in job.phases],
    }
    everyone = peers.gather({"equal": must_be_equal, "declined": own.declined}, _SCHEDULING_S)
    declined: dict[str, str] = {}
    for rank, theirs in enumerate(everyone):
        if "error" in theirs:
            raise UserError(theirs["error"])
        if theirs["equal"] != everyone[0]["equal"]:
            raise UserError(
                f"rank {rank} and rank 0 differ in their inputs, plan, device, flags or working "
                "backends; start every rank with the same command and installation"
            )
        declined |= theirs["declined"]
    return replace(own, declined=declined, blank=replace(own.blank, sharding=sharding))
