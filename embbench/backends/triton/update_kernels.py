"""The Triton kernels that step each looked-up row once, for one class of width.

Only the device knows how many runs there are, so both stride over a grid of fixed size. The
arguments are those of `sum_kernels.py`. Adagrad's state is in `row_squares` or
`element_squares`, which lies as `weights` does. What the optimizer lacks is None.
"""

import triton
import triton.language as tl

from embbench.backends.triton.sum_kernels import SIZES, total, width_of


@triton.jit
def _rowwise_adagrad(
    step: tl.tensor, state: tl.tensor, exists: tl.tensor, dim: tl.tensor, epsilon: tl.tensor
) -> tl.tensor:
    """Adds to the state of each row of `step`, and scales the row by it."""
    squares = tl.load(state) + tl.sum(step * step, axis=1) / dim.to(tl.float32)
    tl.debug_barrier()  # several threads read a row's state; all must have before one writes it
    tl.store(state, squares, mask=exists)
    return step / (tl.sqrt(squares) + epsilon)[:, None]


@triton.jit
def _adagrad(step: tl.tensor, state: tl.tensor, mask: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    squares = tl.load(state, mask=mask, other=0.0) + step * step
    tl.debug_barrier()  # in a small tile, several threads hold one element
    tl.store(state, squares, mask=mask)
    return step / (tl.sqrt(squares) + epsilon)


@triton.jit(do_not_specialize=SIZES)
def update_short(
    weights: tl.tensor,
    row_squares: tl.tensor,
    element_squares: tl.tensor,
    learning_rate: tl.tensor,
    epsilon: tl.tensor,
    run_starts: tl.tensor,
    run_numbers: tl.tensor,
    gradient: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    widths: tl.tensor,
    first_width: tl.tensor,
    end_width: tl.tensor,
    first: tl.tensor,
    lookups: tl.tensor,
    ALIGN: tl.constexpr,
    LONG_RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes ROWS runs side by side, one lookup of each at a time."""
    columns = tl.arange(0, COLUMNS)[None, :]
    run = tl.load(run_numbers + first).to(tl.int64) + tl.program_id(0) * ROWS
    last_run = tl.load(run_numbers + first + lookups - 1).to(tl.int64)
    while run <= last_run:
        runs = run + tl.arange(0, ROWS)
        # Places past the last run repeat it, so that these loads need no mask.
        bounds = run_starts + tl.minimum(runs, last_run)
        start = tl.load(bounds)
        lengths = tl.load(bounds + 1) - start
        exists = (runs <= last_run) & (lengths < LONG_RUN)
        lengths = tl.where(exists, lengths, 0).to(tl.int32)
        key = tl.load(keys + start)
        width = width_of(widths, first_width, end_width, key)
        dim_units = tl.load(width + 1)
        position = (tl.load(width) + (key - tl.load(width + 2)) * dim_units) * ALIGN
        # Multiplied last, since Triton 3.9 forgets across a `where` that vector loads are safe.
        in_row = columns < (tl.where(exists, dim_units, 0).to(tl.int32) * ALIGN)[:, None]
        elements = position[:, None] + columns
        row = weights + elements
        before = tl.load(row, mask=in_row, other=0.0)  # loads while the gradients are read

        step = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        longest = tl.max(lengths)
        done = longest * 0
        while done < longest:
            live = done < lengths
            source = tl.load(sources + start + done, mask=live, other=0).to(tl.int64)
            addresses = gradient + (source * ALIGN)[:, None] + columns
            terms = tl.load(addresses, mask=live[:, None] & in_row, other=0.0).to(tl.float32)
            if factors is not None:
                terms *= tl.load(factors + start + done, mask=live, other=0.0)[:, None]
            step += terms
            done += 1

        if row_squares is not None:
            step = _rowwise_adagrad(step, row_squares + key, exists, dim_units * ALIGN, epsilon)
        if element_squares is not None:
            step = _adagrad(step, element_squares + elements, in_row, epsilon)
        after = before.to(tl.float32) - learning_rate * step
        tl.debug_barrier()  # in a small tile, several threads hold one element
        tl.store(row, after.to(weights.dtype.element_ty), mask=in_row)
        run += tl.num_programs(0) * ROWS


@triton.jit(do_not_specialize=SIZES)
def update_long(
    weights: tl.tensor,
    row_squares: tl.tensor,
    element_squares: tl.tensor,
    learning_rate: tl.tensor,
    epsilon: tl.tensor,
    run_starts: tl.tensor,
    long_runs: tl.tensor,
    chunk_sums: tl.tensor,
    block_sums: tl.tensor,
    gradient: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    widths: tl.tensor,
    first_width: tl.tensor,
    end_width: tl.tensor,
    first: tl.tensor,
    lookups: tl.tensor,
    ALIGN: tl.constexpr,
    CHUNK: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes one run at a time: its whole blocks, the chunks around them, and the lookups around
    those.
    """
    columns = tl.arange(0, COLUMNS)[None, :]
    slot = tl.program_id(0).to(tl.int64)
    count = tl.load(long_runs)
    while slot < count:
        bounds = run_starts + tl.load(long_runs + 1 + slot)
        start = tl.load(bounds).to(tl.int64)
        end = tl.load(bounds + 1).to(tl.int64)
        if (start >= first) & (start - first < lookups):  # the list holds every class's runs
            key = tl.load(keys + start)
            width = width_of(widths, first_width, end_width, key)
            dim = tl.load(width + 1) * ALIGN

            # Where no whole part fits, the range before it takes all and the one after is empty.
            chunk = (start - first + CHUNK - 1) // CHUNK
            end_chunk = tl.maximum((end - first) // CHUNK, chunk)
            block = (chunk + CHUNK - 1) // CHUNK
            end_block = tl.maximum(end_chunk // CHUNK, block)
            head = tl.minimum(first + chunk * CHUNK, end)
            tail = first + end_chunk * CHUNK
            step = total(gradient, sources, factors, start, head, dim, ALIGN, IN_FLIGHT, COLUMNS)
            step += total(gradient, sources, factors, tail, end, dim, ALIGN, IN_FLIGHT, COLUMNS)
            if chunk < end_chunk:
                head = tl.minimum(block * CHUNK, end_chunk)
                tail = end_block * CHUNK
                step += _partials(chunk_sums, chunk, head, IN_FLIGHT, COLUMNS)
                step += _partials(chunk_sums, tail, end_chunk, IN_FLIGHT, COLUMNS)
                step += _partials(block_sums, block, end_block, IN_FLIGHT, COLUMNS)

            row_step = step[None, :]
            if row_squares is not None:
                only = tl.arange(0, 1)
                row_step = _rowwise_adagrad(
                    row_step, row_squares + key + only, only == 0, dim, epsilon
                )
            elements = tl.load(width) * ALIGN + (key - tl.load(width + 2)) * dim + columns
            if element_squares is not None:
                row_step = _adagrad(row_step, element_squares + elements, columns < dim, epsilon)
            row = weights + elements
            before = tl.load(row, mask=columns < dim, other=0.0)
            after = before.to(tl.float32) - learning_rate * row_step
            tl.debug_barrier()  # of a short row, several threads hold one element
            tl.store(row, after.to(weights.dtype.element_ty), mask=columns < dim)
        slot += tl.num_programs(0)


@triton.jit
def _partials(
    sums: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    return total(sums, None, None, start, end, COLUMNS, COLUMNS, IN_FLIGHT, COLUMNS)
