"""Size tables, for --batch-sizes or as a WORKLOAD.

Every number in the file is a size, a label or a summary that is checked. Labels say which way
the table runs, and without any a line is a feature. Anything else is refused with its place.
"""

from typing import Any

from embbench.errors import UserError
from embbench.report.stored_params import decode_params
from embbench.sources.entries import Reader, Source, WorkloadEntry, named_after
from embbench.sources.size_tables.axes import find_axes
from embbench.sources.size_tables.grid import Grid, grid_of_rows, grid_of_text
from embbench.sources.size_tables.literals import STARTS_A_LITERAL, is_table, parse_literal, rows_of
from embbench.sources.size_tables.sizes import SizeTable, check_limits, read_sizes
from embbench.sources.size_tables.words import is_text
from embbench.textfile import content_suffix
from embbench.workload import values
from embbench.workload.build import Fields, parse_fields
from embbench.workload.steps import StepSizes, holds_steps

_KEYS = ("batch_size_per_feature_per_rank", "batch_sizes")
_TOP_CHARACTERS = 3 * 10**6
_LINES_OF_TITLES = 100


def parse_size_table(text: str, suffix: str) -> SizeTable:
    if suffix == ".json" or STARTS_A_LITERAL.match(text):
        return from_document(parse_literal(text, suffix))
    if len(text) > 3 * _TOP_CHARACTERS and (cut := text.find("\n", _TOP_CHARACTERS)) > 0:
        top = grid_of_text(text[:cut])
        lines = text.rstrip(",;\t\n").count("\n") - text.count("\n\n") - _LINES_OF_TITLES
        check_limits(top, find_axes(top), lines)
    return _from_grid(grid_of_text(text))


def from_document(document: Any) -> SizeTable:
    if isinstance(document, dict):
        document = next((document[key] for key in _KEYS if key in document), document)
    if holds_steps(document):
        return SizeTable(StepSizes.checked(document))
    if not _has_labels(document):
        return SizeTable(values.matrix(document))
    try:
        return _from_grid(grid_of_rows(rows_of(document)))
    except UserError as error:
        raise UserError(f"read as a table of batch sizes, {error}") from None


def _has_labels(document: Any) -> bool:
    if not document or not isinstance(document, list):
        return bool(document) and isinstance(document, dict)
    first = document[0]
    if isinstance(first, list):
        return any(isinstance(cell, str) and is_text(cell) for cell in first[:3])
    return isinstance(first, dict)


def _from_grid(grid: Grid) -> SizeTable:
    return read_sizes(grid, find_axes(grid))


def _from_params(source: Source, step: int | str | None) -> SizeTable:
    """Of a job's steps, stored params hold the typical one and the worst."""
    if "version" not in source.document:  # as the first release printed them
        return from_document(source.document)
    params, *_ = decode_params(source.text).workloads.values()
    names = tuple(feature.name for feature in params.per_feature)
    if not params.worst:
        return SizeTable(values.matrix(params.batch_size_per_feature_per_rank), names)
    if step in ("worst", params.worst_step):
        matrix, number = params.worst.batch_size_per_feature_per_rank, params.worst_step
    elif step in ("typical", params.typical_step):
        matrix, number = params.batch_size_per_feature_per_rank, params.typical_step
    else:
        raise UserError(
            f"these params hold only two of the job's {params.steps:,} steps; give --step typical "
            "or --step worst. `embbench show` prints the statistics of all"
        )
    return SizeTable(StepSizes.checked([matrix], [number]), names)


def _takes(source: Source) -> bool:
    if not source.is_document or isinstance(source.document, list):
        return True
    is_json = content_suffix(source.path) == ".json"
    return "per_feature" in source.top_level() or (is_json and is_table(source.top_level()))


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    if "per_feature" in source.top_level():
        table = _from_params(source, changes.get("step"))
    elif source.is_document:
        table = from_document(source.document)
    else:
        table = parse_size_table(source.text, content_suffix(source.path))
    fields = {
        "name": named_after(source.path),
        "batch_sizes": table.matrix,
        "feature_names": table.names or None,
    }
    return [WorkloadEntry(parse_fields(fields), notes=table.notes)]


READER = Reader(_takes, _read)
