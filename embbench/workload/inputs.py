"""From a workload's fields to its batches. No other file reads the fields that say which they are.

    drawn, or stored -> selected -> scaled -> ids drawn, if it has none -> cut -> timed

A stored spec goes the same way as the workload that it was made from, so it gives the same batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embbench.workload.batches import (
    Batches,
    FeatureInput,
    HostBatch,
    InverseIndices,
    Weights,
    adding_up_to,
    borrowed,
    in_rows,
    of_ranks,
)
from embbench.workload.draws import (
    CHUNK,
    Floats,
    Ints,
    Purpose,
    RowSampler,
    Skew,
    rounded,
    sizes,
    stream,
    uniform,
)
from embbench.workload.spec import LISTS, Fields, Workload
from embbench.workload.steps import StepChoice, StepSizes, StepWork, choose_steps
from embbench.workload.values import check_cells

_OF_A_PART = LISTS | {"batch_sizes": "feature", "select_features": "feature", "shards": "table"}
_WHICH_BATCHES = (
    *("trace", "trace_files", "select_features", "batch_scale", "draw_features", "draw_tables"),
    *("row_ranges", "served_ranks", "steps", "step_sizes", "step_lookups", "redraw"),
    *("inputs", "job", "shards"),
)


def batches_of(workload: Workload) -> Batches:
    """Its `steps` are the timed ones. Batches that share one matrix are numbered from 0."""
    return workload.inputs or _Timed(workload)


def timed_batches(workload: Workload) -> list[HostBatch]:
    batches = batches_of(workload)
    return list(map(batches.batch, batches.steps.numbers.tolist()))


def steps_of(workload: Workload) -> StepSizes:
    """Its whole job. A workload with one matrix is a job of one step."""
    return workload.job or StepSizes(draw_matrices(workload)[:1], np.array([workload.typical_step]))


def typical_number(workload: Workload) -> int:
    """The job's typical step if it is timed, and otherwise the most typical of those that are.

    It is not timed where its ids were not kept, or it has no bags in this call.
    """
    if not workload.has_steps:
        return 0
    steps = batches_of(workload).steps
    if workload.typical_step in steps.numbers:
        return workload.typical_step
    return int(steps.numbers[StepWork(steps).typical()])


def typical_inputs(workload: Workload) -> tuple[Ints, Iterator[FeatureInput]]:
    """The typical step's matrix and features, timed or not. Drawn features come one at a time."""
    batches = batches_of(workload)
    step = workload.typical_step if workload.trace else typical_number(workload)
    return batches.matrix(step), batches.features(step)


def batch_counts(workload: Workload) -> list[tuple[Ints, Ints]]:
    """The bags and the lookups of each feature, for each timed batch that differs in them."""
    steps = batches_of(workload).steps.at(slice(None if workload.has_steps else 1))
    bags = steps.sizes.sum(axis=2)
    expected = rounded(np.minimum(bags * workload.bag_size, 2**62))
    lookups = expected if steps.lookups is None else steps.lookups.sum(axis=2)
    return list(zip(bags, lookups, strict=True))


def draw_matrices(workload: Workload) -> Ints:
    """The matrix of each batch, or a single one if all batches share it."""
    if matrices := workload.step_sizes or (workload.batch_sizes and [workload.batch_sizes]):
        return np.array(matrices, dtype=np.int64)
    batches = range(workload.batches if workload.redraw else 1)
    return np.array([list(draw_matrix_rows(workload, batch)) for batch in batches])


def draw_matrix_rows(workload: Workload, batch: int) -> Iterator[Ints]:
    bits = stream(workload.seed, Purpose.MATRIX, batch)
    for mean, std in zip(workload.batch_size, workload.batch_std, strict=True):
        yield sizes(bits, workload.ranks, mean, std, workload.batch_dist)


def draw_weights(workload: Workload, batch: int, count: int) -> Weights:
    bits = stream(workload.seed, Purpose.SAMPLE_WEIGHTS, batch)
    weights = np.empty(count, dtype=np.float32)
    for start in range(0, count, CHUNK):
        weights[start : start + CHUNK] = 0.5 + uniform(bits, min(CHUNK, count - start))
    return weights


