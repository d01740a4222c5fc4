"""The batch sizes of every step of a job, and which steps stand for it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal, Self

import numpy as np

from embbench.errors import UserError, blaming
from embbench.workload import values
from embbench.workload.draws import Floats, Ints, rounded

MAX_STEPS = 2**24
MAX_CELLS_OF_ALL_STEPS = 2**28
_MOST_STEPS_TIMED_WHOLE = 8
# A longer job is timed on its typical step, and the middle ones of its lightest and heaviest third.
_TIMED_QUANTILES = (1 / 6, 5 / 6)
_MOST_UNLIKE = 1.25  # a step stands for another only if their work is within this factor


@dataclass(frozen=True, eq=False)
class StepSizes:
    """A step's number is the file's. Its position counts from 0 along the arrays' first axis."""

    sizes: Ints  # [step, feature, rank]
    numbers: Ints  # rising
    lookups: Ints | None = None  # shaped like `sizes`, where the file has them
    # [step, rank that ran the calls]: their lookups, which a capture counts without reading ids.
    # Where these are known, they decide which step is typical and which is the worst.
    by_owner: Ints | None = None
    # The steps that have real ids, if only some do. In the others, a call's lookups are only shared
    # out among its features.
    kept: tuple[int, ...] | None = None

    @classmethod
    def checked(cls, matrices: Any, numbers: Any = None, lookups: Any = None) -> Self:
        """From an array, a tensor or a list of matrices. Steps are put in their numbers' order."""
        sizes = _checked_array(matrices)
        numbers = np.arange(len(sizes)) if numbers is None else np.asarray(numbers, dtype=np.int64)
        if len(numbers) != len(sizes) or len(np.unique(numbers)) < len(numbers):
            raise UserError(f"each of the {len(sizes):,} matrices needs a step number of its own")
        if lookups is not None and (is_odd := (lookups > 0) & (sizes == 0)).any():
            step, feature, rank = np.argwhere(is_odd)[0]
            raise UserError(
                f"step {numbers[step]}, feature {feature}, rank {rank} has lookups, but no bags"
            )
        steps = cls(sizes, numbers, lookups)
        return steps if (np.diff(numbers) > 0).all() else steps.at(np.argsort(numbers))

    def __len__(self) -> int:
        return len(self.sizes)

    def _with_cells(self, change: Callable[[Ints], Ints], **others: Any) -> Self:
        """The same change to its sizes and to its lookups."""
        lookups = None if self.lookups is None else change(self.lookups)
        return replace(self, sizes=change(self.sizes), lookups=lookups, **others)

    def at(self, positions: Ints | slice) -> Self:
        by_owner = None if self.by_owner is None else self.by_owner[positions]
        return self._with_cells(
            itemgetter(positions), numbers=self.numbers[positions], by_owner=by_owner
        )

    def of_steps(self, numbers: Iterable[int]) -> Self:
        return self.at(np.array(list(map(self.position_of, numbers)), dtype=np.int64))

    def among(self, numbers: Any) -> Self:
        """Those of these steps that it has."""
        return self.at(np.flatnonzero(np.isin(self.numbers, numbers)))

    def counted(self) -> Self:
        """The steps from which a figure of one feature's lookups may come."""
        return self if self.kept is None else self.among(self.kept)

    def made_in(self) -> list[int]:
        """The numbers of the steps that have bags."""
        return list(self.numbers[self.sizes.any(axis=(1, 2))].tolist())

    def padded_to(self, numbers: Ints) -> Self:
        """With exactly these steps. Those that it lacks have no work."""
        rows = np.searchsorted(self.numbers, numbers).clip(max=len(self) - 1)
        steps, is_there = self.at(rows), self.numbers[rows] == numbers
        for counts in (steps.sizes, steps.lookups, steps.by_owner):
            if counts is not None:
                counts[~is_there] = 0
        return replace(steps, numbers=numbers)

    def of_ranks(self, ranks: Sequence[int]) -> Self:
        return self._with_cells(lambda cells: cells[:, :, ranks])

    def over_ranks(self, ranks: int) -> Self:
        """The same samples, divided evenly over that many ranks."""
        if ranks == self.sizes.shape[2]:
            return self
        check_steps(len(self), self.sizes.shape[1], ranks)
        return self._with_cells(lambda cells: split_evenly(cells.sum(axis=2), ranks))

    def scaled(self, factor: float, ranks: int | None) -> Self:
        """Every size times the factor. Further ranks take the sizes of the present ones in turn."""
        present = self.sizes.shape[2]
        check_steps(len(self), self.sizes.shape[1], ranks or present)
        tiled = self.of_ranks([rank % present for rank in range(ranks or present)])
        sizes, lookups, by_owner = np.rint(tiled.sizes * factor), tiled.lookups, self.by_owner
        if lookups is not None:
            lookups = rounded(lookups * sizes / np.maximum(tiled.sizes, 1))
        if by_owner is not None:
            by_owner = rounded(by_owner * factor * sizes.shape[2] / present)
        with blaming("--batch-scale"):
            return replace(self, sizes=_checked_array(sizes), lookups=lookups, by_owner=by_owner)

    def of_features(self, features: Sequence[int]) -> Self:
        return self._with_cells(lambda cells: cells[:, features])

    def with_bag_sizes(self, means: Floats) -> Self:
        """With the lookups that these [step, feature] means give."""
        return replace(self, lookups=rounded(self.sizes * means[:, :, None]))

    def bag_sizes(self) -> tuple[float, ...]:
        """Each feature's mean over all steps, where the lookups are known."""
        assert self.lookups is not None
        lookups, bags = (each.sum(axis=(0, 2), dtype=float) for each in (self.lookups, self.sizes))
        return tuple((lookups / np.maximum(1, bags)).tolist())

    def cells(self, number: int) -> Ints:
        """The sizes of the step that has this number."""
        matrix: Ints = self.sizes[self.position_of(number)]
        return matrix

    def matrix(self, position: int) -> values.Matrix:
        return tuple(map(tuple, self.sizes[position].tolist()))

    def matrices(self) -> tuple[values.Matrix, ...]:
        return tuple(map(self.matrix, range(len(self))))

    def lookup_matrices(self) -> tuple[values.Matrix, ...]:
        assert self.lookups is not None
        return replace(self, sizes=self.lookups).matrices()

    def first_matrix(self) -> values.Matrix:
        return self.matrix(next(place for place, sizes in enumerate(self.sizes) if sizes.any()))

    def position_of(self, number: int) -> int:
        position = int(np.searchsorted(self.numbers, number))
        if position == len(self) or self.numbers[position] != number:
            raise UserError(
                f"there is no step {number}; the {len(self):,} steps have numbers from "
                f"{self.numbers[0]} to {self.numbers[-1]}"
            )
        return position


