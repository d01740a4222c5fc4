"""Lays the flags over what a source holds: its features, its scale, its steps and its fields.

An entry becomes a workload in two stages, because a model's calls are all timed on the same steps.
`_prepared` applies the flags that bear on its job's sizes. Then the steps are chosen, and `_built`
makes the workload. Each stage has one function for drawn batches and one for those of a trace.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embbench.errors import UserError, suggestion
from embbench.lists import grouped, listed
from embbench.notes import (
    InputNote,
    Note,
    check_whole,
    is_settled,
    missing_parts,
    with_subjects,
)
from embbench.sources.entries import WorkloadEntry, lacking_note
from embbench.sources.traces.trace import Trace
from embbench.workload import inputs
from embbench.workload.batches import Batches
from embbench.workload.build import build, override, parse_fields
from embbench.workload.model import Model, Table, with_counts, without_columns
from embbench.workload.spec import (
    DENSE,
    DRAW_FIELDS,
    KERNEL_FIELDS,
    LISTS,
    SKEW_FIELDS,
    Fields,
    Workload,
    flag,
)
from embbench.workload.steps import (
    StepChoice,
    StepSizes,
    StepWork,
    choose_steps,
    kept_by_all,
    steps_of_model,
)
from embbench.workload.summary import Shard
from embbench.workload.sweeps import swept_name

_MEASURED_IN_A_TRACE = ("batch_sizes", "features", "bag_size")
_ONLY_FOR_DRAWS = ("batch_size", "batch_std", "batch_dist", "redraw", "bag_std")
# These say which features there are, so they are laid over a source before some are selected.
_DEFINING = (*DRAW_FIELDS, "batch_sizes", "step_sizes", "feature_names", "feature_tables")


@dataclass(frozen=True)
class _Call:
    """An entry under the flags, before its steps are chosen."""

    entry: WorkloadEntry
    flags: Fields
    fields: Fields
    job: StepSizes | None  # None if its batches have one matrix, or draw theirs
    notes: Sequence[Note] = ()
    stored: Batches | None = None  # of its trace


class Chosen:
    """A source's calls under the flags. A rank's are built only when they are asked for."""

    def __init__(self, entries: Sequence[WorkloadEntry], flags: Fields) -> None:
        calls = [call for entry in entries if (call := _prepared(entry, flags))]
        _check_names_exist(flags.get("select_features", ()), calls, entries)
        self._is_report = any("batches" in entry.fields for entry in entries)
        self._by_model = grouped(calls, lambda call: call.entry.part.model)
        self._owners = {call.entry.part.owner for call in calls}
        self._choices = {
            name: _steps_of_all(of_model, flags)
            for name, of_model in self._by_model.items()
            # A report's calls keep the steps that they had.
            if name and ("step" in flags or not self._is_report)
        }

    def calls(self, owner: int | None = None) -> list[Workload]:
        if owner is not None and self._owners == {None}:
            raise UserError("--owner needs planner statistics, a capture's folder, or a --plan")
        if owner not in (None, *self._owners):
            raise UserError(f"--owner: it holds no call of rank {owner}")
        workloads = []
        for name, calls in self._by_model.items():
            chosen = (call for call in calls if owner in (None, call.entry.part.owner))
            built = [w for call in chosen if (w := _built(call, self._choices.get(name)))]
            if not self._is_report:
                notes = with_subjects([(_subjects(w), w.notes) for w in built])
                built = [replace(w, notes=of_w) for w, of_w in zip(built, notes, strict=True)]
            if name and not self._is_report:  # which has its counts, whichever calls it holds
                built = with_counts(
                    built, () if owner is None else {call.entry.part.owner for call in calls}
                )
            workloads += built
        return workloads


def _subjects(call: Workload) -> Sequence[str]:
    """A capture's call is known by its tables, and any other by its name."""
    return [shard.table for shard in call.shards if call.table_names] or [call.name]


