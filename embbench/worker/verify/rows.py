"""Checks every row that some training steps touch, a piece of a table at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.gradients import Step
from embbench.worker.verify.inputs import Inputs, piece_elements, pieces
from embbench.worker.verify.mistakes import Comparison, Mistakes
from embbench.worker.verify.optimizer import RowModel
from embbench.worker.verify.row_gradients import RowSet, row_gradients
from embbench.worker.verify.tolerance import WrongResultError, wrong_values
from embbench.workload.draws import Ints
from embbench.workload.spec import Workload

_UNTOUCHED_ROWS = 64
# Each piece of rows costs a scan of the indices, so with many indices the pieces grow up to this.
_MOST_MODEL_ELEMENTS = 2**20
_WRONG_AMOUNT = "moved the right way by a wrong amount"
_ROW_TRAITS = (
    "never looked up",
    "looked up more than once in a batch",
    "the last row of a table",
)


def check_rows(
    kernel: LoadedBackend, steps: Mapping[int, Step], other_batches: Sequence[Inputs] = ()
) -> None:
    """`steps` are by their number, from 0.

    Rows of `other_batches` had more steps, and are spared.
    """
    compared = partial(_compared, kernel, steps, other_batches)
    if any(wrong_values(kernel.workload, *comparison).any() for _, _, comparison in compared()):
        raise WrongResultError(_diagnosis(kernel, steps.values(), compared()))


def _compared(
    kernel: LoadedBackend, steps: Mapping[int, Step], other_batches: Sequence[Inputs]
) -> Iterator[tuple[int, RowSet, Comparison]]:
    """A table, some of its rows, and their values beside the reference's."""
    workload = kernel.workload
    for table, features in enumerate(workload.features_by_table()):
        for rows in _rows_to_check(kernel, table, features, steps.values(), other_batches):
            model = RowModel(workload, kernel.tables.exact_rows(table, rows), workload.dim[table])
            row_set = RowSet(rows)
            for number, step in steps.items():
                model.steps = number
                model.step(row_gradients(step, features, row_set), epsilon=step.epsilon)
            actual = present_rows(kernel, table, rows)
            yield table, row_set, (actual, model.weights, model.tolerance)


def _diagnosis(
    kernel: LoadedBackend,
    steps: Collection[Step],
    compared: Iterator[tuple[int, RowSet, Comparison]],
) -> str:
    workload, mistakes = kernel.workload, Mistakes(kernel.workload)
    readers = workload.features_by_table()
    for table, row_set, comparison in compared:
        rows, lookups = row_set.rows, _lookup_counts(steps, readers[table], row_set)
        (actual, expected, _), initial = comparison, kernel.tables.exact_rows(table, rows)
        is_wrong = wrong_values(workload, *comparison)
        is_as_it_began = (actual == initial).all(dim=1)
        is_right_way = (actual - initial) * (expected - initial) > 0
        traits: dict[str, np.ndarray | int] = {
            "table": table,
            "row": rows.cpu().numpy(),
            "not updated": is_as_it_began.cpu().numpy(),
            _WRONG_AMOUNT: (is_right_way | ~is_wrong).all(dim=1).cpu().numpy(),
            "never looked up": lookups == 0,
            "looked up more than once in a batch": lookups > 1,
            "the last row of a table": rows.cpu().numpy() == workload.rows[table] - 1,
        }
        name = partial(_row_name, workload, table, rows)
        mistakes.add(comparison, is_wrong, name, traits)
    if not mistakes.wrong_items:
        return "read_rows gave wrong rows, and right ones when it was asked again"
    shared = list(filter(mistakes.always, ["not updated", _WRONG_AMOUNT]))
    shared += [trait for trait in _ROW_TRAITS if mistakes.shared(trait)]
    if mistakes.wrong_items > 1:
        if (only_table := mistakes.shared("table")) is not None:
            shared.append(f"in {_table_name(workload, only_table)}")
        if (last_right := mistakes.threshold("row")) is not None:
            shared.append(f"beyond row {last_right}")
    return mistakes.reason("checked row", shared)


