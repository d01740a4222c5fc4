"""Whole numbers as spreadsheets write them: 64.0, 1,024, 1.024, 1 024, 1'024."""

import re
from collections.abc import Iterable

from embbench.errors import UserError, brief
from embbench.workload.values import whole

_NUMERIC = re.compile(r"[-+\u2212(]?[.,]?\d[\d.,'\u2019_ ]*([eE][-+]?\d+)?\)?")
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019_ ])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")
_DECIMAL = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?")
_whole = whole()


def looks_numeric(cell: str) -> bool:
    return cell.isdecimal() or bool(_NUMERIC.fullmatch(cell))


class NumberStyle:
    """Reads 1,000 and 1.000 by what the rest of the file shows of its marks, or refuses them."""

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        self._decimal: set[str] = set()
        self._thousands: set[str] = set()
        distinct = set(cells)
        single_groups = [found for cell in distinct if (found := _ONE_GROUP.fullmatch(cell))]
        for cell in distinct:
            if cell.isdecimal() or _ONE_GROUP.fullmatch(cell):
                continue
            if grouped := _GROUPED.fullmatch(cell):
                self._thousands.add(grouped[2])
            elif decimal := _DECIMAL.fullmatch(cell):
                self._decimal.add(decimal[1])
        self._thousands |= {"." if mark == "," else "," for mark in self._decimal}
        has_plain = any(cell.isdecimal() and len(cell) <= 3 for cell in distinct)
        for found in single_groups:
            mark = found[1]
            # Beside a plain 512, no spreadsheet prints three decimals.
            if mark == ",":
                groups_thousands = has_plain or delimiter == "," or not found[0].endswith("000")
            else:  # but between commas a dot is a decimal point
                groups_thousands = has_plain and delimiter in (";", "\t")
            if groups_thousands:
                self._thousands.add(mark)

    def read(self, cell: str) -> int:
        if cell.isdecimal() and len(cell) < 13 and (cell[0] != "0" or cell == "0"):
            return int(cell)
        if not cell:
            raise UserError("it is empty; write 0 for no samples")
        if not looks_numeric(cell):
            raise UserError(f"{brief(cell)} is not a number")
        if re.fullmatch(r"0\d\d", cell):
            raise UserError(
                f"{cell!r} looks like part of a number that was split at its thousands separator"
            )
        if found := _ONE_GROUP.fullmatch(cell):
            return self._read_one_group(cell, found[1])
        if grouped := _GROUPED.fullmatch(cell):
            return _whole(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
        return _whole(cell.replace(",", ".").replace("\u2212", "-"))

    def _read_one_group(self, cell: str, mark: str) -> int:
        if (mark in self._decimal) != (mark in self._thousands):
            return _whole(cell.replace(mark, "." if mark in self._decimal else ""))
        as_decimal = float(cell.replace(mark, "."))
        as_thousands = cell.replace(mark, "")
        raise UserError(
            f"{cell!r} could be {as_decimal:g} or {as_thousands}; write it without the {mark!r}"
        )
