"""Describes a failed check: how much is wrong, where, and which usual mistake gives those values.

A place or a mistake is named only if chance would rarely fit the wrong values as well. None of this
runs unless a check has failed.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import TypeVar

import torch

from embbench.backends.protocol import widens_rows
from embbench.lists import listed
from embbench.units import counted
from embbench.workload.spec import Workload

T = TypeVar("T")

_MOST_KEPT_VALUES = 2**21
_TRIED_ITEMS = 8
_LARGEST_CHANCE = 0.005
_SMALL_ERROR = 0.03  # of the largest value. About what sums in bf16 come to


class Trait(Enum):
    """What may set the wrong bags or rows apart: a range of numbers, or a yes."""

    FEATURE = "in feature{s} {}"
    RANK = "on rank{s} {}"
    LENGTH = "of length {}"
    TABLE = "in table{s} {}"
    ROW = "at row{s} {}"
    FIRST_ON_RANK = "first on their rank"
    LAST_ON_RANK = "last on their rank"
    REPEATED = "looked up more than once in a batch"
    LAST_ROW = "last in their table"


class Cause(Enum):
    NOT_FINITE = "Some values are NaN or infinite"
    ZEROS = "The values are zeros"
    NOT_UPDATED = "The values were not updated"
    NEEDLESS_UPDATE = "The values should not have changed"
    OTHER_SETTING = "The values would be right with {}"
    OTHER_LOOKUPS = "The values are those of a bag {}"
    MULTIPLE = "The values are {} times the right ones"
    MULTIPLE_OF_UPDATE = "The update is {} times the right one"
    CLOSE = "The largest error is only {}, so check that no sum or input is rounded to 16 bits"
    NARROW_SUMS = (
        "The largest error is only {}, so check that 16-bit rows and their gradients are summed in "
        "fp32. To claim their precision instead, return their type from a function, or list the "
        "pass in a class's `narrow_sums`"
    )
    REORDERED = "The values are right, but in another order"
    WRONG_AMOUNT = "The update has the right sign, so check the gradient's scale and epsilon"


Finding = tuple[Cause, str]  # with the words that its sentence needs
# What one item would be after each usual mistake, with a row for each way to make it.
Guesses = dict[Finding, torch.Tensor]
Places = dict[str, torch.Tensor]  # such as each item's feature, rank and sample
_TRAITS_BY_PLACE = {trait.name.lower(): trait for trait in Trait}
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
    traits: Callable[[], dict[Trait, torch.Tensor]] = dict  # beside the places
    noun: str = "checked bag"  # for an item
    guess: Callable[[int], Guesses] = lambda _: {}  # given an item
    start: torch.Tensor | float = 0.0  # what rows were before their update


class Mistakes:
    """Collects a comparison piece by piece."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.items = self.wrong_items = self.wrong_values = self._widest = 0
        self.first: dict[str, int] = {}
        self._largest = 0.0
        self._columns: list[int] = []  # that have a wrong value
        self._is_wrong: list[torch.Tensor] = []
        self._traits: dict[Trait, list[torch.Tensor]] = defaultdict(list)
        # These hold values, right values and tolerances: of wrong values, and of whole wrong items.
        self._kept: list[torch.Tensor] = []
        self._items: list[tuple[torch.Tensor, Callable[[], Guesses]]] = []

    def add(self, piece: Comparison, is_wrong: torch.Tensor) -> None:
        is_wrong_item, changes = is_wrong.any(dim=1), piece.expected - piece.start
        self._noun = piece.noun
        self.items += len(is_wrong)
        self._largest = max(self._largest, float(changes.abs().max()))
        # An empty bag or an idle row is right without any work, and says nothing of the others.
        is_telling = is_wrong_item | changes.any(dim=1)
        self._is_wrong.append(is_wrong_item[is_telling])
        places = piece.places()
        traits = {trait: places[what] for what, trait in _TRAITS_BY_PLACE.items() if what in places}
        for trait, values in (traits | piece.traits()).items():
            self._traits[trait].append(values[is_telling])
        if not is_wrong_item.any():
            return
        values = torch.stack([piece.actual, piece.expected, piece.tolerance.expand_as(changes)])
        if not self.first:
            item, column = is_wrong.nonzero()[0].tolist()
            self.first = {what: int(numbers[item]) for what, numbers in places.items()}
            self._first_values = values[:2, item, column].tolist()
            if is_wrong.shape[1] > 1:
                self.first["column"] = column
        if self.wrong_values < _MOST_KEPT_VALUES:
            for item in _spread(is_wrong_item.nonzero().ravel().tolist()):
                self._items.append((values[:, item].clone(), partial(piece.guess, item)))
            values[:2] -= piece.start
            self._kept.append(values[:, is_wrong].cpu())
        self.wrong_items += int(is_wrong_item.sum())
        self.wrong_values += int(is_wrong.sum())
        self._columns += is_wrong.any(dim=0).nonzero().ravel().tolist()
        self._widest = max(self._widest, is_wrong.shape[1])

    def shared(self) -> dict[Trait, tuple[int, int]]:
        """What sets the wrong items apart, with its range. The rarest trait comes first, and
        another must narrow it down further, or pick the very same items.
        """
        is_wrong, found = torch.cat(self._is_wrong), []
        for trait, parts in self._traits.items():
            values = torch.cat(parts)
            low, high = int(values[is_wrong].min()), int(values[is_wrong].max())
            is_yes_or_no = values.dtype == torch.bool
            # The items that mark the ends of a range are no evidence for it.
            evidence = self.wrong_items - (0 if is_yes_or_no else len({low, high}))
            if self.wrong_items > 1 and (low or not is_yes_or_no):
                found.append(((values >= low) & (values <= high), evidence, trait, (low, high)))
        shared: dict[Trait, tuple[int, int]] = {}
        among = torch.ones_like(is_wrong)
        for has_it, evidence, trait, span in sorted(found, key=lambda each: int(each[0].sum())):
            chance = float(has_it[among].double().mean()) ** evidence
            if chance < _LARGEST_CHANCE or (shared and has_it.equal(among)):
                shared[trait] = span
                among &= has_it
        return shared

    def columns(self) -> tuple[int, int] | None:
        """The first and the last wrong column, if they leave too many out for chance."""
        first, last = min(self._columns), max(self._columns)
        share = (last - first + 1) / self._widest
        return (first, last) if share ** (self.wrong_items - 1) < _LARGEST_CHANCE else None

    def cause(self) -> Finding | None:
        actual, expected, tolerance = torch.cat(self._kept, dim=1)
        are_rows = "row" in self.first  # whose values are kept as changes
        if not actual.isfinite().all():
            return Cause.NOT_FINITE, ""
        if not actual.any():
            return Cause.NOT_UPDATED if are_rows else Cause.ZEROS, ""
        if are_rows and not expected.any():
            return Cause.NEEDLESS_UPDATE, ""
        if usual := self._usual_mistake():
            return usual
        errors = (actual - expected).abs()
        factor = float(actual @ expected / (expected @ expected))
        misfit = (actual - factor * expected).abs()
        fits = (misfit <= tolerance * max(1, abs(factor))).all() and misfit.sum() < errors.sum() / 4
        if fits and len(actual) > 2:
            figure = _told_apart(factor, 1, digits=3)[0]
            return Cause.MULTIPLE_OF_UPDATE if are_rows else Cause.MULTIPLE, figure
        if errors.max() <= _SMALL_ERROR * self._largest:
            figure = f"{float(errors.max()):.2g}"
            return Cause.NARROW_SUMS if widens_rows(self._workload) else Cause.CLOSE, figure
        if are_rows:
            return (Cause.WRONG_AMOUNT, "") if (actual * expected > 0).all() else None
        # Many values from one distribution look alike once sorted, but their totals differ.
        gaps = actual.sort().values - expected.sort().values
        is_alike = gaps.abs().max() <= 2 * tolerance.max() and gaps.sum().abs() <= tolerance.norm()
        return (Cause.REORDERED, "") if is_alike and len(actual) == self.wrong_values else None

    def _usual_mistake(self) -> Finding | None:
        """The first that gives the values of every wrong item on which it is tried."""
        tried = [(values, guess()) for values, guess in _spread(self._items)]
        for finding in tried[0][1]:
            chance = 1.0
            for (actual, expected, tolerance), guesses in tried:
                ways = guesses.get(finding, expected[None])
                misfit = float((ways - actual).abs().amax(dim=1).min())
                error = float((expected - actual).abs().max())
                # The tolerance is that of the right values, and the wrong ones may be far larger.
                if misfit > min(error / 4, 2 * float(tolerance.max()) + error / 100):
                    break
                chance *= min(1, len(ways) * (misfit / error) ** len(actual))
            else:
                if chance < _LARGEST_CHANCE:
                    return finding
        return None

    def reason(self) -> str:
        wrong, total = self.wrong_items, counted(self.items, self._noun)
        sentences = [f"{wrong:,} of {total} {'is' if wrong == 1 else 'are'} wrong"]
        cause, shared = self.cause(), self.shared()
        # Another setting holds for all items, and only happens to show in some of them.
        if shared and not (cause and cause[0] is Cause.OTHER_SETTING):
            sentences[0] += (
                f", all of them {listed([self._worded(*one) for one in shared.items()])}"
            )
        if columns := self.columns():
            first, last = columns
            which = f"column {first} is" if first == last else f"columns {first} to {last} are"
            sentences.append(f"Only {which} wrong")
        if cause:
            sentences.append(cause[0].value.format(cause[1]))
        words = _PADDED_PLACE_WORDS if self._workload.layout == "padded" else _PLACE_WORDS
        parts = (
            words.get(what, what + " {}").format(self._name(what, number))
            for what, number in self.first.items()
        )
        place, (value, right) = ", ".join(filter(None, parts)), _told_apart(*self._first_values)
        subject = "It" if wrong == 1 else "The first"
        sentences.append(f"{subject} is {place}: {value} where the reference gives {right}")
        return ". ".join(sentences)

    def _worded(self, trait: Trait, span: tuple[int, int]) -> str:
        if trait is Trait.LENGTH and span == (0, 0):
            return "empty"
        ends = [self._name(trait.name.lower(), number) for number in sorted(set(span))]
        return trait.value.format(" to ".join(ends), s="s" * (len(ends) - 1))

    def _name(self, what: str, number: int) -> str:
        workload = self._workload
        names = {"feature": workload.feature_names, "table": workload.table_names}.get(what)
        return str(names[number] if names else number)


def _spread(items: list[T]) -> list[T]:
    return items[:: math.ceil(len(items) / _TRIED_ITEMS)]


def _told_apart(value: float, other: float, digits: int = 6) -> tuple[str, str]:
    """Both numbers, with enough digits to show that they differ."""
    while digits < 17 and f"{value:.{digits - 1}g}" == f"{other:.{digits - 1}g}":
        digits += 1
    return f"{value:.{digits}g}", f"{other:.{digits}g}"