def chosen_model(entry: WorkloadEntry, flags: Fields) -> Model:
    """Of an entry with whole tables. A plain workload is a model of one call."""
    if entry.model is None:
        model = Model.of(Chosen([entry], flags).calls()[0])
        return replace(model, copies_are_dense=flags.get("dense", True))
    flags = {name: value for name, value in flags.items() if name not in entry.settled}
    of_kernels = {name: flags.pop(name) for name in KERNEL_FIELDS if name in flags}
    model, whole = entry.model, Chosen([entry], flags).calls()[0]
    by_name = dict(zip(model.whole.table_names, model.tables, strict=True))
    tables = [_table_under(by_name[name], of_kernels, entry.settled) for name in whole.table_names]
    named = zip(whole.table_names, tables, strict=True)
    notes = with_subjects([([name], table.notes) for name, table in named])
    tables = [replace(table, notes=of_table) for table, of_table in zip(tables, notes, strict=True)]
    if "select_features" in flags:
        model = replace(model, predictions={})
    if whole.trace and whole.ranks != model.ranks:
        model = replace(model, replicas=[range(whole.ranks)], recorded_ranks=model.ranks)
    # The whole stands for its first pooled table, where bytes are counted.
    first = min(tables, key=lambda table: table.settings.get("pooling") == "none")
    like = {name: value for name, value in first.settings.items() if name in KERNEL_FIELDS}
    copies_are_dense = of_kernels.get("dense", model.copies_are_dense)
    return replace(
        model, whole=replace(whole, **like), tables=tables, copies_are_dense=copies_are_dense
    )


def _table_under(table: Table, flags: Fields, settled: frozenset[str]) -> Table:
    settings = _recorded_under(dict(table.settings), flags)
    if table.settings.get("pooling") == "none":  # the flags are for pooled tables
        settings |= {
            "pooling": "none",
            "weighted": False,
            "weight_gradients": False,
            "layout": "padded",
        }
    notes = tuple(note for note in table.notes if not is_settled(note, {*flags, *settled}))
    return replace(table, settings=settings, notes=notes)


def _recorded_under(recorded: Fields, flags: Fields) -> Fields:
    """A recorded setting gives way with the one that it belongs to."""
    dropped: tuple[str, ...] = ()
    if flags.get("optimizer", recorded.get("optimizer")) != recorded.get("optimizer"):
        dropped += ("weight_decay", "weight_decay_mode")
    if flags.get("weighted") is False:
        dropped += ("weight_gradients",)
    return recorded | {name: getattr(Workload, name) for name in dropped} | flags


def _for_its_module(entry: WorkloadEntry, recorded: Fields, flags: Fields) -> Fields:
    """In a model, the fused tables' flags leave its data-parallel tables as they are."""
    is_dense = entry.part and flags.get("dense", recorded.get("dense"))
    return {name: value for name, value in flags.items() if not (is_dense and name in DENSE)}


def _prepared(entry: WorkloadEntry, flags: Fields) -> _Call | None:
    """None if it has none of the selected features."""
    flags = parse_fields(entry.swept) | flags
    flags = {name: value for name, value in flags.items() if name not in entry.settled}
    entry = replace(entry, notes=tuple(note for note in entry.notes if not is_settled(note, flags)))
    if "name" in flags and entry.part:
        name = flags.pop("name")
        part = replace(entry.part, model=f"{name}.{entry.part.model}")
        entry = replace(
            entry, fields=entry.fields | {"name": f"{name}.{entry.fields['name']}"}, part=part
        )
    if "select_features" in flags:  # a report's shards and prediction are of all its tables
        entry = replace(entry, part=replace(entry.part, origins=(), prediction=None))
    if "owner" in entry.fields:
        raise UserError("owner is not a key of a spec; pass --owner with a --plan")
    is_one_ranks = (
        entry.part.owner is not None if entry.part else entry.trace and entry.trace.is_of_a_rank
    )
    if is_one_ranks and "ranks" in flags and "batch_scale" in entry.fields | flags:
        raise UserError(
            "these are the calls that its ranks made, and a job on other --ranks makes others; "
            "give a --plan such as balanced, with the folder of a capture"
        )
    if "trace" in flags:
        raise UserError("trace cannot be swept or set; give traces as WORKLOAD arguments")
    return _replayed(entry, flags, entry.trace) if entry.trace else _drawn(entry, flags)


