"""Describes a failed check: how much is wrong, what the wrong values share, and where the first is.

None of this runs unless a check has failed.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import torch

from embbench.units import counted, listed
from embbench.workload.spec import Workload

_MOST_KEPT_VALUES = 2**21
_SMALL_ERROR = 0.03  # about what rounding some rows to bf16 adds up to


class Trait(Enum):
    """Something that all the wrong bags or rows may share, as a reason words it."""

    EMPTY = "empty"
    LONGER_THAN = "longer than {lookups}"
    LENGTH = "of length {number:,}"
    FIRST_IN_FEATURE = "first in {their} feature"
    FIRST_ON_RANK = "first on {their} rank"
    LAST_IN_FEATURE = "last in {their} feature"
    LAST_ON_RANK = "last on {their} rank"
    NOT_UPDATED = "not updated"
    WRONG_AMOUNT = "moved the right way by a wrong amount"
    NEVER_LOOKED_UP = "never looked up"
    UNTOUCHED = "in rows that should not have changed"
    REPEATED = "looked up more than once in a batch"
    LAST_ROW = "the last row of a table"
    FEATURE = "in feature {name}"
    RANK = "on rank {number}"
    TABLE = "in table {name}"
    BEYOND_ROW = "beyond row {number}"


# A trait is shared if all wrong items have one value of it, other than 0, and some right item has
# another. These are the exceptions.
_THRESHOLDS = (Trait.LONGER_THAN, Trait.BEYOND_ROW)
_WHATEVER_RIGHT_ITEMS_HAVE = (Trait.NOT_UPDATED, Trait.WRONG_AMOUNT, Trait.UNTOUCHED)
_OF_PLACES = {
    "feature": Trait.FEATURE,
    "rank": Trait.RANK,
    "table": Trait.TABLE,
    "row": Trait.BEYOND_ROW,
}
_SAID_BETTER_BY = {
    Trait.LENGTH: Trait.LONGER_THAN,
    Trait.FIRST_ON_RANK: Trait.FIRST_IN_FEATURE,
    Trait.LAST_ON_RANK: Trait.LAST_IN_FEATURE,
}


class Likeness(Enum):
    """How the wrong values relate to the right ones."""

    NOT_FINITE = "Some are NaN or infinite"
    ZEROS = "They hold zeros"
    MULTIPLE = "They are {} times the right values"
    CLOSE = "The largest error is only {}"
    REORDERED = "They are the right values in another order"


Places = dict[str, torch.Tensor]  # such as each item's feature, rank and sample
_PLACE_WORDS = {"weight": "the gradient of weight {}", "lookup": "lookup {} of the feature"}
# In a padded batch, the ranks' samples follow one another.
_PADDED_PLACE_WORDS = _PLACE_WORDS | {"rank": "", "sample": "sample {} of the padded batch"}


@dataclass(frozen=True)
class Comparison:
    """Some items, such as bags or rows, beside the reference's, as [items, columns] tensors."""

    actual: torch.Tensor
    expected: torch.Tensor
    tolerance: torch.Tensor
    places: Callable[[], Places]
    traits: Callable[[], dict[Trait, torch.Tensor]] = dict  # a whole number for each item
    noun: str = ""  # for an item, if items are to be counted and not only values


