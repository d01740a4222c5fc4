"""The Triton kernels, in the order in which they run.

Dims, positions and `sources` come in units of ALIGN elements: multiplying them out tells the
compiler that it may use vector loads. Every address is 64-bit. A key is a row's number among all
tables.

`pool` and `transpose` walk bags. A program takes `tiles` tiles of BAGS bags from one cell of the
matrix, so its table, dim and output block are scalars.

- `cells` is [cell, 5]: its first program, first bag, number of bags, output position and feature.
- `features` is [feature, 3]: its table's position in `weights`, its dim, and its table's first key.

The others take the sorted lookups. A run is the lookups of one row. Keys ascend with the dim, so
the lookups of a class of width lie together: `lookups` of them, from `first` on. Counted from
there, every CHUNK lookups are a chunk and every CHUNK chunks a block. Those that lie within one run
are summed ahead of the update. Only the device knows how many runs there are, so the updates stride
over a grid of fixed size.

- `widths` is [distinct dim, 3]: its tables' position in `weights`, the dim, and their first key.
- `factors` is None for a plain sum.
- Adagrad's state is in `row_squares` or `element_squares`, which lies as `weights` does. What the
  optimizer lacks is None.
"""

import triton
import triton.language as tl

# Triton would compile again whenever one of these arguments is 1 or a multiple of 16.
_SIZES = [
    "first_cell", "end_cell", "tiles", "row_stride", "first", "lookups", "first_width", "end_width",
]  # fmt: skip


