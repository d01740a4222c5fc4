"""Words a failed check: how much is wrong, what the wrong values share, and where the first is.

None of this runs unless a check has failed.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from embbench.units import counted, listed
from embbench.workload.spec import Workload

_MOST_KEPT_VALUES = 2**21
_SMALL_ERROR = 0.03  # about what rounding some rows to bf16 adds up to

Comparison = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # actual, expected and tolerance


class Mistakes:
    """Collects a comparison piece by piece. An item is a row of its tensors, such as a bag."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.items = self.wrong_items = self._values = self._wrong_values = 0
        self._first = ""
        self._columns: list[int] = []  # the first and the last wrong column of each piece
        self._widest = 0
        # Each trait's least and greatest value in each piece, among wrong items and right ones.
        self._when_wrong: dict[str, list[int]] = {}
        self._when_right: dict[str, list[int]] = {}
        self._kept: list[torch.Tensor] = []  # wrong values, the right ones, and their tolerances

    def add(
        self,
        comparison: Comparison,
        is_wrong: torch.Tensor,
        name_item: Callable[[int], str],
        traits: Mapping[str, np.ndarray | int],
    ) -> None:
        """A trait is a whole number for each item, or one for them all."""
        is_wrong_item = is_wrong.any(dim=1).cpu().numpy()
        self.items += len(is_wrong_item)
        self._values += is_wrong.numel()
        for name, trait in traits.items():
            values = np.broadcast_to(trait, is_wrong_item.shape)
            _note_range(self._when_wrong.setdefault(name, []), values[is_wrong_item])
            _note_range(self._when_right.setdefault(name, []), values[~is_wrong_item])
        if not is_wrong_item.any():
            return
        if not self._first:
            item, column = is_wrong.nonzero()[0].tolist()
            actual, expected, _ = comparison
            value, right = _told_apart(float(actual[item, column]), float(expected[item, column]))
            place = name_item(item) + (f", column {column}" if is_wrong.shape[1] > 1 else "")
            self._first = f"{place}: {value} where the reference gives {right}"
        if self._wrong_values < _MOST_KEPT_VALUES:
            wrong_parts = [part.expand_as(is_wrong)[is_wrong] for part in comparison]
            self._kept.append(torch.stack(wrong_parts).cpu())
        self.wrong_items += int(is_wrong_item.sum())
        self._wrong_values += int(is_wrong.sum())
        _note_range(self._columns, is_wrong.any(dim=0).nonzero().cpu().numpy())
        self._widest = max(self._widest, is_wrong.shape[1])

    def shared(self, trait: str) -> int | None:
        """The value that every wrong item has, unless every right item has it too."""
        wrong, right = set(self._when_wrong[trait]), set(self._when_right[trait])
        return wrong.pop() if len(wrong) == 1 and right - wrong else None

    def always(self, trait: str) -> bool:
        """Whether every wrong item has the trait, whatever the right ones have."""
        return all(self._when_wrong[trait])

    def threshold(self, trait: str) -> int | None:
        """A value that every wrong item exceeds, and no right item does."""
        right = self._when_right[trait]
        return max(right) if right and min(self._when_wrong[trait]) > max(right) else None

    def reason(self, noun: str = "", shared: Sequence[str] = ()) -> str:
        """`noun` says what an item is, and `shared` what all the wrong ones are."""
        count = f"{self._wrong_values:,} of {counted(self._values, 'checked value')}"
        is_single = self._wrong_values == 1
        if noun:
            count = f"{self.wrong_items:,} of {counted(self.items, noun)}"
            is_single = self.wrong_items == 1
        summary = f"{count} {'is' if is_single else 'are'} wrong"
        if noun:
            summary += f" ({counted(self._wrong_values, 'value')})"
        if shared:
            summary += f", {'and it is' if is_single else 'all of them'} {listed(shared)}"
        first = f"{'It' if is_single else 'The first'} is {self._first}"
        sentences = [summary, self._which_columns(), self._how_they_differ(), first]
        return ". ".join([*filter(None, sentences), _reference(self._workload)])

    def _which_columns(self) -> str | None:
        first, last = min(self._columns), max(self._columns)
        # A few small errors lie in a few columns by chance.
        if self.wrong_items < 2 or 2 * (last - first + 1) > self._widest:
            return None
        if first == last:
            return f"Only column {first} is wrong"
        return f"Only columns {first} to {last} are wrong"

    def _how_they_differ(self) -> str | None:
        actual, expected, tolerance = torch.cat(self._kept, dim=1)
        if len(actual) < 2:
            return None
        if not actual.isfinite().all():
            return "Some are NaN or infinite"
        if not actual.any():
            return "They hold zeros"
        errors = (actual - expected).abs()
        factor = float(actual @ expected / (expected @ expected))
        misfit = (actual - factor * expected).abs()
        if (misfit <= tolerance * max(1, abs(factor))).all() and misfit.sum() < errors.sum() / 2:
            return f"They are {_told_apart(factor, 1, digits=3)[0]} times the right values"
        if errors.max() <= _SMALL_ERROR:
            return f"The largest error is only {float(errors.max()):.2g}"
        if len(actual) == self._wrong_values and _is_reordered(actual, expected, tolerance):
            return "They are the right values in another order"
        return None


def _note_range(ends: list[int], values: np.ndarray) -> None:
    if values.size:
        ends += [int(values.min()), int(values.max())]


def _is_reordered(actual: torch.Tensor, expected: torch.Tensor, tolerance: torch.Tensor) -> bool:
    """Many values from one distribution look alike once sorted, but their totals differ."""
    gaps = actual.sort().values - expected.sort().values
    return bool(gaps.abs().max() <= 2 * tolerance.max() and gaps.sum().abs() <= tolerance.norm())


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