class Mistakes:
    """Collects a comparison piece by piece."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.items = self.wrong_items = self.values = self.wrong_values = self._widest = 0
        self.first: dict[str, int] = {}
        self._columns: list[int] = []  # the first and the last wrong column of each piece
        # Each trait's least and greatest value in each piece, among right items and wrong ones.
        self._ranges: dict[Trait, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
        self._kept: list[torch.Tensor] = []  # wrong values, the right ones, and their tolerances

    def add(self, piece: Comparison, is_wrong: torch.Tensor) -> None:
        is_wrong_item = is_wrong.any(dim=1)
        self._noun = piece.noun
        self.items += len(is_wrong)
        self.values += is_wrong.numel()
        places = piece.places()
        traits = {_OF_PLACES[what]: places[what] for what in places if what in _OF_PLACES}
        for trait, values in (piece.traits() | traits).items():
            right, wrong = self._ranges[trait]
            right.update(_ends(values[~is_wrong_item]))
            wrong.update(_ends(values[is_wrong_item]))
        if not is_wrong_item.any():
            return
        if not self.first:
            item, column = is_wrong.nonzero()[0].tolist()
            self.first = {what: int(numbers[item]) for what, numbers in places.items()}
            if is_wrong.shape[1] > 1:
                self.first["column"] = column
        if self.wrong_values < _MOST_KEPT_VALUES:
            parts = torch.broadcast_tensors(piece.actual, piece.expected, piece.tolerance)
            self._kept.append(torch.stack([part[is_wrong] for part in parts]).cpu())
        self.wrong_items += int(is_wrong_item.sum())
        self.wrong_values += int(is_wrong.sum())
        self._columns += _ends(is_wrong.any(dim=0).nonzero())
        self._widest = max(self._widest, is_wrong.shape[1])

    def shared(self) -> dict[Trait, int]:
        """What sets the wrong items apart, and its value or threshold."""
        shared: dict[Trait, int] = {}
        for trait, (right, wrong) in self._ranges.items():
            if trait in _THRESHOLDS:
                value = max(right, default=min(wrong))
                is_shared = min(wrong) > value
            else:
                value = min(wrong)
                is_shared = len(wrong) == 1 and (
                    trait in _WHATEVER_RIGHT_ITEMS_HAVE or not right <= wrong
                )
            # The reason gives a single item's place anyway.
            is_telling = self.wrong_items > 1 if trait in _OF_PLACES.values() else value > 0
            if is_shared and is_telling and _SAID_BETTER_BY.get(trait) not in shared:
                shared[trait] = value
        return shared

    def columns(self) -> tuple[int, int] | None:
        """The first and the last wrong column, if most columns lie outside them."""
        first, last = min(self._columns), max(self._columns)
        # A few small errors lie in a few columns by chance.
        if self.wrong_items < 2 or 2 * (last - first + 1) > self._widest:
            return None
        return first, last

    def likeness(self) -> tuple[Likeness, str] | None:
        """With the figure that its sentence has, if any."""
        actual, expected, tolerance = torch.cat(self._kept, dim=1)
        if len(actual) < 2:
            return None
        if not actual.isfinite().all():
            return Likeness.NOT_FINITE, ""
        if not actual.any():
            return Likeness.ZEROS, ""
        errors = (actual - expected).abs()
        factor = float(actual @ expected / (expected @ expected))
        misfit = (actual - factor * expected).abs()
        if (misfit <= tolerance * max(1, abs(factor))).all() and misfit.sum() < errors.sum() / 2:
            return Likeness.MULTIPLE, _told_apart(factor, 1, digits=3)[0]
        if errors.max() <= _SMALL_ERROR:
            return Likeness.CLOSE, f"{float(errors.max()):.2g}"
        # Many values from one distribution look alike once sorted, but their totals differ.
        gaps = actual.sort().values - expected.sort().values
        is_alike = gaps.abs().max() <= 2 * tolerance.max() and gaps.sum().abs() <= tolerance.norm()
        return (Likeness.REORDERED, "") if is_alike and len(actual) == self.wrong_values else None

    def reason(self) -> str:
        wrong, total, values = self.wrong_values, counted(self.values, "checked value"), ""
        if self._noun:
            wrong, total = self.wrong_items, counted(self.items, self._noun)
            values = f" ({counted(self.wrong_values, 'value')})"
        sentences = [f"{wrong:,} of {total} {'is' if wrong == 1 else 'are'} wrong{values}"]
        if shared := [self._worded(*each) for each in self.shared().items()]:
            sentences[0] += f", {'and it is' if wrong == 1 else 'all of them'} {listed(shared)}"
        if columns := self.columns():
            first, last = columns
            which = f"column {first} is" if first == last else f"columns {first} to {last} are"
            sentences.append(f"Only {which} wrong")
        if likeness := self.likeness():
            sentences.append(likeness[0].value.format(likeness[1]))
        words = _PADDED_PLACE_WORDS if self._workload.layout == "padded" else _PLACE_WORDS
        parts = (
            words.get(what, what + " {}").format(self._name(what, number))
            for what, number in self.first.items()
        )
        place = ", ".join(filter(None, parts))
        value, right = _told_apart(*self._kept[0][:2, 0].tolist())
        sentences.append(
            f"{'It' if wrong == 1 else 'The first'} is {place}: {value} where the reference gives "
            f"{right}"
        )
        return ". ".join([*sentences, _reference(self._workload)])

    def _worded(self, trait: Trait, number: int) -> str:
        return trait.value.format(
            number=number,
            name=self._name(trait.name.lower(), number),
            lookups=counted(number, "lookup"),
            their="its" if self.wrong_items == 1 else "their",
        )

    def _name(self, what: str, number: int) -> object:
        workload = self._workload
        names = {"feature": workload.feature_names, "table": workload.table_names}.get(what)
        return names[number] if names else number


def _ends(values: torch.Tensor) -> list[int]:
    return [int(values.min()), int(values.max())] if values.numel() else []


def _told_apart(value: float, other: float, digits: int = 6) -> tuple[str, str]:
    """Both numbers, with enough digits to show that they differ."""
    while digits < 17 and f"{value:.{digits - 1}g}" == f"{other:.{digits - 1}g}":
        digits += 1
    return f"{value:.{digits}g}", f"{other:.{digits}g}"


def _reference(workload: Workload) -> str:
    pooling = "no" if workload.pooling == "none" else workload.pooling
    if workload.weighted:
        pooling = f"weighted {pooling}"
    optimizer = workload.optimizer
    if workload.weight_decay:
        optimizer += f", weight decay {workload.weight_decay:g} ({workload.weight_decay_mode})"
    if workload.max_gradient:
        optimizer += f", gradients clipped at {workload.max_gradient:g}"
    return (
        f"The reference uses {pooling} pooling of {workload.weights_dtype} rows, "
        f"and its optimizer is {optimizer}"
    )