class _Timed(Batches):
    """What the kernel gets. Its `steps` are the timed ones that have bags.

    A cut leaves what the workload's shards see: the samples of the ranks that they serve, and the
    ids in their own rows.
    """

    def __init__(self, recipe: Workload, stored: Batches | None = None) -> None:
        self._recipe, self.stored = recipe, stored
        self._in_the_file = recipe.select_features or range(recipe.features)
        if stored:
            job = shaped(stored.steps, recipe.select_features, recipe.ranks, recipe.batch_scale)
            numbers = recipe.steps or job.numbers[: recipe.batches].tolist()
        else:
            numbers = recipe.steps if recipe.steps and recipe.has_steps else range(recipe.batches)
            matrices = draw_matrices(recipe)
            each = np.broadcast_to(matrices, (len(numbers), *matrices.shape[1:]))
            lookups = (
                np.broadcast_to(recipe.step_lookups, each.shape) if recipe.step_lookups else None
            )
            job = StepSizes(each, np.array(numbers), lookups)
        # A step's place in the list seeds whatever is drawn for it.
        self._positions = {number: position for position, number in enumerate(numbers)}
        self.uncut, self._cut = job, _cut_sizes(recipe, job, _shares(recipe))
        super().__init__(self.timed_of(self._cut))

    def timed_of(self, job: StepSizes) -> StepSizes:
        """The timed steps of its job, before or after the cut."""
        if not self._recipe.has_steps:
            return job
        listed = job.of_steps(self._positions)
        return listed.among(listed.made_in())

    def matrix(self, step: int) -> Ints:
        return self._cut.cells(step)

    def batch(self, step: int) -> HostBatch:
        batch = super().batch(step)
        weights = batch.weights if self._recipe.weighted else None
        if self._recipe.weighted and weights is None:
            weights = draw_weights(self._recipe, self._positions[step], len(batch.indices))
        return replace(batch, weights=weights)

    def feature(self, step: int, number: int) -> FeatureInput:
        recipe, feature = self._recipe, self._before_the_cut(step, number)
        if recipe.served_ranks:
            feature = of_ranks(feature, self.uncut.cells(step)[number], recipe.served_ranks)
        if not (_is_cut(recipe) or (self.stored and recipe.max_rows)):
            return feature
        table = recipe.feature_tables[number]
        return in_rows(feature, *_row_range(recipe, table), recipe.rows[table])

    def _before_the_cut(self, step: int, number: int) -> FeatureInput:
        """Each feature of each batch has streams of its own, so a part of a model draws its
        features just as the whole does.
        """
        recipe = self._recipe
        drawn_as = recipe.draw_features[number] if recipe.draw_features else number
        place = self._positions.get(step, 0), drawn_as
        if self.stored:
            if recipe.batch_scale:
                real = borrowed(self.uncut, step, number, self._real, is_scaled=True)
            else:
                real = self._real(step, number)
            if self.stored.has_ids:
                return real
            lengths = real.lengths
        else:
            bits, bags = stream(recipe.seed, Purpose.BAGS, *place), self.uncut.cells(step)[number]
            if self.uncut.lookups is None:
                lengths = sizes(bits, bags.sum(), recipe.bag_size[number], recipe.bag_std[number])
            else:
                lookups = self.uncut.lookups[self._positions[step], number]
                mean = float(lookups.sum() / max(1, bags.sum()))
                lengths = sizes(bits, bags.sum(), mean, recipe.bag_std[number])
                lengths = adding_up_to(lookups, bags, lengths)
        return FeatureInput(lengths, _draw_ids(recipe, number, place, int(lengths.sum())))

    def _real(self, step: int, number: int) -> FeatureInput:
        assert self.stored
        return self.stored.feature(step, self._in_the_file[number])

    def inverse_indices(self, step: int) -> InverseIndices | None:
        if not self.stored or self._recipe.batch_scale or self._recipe.served_ranks:
            return None
        inverse = self.stored.inverse_indices(step)
        return inverse and (inverse[0], inverse[1][list(self._in_the_file)])


