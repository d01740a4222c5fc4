"""`dist`: launch ranks, or be one. Each measures its share; rank 0 also saves and prints."""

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
from embbench.launch import fork_server, ranks
from embbench.launch.fork_server import Client, Interpreter
from embbench.launch.ranks import Peers, PeersLostError, Place
from embbench.launch.workers import remote
from embbench.report.writing import ReportFile
from embbench.runner.memory import check_fits, check_params_fit
from embbench.runner.planning import announce, plan, preload
from embbench.runner.progress import Progress
from embbench.runner.ranks import RankTask
from embbench.runner.readiness import find_device
from embbench.runner.results import Results
from embbench.runner.rounds import run_rounds
from embbench.sources.load import Loader, WorkloadOptions
from embbench.textfile import listing_reads
from embbench.worker.messages import Task
from embbench.workload.footprint import table_bytes
from embbench.workload.model import COLUMN_WISE, Model, Plan, calls_of, count_sharding
from embbench.workload.shared import shared
from embbench.workload.spec import Workload
from embbench.workload.summary import Sharding

_PLANNING_S = 1800.0
_PARTING_S = 10.0
_MOST_RANKS_UNASKED = 8  # a larger job was captured on several machines

Deliver = Callable[[Outcome], int]  # prints on rank 0, and gives the exit code of all ranks


@dataclass(frozen=True)
class _DistRun:
    tasks: list[Task]  # of one workload
    calls: list[Workload | None]  # of each rank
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
    place = ranks.place_under_torchrun()
    world_size = place.world_size if place else options.nproc
    run = _prepared(workloads, measuring, world_size, output)
    run_rank = partial(_run_rank, run, measuring.verbose, progress, deliver)
    if place:
        return run_rank(place, None)
    with claimed(report_path(output, run.tasks[0].workload.name), run.inputs):
        pass  # a bad -o is refused before any rank has started
    return ranks.run_local_ranks(run.sharding.world_size, run_rank)


def _prepared(
    workloads: WorkloadOptions,
    measuring: MeasureOptions,
    world_size: int | None,
    output: str | None,
) -> _DistRun:
    if ":" in (device := measuring.settings.device):
        raise UserError(f"--device {device}: each rank takes a GPU of its own; use --device cuda")
    if "owner" in workloads.overrides:
        raise UserError("`dist` runs every rank; `embbench run --owner N` runs one")
    with listing_reads() as inputs:
        model, plan_name, shards = Loader(workloads).planned_model()
    workload = model.whole
    if world_size is None:
        if not (workload.trace and model.tables[0].shards) or workload.ranks > _MOST_RANKS_UNASKED:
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
    tasks = select([workload], measuring)
    sharding = count_sharding(model, plan_name, shards)
    return _DistRun(tasks, _one_call_each(model, shards), sharding, output, inputs)


def _one_call_each(model: Model, shards: Plan) -> list[Workload | None]:
    if any(table[0].share < 1 or table[0].is_copy for table in shards):
        raise UserError("`dist` exchanges only table-wise and column-wise shards")
    alike = [[replace(shard, sharding=COLUMN_WISE) for shard in table] for table in shards]
    one_module = replace(model, tables=[replace(table, module="") for table in model.tables])
    calls = calls_of(one_module, alike)
    if any(call.pooling == "none" or (call.part and call.part.calls > 1) for call in calls):
        raise UserError("`dist` makes one pooled call on each rank")
    by_rank = {call.part.owner: replace(call, job=None) for call in calls if call.part}
    return [by_rank.get(rank) for rank in range(model.ranks)]