class StepWork:
    """How much work each step is: its lookups, or its bags where only sizes are known.

    Where features have different bag sizes, each feature's bags count that many times.
    """

    def __init__(self, steps: StepSizes, bag_sizes: Sequence[float] = (1.0,)) -> None:
        self.steps = steps
        self._counts = steps.sizes if steps.lookups is None else steps.lookups
        is_weighed = steps.lookups is None and len(set(bag_sizes)) > 1
        is_lookups = is_weighed or steps.lookups is not None
        self.unit: Literal["bags", "lookups"] = "lookups" if is_lookups else "bags"
        self._weights = np.array(bag_sizes) if is_weighed else np.ones(steps.sizes.shape[1])
        self.by_rank: Floats = np.einsum("sfr,f->sr", self._counts, self._weights)
        self._deciding = self.by_rank if steps.by_owner is None else steps.by_owner
        self.totals = self._deciding.sum(axis=1)
        # A step without bags counts in the statistics, but cannot stand for the job.
        self._with_bags = np.flatnonzero(steps.sizes.any(axis=(1, 2)))

    def by_feature(self, rank: int) -> Floats:
        """[step, feature], for the samples of one rank."""
        work: Floats = self._counts[:, :, rank] * self._weights
        return work

    def typical(self) -> int:
        """The position of the step of median work. Of equal steps, this is the first."""
        totals = self.totals[self._with_bags]
        is_median = totals == np.quantile(totals, 0.5, method="lower")
        return int(self._with_bags[is_median.argmax()])

    def worst(self) -> int:
        """The position of the step whose busiest rank has most work."""
        return int(self._with_bags[self._deciding[self._with_bags].max(axis=1).argmax()])

    def to_time(self) -> list[int]:
        """The positions of the steps that a run times, unless a flag picks them."""
        timed = made = self._with_bags
        if len(made) > _MOST_STEPS_TIMED_WHOLE:
            lightest_first = made[np.argsort(self.totals[made], kind="stable")]
            light, heavy = (lightest_first[int(q * len(made))] for q in _TIMED_QUANTILES)
            timed = np.array([light, self.typical(), heavy])
        with_ids = made[np.isin(self.steps.numbers[made], self.steps.kept or ())]
        return sorted({self._stand_in(position, with_ids) for position in timed.tolist()})

    def _distances_from(self, position: int) -> Floats:
        """How unlike this step each one is: the logarithm of the ratio of their work."""
        logs = np.log1p(self.totals)
        distances: Floats = abs(logs - logs[position])
        return distances

    def most_like(self, step: int, others: Iterable[int]) -> int:
        """Of the steps with about as much work, the nearest in time. All are given by number."""
        distances = self._distances_from(self.steps.position_of(step)).clip(
            min=np.log(_MOST_UNLIKE)
        )
        return min(
            others, key=lambda other: (distances[self.steps.position_of(other)], abs(other - step))
        )

    def _stand_in(self, position: int, with_ids: Ints) -> int:
        """The step with real ids that is nearest in work, unless none is near."""
        distances = self._distances_from(position)[with_ids]
        if position in with_ids or not (distances <= np.log(_MOST_UNLIKE)).any():
            return position
        return int(with_ids[distances.argmin()])


