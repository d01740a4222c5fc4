"""The matrices that one rank prints of the same features, step after step."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from embbench.errors import UserError, brief
from embbench.workload.draws import Ints
from embbench.workload.values import MAX_COUNT

_CELLS_AT_A_TIME = 2**18
_ONLY_NUMBERS = str.maketrans("[],", "   ")
_AS_OUTLINE = bytes.maketrans(b"123456789.e+-,\t", b"0000000000000  ")


@dataclass
class Series:
    file: str  # as a message puts it before a line's number
    rank: int | None
    names: tuple[str, ...]
    shape: tuple[int, int]
    lines: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)
    matrices: list[str] = field(default_factory=list)

    def place(self, record: int = 0) -> str:
        return f"{self.file}line {self.lines[record]}"

    def check_one_a_step(self, steps: Ints) -> None:
        """A restart goes back some steps, once. It does not give most steps twice in a row."""
        again = np.flatnonzero(np.diff(steps) == 0).tolist()
        differing = [at for at in again if self.matrices[at] != self.matrices[at + 1]]
        if 2 * len(differing) > len(steps) - len(again):
            first = differing[0]
            raise UserError(
                f"{self.place(first)} and line {self.lines[first + 1]} give step {steps[first]} "
                "different sizes, and most steps are like that. Print rank=N if the lines come "
                "from different ranks, or keys=[...] if they hold different features"
            )

    def begins_anew(self) -> bool:
        """Whether a new epoch takes the steps back to the start, unlike a restart."""
        is_early = np.array(self.steps[1:]) <= np.unique(self.steps)[:2].max()
        return bool(((np.diff(self.epochs) > 0) & (np.diff(self.steps) <= 0) & is_early).any())

    def check_restarts(self, steps: Ints) -> None:
        """Epochs and evaluations go back to the first step too, but replace no steps."""
        places = np.unique(steps, return_inverse=True)[1]
        moves, highest = np.diff(places), np.maximum.accumulate(places)[:-1]
        returns = np.flatnonzero((moves < 0) & (places[1:] == 0))
        if not len(returns) or len(set(self.matrices)) <= places.max() + 1:
            return
        # A restarted job does every step again. After an evaluation, it goes on where it was.
        skips_ahead = ((moves > 1) & (places[:-1] < highest) & (places[1:] > highest)).any()
        whole_passes = np.count_nonzero(places[[*returns, -1]] == places.max())
        if skips_ahead or whole_passes > 1:
            at = returns[0]
            raise UserError(
                f"{self.place(at + 1)} goes back from step {steps[at]} to step {steps[at + 1]}, "
                "more like a new epoch or an evaluation than a restart; print epoch=N or "
                "global_step=N, and keep only the lines of training"
            )

    def parsed(self, records: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Some of the records at a time, with their sizes by record, row and column."""
        count = max(1, _CELLS_AT_A_TIME // (self.shape[0] * self.shape[1]))
        for start in range(0, len(records), count):
            some = records[start : start + count]
            sizes = _parse([self.matrices[record] for record in some.tolist()], *self.shape)
            if sizes is None:
                bad = next(at for at in some if _parse([self.matrices[at]], *self.shape) is None)
                raise UserError(
                    f"{self.place(bad)}: {brief(self.matrices[bad])} is not a matrix of batch "
                    "sizes, which are whole numbers from 0, as many in each row"
                )
            yield some, sizes


def shape_of(matrix: str) -> tuple[int, int]:
    """As far as its first row tells. A flat list is one column."""
    in_first_row = len(matrix[: matrix.find("]")].translate(_ONLY_NUMBERS).split())
    rows = matrix.count("[") - 1
    return (rows, in_first_row) if rows else (in_first_row, 1)


def _parse(matrices: list[str], rows: int, columns: int) -> Ints | None:
    text = "\n".join(matrices) + "\n"
    # An outline has the brackets, and a 0 for each number. It shows a ragged matrix.
    marks = np.frombuffer(text.encode().translate(_AS_OUTLINE), dtype=np.uint8)
    is_digit = marks == ord("0")
    is_kept = marks != ord(" ")
    is_kept[1:] &= ~(is_digit[1:] & is_digit[:-1])
    nested = b"[" + (b"[" + b"0" * columns + b"]") * rows + b"]"
    flat = b"[" + b"0" * rows + b"]"
    if not set(marks[is_kept].tobytes().split()) <= {nested, flat}:
        return None
    dtype = np.float64 if "." in text or "e" in text else np.int64
    try:
        sizes = np.loadtxt(text.translate(_ONLY_NUMBERS).splitlines(), dtype=dtype)
    except ValueError:
        return None
    if sizes.min() < 0 or sizes.max() > MAX_COUNT or (dtype is np.float64 and (sizes % 1).any()):
        return None
    return sizes.astype(np.int64, copy=False).reshape(-1, rows, columns)