def _drawn(entry: WorkloadEntry, flags: Fields) -> _Call | None:
    scale = (entry.fields | flags).get("batch_scale")
    laid_over, notes = _for_its_module(entry, entry.fields, flags), []
    # A larger job repeats the present ranks, where --ranks alone would draw new sizes.
    ranks = (
        laid_over.pop("ranks", None) if scale and "batch_sizes" in entry.fields | flags else None
    )
    fields = override(entry.fields, {n: laid_over.pop(n) for n in _DEFINING if n in laid_over})
    if wanted := laid_over.pop("select_features", fields.pop("select_features", ())):
        if not (features := _numbers(wanted, _names(fields, build(fields).features))):
            return None
        fields = _selected(fields, features)
        notes.append(InputNote.SOME_FEATURES.note())
    fields = override(fields, laid_over)
    if "batch_sizes" in entry.fields and "batch_sizes" not in fields:
        if "step_sizes" in entry.fields and "step" in fields:
            raise UserError(
                "--step picks one step's real batch sizes, but other flags ask for a drawn one. "
                "Use one or the other"
            )
        notes.append(InputNote.SIZES_REDRAWN.note())
    job = fields.pop("step_sizes", None)
    if entry.part and not job and len(fields.get("steps", ())) == 1:  # a call of a single step
        job = StepSizes.checked([fields["batch_sizes"]])
    if job and "steps" in fields:
        job = StepSizes.checked(job.sizes, fields["steps"], job.lookups)
    if fields.pop("batch_scale", None):
        job = _scale(fields, job, scale, ranks)
    return _Call(entry, flags, fields, job, notes)


def _scale(
    fields: Fields, job: StepSizes | None, scale: Any, ranks: int | None
) -> StepSizes | None:
    """Changes the fields, and returns the scaled job."""
    if "batch_sizes" not in fields:
        for name in ("batch_size", "batch_std"):
            fields[name] = tuple(scale * size for size in fields.get(name, getattr(Workload, name)))
        return None
    scaled = (job or StepSizes.checked([fields["batch_sizes"]])).scaled(scale, ranks)
    fields["batch_sizes"] = scaled.first_matrix()
    return job and scaled


def _replayed(entry: WorkloadEntry, flags: Fields, trace: Trace) -> _Call | None:
    stored_spec = dict(entry.fields)
    if digest := stored_spec.get("trace_sha256"):
        if digest != trace.sha256:
            raise UserError(f"{trace.path} has changed since the workload was made from it")
        if matrix := stored_spec.get("batch_sizes"):
            stored_spec["ranks"] = len(matrix[0])
        # These describe the steps that it timed, and --step chooses among them all.
        for name in (*_MEASURED_IN_A_TRACE, *(("steps", "batches") if "step" in flags else ())):
            stored_spec.pop(name, None)
        if "select_features" in flags and "feature_tables" in stored_spec:
            # It describes only the features that it kept, so the flag chooses among those.
            names = _names(stored_spec, len(stored_spec["feature_tables"]))
            in_the_file = stored_spec.get("select_features") or range(len(names))
            in_the_model = dict(enumerate(trace.model_names))
            model_names = list(map(in_the_model.get, in_the_file, map(without_columns, names)))
            if not (chosen := _numbers(flags["select_features"], names, model_names)):
                return None
            stored_spec = _selected(stored_spec, chosen)
            flags = flags | {"select_features": tuple(in_the_file[number] for number in chosen)}
    given, recorded = stored_spec | flags, trace.fields
    stored, notes = trace.batches(given)
    if "batch_sizes" in given:
        given.setdefault("ranks", len(given["batch_sizes"][0]))
    count, features = stored.steps.sizes.shape[1], tuple[int, ...]()
    if wanted := given.get("select_features"):
        if not (features := _numbers(wanted, _names(recorded, count), trace.model_names)):
            return None
        given["select_features"], recorded = features, _selected(recorded, features)
    if "select_features" in flags:
        notes.append(InputNote.SOME_FEATURES.note())
    settings, substitutes = trace.settings(features)
    recorded = recorded | settings
    notes += [note for note in substitutes if not is_settled(note, given)]
    job = inputs.shaped(stored.steps, features, given.get("ranks"), given.get("batch_scale"))
    if InputNote.SOME_FEATURES.is_among([*entry.notes, *notes]):
        job = replace(job, by_owner=None)  # a rank's count is of all its features
    if "batch_scale" in given and stored.has_ids:
        notes.append(InputNote.IDS_SCALED.note())
    if "batch_scale" not in given and job.sizes.shape[2] != stored.steps.sizes.shape[2]:
        notes.append(InputNote.RANKS_EVEN.note())
    fields = _recorded_under(recorded, _for_its_module(entry, recorded, given))
    return _Call(entry, given, fields, job, notes, stored)


