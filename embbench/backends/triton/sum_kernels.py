"""The Triton kernels that prepare the sorted lookups: they find runs, and sum hot rows in parts.

A run is the lookups of one row. Keys ascend with the dim, so the lookups of a class of width lie
together: `lookups` of them, from `first` on. Counted from there, every CHUNK lookups are a chunk
and every CHUNK chunks a block. Those that lie within one run are summed ahead of the update.

`widths` is [distinct dim, 3]: its tables' position in `weights`, the dim, and their first key.
Positions, dims and `sources` are in units of ALIGN elements. `factors` is None for a plain sum.
"""

import triton
import triton.language as tl

# Triton would compile again whenever one of these arguments is 1 or a multiple of 16.
SIZES = ["first", "lookups", "first_width", "end_width"]


@triton.jit(do_not_specialize=["lookups"])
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
def width_of(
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
def total(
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


@triton.jit(do_not_specialize=SIZES)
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
            dim = tl.load(width_of(widths, first_width, end_width, key) + 1) * ALIGN
            summed = total(gradient, sources, factors, start, end, dim, ALIGN, IN_FLIGHT, COLUMNS)
            tl.store(chunk_sums + chunk * COLUMNS + tl.arange(0, COLUMNS), summed)
        chunk += tl.num_programs(0)


@triton.jit(do_not_specialize=["first"])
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
        summed = total(chunk_sums, None, None, start, end, COLUMNS, COLUMNS, IN_FLIGHT, COLUMNS)
        tl.store(block_sums + block * COLUMNS + tl.arange(0, COLUMNS), summed)