@dataclass(frozen=True)
class StepChoice:
    job: StepSizes  # the steps that count
    timed: tuple[int, ...]  # their numbers
    typical: int


def choose_steps(
    job: StepSizes, given: Mapping[str, Any], bag_sizes: Sequence[float] = (1.0,)
) -> StepChoice:
    """The one place that decides which steps are timed, by the `given` step, steps and batches."""
    step = given.get("step")
    takes_all = step is None and ("steps" in given or "batches" in given)
    if takes_all:
        numbers = given.get("steps") or sorted(job.kept or job.numbers.tolist())
        job = job.of_steps(numbers[: given.get("batches")])
    if not job.sizes.any():
        raise UserError("its steps hold no bags")
    work = StepWork(job, bag_sizes)
    typical = int(job.numbers[work.typical()])
    if isinstance(step, str):
        step = typical if step == "typical" else int(job.numbers[work.worst()])
    if step is not None:
        with blaming("--step"):
            job = job.of_steps([step])
            if not job.sizes.any():
                raise UserError(f"step {step} has no bags")
        return StepChoice(job, (step,), step)
    if takes_all:
        # A spec lists the steps of its whole model, also those in which this call has no bags.
        timed = job.numbers.tolist() if "steps" in given else job.made_in()
    else:
        timed = job.numbers[work.to_time()].tolist()
    return StepChoice(job, tuple(timed), typical)


