"""`dist`: launch ranks, or be one. Each measures its share; rank 0 also saves and prints."""

from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np

from embbench import exits
from embbench.commands.answers import Front
from embbench.commands.options import DistOptions
from embbench.commands.run import Collector, claimed, select
from embbench.errors import UserError, blaming
from embbench.launch import ranks
from embbench.launch.fork_server import Interpreter
from embbench.launch.ranks import Peers, PeersLostError
from embbench.launch.workers import Client, remote, start_client
from embbench.lists import distinct
from embbench.runner.memory import check_params_fit
from embbench.runner.planning import plan
from embbench.runner.ranks import RankTask
from embbench.runner.readiness import prepare_device
from embbench.runner.results import Results
from embbench.sources.load import Loader
from embbench.sources.options import WorkloadOptions
from embbench.worker.messages import Task
from embbench.workload import model as models
from embbench.workload.inputs import changed
from embbench.workload.shared import shared
from embbench.workload.spec import Workload
from embbench.workload.summary import Sharding, Traffic

_PLANNING_S = 1800.0
_PARTING_S = 10.0
_MOST_RANKS_UNASKED = 8  # a larger job was captured on several machines


@dataclass(frozen=True)
class _DistRun:
    tasks: list[Task]  # of the whole model
    calls: list[Workload]  # of all ranks
    unsharded: list[Workload]  # the calls that it would make if no table were split
    sharding: Sharding


def dist(front: Front, sources: WorkloadOptions, options: DistOptions) -> int:
    """The ranks agree on the exit code before any of them leaves."""
    peers = ranks.peers_under_torchrun()
    run = _prepared(sources, options, peers.world_size if peers else options.nproc)
    run_rank = partial(_run_rank, run, options.verbose, front)
    if peers:
        return run_rank(peers)
    with claimed(front, run.tasks[0].workload.name):
        pass  # a bad -o is refused before any rank has started
    return ranks.run_local_ranks(run.sharding.world_size, run_rank)


def _prepared(sources: WorkloadOptions, measuring: DistOptions, world_size: int | None) -> _DistRun:
    if ":" in (device := measuring.settings.device):
        raise UserError(f"--device {device}: each rank takes a GPU of its own; use --device cuda")
    if "owner" in sources.overrides:
        raise UserError("`dist` runs every rank; `embbench run --owner N` runs one")
    model, plan_name, shards = Loader(sources).planned_model()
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
    _check_has_exchanges(model, shards)
    calls = [call.without_job() for call in models.calls_of(model, shards)]
    notes = distinct(note for each in (workload, *calls) for note in each.notes)
    tasks = select([changed(workload, notes=tuple(notes))], measuring)
    unsplit = [[replace(model.unsharded(n), rank=each[0].rank)] for n, each in enumerate(shards)]
    unsharded = models.calls_of(model, unsplit)
    sharding = models.count_sharding(model, plan_name, shards)
    return _DistRun(tasks, calls, unsharded, sharding)


def _check_has_exchanges(model: models.Model, plan: models.Plan) -> None:
    advice = "Give another --plan, or time the ranks' lookups alone with `embbench run`"
    if model.whole.ranks != model.ranks:
        raise UserError(f"one process fed all its devices, so it has no exchanges. {advice}")
    for shards in plan:
        table, sharding = shards[0].table, shards[0].sharding
        if sharding in (models.TABLE_ROW_WISE, models.GRID):
            raise UserError(f"table {table} is {sharding}, which `dist` cannot exchange. {advice}")
        is_on_all = sorted(shard.rank for shard in shards) == list(range(model.replica_ranks))
        if sharding in (models.ROW_WISE, models.DATA_PARALLEL) and not is_on_all:
            raise UserError(f"table {table} is {sharding}, but not once on every rank. {advice}")