def _names(fields: Fields, count: int) -> Sequence[str]:
    return fields.get("feature_names") or [f"f{number}" for number in range(count)]


def _numbers(
    wanted: Sequence[int | str], names: Sequence[str], model_names: Sequence[str] = ()
) -> tuple[int, ...]:
    """Of the wanted features. A feature's name in its model also stands for its column shards."""
    numbers = [number for number in wanted if isinstance(number, int)]
    if max(numbers, default=0) >= len(names):
        raise UserError(
            f"--select-features: there is no feature {max(numbers)} among its {len(names):,}"
        )
    by_name = defaultdict(list)
    for number, name in enumerate(names):
        for key in {name, model_names[number] if model_names else without_columns(name)}:
            by_name[key].append(number)
    return tuple(numbers or dict.fromkeys(n for name in wanted for n in by_name[str(name)]))


def _check_names_exist(
    wanted: Sequence[int | str], calls: list[_Call], entries: Sequence[WorkloadEntry]
) -> None:
    found = {name for call in calls for name in call.fields.get("feature_names", ())}
    found |= set(map(without_columns, found))
    for name in wanted:
        if isinstance(name, str) and name not in found:
            described = ((entry.trace or entry).fields | entry.fields for entry in entries)
            known = [each for fields in described for each in fields.get("feature_names", ())]
            advice = suggestion(name, known) if known else "Its features are f0, f1 and so on."
            raise UserError(f"--select-features: there is no feature {name!r}. {advice}")


def _selected(fields: Fields, features: Sequence[int]) -> Fields:
    """What the fields say of these features and their tables."""

    def picked(name: str, numbers: Sequence[int]) -> tuple[Any, ...]:
        if max(numbers) >= len(fields[name]):
            raise UserError(f"its {name} has only {len(fields[name])} values")
        return tuple(fields[name][number] for number in numbers)

    of_feature = picked("feature_tables", features) if "feature_tables" in fields else features
    tables = {table: number for number, table in enumerate(dict.fromkeys(of_feature))}
    selected = {"feature_names": tuple(f"f{feature}" for feature in features)} | fields
    for name in fields:
        per = "feature" if name == "batch_sizes" else LISTS.get(name)
        if per and len(fields[name]) > 1:
            selected[name] = picked(name, list(tables) if per == "table" else features)
    if job := fields.get("step_sizes"):
        selected["step_sizes"] = job.of_features(features)
    return selected | {
        "features": len(features),
        "feature_tables": tuple(tables[table] for table in of_feature),
    }