@triton.jit
def _share(
    cells: tl.tensor, first_cell: tl.tensor, end_cell: tl.tensor, most_bags: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of `cells`, and where its bags start and end within that cell."""
    program = tl.load(cells + 5 * first_cell) + tl.program_id(0)
    low = first_cell
    high = end_cell
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(cells + 5 * middle) <= program
        low = tl.where(is_before, middle, low)
        high = tl.where(is_before, high, middle)
    cell = cells + 5 * low
    first = (program - tl.load(cell)) * most_bags
    return cell, first, tl.minimum(first + most_bags, tl.load(cell + 2))


@triton.jit(do_not_specialize=_SIZES)
def pool(
    weights: tl.tensor,
    output: tl.tensor,
    features: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    row_stride: tl.tensor,
    cells: tl.tensor,
    first_cell: tl.tensor,
    end_cell: tl.tensor,
    tiles: tl.tensor,
    MEAN: tl.constexpr,
    ALIGN: tl.constexpr,
    BAGS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Forward for one class of features. The grid's second axis walks wide rows."""
    cell, first, end = _share(cells, first_cell, end_cell, tiles * BAGS)
    feature = features + 3 * tl.load(cell + 4)
    table = weights + tl.load(feature) * ALIGN
    dim_units = tl.load(feature + 1)
    dim = dim_units * ALIGN
    cell_offsets = offsets + tl.load(cell + 1)
    block = output + tl.load(cell + 3) * ALIGN
    # A padded output has a row stride; in a VBE block it is the dim.
    stride = tl.maximum(dim_units, row_stride) * ALIGN
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_row = columns < dim
    end = tl.where(tl.program_id(1) * COLUMNS < dim, end, first)
    while first < end:
        bags = first + tl.arange(0, BAGS)
        exists = bags < end
        starts = tl.load(cell_offsets + bags, mask=exists, other=0)
        lengths = (tl.load(cell_offsets + bags + 1, mask=exists, other=0) - starts).to(tl.int32)
        longest = tl.max(lengths)
        sums = tl.full((BAGS, IN_FLIGHT, COLUMNS), 0.0, tl.float32)
        done = longest * 0
        while done < longest:
            places = done + tl.arange(0, IN_FLIGHT)[None, :]
            live = places < lengths[:, None]
            lookups = starts[:, None] + places
            rows = tl.load(indices + lookups, mask=live, other=0).to(tl.int64)
            addresses = table + (rows * dim)[:, :, None] + columns[None, None, :]
            wanted = live[:, :, None] & in_row[None, None, :]
            values = tl.load(addresses, mask=wanted, other=0.0).to(tl.float32)
            if sample_weights is not None:
                values *= tl.load(sample_weights + lookups, mask=live, other=0.0)[:, :, None]
            sums += values
            done += IN_FLIGHT
        pooled = tl.sum(sums, axis=1)
        if MEAN:
            pooled /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
        targets = block + (bags * stride)[:, None] + columns[None, :]
        stored = exists[:, None] & in_row[None, :]
        tl.store(targets, pooled.to(output.dtype.element_ty), mask=stored)
        first += BAGS


@triton.jit(do_not_specialize=_SIZES)
def transpose(
    keys: tl.tensor,
    sources: tl.tensor,
    mean_factors: tl.tensor,
    features: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    row_stride: tl.tensor,
    cells: tl.tensor,
    first_cell: tl.tensor,
    end_cell: tl.tensor,
    tiles: tl.tensor,
    BAGS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
) -> None:
    """For every lookup: its key, where its gradient lies and, for a mean, what scales that."""
    cell, first, end = _share(cells, first_cell, end_cell, tiles * BAGS)
    feature = features + 3 * tl.load(cell + 4)
    stride = tl.maximum(tl.load(feature + 1), row_stride)
    first_key = tl.load(feature + 2)
    cell_offsets = offsets + tl.load(cell + 1)
    block = tl.load(cell + 3)
    while first < end:
        bags = first + tl.arange(0, BAGS)
        exists = bags < end
        starts = tl.load(cell_offsets + bags, mask=exists, other=0)
        lengths = (tl.load(cell_offsets + bags + 1, mask=exists, other=0) - starts).to(tl.int32)
        source = (block + bags * stride).to(sources.dtype.element_ty)[:, None]
        longest = tl.max(lengths)
        done = longest * 0
        while done < longest:
            places = done + tl.arange(0, IN_FLIGHT)[None, :]
            live = places < lengths[:, None]
            lookups = starts[:, None] + places
            key = first_key + tl.load(indices + lookups, mask=live, other=0)
            tl.store(keys + lookups, key.to(keys.dtype.element_ty), mask=live)
            tl.store(sources + lookups, tl.broadcast_to(source, (BAGS, IN_FLIGHT)), mask=live)
            if mean_factors is not None:
                factor = tl.full((BAGS, IN_FLIGHT), 1.0, tl.float32)
                if sample_weights is not None:
                    factor = tl.load(sample_weights + lookups, mask=live, other=0.0)
                factor /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
                tl.store(mean_factors + lookups, factor, mask=live)
            done += IN_FLIGHT
        first += BAGS


@triton.jit(do_not_specialize=_SIZES)
def find_runs(
    run_numbers: tl.tensor,
    order: tl.tensor,
    unsorted_sources: tl.tensor,
    unsorted_factors: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    run_starts: tl.tensor,
    long_runs: tl.tensor,
    lookups: tl.tensor,
    LONG_RUN: tl.constexpr,
    LOOKUPS: tl.constexpr,
) -> None:
    """Scatters the runs' starts, lists the long runs, and puts sources and factors in sorted order.

    `long_runs` is a count, which starts at zero, and then the runs in no fixed order.
    """
    places = tl.program_id(0).to(tl.int64) * LOOKUPS + tl.arange(0, LOOKUPS)
    live = places < lookups
    lookup = tl.load(order + places, mask=live, other=0)
    tl.store(sources + places, tl.load(unsorted_sources + lookup), mask=live)
    if factors is not None:
        tl.store(factors + places, tl.load(unsorted_factors + lookup), mask=live)

    run = tl.load(run_numbers + places, mask=live, other=0)
    previous = tl.load(run_numbers + places - 1, mask=live & (places > 0), other=-1)
    is_head = live & (run != previous)
    place = places.to(run_starts.dtype.element_ty)
    tl.store(run_starts + run, place, mask=is_head)
    tl.store(run_starts + run + 1, place + 1, mask=places == lookups - 1)

    ahead = places + (LONG_RUN - 1)
    is_long = tl.load(run_numbers + ahead, mask=is_head & (ahead < lookups), other=-1) == run
    slot = tl.atomic_add(long_runs + run * 0, 1, mask=is_long, sem="relaxed")
    tl.store(long_runs + 1 + slot, run, mask=is_long)


@triton.jit
def _width_of(
    widths: tl.tensor, first_width: tl.tensor, end_width: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """The row of `widths` for each key. Most classes have one dim, and so nothing to search."""
    width_row = first_width + (key * 0).to(tl.int32)
    candidate = first_width + 1
    while candidate < end_width:
        width_row += (key >= tl.load(widths + 3 * candidate + 2)).to(tl.int32)
        candidate += 1
    return widths + 3 * width_row


@triton.jit
def _total(
    values: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    dim: tl.tensor,
    UNIT: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The sum of rows `start` to `end`. Row i lies at UNIT times sources[i], or else times i."""
    columns = tl.arange(0, COLUMNS)[None, :]
    sums = tl.full((IN_FLIGHT, COLUMNS), 0.0, tl.float32)
    while start < end:
        places = start + tl.arange(0, IN_FLIGHT)
        live = places < end
        rows = places
        if sources is not None:
            rows = tl.load(sources + places, mask=live, other=0).to(tl.int64)
        addresses = values + (rows * UNIT)[:, None] + columns
        terms = tl.load(addresses, mask=live[:, None] & (columns < dim), other=0.0).to(tl.float32)
        if factors is not None:
            terms *= tl.load(factors + places, mask=live, other=0.0)[:, None]
        sums += terms
        start += IN_FLIGHT
    return tl.sum(sums, axis=0)


@triton.jit(do_not_specialize=_SIZES)
def sum_chunks(
    chunk_sums: tl.tensor,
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
    chunk = tl.program_id(0).to(tl.int64)
    while chunk < lookups // CHUNK:
        start = first + chunk * CHUNK
        end = start + CHUNK
        key = tl.load(keys + start)
        if key == tl.load(keys + end - 1):
            dim = tl.load(_width_of(widths, first_width, end_width, key) + 1) * ALIGN
            summed = _total(gradient, sources, factors, start, end, dim, ALIGN, IN_FLIGHT, COLUMNS)
            tl.store(chunk_sums + chunk * COLUMNS + tl.arange(0, COLUMNS), summed)
        chunk += tl.num_programs(0)


@triton.jit(do_not_specialize=_SIZES)
def sum_blocks(
    block_sums: tl.tensor,
    chunk_sums: tl.tensor,
    keys: tl.tensor,
    first: tl.tensor,
    CHUNK: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    start = block * CHUNK
    end = start + CHUNK
    if tl.load(keys + first + start * CHUNK) == tl.load(keys + first + end * CHUNK - 1):
        summed = _partials(chunk_sums, start, end, IN_FLIGHT, COLUMNS)
        tl.store(block_sums + block * COLUMNS + tl.arange(0, COLUMNS), summed)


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


@triton.jit(do_not_specialize=_SIZES)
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
        width = _width_of(widths, first_width, end_width, key)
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


@triton.jit(do_not_specialize=_SIZES)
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
            width = _width_of(widths, first_width, end_width, key)
            dim = tl.load(width + 1) * ALIGN

            # Where no whole part fits, the range before it takes all and the one after is empty.
            chunk = (start - first + CHUNK - 1) // CHUNK
            end_chunk = tl.maximum((end - first) // CHUNK, chunk)
            block = (chunk + CHUNK - 1) // CHUNK
            end_block = tl.maximum(end_chunk // CHUNK, block)
            head = tl.minimum(first + chunk * CHUNK, end)
            tail = first + end_chunk * CHUNK
            step = _total(gradient, sources, factors, start, head, dim, ALIGN, IN_FLIGHT, COLUMNS)
            step += _total(gradient, sources, factors, tail, end, dim, ALIGN, IN_FLIGHT, COLUMNS)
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
    return _total(sums, None, None, start, end, COLUMNS, COLUMNS, IN_FLIGHT, COLUMNS)
