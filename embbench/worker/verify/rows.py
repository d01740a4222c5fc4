"""Checks every row that some training steps touch, a piece of a table at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import torch

from embbench.worker.kernel import LoadedBackend
from embbench.worker.verify.gradients import RowSet, Step, row_gradients
from embbench.worker.verify.inputs import Inputs, piece_elements, pieces
from embbench.worker.verify.optimizer import RowModel
from embbench.worker.verify.tolerance import WrongResultError, check_close
from embbench.workload.spec import Workload

_UNTOUCHED_ROWS = 64
# Each piece of rows costs a scan of the indices, so with many indices the pieces grow up to this.
_MOST_MODEL_ELEMENTS = 2**20


def check_rows(
    kernel: LoadedBackend, steps: Mapping[int, Step], other_batches: Sequence[Inputs] = ()
) -> None:
    """`steps` are by their number, from 0.

    Rows of `other_batches` had more steps, and are spared.
    """
    workload = kernel.workload
    for table, features in enumerate(workload.features_by_table()):
        for rows in _rows_to_check(kernel, table, features, steps.values(), other_batches):
            model = RowModel(workload, kernel.tables.exact_rows(table, rows), workload.dim[table])
            row_set = RowSet(rows)
            for number, step in steps.items():
                model.steps = number
                model.step(row_gradients(step, features, row_set), epsilon=step.epsilon)
            actual = present_rows(kernel, table, rows)
            name_row = partial(_row_name, workload, table, rows)
            check_close(workload, actual, model.weights, model.tolerance, name_row)


def present_rows(kernel: LoadedBackend, table: int, rows: torch.Tensor) -> torch.Tensor:
    actual = kernel.backend.read_rows(table, rows.clone())
    shape = (len(rows), kernel.workload.dim[table])
    if not isinstance(actual, torch.Tensor) or actual.shape != shape:
        raise WrongResultError(f"read_rows did not return a {list(shape)} tensor")
    return actual.detach().to(rows.device, torch.float64)


def row_name(workload: Workload, table: int, row: int) -> str:
    return f"table {workload.table_names[table] if workload.table_names else table}, row {row}"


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
