"""What the text of a cell stands for: an axis's title, a label, a summary or a number."""

import re
from collections.abc import Sequence

# `is_a` matches these against a cell in lower case and without punctuation.
STEP = r"(train(er|ing)?)?(global)?(steps?|iteration|iter)(id|index|idx|no|num|number)?|batchidx"
FEATURE = r"(feature|table|key)s?(name|id|index|idx)?|featurerank"
RANK = r"(source|src|global)?ranks?(id|index|idx|no|number)?"
DEVICE = r"(gpu|device|worker|trainer|process|proc)s?(id|index|idx|no|number)?"
UNTITLED = r"|unnamed\d*|level\d|variable"
INDEX = rf"{UNTITLED}|index|idx|id|no|row|name"
AXIS = f"{STEP}|{FEATURE}|{RANK}"
SIZE = r"(local)?batch(size)?s?|sizes?|bs?|strides?|values?|count|samples|0|"
A_RANK = r"r\d+|(batchsize|bs)?(rank|gpu|cuda|device|worker|trainer|process|proc)\d+"
A_FEATURE = r"(f|feat|feature|table|key|t?cat|sparse)\d+"
A_COLUMN = r"(v|col|column|bs?|batchsize)?\d+"
# Numbers under these titles are no batch sizes, and neither are such columns features.
OTHER = r"node|host(name)?|machine|localrank|shard|worldsize|epoch|time(stamp)?|loss"
TABLE_FIELD = r"rows|dims?|bag.*|zipf|numembeddings|embeddingdim|hashsize|pooling.*|lookups"
TOTAL = r"(grand|sub)?totals?|sum|summe|gesamt|all|overall|"
STATISTIC = (
    r"(?:overall|global)?(mean|average|avg|median|std|stdev|stddev|min|max|p(?:25|50|75|9[059]))"
    r"(?:imum)?(?:batch(?:size)?s?)?(?:per|by|over|across|of)?(?:all)?(?:ranks?|gpus?|features?)?"
)
SUMMARY = f"{TOTAL}|{STATISTIC}"

_NUMERIC = re.compile(r"[-+\u2212(]?[.,]?\d[\d.,'\u2019_ ]*([eE][-+]?\d+)?\)?")
_NO_VALUE = re.compile(r"(?i)nan|<?n/?a>?|null|none|-?inf|true|false|#[A-Z/0]+[!?]")
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019_ ])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")
_DECIMAL = re.compile(r"(\d+([.,])\d*|\d+)([eE][-+]?\d+)?")
_ROUNDED = re.compile(r"\d\.(\d{3,}[1-9])[eE]\+(\d\d)")


def is_a(kind: str, cell: str) -> re.Match[str] | None:
    """A remark in brackets is left out, as in "GPU 0 (A100)"."""
    return re.fullmatch(kind, re.sub(r" \(.*|[\W_]", "", cell.lower()))


def all_are(kind: str, cells: Sequence[str]) -> bool:
    """Whether there are cells besides summaries, and each is of this kind."""
    kinds = (bool(is_a(kind, cell)) for cell in cells if not is_a(SUMMARY, cell))
    return next(kinds, False) and all(kinds)


def stands_for_a_number(cell: str) -> bool:
    """A number, or what a program or a spreadsheet prints for a missing one."""
    return bool(_NUMERIC.fullmatch(cell) or _NO_VALUE.fullmatch(cell))


def is_text(cell: str) -> bool:
    """Words or a date, unlike 3x or a dash, which are faulty sizes."""
    return bool(re.match(r"\W*[^\W\d]|\d{4}-\d\d-", cell)) and not _NO_VALUE.fullmatch(cell)


def counts_up(cells: Sequence[str], first: int = 0) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, first))


def thousands_marks(cells: Sequence[str], delimiter: str) -> set[str]:
    """Which marks group digits in this file. "." is there if it does, and "!." if it does not."""
    marks = set()
    has_plain = any(cell.isdecimal() and len(cell) <= 3 for cell in cells)
    for cell in cells:
        if cell.isdecimal():
            continue
        if lone := _ONE_GROUP.fullmatch(cell):
            # Beside a plain 512, no spreadsheet prints three decimals.
            if lone[1] == "," and (has_plain or delimiter == "," or not cell.endswith("000")):
                marks.add(",")
            elif lone[1] == "." and has_plain and delimiter in (";", "\t"):
                marks.add(".")
        elif grouped := _GROUPED.fullmatch(cell):
            marks.add(grouped[2])
        elif (decimal := _DECIMAL.fullmatch(cell)) and decimal[2]:
            marks |= {f"!{decimal[2]}", "." if decimal[2] == "," else ","}
    return marks


def number_or_fault(cell: str, marks: set[str]) -> float | str:
    """The number that a cell holds, or why it holds none."""
    if re.fullmatch(r"0\d\d", cell):
        return "looks like part of a number that was split at its thousands separator"
    if lone := _ONE_GROUP.fullmatch(cell):
        decimal, thousands = float(cell.replace(",", ".")), int(cell.replace(lone[1], ""))
        if (lone[1] in marks) == (f"!{lone[1]}" in marks):
            return f"could be {decimal:g} or {thousands}; write it without the {lone[1]!r}"
        return thousands if lone[1] in marks else decimal
    if grouped := _GROUPED.fullmatch(cell):
        if grouped[2] == " " and "! " in marks:
            return "could be one number or several; separate all cells in one way"
        return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    if (short := _ROUNDED.fullmatch(cell)) and len(short[1]) < int(short[2]):
        return "was rounded when it was printed; write the sizes as integers"
    if _DECIMAL.fullmatch(cell.removeprefix("+")):
        return float(cell.replace(",", "."))
    if not cell:
        return "is empty; write 0 for no samples"
    return "is negative" if re.match(r"[-\u2212]\d", cell) else "is not a number"
