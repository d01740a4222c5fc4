"""Size tables, for --batch-sizes or as a WORKLOAD: JSON, or delimited text in wide or long form."""

import re
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming
from embbench.sources.documents import MAX_TEXT_BYTES, parse_document
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.sources.size_tables.delimited import split_rows, with_delimiter
from embbench.sources.size_tables.find_matrix import read_rows
from embbench.sources.size_tables.limits import check_size
from embbench.sources.size_tables.table import SizeTable
from embbench.textfile import content_suffix, read_text
from embbench.workload import values
from embbench.workload.build import Fields, parse_fields

_KEYS = ("batch_size_per_feature_per_rank", "batch_sizes")


def read_size_table(path: Path) -> SizeTable:
    with blaming(path):
        return parse_size_table(read_text(path, MAX_TEXT_BYTES), content_suffix(path))


def parse_size_table(text: str, suffix: str) -> SizeTable:
    if suffix == ".json" or re.match(r'\s*(\[\s*[\[\d{"]|{)', text):
        return from_document(parse_document(text, ".json"))
    text, delimiter = with_delimiter(text)
    check_size(text, delimiter)
    return read_rows(list(split_rows(text, delimiter)), delimiter)


def from_document(document: Any) -> SizeTable:
    if isinstance(document, dict):
        matrices = [document[key] for key in _KEYS if key in document]
        if not matrices:
            raise UserError(f"it is neither a matrix nor an object with the key {_KEYS[0]!r}")
        document = matrices[0]
    return SizeTable(values.matrix(document))


def _takes(source: Source) -> bool:
    if not source.is_document:
        return True
    return isinstance(source.document, list) or "per_feature" in source.top_level()


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    if source.is_document:
        table = from_document(source.document)
    else:
        table = parse_size_table(source.text, content_suffix(source.path))
    fields = {
        "name": source.path.stem,
        "batch_sizes": table.matrix,
        "feature_names": table.names or None,
    }
    return [WorkloadEntry(parse_fields(fields), notes=tuple(table.notes))]


READER = Reader(_takes, _read)