def _steps_of_all(calls: list[_Call], flags: Fields) -> StepChoice | None:
    """All of a model's calls are timed on the same steps. None if each can choose its own."""
    if flags.get("step") == "worst":
        check_whole(calls[0].entry.notes, "--step worst")
    jobs = [(call.entry.part.owner or 0, call.job) for call in calls if call.job]
    if len(jobs) < max(2, len(calls)):
        return None
    end = min((call.entry.trace or Trace).end for call in calls)
    job = steps_of_model(jobs, 1 + max(rank for rank, _ in jobs), end)
    stored = (call.stored.steps for call in calls if call.stored)
    return choose_steps(kept_by_all(job, stored), flags)


def _built(call: _Call, of_model: StepChoice | None) -> Workload | None:
    """None if the call is not made in the steps that count."""
    entry, job, choice = call.entry, call.job, None
    if job and of_model:
        job = job.among(of_model.job.numbers)
        made = job.made_in()
        if not made:
            return None
        if timed := tuple(step for step in of_model.timed if step in made):
            choice = StepChoice(job, timed, of_model.typical)
    build_it = _built_from_a_trace if entry.trace else _built_to_draw
    workload = replace(build_it(replace(call, job=job), choice), part=entry.part)
    assumed: tuple[str, ...] = ()
    # Once flags have given the tables and the bags, the user describes a model.
    if entry.has_sizes_alone and not call.fields.keys() >= {"rows", "dim", "bag_size"}:
        known = {*call.fields, "bag_size"} if job and job.lookups is not None else call.fields
        assumed = tuple(name for name in ("rows", "dim", "bag_size", "zipf") if name not in known)
    notes = entry.notes + (() if entry.is_typed else lacking_note("the batch sizes", {}, *assumed))
    # An older report repeats its trace's notes without their kinds, so they match by text.
    by_text = {note.text: note for note in (*notes, *call.notes, *workload.notes)}
    origins = entry.part.origins
    if entry.shared_module:
        module, kind = entry.shared_module
        dims = enumerate(workload.dim)
        origins = tuple(Shard(workload.table_name(n), module, dim, call=kind) for n, dim in dims)
    workload = replace(
        workload,
        name=swept_name(workload.name, entry.swept),
        swept=tuple(entry.swept.items()),
        notes=tuple(by_text.values()),
        backends=entry.backends or workload.backends,
        phases=entry.phases or workload.phases,
        note_on_steps=_note_on_steps(workload, of_model, notes),
        assumed=assumed,
        shards=origins if len(origins) == workload.tables else workload.shards,
    )
    return inputs.as_often_as(workload, made, of_model.job) if job and of_model else workload


def _note_on_steps(
    workload: Workload, of_model: StepChoice | None, notes: Sequence[Note]
) -> Note | None:
    job, timed, typical = workload.job, workload.steps, workload.typical_step
    if of_model:
        job, timed, typical = of_model.job, of_model.timed, of_model.typical
    if not (job and len(job) > len(timed) > 0):
        is_the_only_step = len(timed) == 1 and (of_model or workload.part.frequency == 1)
        return InputNote.STEP_TIMED.note(step=timed[0]) if is_the_only_step else None
    worst = job.numbers[StepWork(job, (1,) if of_model else workload.bag_size).worst()]

    named = f"{'step' if len(timed) == 1 else 'steps'} {listed(timed)}"
    advice = "" if missing_parts(notes) else f", and --step worst picks step {worst}"
    return InputNote.STEPS_TIMED.note(timed=named, steps=len(job), typical=typical, worst=advice)


