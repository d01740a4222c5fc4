"""`params`: what is counted of a workload without allocating its tables."""

from dataclasses import dataclass, field, replace
from functools import partial

from embbench import exits
from embbench.commands.answers import Answer, Front, of_params
from embbench.commands.run import report_path
from embbench.errors import UserError, blaming
from embbench.formats import PARAMS_FORMAT
from embbench.lists import distinct, grouped
from embbench.notes import SUBSTITUTES, InputNote, Note, missing_parts
from embbench.render.views.ranks import plan_view, sharding_rows
from embbench.report.stored_params import StoredParams, model_title
from embbench.report.writing import check_not_an_input, save_json
from embbench.runner.memory import check_params_fit
from embbench.sources.fbgemm_config import to_config, what_is_lost
from embbench.sources.load import Loader
from embbench.sources.options import WorkloadOptions
from embbench.system.privacy import scrub
from embbench.workload.inputs import steps_of, typical_inputs
from embbench.workload.model import Model, count_sharding
from embbench.workload.repeats import RepeatFinder
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes, StepWork, steps_of_model
from embbench.workload.summary import NO_MODEL, Params, Sharding

# These say how a backward or some timed step would be replayed, which changes no size.
_ONLY_FOR_TIMING = {
    InputNote.IDS_BORROWED.kind,
    *(kind for kind, (_, passes) in SUBSTITUTES.items() if "forward" not in passes),
}


@dataclass(frozen=True)
class Described:
    workloads: list[Workload]
    stored: StoredParams
    jobs: dict[str, StepSizes] = field(default_factory=dict)  # the sizes of every step, by title


def params(front: Front, options: WorkloadOptions) -> int:
    front.begin("Counting the batches")
    # With an owner, a plan asks for the params of that rank's part.
    varied = [*options.overrides, *(text.partition("=")[0].strip() for text in options.sweeps)]
    loader = Loader(options)
    if options.plan and "owner" not in varied and front.format != "fbgemm":
        model, plan_name, plan = loader.planned_model()
        whole = model.whole
        if not whole.is_whole_model:
            check_params_fit(whole)
        notes = [*whole.notes, *typical_step_notes(whole)]
        sharding = replace(count_sharding(model, plan_name, plan), caveats=notes)
        _save(front, whole.name, {"format": PARAMS_FORMAT} | vars(sharding))
        front.deliver(of_sharding(sharding, front), sharding)
    else:
        described = _describe(loader, assumes=front.format == "fbgemm")
        _save(front, described.workloads[0].name, described.stored.json_keys())
        front.deliver(_of_described(described, front), described)
    return exits.OK


def _save(front: Front, name: str, keys: dict[str, object]) -> None:
    for path in report_path(front.output, f"{name}-params"):
        with blaming("-o"):
            check_not_an_input(path, front.inputs)
            save_json(path, keys)
        front.say(f"Saved {path}")


def of_sharding(sharding: Sharding, front: Front) -> Answer:
    unseen = sharding.caveats if front.format in ("json", "csv") else []  # a program reads those
    return Answer(
        {"format": PARAMS_FORMAT} | vars(sharding),
        partial(plan_view, sharding),
        partial(sharding_rows, sharding),
        [note.text for note in unseen],
    )


def _of_described(described: Described, front: Front) -> Answer:
    if front.format != "fbgemm":
        return of_params(described.stored, front, described.jobs)
    workload, *others = described.workloads
    if others:
        raise UserError(
            f"--format fbgemm writes one workload, and this is {len(described.workloads)}; "
            "give one module's file"
        )
    counted = described.stored.workloads[workload.name]
    lost = [*typical_step_notes(workload), *what_is_lost(workload)]
    texts = [note.text for note in (*described.stored.caveats, *lost)]
    return Answer(to_config(workload, counted), asides=texts)


