"""Compares what a call computed with the reference: its output, the gradient of its per-sample
weights, and the rows that it left.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import starmap

import numpy as np
import torch

from embbench.backends.tables import TORCH_DTYPES
from embbench.worker.kernel import Inputs, LoadedBackend, Lookup
from embbench.worker.verify.inputs import Step, checksum, counted_out, piece_size, rows_at
from embbench.worker.verify.mistakes import Comparison, Places, Trait
from embbench.worker.verify.reference import (
    RowSource,
    expected_bags,
    expected_weight_gradients,
    mistaken_bags,
    stepped,
)
from embbench.worker.verify.tolerance import Stage, WrongResultError, check, during
from embbench.workload.batches import starts_of
from embbench.workload.draws import Ints

MANY_LOOKUPS = 2**23  # beyond which a further call only for checking costs seconds
_MOST_ROW_ELEMENTS = 2**20  # that are read from a backend, or followed, at once
# How many elements of looked-up rows a check reads, beyond which it takes a sample.
_FIRST_PROCESS_ELEMENTS, _LATER_PROCESS_ELEMENTS = 2**24, 2**17
_UNTOUCHED_ROWS = 64


def batches_to_check(batches: list[Inputs], process: int) -> list[Inputs]:
    """The batches to check in full. The first process checks them all, unless they are huge, and
    each later process checks one.
    """
    if process:
        return [batches[process % len(batches)]]
    fitting = np.cumsum([len(inputs.batch.indices) for inputs in batches]) <= MANY_LOOKUPS
    return batches[: max(1, fitting.sum())]


def _sampled(
    inputs: Inputs, starts: Ints, process: int | None
) -> Iterator[tuple[int, torch.Tensor]]:
    """A table, and a piece of one feature's bags or lookups, which begin at `starts`.

    They are that process's sample, or without a process all of them. A sample always holds the
    first and the last, where kernels most often go wrong.
    """
    workload, rng = inputs.workload, np.random.default_rng(process)
    looked_up = int(np.diff(inputs.host.index_starts) @ workload.feature_dims)
    elements = max(1, looked_up, math.prod(inputs.layout.shape))  # an empty bag counts as a lookup
    share = (_LATER_PROCESS_ELEMENTS if process else _FIRST_PROCESS_ELEMENTS) / elements
    for table, first, end in zip(workload.feature_tables, starts, starts[1:], strict=False):
        if first == end:
            continue
        size = piece_size(inputs.device, workload.dim[table])
        pieces: Iterable[torch.Tensor] = counted_out(first, end, size, inputs.device)
        if process is not None and share < 1:
            drawn = rng.integers(first, end, size=int(share * (end - first)))
            pieces = inputs.tensor(np.union1d([first, end - 1], drawn)).split(size)
        for piece in pieces:
            yield table, piece


def checked_forward(
    kernel: LoadedBackend, inputs: Inputs, process: int | None, rows_of: RowSource | None = None
) -> Lookup:
    """Makes the call, and checks it against those rows or else the tables as they began."""
    lookup, before = Lookup(kernel.backend, inputs.batch), checksum(inputs.batch)
    lookup.forward()
    check_unchanged(inputs, before)  # first, since the reference reads them too
    _check_output(kernel, inputs, lookup.output, rows_of or kernel.tables.exact_rows, process)
    return lookup


def checked_step(kernel: LoadedBackend, step: Step, process: int) -> None:
    """Takes the step, and checks all that it computes except the new rows."""
    inputs, rows_of = step.inputs, partial(_present_rows, kernel)
    with during(Stage.TRAINING):  # the step with probes is the first
        lookup = checked_forward(kernel, inputs, process, None if step.probes else rows_of)
    expected = []  # of the per-sample weights' gradients, from the rows before their update
    if inputs.workload.weight_gradients and not step.probes:
        expected = [
            (positions, expected_weight_gradients(kernel, step, rows_of, table, positions))
            for table, positions in _sampled(inputs, inputs.host.index_starts, process)
        ]
    lookup.gradient, before = step.gradient(), checksum(inputs.batch)
    lookup.backward()
    check_unchanged(inputs, before)
    if expected:
        actual = kernel.backend.read_weight_gradients()
        actual = _received(kernel, "read_weight_gradients", actual, len(inputs.batch.indices))
        compared = [
            Comparison(
                actual[positions, None],
                *values,
                partial(_weight_places, inputs, positions),
                noun="checked gradient",
            )
            for positions, values in expected
        ]
        check(inputs.workload, compared, compared)


def check_unchanged(inputs: Inputs, before: int) -> None:
    if checksum(inputs.batch) != before:
        raise WrongResultError("the backend changed its inputs")


def check_form(inputs: Inputs, output: object) -> None:
    shape, dtype = inputs.layout.shape, TORCH_DTYPES[inputs.workload.output_dtype]
    # A subclass could put off its work until it is read, which is after the clock has stopped.
    if type(output) is not torch.Tensor:
        raise WrongResultError(
            f"forward returned {type(output).__name__}; return a torch.Tensor, and no subclass"
        )
    if output.layout != torch.strided:
        raise WrongResultError(f"the output's layout is {output.layout}; return a dense tensor")
    if output.shape != shape or output.dtype != dtype:
        raise WrongResultError(
            f"the output is {output.dtype} {list(output.shape)}, not {dtype} {list(shape)}"
        )
    if output.device.type != inputs.device.type:
        raise WrongResultError(f"the output is on {output.device}, not on {inputs.device}")


def _check_output(
    kernel: LoadedBackend,
    inputs: Inputs,
    output: torch.Tensor,
    rows_of: RowSource,
    process: int | None,
) -> None:
    """Compares that process's sample of the bags, or with None all. A reason covers them all."""
    check_form(inputs, output)
    workload, flat = inputs.workload, output.detach().reshape(-1)
    lookups = inputs.batch.indices, inputs.batch.per_sample_weights

    def comparison(table: int, bags: torch.Tensor) -> Comparison:
        return Comparison(
            rows_at(flat, inputs.in_output(bags)[0], workload.dim[table]),
            *expected_bags(kernel, rows_of, table, *lookups, *inputs.bounds(bags)),
            partial(bag_places, inputs, bags),
            partial(_bag_traits, inputs, bags),
            "output row" if workload.pooling == "none" else "bag",
            lambda item: mistaken_bags(inputs, rows_of, table, bags[item : item + 1]),
        )

    sample, whole = (_sampled(inputs, inputs.bag_starts, each) for each in (process, None))
    check(workload, starmap(comparison, sample), starmap(comparison, whole))


