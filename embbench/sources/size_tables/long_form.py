"""A table with a line for each feature and rank."""

import re

from embbench.errors import UserError, brief
from embbench.sources.size_tables.cell_numbers import NumberStyle
from embbench.sources.size_tables.delimited import Row
from embbench.sources.size_tables.table import SizeTable, number_at
from embbench.sources.size_tables.titles import (
    STATISTIC,
    TOTAL,
    is_a,
)
from embbench.workload import values


def read_long(
    rows: list[Row], width: int, feature: int, rank: int, size: int, *, delimiter: str
) -> SizeTable:
    style = NumberStyle((row.cell(size) for row in rows), delimiter)
    cells: dict[tuple[str, int], int] = {}
    for row in rows:
        number = re.fullmatch(r"[^\d-]*(\d{1,9})([.,]0+)?([eE]\+?0+)?", row.cell(rank))
        if not row.cell(feature) or not number:
            raise UserError(f"line {row.line}: {brief(row.cells)} lacks a feature or a rank number")
        if row.cell(width):
            raise UserError(
                f"{row.place(width)}: {row.cell(width)!r} is beyond the header; "
                "is a number split in two?"
            )
        if is_a(STATISTIC, row.cell(feature)) or is_a(TOTAL, row.cell(feature)):
            raise UserError(f"line {row.line}: {row.cell(feature)!r} is no feature; remove it")
        key = (row.cell(feature), int(number[1]))
        if key in cells:
            raise UserError(
                f"line {row.line}: feature {key[0]}, rank {key[1]} is given a second time"
            )
        cells[key] = number_at(style, row, size)
    features = list(dict.fromkeys(name for name, _ in cells))
    is_numbered = all(name.isdecimal() for name in features)
    if is_numbered:
        features.sort(key=int)
    rank_numbers = {number for _, number in cells}
    first_rank = 0 if 0 in rank_numbers else 1
    ranks = range(first_rank, max(rank_numbers) + 1)
    values.check_cells(len(features), len(ranks))
    try:
        matrix = [[cells[name, number] for number in ranks] for name in features]
    except KeyError as error:
        name, missing_rank = error.args[0]
        raise UserError(
            f"there is no line for feature {name}, rank {missing_rank}; write 0 for no samples"
        ) from None
    return SizeTable(values.matrix(matrix), () if is_numbered else tuple(features))