def _draw_ids(recipe: Workload, feature: int, place: tuple[int, int], count: int) -> Iterator[Ints]:
    table = recipe.feature_tables[feature]
    _, _, rows = _row_range(recipe, table)
    skew = Skew(
        rows, recipe.zipf[feature], recipe.zipf_offset[feature], recipe.heavy_hitters[feature]
    )
    drawn_as = recipe.draw_tables[table] if recipe.draw_tables else table
    sampler = RowSampler(skew, recipe.seed, drawn_as)
    bits = stream(recipe.seed, Purpose.INDICES, *place)
    for start in range(0, count, CHUNK):
        yield sampler.draw(bits, min(CHUNK, count - start))


def shaped(
    stored: StepSizes, features: Sequence[int], ranks: int | None, scale: float | None
) -> StepSizes:
    """A file's sizes with the chosen features, on the wanted ranks and at the wanted scale."""
    job = stored.of_features(features) if features else stored
    if scale:
        return job.scaled(scale, ranks)
    return job.over_ranks(ranks) if ranks else job


def _is_cut(recipe: Workload) -> bool:
    return bool(recipe.row_ranges or recipe.served_ranks)


def _row_range(recipe: Workload, table: int) -> tuple[int, int, int]:
    rows = recipe.rows[table]
    return recipe.row_ranges[table] if recipe.row_ranges else (0, rows, rows)


def _shares(recipe: Workload) -> Floats:
    """Of each feature's lookups, those that its rows may expect."""
    shares = [(end - first) / whole for first, end, whole in recipe.row_ranges]
    return np.take(shares or [1.0] * recipe.tables, recipe.feature_tables)


def _cut_sizes(recipe: Workload, job: StepSizes, shares: Floats) -> StepSizes:
    if recipe.served_ranks:
        job = job.of_ranks(recipe.served_ranks)
    if job.lookups is None or not recipe.row_ranges:
        return job
    return replace(job, lookups=rounded(job.lookups * shares[:, None]))


def stored_batches(workload: Workload) -> Batches | None:
    """Those of its file, before any flag or plan has changed them."""
    return workload.inputs.stored if isinstance(workload.inputs, _Timed) else None


def changed(workload: Workload, stored: Batches | None = None, **fields: Any) -> Workload:
    """As `replace`, for fields that bear on the batches. `stored` gives it those of its trace."""
    stored = stored or stored_batches(workload)
    recipe = replace(workload.before_the_cut(), **fields, inputs=None)
    if not (stored or _is_cut(recipe)):
        return recipe
    timed = _Timed(recipe, stored)
    of_its_file = _first_batch(timed.timed_of(timed.uncut)) if stored else {}
    recipe = replace(recipe, **of_its_file, inputs=timed)
    if not _is_cut(recipe):
        return recipe
    shares = _shares(recipe)
    if stored and recipe.row_ranges and len(timed.steps):  # real ids need not fall evenly
        numbers = timed.steps.numbers.tolist()
        lookups = np.stack([timed.batch(step).lookups_by_cell() for step in numbers])
        timed.steps = replace(timed.steps, lookups=lookups)
        in_all_rows = _cut_sizes(recipe, timed.uncut.of_steps(numbers), np.ones_like(shares))
        shares = np.divide(timed.steps.bag_sizes(), np.maximum(in_all_rows.bag_sizes(), 1e-9))
    left = {
        "bag_size": tuple((shares * recipe.bag_size).tolist()),
        "step_sizes": timed.steps.matrices() if recipe.step_sizes else (),
        "ranks": timed.steps.sizes.shape[2],
        "job": recipe.job and _cut_sizes(recipe, recipe.job, shares),
    } | _first_batch(timed.steps)
    return replace(recipe, **left, uncut={name: getattr(recipe, name) for name in left})


def _first_batch(timed: StepSizes) -> Fields:
    """The fields that describe it."""
    fields: Fields = {"batch_sizes": timed.matrix(0)} if len(timed) else {}
    if fields and timed.lookups is not None:
        fields["bag_size"] = timed.at(slice(1)).bag_sizes()
    return fields


def at_steps(workload: Workload, choice: StepChoice, stored: Batches | None = None) -> Workload:
    """Timed on the chosen steps of its job."""
    job, timed, to_draw = choice.job, choice.timed, {}
    check_cells(workload.features, job.sizes.shape[2], len(timed))
    if not workload.trace:
        steps = job.padded_to(np.array(timed))
        to_draw = {
            "batch_sizes": steps.first_matrix(),
            "step_sizes": steps.matrices(),
            "step_lookups": workload.step_lookups and steps.lookup_matrices(),
            "redraw": False,
        }
    return changed(
        workload,
        stored,
        steps=timed,
        batches=len(timed),
        job=job,
        typical_step=choice.typical,
        **to_draw,
    )


