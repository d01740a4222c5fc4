"""A size table once it is read."""

from dataclasses import dataclass, field

from embbench.errors import UserError
from embbench.notes.note import Note
from embbench.sources.size_tables.cell_numbers import NumberStyle
from embbench.sources.size_tables.delimited import Row
from embbench.workload import values


@dataclass(frozen=True)
class SizeTable:
    matrix: values.Matrix
    names: tuple[str, ...] = ()
    notes: list[Note] = field(default_factory=list)


def number_at(style: NumberStyle, row: Row, column: int) -> int:
    try:
        return style.read(row.cell(column))
    except UserError as error:
        raise UserError(f"{row.place(column)}: {error}") from None
