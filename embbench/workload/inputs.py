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
    Cut,
    Derived,
    FeatureInput,
    Filled,
    HostBatch,
    InverseIndices,
    Selected,
    Weights,
)
from embbench.workload.draws import (
    CHUNK,
    Ints,
    Purpose,
    RowSampler,
    Skew,
    rounded,
    sizes,
    stream,
    uniform,
)
from embbench.workload.spec import FIELDS, Fields, Workload
from embbench.workload.steps import StepChoice, StepSizes, StepWork, choose_steps
from embbench.workload.values import check_cells

_CHANGED_BY_A_CUT = ("batch_sizes", "step_sizes", "bag_size")
_WHICH_BATCHES = (
    *("trace", "trace_files", "select_features", "batch_scale", "draw_features", "draw_tables"),
    *("row_ranges", "served_ranks", "steps", "step_sizes", "redraw", "inputs", "job", "shards"),
)


def batches_of(workload: Workload) -> Batches:
    """Its `steps` are the timed ones. Batches that share one matrix are numbered from 0."""
    return workload.inputs or _Timed(workload, _Drawn(workload))


def timed_batches(workload: Workload) -> list[HostBatch]:
    batches = batches_of(workload)
    return list(map(batches.batch, batches.steps.numbers.tolist()))


def steps_of(workload: Workload) -> StepSizes:
    """Its whole job. A workload with one matrix is a job of one step."""
    return workload.job or StepSizes(
        draw_matrices(workload)[0][None], np.array([workload.typical_step])
    )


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
    if steps.lookups is not None:
        return list(zip(bags, steps.lookups.sum(axis=2), strict=True))
    return list(zip(bags, rounded(np.minimum(bags * workload.bag_size, 2**62)), strict=True))


def draw_matrices(workload: Workload) -> list[Ints]:
    """The matrix of each batch, or a single one if all batches share it."""
    if matrices := workload.step_sizes or (workload.batch_sizes and [workload.batch_sizes]):
        return [np.array(matrix, dtype=np.int64) for matrix in matrices]
    batches = range(workload.batches if workload.redraw else 1)
    return [np.stack(list(draw_matrix_rows(workload, batch))) for batch in batches]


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


def _step_numbers(workload: Workload, source: StepSizes | None = None) -> list[int]:
    if workload.steps and workload.has_steps:
        return list(workload.steps)
    return source.numbers[: workload.batches].tolist() if source else list(range(workload.batches))


class _Drawn(Batches):
    """Each feature of each batch has a stream of its own, so a part of a model draws its features
    just as the whole does. With `real_bags`, only the ids are drawn.
    """

    def __init__(self, workload: Workload, real_bags: Batches | None = None) -> None:
        self._workload, self._real_bags = workload, real_bags
        numbers = _step_numbers(workload, real_bags.steps if real_bags else None)
        self._positions = {number: position for position, number in enumerate(numbers)}
        if real_bags:
            self.steps, self.kept = real_bags.steps, real_bags.kept
        else:
            matrices = np.stack(draw_matrices(workload))
            each = np.broadcast_to(matrices, (len(numbers), *matrices.shape[1:]))
            self.steps = StepSizes(each, np.array(numbers))

    def feature(self, step: int, number: int) -> FeatureInput:
        workload = self._workload
        drawn_as = workload.draw_features[number] if workload.draw_features else number
        place = self._positions.get(step, 0), drawn_as
        if self._real_bags:
            lengths = self._real_bags.feature(step, number).lengths
        else:
            bits, bags = stream(workload.seed, Purpose.BAGS, *place), self.matrix(step)[number]
            lengths = sizes(bits, bags.sum(), workload.bag_size[number], workload.bag_std[number])
        return FeatureInput(lengths, self._ids(number, place, int(lengths.sum())))

    def _ids(self, feature: int, place: tuple[int, int], count: int) -> Iterator[Ints]:
        workload = self._workload
        table = workload.feature_tables[feature]
        skew = Skew(
            workload.row_ranges[table][2] if workload.row_ranges else workload.rows[table],
            workload.zipf[feature],
            workload.zipf_offset[feature],
            workload.heavy_hitters[feature],
        )
        number = workload.draw_tables[table] if workload.draw_tables else table
        sampler = RowSampler(skew, workload.seed, number)
        bits = stream(workload.seed, Purpose.INDICES, *place)
        for start in range(0, count, CHUNK):
            yield sampler.draw(bits, min(CHUNK, count - start))

    def inverse_indices(self, step: int) -> InverseIndices | None:
        return self._real_bags.inverse_indices(step) if self._real_bags else None