def at_one_step(workload: Workload, step: int) -> Workload:
    recipe = workload.before_the_cut()
    if not (recipe.job and recipe.has_steps):
        return changed(workload, batches=1)
    return at_steps(recipe, StepChoice(recipe.job, (step,), step))


def in_model(
    call: Workload, model_job: StepSizes | None, steps: list[int] | None
) -> Workload | None:
    """A part of a model, as often as it is made: in these steps, or else whenever it has bags.

    None if it never is. One that is made in none of the timed steps is timed on steps of its own.
    """
    of_the_model = batches_of(call).steps
    if call.job is None or model_job is None:
        return call if of_the_model.sizes[:1].any() else None
    made = call.job.made_in() if steps is None else steps
    if not made:
        return None
    timed = of_the_model.among(made).numbers.tolist()
    if steps is not None or not timed:
        job = (call.before_the_cut().job or call.job).of_steps(made)
        deciding = call.job.of_steps(made)
        if call.row_ranges:  # a table's row shards differ in their lookups, and must choose alike
            deciding = replace(deciding, lookups=None)
        choice = choose_steps(deciding, {"steps": sorted(timed)} if timed else {})
        call = at_steps(call, replace(choice, job=job))
    return as_often_as(call, made, model_job)


def as_often_as(call: Workload, made: Sequence[int], model_job: StepSizes) -> Workload:
    """The call is `made` in these steps of its model's job."""
    frequency = round(len(made) / len(model_job.made_in()), 6)
    call = replace(call, part=replace(call.part, frequency=frequency))
    if call.job is None or call.typical_step in call.job.made_in():
        return call
    return replace(call, typical_step=typical_number(call))


def part_of(workload: Workload, tables: Sequence[int], **fields: Any) -> Workload:
    """These tables, with the very bags and ids that they have in the whole workload.

    A table may come twice, as two column shards do. `fields` are laid over the result.
    """
    whole, stored = workload.before_the_cut(), stored_batches(workload)
    readers = whole.features_by_table()
    features = tuple(feature for table in tables for feature in readers[table])
    # Where the whole lists no numbers or names, it counts from 0. A part must list those.
    part: Fields = {
        "feature_names": tuple(map(whole.feature_name, features)),
        "table_names": tuple(map(whole.table_name, tables)),
    }
    if stored:
        part["select_features"] = features
    if not (stored and stored.has_ids):
        part |= {"draw_features": features, "draw_tables": tuple(tables)}
    for name, per in _OF_A_PART.items():
        if items := getattr(whole, name):
            part[name] = _picked(items, tables if per == "table" else features)
    if not stored:
        matrices = tuple(_picked(matrix, features) for matrix in _matrices(whole))
        part["batch_sizes"] = next((m for m in matrices if any(map(any, m))), matrices[0])
        if whole.has_steps:
            steps = whole.steps or tuple(range(whole.batches))
            part |= {"step_sizes": matrices, "steps": steps, "redraw": False}
        part["step_lookups"] = tuple(_picked(each, features) for each in whole.step_lookups)
    part |= {
        "features": len(features),
        "feature_tables": tuple(
            place for place, table in enumerate(tables) for _ in readers[table]
        ),
        "job": whole.job and whole.job.of_features(features),
    }
    return changed(whole, **part | fields)


def _picked(items: Sequence[Any], numbers: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[number] for number in numbers)


def _matrices(workload: Workload) -> Sequence[Any]:
    if workload.batch_sizes:
        return workload.step_sizes or [workload.batch_sizes]
    return [tuple(map(tuple, matrix)) for matrix in draw_matrices(workload).tolist()]


def with_matrix(workload: Workload, matrix: Sequence[Sequence[int]], **fields: Any) -> Workload:
    """The same tables and settings, for made-up batches with this matrix."""
    fields = {name: getattr(Workload, name) for name in _WHICH_BATCHES} | fields
    sizes = tuple(map(tuple, matrix))
    return replace(
        workload, batch_sizes=sizes, features=len(sizes), ranks=len(sizes[0]), uncut={}, **fields
    )