def _built_to_draw(call: _Call, choice: StepChoice | None) -> Workload:
    fields, job = dict(call.fields), call.job
    step, stored_lookups = fields.pop("step", None), fields.pop("step_lookups", None)
    workload = build(fields)
    if job is None and workload.redraw:
        job = StepSizes.checked(inputs.draw_matrices(workload))
        if step is None:
            typical = StepWork(job, workload.bag_size).typical()
            return replace(workload, job=job, typical_step=typical)
    if job is None:
        number = workload.steps[0] if workload.steps else 0
        if isinstance(step, int) and step != number:
            raise UserError(
                f"--step: there is no step {step}, since this workload has only one matrix of "
                "batch sizes"
            )
        return inputs.changed(workload, typical_step=number)
    choice = choice or choose_steps(job, call.fields, workload.bag_size)
    if job.lookups is not None and (stored_lookups or "bag_size" not in fields):
        workload = replace(workload, step_lookups=job.of_steps(choice.timed).lookup_matrices())
        if step is not None or not stored_lookups:  # or else it has its whole job's mean
            workload = replace(workload, bag_size=choice.job.bag_sizes())
    if step is None and len(job) > 1:
        return inputs.at_steps(workload, choice)
    # Its batches have that step's sizes, and each has its own ids.
    (number,) = choice.timed
    steps = (number,) if number or step is not None else workload.steps
    matrix = choice.job.matrix(0)
    workload = replace(workload, batch_sizes=matrix, steps=steps, redraw=False, typical_step=number)
    return inputs.changed(workload, job=job if step is None else None)


def _built_from_a_trace(call: _Call, choice: StepChoice | None) -> Workload:
    given, trace, stored, job = call.flags, call.entry.trace, call.stored, call.job
    assert trace and stored and job
    choice = choice or choose_steps(job, given)
    from_the_batches = ("step", "ranks", *_MEASURED_IN_A_TRACE, *_ONLY_FOR_DRAWS)
    fields = {name: value for name, value in call.fields.items() if name not in from_the_batches}
    fields |= {"batch_sizes": choice.job.first_matrix(), "trace_sha256": trace.sha256}
    workload = inputs.at_steps(build({"rows": (1,)} | fields), choice, stored)
    _check_unchanged(workload, given, stored)
    notes = [] if "dim" in fields else [InputNote.NO_DIMS.note(dim=Workload.dim[0])]
    if not workload.row_ranges:  # a row shard takes only the ids in its rows
        needed = _rows_needed(inputs.changed(workload, max_rows=None))
        if "rows" not in fields:
            workload = inputs.changed(workload, rows=build(fields | {"rows": needed}).rows)
            notes.insert(0, InputNote.NO_ROWS.note())
        for table, rows in enumerate(workload.rows):
            if needed[table] > rows != workload.max_rows:
                raise UserError(
                    f"index {needed[table] - 1:,} is out of range for table {table}, which has "
                    f"{rows:,} rows; --rows sets them"
                )
        if np.greater(needed, workload.rows).any():
            notes.append(InputNote.INDICES_WRAPPED.note())
    borrowed = [] if job.kept is None else [step for step in choice.timed if step not in job.kept]
    if borrowed and stored.has_ids:
        notes.append(InputNote.IDS_BORROWED.note(steps=listed(borrowed)))
    are_the_first = choice.timed == tuple(stored.steps.numbers[: given.get("batches")].tolist())
    if are_the_first and not (borrowed and job.kept) and "steps" not in given:
        workload = inputs.changed(workload, steps=())
    return replace(workload, notes=tuple(notes))


def _check_unchanged(workload: Workload, given: Fields, stored: Batches) -> None:
    """A spec may repeat what the batches fix, but nothing may change it."""
    for name, value in given.items():
        if name == "bag_std" or (name in SKEW_FIELDS and stored.has_ids):
            is_changed = set(value) != set(getattr(Workload, name))
        else:
            is_changed = name in _MEASURED_IN_A_TRACE and value != getattr(workload, name)
            is_changed |= name in _ONLY_FOR_DRAWS
        if is_changed:
            raise UserError(f"{flag(name)} cannot change a trace, which is replayed exactly")


def _rows_needed(workload: Workload) -> tuple[int, ...]:
    """By each table, for its largest id."""
    batches, rows = inputs.batches_of(workload), [1] * workload.tables
    for step in batches.steps.numbers.tolist():
        for table, feature in zip(workload.feature_tables, batches.features(step), strict=True):
            for ids in feature.index_chunks:
                rows[table] = max(rows[table], int(ids.max(initial=0)) + 1)
    return tuple(rows)