class _Timed(Derived):
    """What the kernel gets: the timed steps that have bags, with weights if the workload has them.

    It keeps what it was made from, so that a part of the workload can be made the same way.
    """

    def __init__(self, recipe: Workload, source: Batches, stored: Batches | None = None) -> None:
        self.recipe, self.stored, steps = recipe, stored, source.steps
        self._listed = _step_numbers(recipe, steps)
        timed = steps.of_steps(self._listed).with_bags() if recipe.has_steps else steps
        super().__init__(timed, source)

    def matrix(self, step: int) -> Ints:
        return self.source.matrix(step)

    def batch(self, step: int) -> HostBatch:
        batch = super().batch(step)
        weights = batch.weights if self.recipe.weighted else None
        if self.recipe.weighted and weights is None:
            weights = draw_weights(self.recipe, self._listed.index(step), len(batch.indices))
        return replace(batch, weights=weights)


def shaped(
    stored: Batches, features: Sequence[int], ranks: int | None, scale: float | None
) -> Batches:
    """A file's batches with the chosen features, on the wanted ranks and at the wanted scale."""
    if not scale:
        return Selected(stored, features, ranks)
    selected = Selected(stored, features, None)
    return Filled(selected.steps.scaled(scale, ranks), selected, is_scaled=True)


def with_inputs(recipe: Workload, stored: Batches | None = None) -> Workload:
    """`recipe` is a workload as its spec has it, and `stored` the batches of its trace."""
    is_cut = recipe.row_ranges or recipe.served_ranks
    if not (stored or is_cut):
        return replace(recipe, inputs=None)
    source: Batches
    if stored:
        source = shaped(stored, recipe.select_features, recipe.ranks, recipe.batch_scale)
        recipe = replace(recipe, **_first_batch(_Timed(recipe, source).steps))
        source = source if source.has_ids else _Drawn(recipe, source)
    else:
        source = _Drawn(recipe)
    if not (is_cut or recipe.max_rows):
        return replace(recipe, inputs=_Timed(recipe, source, stored))
    cut = Cut(source, recipe)
    timed = _Timed(recipe, cut, stored)
    if not is_cut:
        return replace(recipe, inputs=timed)
    if stored and recipe.row_ranges and len(timed.steps):  # real ids need not fall evenly
        lookups = [timed.batch(step).lookups_by_cell() for step in timed.steps.numbers.tolist()]
        timed.steps = replace(timed.steps, lookups=np.stack(lookups))

    left: Fields = {"bag_size": tuple((cut.shares * recipe.bag_size).tolist())} | _first_batch(
        timed.steps
    )
    return replace(
        recipe,
        **left,
        step_sizes=timed.steps.matrices() if recipe.step_sizes else (),
        ranks=cut.steps.sizes.shape[2],
        job=recipe.job and cut.of_sizes(recipe.job),
        inputs=timed,
        uncut={name: getattr(recipe, name) for name in _CHANGED_BY_A_CUT},
    )


def _first_batch(timed: StepSizes) -> Fields:
    """The fields that describe it."""
    fields: Fields = {"batch_sizes": timed.matrix(0)} if len(timed) else {}
    if fields and timed.lookups is not None:
        fields["bag_size"] = timed.at(slice(1)).bag_sizes()
    return fields


def _taken_apart(workload: Workload) -> tuple[Workload, Batches | None]:
    """What `with_inputs` made it from."""
    if not isinstance(timed := workload.inputs, _Timed):
        return workload, None
    names = (*workload.uncut, "ranks", "job") if workload.uncut else ()
    before_the_cut = {name: getattr(timed.recipe, name) for name in names}
    return replace(workload, **before_the_cut, uncut={}), timed.stored


def stored_batches(workload: Workload) -> Batches | None:
    """Those of its file, before any flag or plan has changed them."""
    return _taken_apart(workload)[1]


def changed(workload: Workload, **fields: Any) -> Workload:
    """As `replace`, for fields that bear on the batches."""
    recipe, stored = _taken_apart(workload)
    return with_inputs(replace(recipe, **fields), stored)


def at_steps(recipe: Workload, choice: StepChoice, stored: Batches | None) -> Workload:
    """Timed on the chosen steps of its job."""
    job, timed = choice.job, choice.timed
    check_cells(recipe.features, recipe.ranks, len(timed))
    recipe = replace(recipe, steps=timed, batches=len(timed), job=job, typical_step=choice.typical)
    if stored is None:
        steps = job.padded_to(np.array(timed))
        recipe = replace(
            recipe, batch_sizes=steps.first_matrix(), step_sizes=steps.matrices(), redraw=False
        )
    return with_inputs(recipe, stored)


