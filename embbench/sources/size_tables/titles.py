"""What the words in a table's header and labels stand for."""

import re
from collections.abc import Sequence
from itertools import takewhile

from embbench.sources.size_tables.cell_numbers import looks_numeric
from embbench.sources.size_tables.delimited import Row

FEATURE = re.compile(r"(feature|table|key)s?(name|id|index|idx)?|name|featurerank")
RANK = re.compile(
    r"(source|src|global)?(rank|gpu|device|worker|trainer|process|proc)s?(id|index|idx|no|number)?"
)
A_RANK = re.compile(r"(r|rank|gpu|cuda|device|worker|trainer|process|proc)\d+")
A_FEATURE = re.compile(r"(f|feat|feature|table|key)\d+")
PLACE = re.compile(r"node|host|machine|localrank|shard|step|iteration|worldsize")
SIZE = re.compile(r"batch(size)?s?|size|bs?|stride")
_INDEX = re.compile(r"|unnamed\d*|index|idx|id|no|row")
TOTAL = re.compile(r"(grand)?totals?|sums?|all")
NOT_A_RANK = re.compile(
    r"rows|dims?|bag.*|zipf|mean|average|avg|std|min|max|numembeddings|embeddingdim"
)
STATISTIC = re.compile(
    r"(overall|global)?"
    r"(mean|average|avg|median|std|stdev|stddev|min|max|minimum|maximum)s?"
    r"(batch(size)?s?)?(per|by|over|across|of)?(all)?(ranks?|gpus?|features?)?"
)
_PERCENTILE = re.compile(r"p(25|50|75|90|95|99|999)")
_NUMBERED_LIKE_ONE = re.compile(r"p\d+")
_NO_VALUE = re.compile(r"nan|na|null|none|inf")


def is_a(kind: re.Pattern[str], cell: str) -> bool:
    """Also before a remark in brackets, as in "GPU 0 (A100)"."""
    wordings = {cell, cell.partition(" (")[0]}
    return any(kind.fullmatch(re.sub(r"[\W_]", "", one.lower())) for one in wordings)


def statistics_among(cells: Sequence[str]) -> set[str]:
    """p50 is none where it stands beside p49."""
    alike = {cell for cell in cells if is_a(_NUMBERED_LIKE_ONE, cell)}
    percentiles = alike if all(is_a(_PERCENTILE, cell) for cell in alike) else set()
    return percentiles | {cell for cell in cells if is_a(STATISTIC, cell)}


def stands_for_a_number(cell: str) -> bool:
    """A number, or what a program or a spreadsheet prints for a missing one."""
    return (
        looks_numeric(cell) or is_a(_NO_VALUE, cell) or bool(re.fullmatch(r"#[A-Z/0]+[!?]", cell))
    )


def is_label_title(cell: str) -> bool:
    return is_a(FEATURE, cell) or is_a(_INDEX, cell) or is_a(RANK, cell)


def counts_up(cells: Sequence[str], first: int) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, first))


def is_numbered_header(row: Row) -> bool:
    labels = list(takewhile(lambda cell: not looks_numeric(cell), row.cells))
    ranks = [cell for cell in row.cells[len(labels) :] if not is_a(TOTAL, cell)]
    is_counting = counts_up(ranks, 0) or counts_up(ranks, 1)
    return bool(labels) and all(map(is_label_title, labels)) and is_counting