def _lookup_counts(steps: Collection[Step], features: list[int], row_set: RowSet) -> np.ndarray:
    """The most that any one of the steps looks each row up."""
    most = torch.zeros_like(row_set.rows)
    for step in steps:
        inputs, counts = step.inputs, torch.zeros_like(most)
        for feature in features:
            for piece in inputs.batch.indices[inputs.span(feature)].split(_MOST_MODEL_ELEMENTS):
                counts += torch.bincount(row_set.find(piece)[1], minlength=len(counts))
        most = torch.maximum(most, counts)
    return most.cpu().numpy()


def present_rows(kernel: LoadedBackend, table: int, rows: torch.Tensor) -> torch.Tensor:
    return _read(kernel, table, rows).double()


class HiddenRead:
    """Reads some rows of a table among all that the batches look up. A kernel would otherwise learn
    from `read_rows` which rows are checked, and could leave the others alone.
    """

    def __init__(
        self, kernel: LoadedBackend, table: int, wanted: Ints, looked_up: list[Ints]
    ) -> None:
        """`wanted` is in rising order."""
        self._kernel, self._table = kernel, table
        is_read = np.zeros(kernel.workload.rows[table], dtype=bool)
        for rows in (wanted, *looked_up):
            is_read[rows] = True
        self._wanted, self._bits = wanted, np.packbits(is_read)

    def values(self) -> torch.Tensor:
        kernel, dim = self._kernel, self._kernel.workload.dim[self._table]
        rows = np.flatnonzero(np.unpackbits(self._bits).view(bool))
        places = np.searchsorted(rows, self._wanted)
        values = [torch.empty(0, dim, dtype=torch.float64, device=kernel.device)]
        for piece in pieces(0, len(rows), max(1, _MOST_MODEL_ELEMENTS // dim)):
            read = _read(kernel, self._table, torch.from_numpy(rows[piece]).to(kernel.device))
            own = places[(piece.start <= places) & (places < piece.stop)] - piece.start
            values.append(read[torch.from_numpy(own)].double())
        return torch.cat(values)


def _read(kernel: LoadedBackend, table: int, rows: torch.Tensor) -> torch.Tensor:
    actual = kernel.backend.read_rows(table, rows.clone())
    shape = (len(rows), kernel.workload.dim[table])
    if not isinstance(actual, torch.Tensor) or actual.shape != shape:
        raise WrongResultError(f"read_rows did not return a {list(shape)} tensor")
    return actual.detach().to(rows.device)


def row_name(workload: Workload, table: int, row: int) -> str:
    return f"{_table_name(workload, table)}, row {row}"


def _table_name(workload: Workload, table: int) -> str:
    return f"table {workload.table_names[table] if workload.table_names else table}"


def _row_name(workload: Workload, table: int, rows: torch.Tensor, slot: int) -> str:
    return row_name(workload, table, int(rows[slot]))


def _rows_to_check(
    kernel: LoadedBackend,
    table: int,
    features: list[int],
    steps: Collection[Step],
    other_batches: Sequence[Inputs],
) -> Iterator[torch.Tensor]:
    """The rows that get a gradient, and a few that must be left alone. They are marked in an array
    of one byte for each row, which is cheaper than sorting the indices.
    """
    count, size = kernel.workload.rows[table], piece_elements(kernel.device)
    is_checked = torch.zeros(count, dtype=torch.bool, device=kernel.device)
    is_checked[:: max(1, count // _UNTOUCHED_ROWS)] = True
    is_checked[-1] = True
    for step in steps:
        indices = step.inputs.batch.indices
        for feature in features:
            if step.probes is None:
                looked_up = indices[step.inputs.span(feature)]
            elif feature in step.probes:
                looked_up = indices[step.probes[feature].positions]
            else:
                continue
            for piece in looked_up.split(size):
                is_checked.index_fill_(0, piece.long(), True)
    for inputs in other_batches:
        for feature in features:
            is_checked.index_fill_(0, inputs.batch.indices[inputs.span(feature)].long(), False)
    scanned = sum(step.inputs.lookups(feature) for step in steps for feature in features)
    elements = max(size, min(scanned, _MOST_MODEL_ELEMENTS))
    most_rows = max(1, elements // kernel.workload.dim[table])
    held = torch.empty(0, dtype=torch.int64, device=kernel.device)
    for part in pieces(0, count, 2**20):
        held = torch.cat([held, is_checked[part].nonzero().squeeze(1) + part.start])
        while len(held) > most_rows:
            yield held[:most_rows]
            held = held[most_rows:]
    if len(held):
        yield held