def at_one_step(workload: Workload, step: int) -> Workload:
    recipe, stored = _taken_apart(workload)
    if not (recipe.job and recipe.has_steps):
        return changed(workload, batches=1)
    return at_steps(recipe, StepChoice(recipe.job, (step,), step), stored)


def in_model(call: Workload, model_job: StepSizes | None, steps: Ints | None) -> Workload | None:
    """A part of a model, as often as it is made: in these steps, or else whenever it has bags.

    None if it never is. One that is made in none of the timed steps is timed on steps of its own.
    """
    if call.job is None or model_job is None:
        return call if batches_of(call).steps.sizes[:1].any() else None
    made = call.job.with_bags().numbers if steps is None else steps
    if not len(made):
        return None
    batches = batches_of(call)
    timed = tuple(np.intersect1d(batches.steps.numbers, made).tolist())
    if steps is not None or not timed:
        recipe, stored = _taken_apart(call)
        job = (recipe.job or call.job).of_steps(made)
        deciding = call.job.of_steps(made)
        if call.row_ranges:  # a table's row shards differ in their lookups, and must choose alike
            deciding = replace(deciding, lookups=None)
        choice = choose_steps(deciding, {"steps": timed} if timed else {}, kept=batches.kept)
        call = at_steps(recipe, replace(choice, job=job), stored)
    return as_often_as(call, len(made) / len(model_job.with_bags()))


def as_often_as(call: Workload, frequency: float) -> Workload:
    """`frequency` is the share of its model's steps in which the call is made."""
    call = replace(call, part=replace(call.part, frequency=round(frequency, 6)))
    if call.job is None or call.typical_step in call.job.with_bags().numbers:
        return call
    return replace(call, typical_step=typical_number(call))


def part_of(workload: Workload, tables: Sequence[int], **fields: Any) -> Workload:
    """These tables, with the very bags and ids that they have in the whole workload.

    A table may come twice, as two column shards do. `fields` are laid over the result.
    """
    whole, stored = _taken_apart(workload)
    readers = whole.features_by_table()
    features = [feature for table in tables for feature in readers[table]]
    chosen = {"table": tables, "feature": features}
    picked: dict[str, Any] = {
        name: tuple(getattr(whole, name)[number] for number in chosen[info.per])
        for name, info in FIELDS.items()
        if info.per
    }
    identities: dict[str, Sequence[Any]] = {"row_ranges": whole.row_ranges, "shards": whole.shards}
    if not (stored and stored.has_ids):
        identities["draw_tables"] = whole.draw_tables or range(whole.tables)
        picked["draw_features"] = _picked(whole.draw_features or range(whole.features), features)
    picked |= {name: _picked(items, tables) for name, items in identities.items() if items}
    if stored:
        in_the_file = whole.select_features or range(whole.features)
        picked["select_features"] = _picked(in_the_file, features)
        picked["batch_sizes"] = _picked(whole.batch_sizes or (), features)
    else:
        matrices = tuple(_picked(matrix, features) for matrix in _matrices(whole))
        picked["batch_sizes"] = next((m for m in matrices if any(map(any, m))), matrices[0])
        if whole.has_steps:
            picked |= {
                "step_sizes": matrices,
                "steps": tuple(_step_numbers(whole)),
                "redraw": False,
            }
    part = replace(
        whole,
        features=len(features),
        feature_tables=tuple(place for place, table in enumerate(tables) for _ in readers[table]),
        feature_names=tuple(map(whole.feature_name, features)),
        table_names=tuple(map(whole.table_name, tables)),
        job=whole.job and whole.job.of_features(features),
        **picked,
    )
    return with_inputs(replace(part, **fields), stored)


def _picked(items: Sequence[Any], numbers: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[number] for number in numbers)


def _matrices(workload: Workload) -> Sequence[Any]:
    if workload.batch_sizes:
        return workload.step_sizes or [workload.batch_sizes]
    return [tuple(map(tuple, matrix.tolist())) for matrix in draw_matrices(workload)]


def with_matrix(workload: Workload, matrix: Sequence[Sequence[int]], **fields: Any) -> Workload:
    """The same tables and settings, for made-up batches with this matrix."""
    fields = {name: getattr(Workload, name) for name in _WHICH_BATCHES} | fields
    sizes = tuple(map(tuple, matrix))
    return replace(
        workload, batch_sizes=sizes, features=len(sizes), ranks=len(sizes[0]), uncut={}, **fields
    )
