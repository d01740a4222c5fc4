"""The Triton kernels that walk bags: forward, and the transposition that starts backward.

A program takes `tiles` tiles of BAGS bags from one cell of the matrix, so its table, dim and output
block are scalars. Dims and positions come in units of ALIGN elements: multiplying them out tells
the compiler that it may use vector loads. Every address is 64-bit.

`cells` is [cell, 5]: its first program, first bag, number of bags, output position and feature.
`features` is [feature, 3]: its table's position in `weights`, its dim, and its table's first key.
A key is a row's number among all tables.
"""

import triton
import triton.language as tl

# Triton would compile again whenever one of these arguments is 1 or a multiple of 16.
_SIZES = ["first_cell", "end_cell", "tiles", "row_stride"]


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