def _run_rank(run: _DistRun, verbose: bool, front: Front, peers: Peers) -> int:
    interpreter = Interpreter(variables=peers.variables())
    with start_client(run.tasks[0].settings.threads, verbose, interpreter) as client:
        peers.join()  # under torchrun, this imports torch while the fork server does
        audience = Front() if peers.rank else front  # only rank 0 prints and saves
        try:
            collector = _measure(client, peers, run, audience)
            # The others then wait for rank 0's code, however long it takes to print.
            code = (
                exits.OK if peers.rank and collector.reports[0].complete else collector.conclude()
            )
        except UserError as error:  # which all ranks have
            code = exits.BAD_INPUT
            audience.fail(str(error))
        except PeersLostError as error:
            code = exits.FAILED
            front.fail(str(error))
    if code == exits.INTERRUPTED:
        return code
    # No rank leaves before rank 0 has printed, or torchrun would stop it.
    with suppress(PeersLostError):
        return int(peers.gather(code, _PARTING_S if code else _PLANNING_S)[0])
    return code or exits.FAILED


def _measure(client: Client, peers: Peers, run: _DistRun, front: Front) -> Collector:
    with ExitStack() as stack:
        front.begin("Starting the ranks")
        try:
            collector = stack.enter_context(claimed(front, run.tasks[0].workload.name))
            with blaming(f"rank {peers.rank}"):
                results = _plan_rank(client, peers, run)
        except UserError as error:
            peers.gather(str(error), _PLANNING_S)
            raise
        _check_all_agree(peers, results)
        results.check_something_can_run()
        held = [shared(call) for call in run.calls if call.part.owner == peers.rank]
        results.tasks = [RankTask(planned, peers, held) for planned in results.tasks]
        collector.collect([results])
    return collector


def _plan_rank(client: Client, peers: Peers, run: _DistRun) -> Results:
    settings, number = run.tasks[0].settings, peers.on_this_machine.index(peers.rank)
    # Asked without opening a device, or every rank would take memory on the first GPU.
    if settings.device != "cpu" and not client.call(_PLANNING_S, remote.devices.why_no_gpu, 0):
        if reason := client.call(_PLANNING_S, remote.devices.why_no_gpu, number):
            raise UserError(  # the lowest rank's error is printed, so its number of ranks fits
                f"each of the {len(peers.on_this_machine)} ranks on this machine needs a GPU of "
                f"its own, and {reason}. Use --device cpu, or --nproc {number} --ranks {number}"
            )
        settings = replace(settings, device=f"cuda:{number}")
    device = prepare_device(client, settings, [task.backend for task in run.tasks])
    ranks_here = [peers.rank] if device.gpu else peers.on_this_machine
    tasks = [replace(task, calls=run.calls, ranks_here=ranks_here) for task in run.tasks]
    results = plan(client, tasks, device)
    results.blank = replace(results.blank, sharding=run.sharding)
    if peers.rank == 0:
        _count_call_by_call(results, run.unsharded)
    return results


def _count_call_by_call(results: Results, calls: list[Workload]) -> None:
    """Calls differ in their settings and their frequency, so the model's work is not one call's.
    They are unsharded, so that a lookup counts once under any plan.
    """
    with results.client.worker(_PLANNING_S) as worker:
        work = [worker.call(remote.survey.describe, shared(call)) for call in calls]
    frequencies = np.array([call.part.frequency for call in calls])
    lookups = float(frequencies @ [each.lookups for each in work])
    for case in results.cases:
        if case.is_open:
            traffic = frequencies @ [astuple(each.traffic[case.record.phase]) for each in work]
            case.record = replace(case.record, lookups=lookups, bytes=Traffic(*map(round, traffic)))


def _check_all_agree(peers: Peers, results: Results) -> None:
    """A rank that could not plan gives its error instead."""
    must_be_equal = [
        [record.inputs_sha256 for record in results.blank.workloads.values()],
        results.blank.sharding,
        results.device.gpu is not None,
        replace(results.blank.settings, device=""),
        {case.id: case.status for case in results.records()},
    ]
    everyone = peers.gather(must_be_equal, _PLANNING_S)
    for rank, theirs in enumerate(everyone):
        if isinstance(theirs, str):
            raise UserError(theirs)
        if theirs != everyone[0]:
            raise UserError(
                f"rank {rank} and rank 0 differ in their inputs, plan, device, flags or working "
                "backends; start every rank with the same command and installation"
            )