def _run_rank(
    run: _DistRun,
    verbose: bool,
    progress: Progress,
    deliver: Deliver,
    place: Place,
    peers: Peers | None,
) -> int:
    threads, interpreter = run.tasks[0].settings.threads, Interpreter(variables=place.variables)
    with fork_server.start_client(threads, verbose, interpreter) as client:
        peers = peers or ranks.join_torchrun()  # it imports torch while the fork server does
        try:
            outcome = _measure(
                client, peers, place, run, progress if peers.rank == 0 else Progress()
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
        return int(peers.gather(code, _PARTING_S if code else _PLANNING_S)[0])
    return code or exits.FAILED


def _measure(
    client: Client, peers: Peers, place: Place, run: _DistRun, progress: Progress
) -> Outcome:
    with ExitStack() as stack:
        progress.begin("Starting the ranks")
        files: list[ReportFile] = []
        try:
            if peers.rank == 0:
                paths = report_path(run.output, run.tasks[0].workload.name)
                files = stack.enter_context(claimed(paths, run.inputs))
            with blaming(f"rank {peers.rank}"):
                results = _plan_rank(client, peers.rank, place, run)
        except UserError as error:
            peers.gather({"error": str(error)}, _PLANNING_S)
            raise
        _agree(peers, results, run.sharding)
        results.check_something_can_run()
        announce(results, run.tasks[0].settings, progress)
        calls = [call and shared(call) for call in run.calls]
        results.tasks = [RankTask(planned, peers, place, calls) for planned in results.tasks]
        return collect([results], files, partial(run_rounds, results, most_at_once=1), progress)


def _plan_rank(client: Client, rank: int, place: Place, run: _DistRun) -> Results:
    settings = run.tasks[0].settings
    # Asked without opening a device, or every rank would take memory on the first GPU.
    if settings.device != "cpu" and not client.call(_PLANNING_S, remote.devices.why_no_gpu, 0):
        settings = replace(settings, device=f"cuda:{place.local_rank}")
        _check_has_a_gpu(client, place)
    device = find_device(client, settings)
    preload(client, run.tasks, device)
    # A rank without tables may still write the report, so it takes its notes from another's.
    held = run.calls[rank] or next(filter(None, run.calls))
    results = plan(client, run.tasks, device, held=held)
    first_here = rank - place.local_rank
    calls_here = filter(None, run.calls[first_here : first_here + place.local_world_size])
    if not device.gpu and (copies := round(sum(map(table_bytes, calls_here)) / table_bytes(held))):
        with blaming("with the other ranks on its machine"):
            check_fits(held, [case.need for case in results.cases if case.is_open], copies=copies)
    return results


def _check_has_a_gpu(client: Client, place: Place) -> None:
    if reason := client.call(_PLANNING_S, remote.devices.why_no_gpu, place.local_rank):
        fitting = place.local_rank  # the lowest rank's error is the one that is printed
        raise UserError(
            f"each of the {place.local_world_size} ranks on this machine needs a GPU of its own, "
            f"and {reason}. Use --device cpu, or --nproc {fitting} --ranks {fitting}"
        )


def _agree(peers: Peers, results: Results, sharding: Sharding) -> None:
    """Checks that all ranks hold the same inputs, and leaves open only what all of them can run."""
    must_be_equal = {
        "inputs": [record.inputs_sha256 for record in results.blank.workloads.values()],
        "owners": sharding.shard_owners,
        "is on a GPU": results.device.gpu is not None,
        "settings": str(replace(results.blank.settings, device="")),
        "not loaded": [case.id for case in results.records("failed")],
        "cases": [case.id for case in results.records()],
    }
    declined = {case.id: case.reason for case in results.records("unsupported")}
    everyone = peers.gather({"equal": must_be_equal, "declined": declined}, _PLANNING_S)
    for rank, theirs in enumerate(everyone):
        if "error" in theirs:
            raise UserError(theirs["error"])
        if theirs["equal"] != everyone[0]["equal"]:
            raise UserError(
                f"rank {rank} and rank 0 differ in their inputs, plan, device, flags or working "
                "backends; start every rank with the same command and installation"
            )
        declined |= theirs["declined"]
    for case in results.cases:
        if reason := declined.get(case.record.id):
            case.close("unsupported", reason)
    results.blank = replace(results.blank, sharding=sharding)