def _describe(loader: Loader, *, assumes: bool) -> Described:
    """What a source of sizes alone does not say is left out, unless `assumes` asks for defaults."""
    workloads = loader.workloads()
    if assumes:
        workloads = [replace(workload, assumed=()) for workload in workloads]
    notes = [
        note
        for workload in workloads
        for note in workload.notes
        if note.kind not in _ONLY_FOR_TIMING
        and not (workload.assumed and note.kind == InputNote.NOT_IN_FILE.kind)
    ]
    if any(workload.is_whole_model for workload in workloads):
        notes.append(InputNote.NOT_DRAWN.note())
    params = {workload.name: _params_of(workload) for workload in workloads}
    by_model = grouped(workloads, lambda call: (call.part.model or call.name, call.swept))
    savings = {}
    for (name, _), calls in by_model.items():
        finder = RepeatFinder(calls)
        savings[name] = finder.savings(calls)
        params |= {call.name: _with_repeats(params[call.name], call, finder) for call in calls}
    if any(map(_lacks_some_ids, workloads)):
        notes.append(InputNote.IDS_OF_SOME_STEPS.note())
    models = {}
    jobs = {workload.name: workload.job for workload in workloads if workload.job}
    for name, entry in loader.captured_models():
        if missing_parts(entry.notes) or not (calls := by_model.get((name, ()), [])):
            continue
        try:
            model = loader.described_whole(entry, calls[0].typical_step)
            whole = _of_these_calls(model.whole, calls)
            described = _model_params(replace(model, whole=whole), calls, params)
            models[name] = replace(described, vbe_savings=savings[name])
            jobs[model_title(name)] = steps_of(whole)
            notes += [note for note in whole.notes if note.kind == InputNote.FIXED_BATCH_SPLIT.kind]
        except UserError as error:
            notes.append(InputNote.NO_WHOLE_MODEL.note(model=name, why=scrub(str(error))))
    return Described(workloads, StoredParams(params, distinct(notes), models), jobs)


def _lacks_some_ids(workload: Workload) -> bool:
    job = steps_of(workload)
    return job.kept is not None and not set(job.made_in()) <= set(job.kept)


def _with_repeats(params: Params, workload: Workload, finder: RepeatFinder) -> Params:
    each = zip(params.per_feature, finder.duplications(workload), strict=True)
    features = [replace(feature, duplication=duplication) for feature, duplication in each]
    return replace(params, per_feature=features, vbe_savings=finder.savings([workload]))


def _of_these_calls(whole: Workload, calls: list[Workload]) -> Workload:
    """With their ranks' loads and typical step, since --select-features leaves some lookups out."""
    job = steps_of(whole)
    loads = [(call.part.owner or 0, steps_of(call)) for call in calls]
    of_calls = steps_of_model(loads, 1 + max(rank for rank, _ in loads), job.numbers[-1] + 1)
    job = replace(job, by_owner=of_calls.padded_to(job.numbers).by_owner)
    typical = int(job.numbers[StepWork(job).typical()])
    return replace(whole, part=NO_MODEL, job=job, typical_step=typical)


def _model_params(model: Model, calls: list[Workload], params: dict[str, Params]) -> Params:
    # A module's second call in a step reads the same tables.
    holders = [call for call in calls if not call.shards[0].call]
    owners = {call.part.owner or 0 for call in calls}
    whole = model.whole
    described = _with_repeats(_params_of(whole), whole, RepeatFinder([whole]))
    # The model lacks a table whose features all read another too, and the shards do not tell apart
    # the unnamed tables of two ranks.
    named = {(shard.module, shard.table) for call in calls for shard in call.shards}
    return replace(
        described,
        tables=max(len(named), sum(not table.call for table in model.tables)),
        table_bytes=sum(params[call.name].table_bytes or 0 for call in holders),
        per_owner=[load for load in described.per_owner if load.rank in owners],
    )


def typical_step_notes(workload: Workload) -> list[Note]:
    """For an output that is made from one step of a job."""
    if not workload.job or len(workload.job) == 1:
        return []
    return [InputNote.OF_THE_TYPICAL_STEP.note(step=workload.typical_step, steps=len(workload.job))]


def _params_of(workload: Workload) -> Params:
    if not (workload.is_whole_model or workload.assumed):
        check_params_fit(workload)
    from embbench.params import reporter

    if workload.assumed:
        return reporter.known_params(workload)
    if workload.is_whole_model:
        return reporter.expected_params(workload)
    job, owner = workload.job, workload.part.owner or 0
    if workload.part and job and job.by_owner is not None and job.by_owner.shape[1] > 1:
        # Those are the ranks' loads under the captured plan, and this is a call of another.
        assert job.lookups is not None
        job = replace(job, by_owner=job.lookups.sum(axis=(1, 2))[:, None])
    params = reporter.report_params(replace(workload, job=job), *typical_inputs(workload))
    if job and job.by_owner is not None and params.worst_step is not None:
        return replace(params, per_owner=reporter.owner_loads(job, params, owner))
    return params