def bag_places(inputs: Inputs, bags: torch.Tensor) -> Places:
    is_pooled, ranks = inputs.workload.pooling != "none", inputs.host.matrix.shape[1]
    samples = bags if is_pooled else inputs.samples_at(bags)
    starts = inputs.tensor(starts_of(inputs.host.matrix.ravel()))
    cells = torch.searchsorted(starts[1:], samples, right=True)
    places = {
        "feature": cells // ranks,
        "rank": cells % ranks,
        "sample": samples - starts[cells],
    }
    if not is_pooled:
        places["lookup"] = bags - inputs.tensor(inputs.bag_starts)[places["feature"]]
    return places


def _weight_places(inputs: Inputs, positions: torch.Tensor) -> Places:
    return {"weight": positions} | bag_places(inputs, inputs.bags_at(positions))


def _bag_traits(inputs: Inputs, bags: torch.Tensor) -> dict[Trait, torch.Tensor]:
    features, ranks, samples, *_ = bag_places(inputs, bags).values()
    is_last = samples + 1 == inputs.tensor(inputs.host.matrix)[features, ranks]
    lengths = inputs.bounds(bags)[1]
    return {Trait.LENGTH: lengths, Trait.FIRST_ON_RANK: samples == 0, Trait.LAST_ON_RANK: is_last}


def _present_rows(kernel: LoadedBackend, table: int, rows: torch.Tensor) -> torch.Tensor:
    actual = kernel.backend.read_rows(table, rows.clone())
    return _received(kernel, "read_rows", actual, len(rows), kernel.workload.dim[table])


def _received(kernel: LoadedBackend, method: str, value: object, *shape: int) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.shape != shape:
        raise WrongResultError(f"{method} did not return a {list(shape)} tensor")
    return value.detach().to(kernel.device)


def hidden_read(
    kernel: LoadedBackend, table: int, wanted: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """A way to read these rising rows among all that the batches look up. A kernel would otherwise
    learn from `read_rows` which rows are checked, and could leave the others alone.
    """
    marks = _marked(kernel, table, [wanted, *kernel.ids_in(table)])
    bits = np.packbits(marks.cpu().numpy())
    size = math.ceil(_MOST_ROW_ELEMENTS / kernel.workload.dim[table])

    def read() -> torch.Tensor:
        rows = torch.from_numpy(np.flatnonzero(np.unpackbits(bits).view(bool))).to(kernel.device)
        is_wanted = torch.zeros_like(rows, dtype=torch.bool)
        is_wanted[torch.searchsorted(rows, wanted)] = True
        pieces = zip(rows.split(size), is_wanted.split(size), strict=True)
        return torch.cat([_present_rows(kernel, table, piece)[kept] for piece, kept in pieces])

    return read


def check_rows(
    kernel: LoadedBackend, steps: Collection[Step], *, spares_real_ids: bool = False
) -> None:
    """Compares every row that these steps move and a few that they must leave alone, a piece of a
    table at a time. The rows that the real batches look up are spared if they have had other steps
    too.
    """
    workload, device = kernel.workload, kernel.device

    def compared() -> Iterator[Comparison]:
        for table, features in enumerate(kernel.features_by_table):
            moved = [ids for step in steps for _, ids in step.lookups(features)]
            marks = _marked(kernel, table, moved)
            marks[:: max(1, len(marks) // _UNTOUCHED_ROWS)] = marks[-1] = True
            for ids in kernel.ids_in(table) if spares_real_ids else ():
                marks.index_fill_(0, ids.long(), False)
            rows = marks.nonzero().squeeze(1)
            # With many lookups the pieces grow, so that each has more of a bag's lookups.
            elements = max(piece_size(device), min(2 * sum(map(len, moved)), _MOST_ROW_ELEMENTS))
            size = math.ceil(elements / workload.dim[table])
            by_step = (step.by_rows(features, rows[size::size].contiguous()) for step in steps)
            for piece, *parts in zip(rows.split(size) if len(rows) else (), *by_step, strict=False):
                reference = stepped(kernel, {table: piece}, parts)
                yield reference.beside(_present_rows(kernel, table, piece), steps)

    check(workload, compared(), compared())


def _marked(kernel: LoadedBackend, table: int, lookups: list[torch.Tensor]) -> torch.Tensor:
    """Whether each row is among these. That is cheaper than sorting them."""
    marks = torch.zeros(kernel.workload.rows[table], dtype=torch.bool, device=kernel.device)
    for ids in lookups:
        marks.index_fill_(0, ids.long(), True)
    return marks
