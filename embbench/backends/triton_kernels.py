"""The Triton kernels behind the `triton` backend.

A program takes a tile of up to BAGS bags from one cell of the matrix, so its table, dim and output
block are scalars. Dims and positions come in units of ALIGN elements: multiplying them out tells
the compiler that it may use vector loads. Every address is 64-bit.

`cells` is [3, cell_count + 1]: each cell's first tile, first bag and output position.
`features` is [feature, 3]: its table's position in `weights`, its dim, and its table's first row
among all tables.
"""

import triton
import triton.language as tl

_SIZES = ["cell_count", "ranks", "row_stride"]  # no recompiling when one is 1 or a multiple of 16


@triton.jit
def _tile(
    cells: tl.tensor, offsets: tl.tensor, cell_count: tl.tensor, BAGS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's cell; its bags' numbers in the cell; which of them exist; their first indices;
    their lengths.
    """
    tile = tl.program_id(0)
    cell = tile * 0
    end = cell + cell_count
    while end - cell > 1:
        middle = (cell + end) // 2
        is_before = tl.load(cells + middle) <= tile
        cell = tl.where(is_before, middle, cell)
        end = tl.where(is_before, end, middle)
    samples = (tile - tl.load(cells + cell)) * BAGS + tl.arange(0, BAGS)
    first_bags = cells + cell_count + 1 + cell
    bags = tl.load(first_bags) + samples
    exists = bags < tl.load(first_bags + 1)
    starts = tl.load(offsets + bags, mask=exists, other=0).to(tl.int64)
    lengths = tl.load(offsets + bags + 1, mask=exists, other=0).to(tl.int64) - starts
    return cell, samples, exists, starts, lengths.to(tl.int32)


@triton.jit
def _output_starts(
    cells: tl.tensor,
    cell_count: tl.tensor,
    cell: tl.tensor,
    samples: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
) -> tl.tensor:
    """In units of ALIGN. A padded output has a row stride; in a VBE block it is the dim."""
    return tl.load(cells + 2 * (cell_count + 1) + cell) + samples * tl.maximum(dim, row_stride)


@triton.jit(do_not_specialize=_SIZES)
def pool(
    weights: tl.tensor,
    features: tl.tensor,
    cells: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    output: tl.tensor,
    cell_count: tl.tensor,
    ranks: tl.tensor,
    row_stride: tl.tensor,
    MEAN: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ALIGN: tl.constexpr,
    BAGS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Forward for all features. The grid's second axis walks wide rows."""
    cell, samples, exists, starts, lengths = _tile(cells, offsets, cell_count, BAGS)
    feature = features + 3 * (cell // ranks)
    table, dim_units = weights + tl.load(feature) * ALIGN, tl.load(feature + 1)
    dim = dim_units * ALIGN
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_row = columns < dim
    longest = tl.where(tl.program_id(1) * COLUMNS < dim, tl.max(lengths), 0)
    sums = tl.zeros((BAGS, IN_FLIGHT, COLUMNS), tl.float32)
    done = longest * 0
    while done < longest:
        places = done + tl.arange(0, IN_FLIGHT)[None, :]
        live = places < lengths[:, None]
        rows = tl.load(indices + starts[:, None] + places, mask=live, other=0).to(tl.int64)
        addresses = table + (rows * dim)[:, :, None] + columns[None, None, :]
        values = tl.load(addresses, mask=live[:, :, None] & in_row[None, None, :], other=0.0).to(
            tl.float32
        )
        if WEIGHTED:
            values *= tl.load(sample_weights + starts[:, None] + places, mask=live, other=0.0)[
                :, :, None
            ]
        sums += values
        done += IN_FLIGHT
    pooled = tl.sum(sums, axis=1)
    if MEAN:
        pooled /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    targets = _output_starts(cells, cell_count, cell, samples, dim_units, row_stride) * ALIGN
    mask = exists[:, None] & in_row[None, :]
    tl.store(
        output + targets[:, None] + columns[None, :], pooled.to(output.dtype.element_ty), mask=mask
    )


@triton.jit(do_not_specialize=_SIZES)
def transpose(
    features: tl.tensor,
    cells: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    owners: tl.tensor,
    cell_count: tl.tensor,
    ranks: tl.tensor,
    row_stride: tl.tensor,
    MEAN: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BAGS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
) -> None:
    """For every lookup: its row among all tables, where its gradient lies, what scales that, and
    its feature.
    """
    cell, samples, _, starts, lengths = _tile(cells, offsets, cell_count, BAGS)
    owner = cell // ranks
    dim_units, first_row = tl.load(features + 3 * owner + 1), tl.load(features + 3 * owner + 2)
    targets = _output_starts(cells, cell_count, cell, samples, dim_units, row_stride)
    longest = tl.max(lengths)
    done = longest * 0
    while done < longest:
        places = done + tl.arange(0, IN_FLIGHT)[None, :]
        live = places < lengths[:, None]
        lookup = starts[:, None] + places
        factor = tl.full((BAGS, IN_FLIGHT), 1.0, tl.float32)
        if WEIGHTED:
            factor = tl.load(sample_weights + lookup, mask=live, other=0.0)
        if MEAN:
            factor /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
        key = first_row + tl.load(indices + lookup, mask=live, other=0)
        tl.store(keys + lookup, key.to(keys.dtype.element_ty), mask=live)
        tl.store(sources + lookup, tl.broadcast_to(targets[:, None], (BAGS, IN_FLIGHT)), mask=live)
        tl.store(factors + lookup, factor, mask=live)
        tl.store(owners + lookup, owner, mask=live)
        done += IN_FLIGHT


@triton.jit
def sum_chunks(
    gradient: tl.tensor,
    features: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    owners: tl.tensor,
    partials: tl.tensor,
    ALIGN: tl.constexpr,
    CHUNK: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each CHUNK of sorted lookups that all hit one row, so that a hot row is not one
    program's work.
    """
    chunk = tl.program_id(0).to(tl.int64)
    first = chunk * CHUNK
    if tl.load(keys + first) == tl.load(keys + first + CHUNK - 1):
        dim = tl.load(features + 3 * tl.load(owners + tl.load(order + first)) + 1) * ALIGN
        columns = tl.arange(0, COLUMNS)
        sums = tl.zeros((IN_FLIGHT, COLUMNS), tl.float32)
        for done in range(0, CHUNK, IN_FLIGHT):
            lookup = tl.load(order + first + done + tl.arange(0, IN_FLIGHT))
            addresses = gradient + (tl.load(sources + lookup) * ALIGN)[:, None] + columns[None, :]
            values = tl.load(addresses, mask=columns[None, :] < dim, other=0.0).to(tl.float32)
            sums += values * tl.load(factors + lookup)[:, None]
        tl.store(partials + chunk * COLUMNS + columns, tl.sum(sums, axis=0))


@triton.jit(do_not_specialize=["run_count"])
def update(
    weights: tl.tensor,
    squares: tl.tensor,
    gradient: tl.tensor,
    features: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    owners: tl.tensor,
    partials: tl.tensor,
    run_starts: tl.tensor,
    run_count: tl.tensor,
    learning_rate: tl.tensor,
    epsilon: tl.tensor,
    ADAGRAD: tl.constexpr,
    ALIGN: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each run of sorted lookups that hit one row, and steps that row once.

    Runs past the last one are empty.
    """
    runs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.load(run_starts + tl.minimum(runs, run_count))
    end = tl.load(run_starts + tl.minimum(runs + 1, run_count))
    exists = end > start
    # Loaded before the loops and without masks; otherwise Triton 3.7 fails to compile this for
    # short rows.
    head = tl.where(exists, start, 0)
    feature = features + 3 * tl.load(owners + tl.load(order + head))
    key, dim_units = tl.load(keys + head).to(tl.int64), tl.load(feature + 1)
    dim = dim_units * ALIGN
    row_start = tl.load(feature) * ALIGN + (key - tl.load(feature + 2)) * dim
    columns = tl.arange(0, COLUMNS)
    # Multiplied last, since Triton 3.9 forgets across a `where` that vector loads are safe.
    in_row = columns[None, :] < (tl.where(exists, dim_units, 0) * ALIGN)[:, None]

    # A run is some single lookups, whole chunks that are already summed, and some more single
    # lookups.
    first_chunk = (start + CHUNK - 1) // CHUNK
    chunks = tl.maximum(end // CHUNK - first_chunk, 0)
    singles = end - start - chunks * CHUNK
    sums = tl.zeros((ROWS, IN_FLIGHT, COLUMNS), tl.float32)
    most = tl.max(singles)
    done = most * 0
    while done < most:
        places = done + tl.arange(0, IN_FLIGHT)[None, :]
        live = places < singles[:, None]
        positions = start[:, None] + places
        positions += tl.where(positions >= first_chunk[:, None] * CHUNK, chunks[:, None] * CHUNK, 0)
        lookup = tl.load(order + positions, mask=live, other=0)
        addresses = (
            gradient
            + (tl.load(sources + lookup, mask=live, other=0) * ALIGN)[:, :, None]
            + columns[None, None, :]
        )
        values = tl.load(addresses, mask=live[:, :, None] & in_row[:, None, :], other=0.0).to(
            tl.float32
        )
        sums += values * tl.load(factors + lookup, mask=live, other=0.0)[:, :, None]
        done += IN_FLIGHT
    most = tl.max(chunks)
    done = most * 0
    while done < most:
        numbers = done + tl.arange(0, IN_FLIGHT)[None, :]
        summed = (
            partials
            + ((first_chunk[:, None] + numbers) * COLUMNS)[:, :, None]
            + columns[None, None, :]
        )
        sums += tl.load(
            summed, mask=(numbers < chunks[:, None])[:, :, None] & in_row[:, None, :], other=0.0
        )
        done += IN_FLIGHT
    step = tl.sum(sums, axis=1)

    if ADAGRAD:
        total = tl.load(squares + key) + tl.sum(step * step, axis=1) / dim.to(tl.float32)
        tl.debug_barrier()  # several threads read a row's state; all must have before one writes it
        tl.store(squares + key, total, mask=exists)
        step /= (tl.sqrt(total) + epsilon)[:, None]
    row = weights + row_start[:, None] + columns[None, :]
    moved = tl.load(row, mask=in_row, other=0.0).to(tl.float32) - learning_rate * step
    tl.debug_barrier()
    tl.store(row, moved.to(weights.dtype.element_ty), mask=in_row)