def steps_of_model(calls: Sequence[tuple[int, StepSizes]], ranks: int, end: int) -> StepSizes:
    """The work of all these calls, each given with its rank, in the steps before `end`.

    The files of a killed job end a few steps apart, and only what they all hold counts.
    """
    numbers = np.unique(np.concatenate([job.numbers for _, job in calls]))
    if not len(numbers := numbers[numbers < end]):
        raise UserError("its files have no step in common")
    check_steps(len(numbers), 1, ranks)
    bags, work = np.zeros((2, len(numbers), ranks), dtype=np.int64)
    for rank, job in calls:
        steps = job.padded_to(numbers)
        bags[:, rank] += steps.sizes.sum(axis=(1, 2))
        if steps.by_owner is None:
            counts = steps.sizes if steps.lookups is None else steps.lookups
            work[:, rank] += counts.sum(axis=(1, 2))
        elif steps.by_owner.shape[1] == 1:
            work[:, rank] += steps.by_owner[:, 0]
        else:  # a call of a new plan has the counts of all the ranks that were captured
            work = steps.by_owner
    return StepSizes(bags[:, None], numbers, by_owner=work)


def kept_by_all(job: StepSizes, calls: Iterable[StepSizes]) -> StepSizes:
    """The job, which has kept the steps in which each of its calls has real ids, or is not made."""
    kept = set(job.made_in())
    for call in calls:
        if call.kept:
            kept -= set(call.made_in()).difference(call.kept)
    return replace(job, kept=tuple(kept))


def split_evenly(totals: Ints, ranks: int) -> Ints:
    """Each total as a new last axis of `ranks` shares. The first ranks take what is left over."""
    each, left_over = np.divmod(totals[..., None], ranks)
    shares: Ints = each + (np.arange(ranks) < left_over)
    return shares


def holds_steps(value: Any) -> bool:
    """Whether this is a matrix for each step, and not one matrix."""
    depth = 0
    while isinstance(value, list | tuple) and value:
        value, depth = value[0], depth + 1
    return isinstance(value, StepSizes) or depth + getattr(value, "ndim", 0) == 3


def check_steps(steps: int, features: int, ranks: int) -> None:
    values.check_cells(features, ranks)
    if steps > MAX_STEPS:
        raise UserError(f"{steps:,} steps are above the limit of {MAX_STEPS:,}")
    if steps * features * ranks > MAX_CELLS_OF_ALL_STEPS:
        raise UserError(
            f"{steps:,} steps of {features:,} features x {ranks:,} ranks are above the limit of "
            f"{MAX_CELLS_OF_ALL_STEPS:,} cells"
        )


def _checked_array(matrices: Any) -> Ints:
    if not hasattr(matrices, "shape"):
        matrices = _stacked(matrices)
    if len(matrices.shape) != 3 or not math.prod(matrices.shape):
        raise UserError(f"its shape is {list(matrices.shape)}, not [steps, features, ranks]")
    check_steps(*matrices.shape)
    if hasattr(matrices, "detach"):
        tensor = matrices.detach().cpu()
        matrices = tensor.double() if tensor.is_floating_point() else tensor
    array = np.asarray(matrices)
    if array.dtype.kind not in "iuf":
        raise UserError(f"it holds {array.dtype} values, not numbers")
    is_in_range = array.min() >= 0 and float(array.max()) <= values.MAX_COUNT  # not NaN
    sizes = array.astype(np.int64, copy=False) if is_in_range else array
    if not is_in_range or (array.dtype.kind == "f" and not np.array_equal(sizes, array)):
        _stacked(array)  # which names the first cell that is no batch size
    if not sizes.any():
        raise UserError("every batch size of every step is zero, so there is no work")
    values.check_bags(float(sizes.sum(axis=(1, 2), dtype=np.float64).max()))
    return sizes


def _stacked(matrices: Any) -> Ints:
    stacked: list[Ints] = []
    for step, given in enumerate(matrices if np.iterable(matrices) else ()):
        with blaming(f"step {step}"):
            stacked.append(matrix := np.array(values.matrix(given, may_be_zero=True)))
            check_steps(len(matrices), *matrix.shape)
            if matrix.shape != stacked[0].shape:
                raise UserError(f"its shape is {matrix.shape}, but step 0's is {stacked[0].shape}")
    return np.array(stacked)
