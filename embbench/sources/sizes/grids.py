"""Text, JSON and printed Python as a grid of cells under one line of titles."""

import ast
import csv
import difflib
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import numpy as np

from embbench.errors import UserError, brief
from embbench.sources.documents import parse_document
from embbench.sources.sizes.logs import WRAPPED
from embbench.workload.draws import Ints
from embbench.workload.spec import FIELDS

if TYPE_CHECKING:
    import pandas

MAX_LINES, MAX_COLUMNS, MAX_CELLS = 2**24, 2**18, 2**26

# What titles and labels stand for. `is_a` matches a cell in lower case and without punctuation.
STEP = r"(train(er|ing)?)?(global)?(steps?|iteration|iter)(id|index|idx|no|num|number)?|batchidx"
FEATURE = r"(feature|table|key)s?(name|id|index|idx)?|featurerank"
RANK = r"(source|src|global)?ranks?(id|index|idx|no|number)?"
DEVICE = r"(gpu|device|worker|trainer|process|proc)s?(id|index|idx|no|number)?"
UNTITLED = r"|unnamed\d*|level\d|variable"
INDEX = rf"{UNTITLED}|index|idx|id|no|row|name"
AXIS = f"{STEP}|{FEATURE}|{RANK}"
SIZE = r"(local)?batch(size)?s?|sizes?|bs?|strides?|strideperkey|values?|count|samples|0|"
A_RANK = r"r\d+|(batchsize|bs)?(rank|gpu|cuda|device|worker|trainer|process|proc)\d+"
A_FEATURE = r"(f|feat|feature|table|key|t?cat|sparse)\d+"
TOTAL = r"(grand|sub)?totals?|sum|summe|gesamt|all|overall|"
STATISTIC = (
    r"(?:overall|global)?(mean|average|avg|median|std|stdev|stddev|min|max|p(?:25|50|75|9[059]))"
    r"(?:imum)?(?:batch(?:size)?s?)?(?:per|by|over|across|of)?(?:all)?(?:ranks?|gpus?|features?)?"
)
SUMMARY = f"{TOTAL}|{STATISTIC}"
_NO_VALUE = r"(?i:nan|<?n/?a>?|null|none|-?inf|true|false|#[A-Z/0]+[!?])"
_NUMBER = re.compile(rf"[-+\u2212(]?[.,]?\d[\d.,'\u2019_ ]*([eE][-+]?\d+)?\)?|{_NO_VALUE}")

ADD_STEPS = "give them a column titled step, or save an array of [steps, features, ranks]"
_ELIDED = "the print leaves sizes out ('...'); write all of them, as to_csv or numpy.savetxt do"
_TUPLE = r"[(\[]((?:'[^',|]*'|\d+)(?:, (?:'[^',|]*'|\d+))+)[)\]]"  # a label of pandas' MultiIndex
_DECORATION = re.compile(
    r"(?m)^(?:#+ +[^\d\s].*|```\w*|(?=.{3})[ |+:]*[-=][-|+:= ]*"  # a comment, unlike #DIV/0!
    r"|(Name: .*, )?dtype: \w+|\[\d+ rows x .*)$"
)
_TOP_LINES = 50
_MOST_BLANKS_AT_AN_END = 8
_LINE_END = 1  # follows each line's cells. A blank cell is 0
_MOST_PRINTED_CHARACTERS = 4 * 10**6  # Python's parser takes a kilobyte for each number
_SPEC_KEYS = [*FIELDS, "batch_size_per_feature_per_rank", "tables", "workloads", "sweep"]


def is_a(kind: str, cell: str) -> re.Match[str] | None:
    """A remark in brackets is left out, as in "GPU 0 (A100)"."""
    return re.fullmatch(kind, re.sub(r" \(.*|[\W_]", "", cell.lower()))


def all_are(kind: str, cells: Sequence[str]) -> bool:
    """Whether there are cells besides summaries, and each is of this kind."""
    kinds = (bool(is_a(kind, cell)) for cell in cells if not is_a(SUMMARY, cell))
    return next(kinds, False) and all(kinds)


def stands_for_a_number(cell: str) -> bool:
    """A number, or what a program or a spreadsheet prints for a missing one."""
    return bool(_NUMBER.fullmatch(cell))


def is_text(cell: str) -> bool:
    """Words or a date, unlike 3x or a dash, which are faulty sizes."""
    return bool(re.match(rf"(?!{_NO_VALUE}$)(\W*[^\W\d]|\d{{4}}-\d\d-)", cell))


def counts_up(cells: Sequence[str], first: int = 0) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, first))


@dataclass(frozen=True)
class Grid:
    """A cell is a position in `texts`, so that each distinct text is looked at only once."""

    texts: list[str]  # the first is ""
    cells: Ints  # [line, column]
    lines: Ints  # each line's number in the file
    titles: list[str]  # all blank without a header
    header_line: int  # 0 without a header
    column_axis: str | None  # a pivot table's name for its columns, if it names its index below
    delimiter: str

    def top(self, column: int) -> list[str]:
        """Enough of a column to tell what kind it is."""
        return [self.texts[cell] for cell in self.cells[:1000, column]]

    def text(self, row: int) -> str:
        return self.delimiter.join(self.texts[cell] for cell in self.cells[row])

    def fault(self, row: int | None, column: int, fault: str) -> UserError:
        """Row None is the header."""
        line, cell = self.header_line or self.lines[0], self.titles[column]
        if row is not None:
            line, cell = self.lines[row], self.texts[self.cells[row, column]]
        return UserError(f"line {line}, column {column + 1}: {brief(cell)} {fault}")


def grid_of_text(text: str) -> Grid:
    if not text.isascii():
        # Spreadsheets group digits with no-break and thin spaces; pasted text has zero-width ones.
        text = re.sub(r"(?<=\d)[\xa0\u202f\u2009](?=\d)", "'", unicodedata.normalize("NFC", text))
        text = re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ")
        text = re.sub("[\u2500-\u257f]", "-", re.sub("[\u2502\u2503\u2551]", "|", text))  # boxes
    if len(re.findall(r"(?m)# *(?i:(?:global_)?(?:step|iter|iteration))\W*\d+ *$", text)) > 1:
        raise UserError(f"its comments number several steps; {ADD_STEPS}")
    if hint := re.match(r'"?sep=(.)"?[^\n]*', text):  # Excel's way to state the delimiter
        text = text[hint.end() :]
    delimiter = hint[1] if hint else _delimiter(text[:100_000])
    lines = text.count("\n")
    check_size(lines, 1 if delimiter == " " else text.count(delimiter) // (lines + 1))
    text = _DECORATION.sub("", _with_commented_header(text, delimiter))
    if delimiter == "|":
        text = re.sub(rf"(?m)^\| {_TUPLE}", lambda cell: "|" + "|".join(_parts(cell[0][2:])), text)
    if delimiter == " ":
        joined, labels = re.subn(r"\b([Rr]ank|GPU|gpu) (\d+)\b", r"\1_\2", text)
        text = joined if labels > 1 else text  # a lone "rank 0" starts the header "rank 0 1"
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return _grid(rows, delimiter)
    except csv.Error as error:
        raise UserError(f"line {rows.line_num}: {error}") from None


def check_size(lines: int, columns: int) -> None:
    if lines > MAX_LINES or columns > MAX_COLUMNS or lines * columns > MAX_CELLS:
        raise UserError(
            f"the table is above the limit of {MAX_LINES:,} lines, {MAX_COLUMNS:,} columns or "
            f"{MAX_CELLS:,} cells; save it with numpy.save"
        )


def _parts(label: str) -> list[str]:
    levels = re.fullmatch(_TUPLE, label)
    return levels[1].replace("'", "").split(", ") if levels else [label]


def _delimiter(text: str) -> str:
    """The first that most lines of numbers have. Commas are late, as they also stand in numbers."""
    lines = re.sub(r'"[^"\n]*"', "0", _DECORATION.sub("", text)).split("\n")
    numbered = [line.strip(" ") for line in lines if re.search(r"\d", line)][-_TOP_LINES:]
    for mark in "\t;|, ":
        having = [mark in line for line in numbered]
        if any(having[-2:]) and sum(having) + having[-1] > len(having) / 2:
            return mark
    return ","


def _with_commented_header(text: str, delimiter: str) -> str:
    """numpy.savetxt writes its header as a comment, right above the numbers."""
    top = re.match(r"((?:#.*\n|\n)*?)# *([^\W\d].*)(?=\n(\d.*))", text)
    if not top or re.search(
        r"[A-Z]\w* |: |\b(the|of|for|from|per|by|x|sizes)\b|^[A-Z/0]+[!?]|^N/A", top[2]
    ):
        return text
    above, header, sizes = top.groups()
    titles = re.split(r"[\s,;|]+", header.strip())
    is_as_wide = len(titles) == len(re.split(f"{re.escape(delimiter)}+", sizes.strip()))
    is_labelled = is_a(AXIS, titles[0]) or all_are(A_FEATURE, titles)
    if all_are(A_RANK, titles) or (is_as_wide and is_labelled):
        return above + delimiter.join(titles) + text[top.end() :]
    if not is_as_wide or len(titles) == 1:
        return text
    if delimiter == " ":
        raise UserError(
            f"{brief(header)} could be a comment or the names of features; remove the line, or "
            "its '#'"
        )
    return above + text[top.start(2) :]


def _grid(rows: Iterable[list[str]], delimiter: str) -> Grid:
    positions: dict[str, int] = defaultdict(count(2).__next__, {"": 0, "\0": _LINE_END})
    every_cell = map(str.strip, chain.from_iterable([*row, "\0"] for row in rows))
    flat = np.fromiter(map(positions.__getitem__, every_cell), np.int64)
    texts = list(positions)
    ends, filled = np.flatnonzero(flat == _LINE_END), np.flatnonzero(flat > _LINE_END)
    if not len(filled):
        raise UserError("the file is empty")
    if "..." in positions or ".." in positions:
        raise UserError(_ELIDED)
    # A line's length leaves out its last blank cells, and blank lines are dropped.
    starts = np.append(0, ends[:-1] + 1)
    lengths = np.append(-1, filled)[np.searchsorted(filled, ends)] + 1 - starts
    lines = np.flatnonzero(lengths > 0) + 1
    starts, lengths = starts[lines - 1], lengths[lines - 1]
    check_size(len(lines), int(lengths.max()))

    top = [
        [texts[cell] for cell in flat[start : start + length].tolist()]
        for start, length in zip(starts[:_TOP_LINES], lengths, strict=False)
    ]
    width = int(lengths[-_TOP_LINES:][-max(1, len(lines) // 2) :].max())
    header, index_names, first = _header(top, width, delimiter)
    if first >= len(top):
        raise UserError(f"it holds no row of numbers; its first line is {brief(top[0])}")
    titles = [] if header is None else [_parts(title)[-1] for title in top[header]]
    header_line = int(lines[header or 0 if titles else first - 1]) if titles or index_names else 0
    starts, lengths, lines = starts[first:], lengths[first:], lines[first:]
    width = int(lengths.max())
    if 0 < len(titles) < width:
        index = {texts[cell] for cell in flat[starts[lengths == width]].tolist()}
        numbered = [set(map(str, range(start, start + len(index)))) for start in (0, 1)]
        is_index = not all(map(stands_for_a_number, index)) or index in numbered
        if index_names or (is_index and (delimiter == " " or not is_a(AXIS, titles[0]))):
            titles = [""] * (width - len(titles)) + titles  # as R and print(frame) leave them
    titles = titles or [""] * width

    # Blanks at a line's end are judged as cells. Between spaces, only repeated labels are blank.
    lacking = len(titles) - lengths
    may_lack = header_line or (delimiter == " " and is_text(top[first][0]))
    is_ragged = (lacking < 0) | (lacking > (_MOST_BLANKS_AT_AN_END if may_lack else 0))
    if is_ragged.any():
        odd = is_ragged.argmax()
        raise UserError(
            f"line {lines[odd]} has {lengths[odd]} cells, but the table has {len(titles)} columns; "
            "write 0 for no samples, and quote a number with a separator in it"
        )
    columns = np.arange(len(titles)) - (lacking[:, None] if delimiter == " " else 0)
    is_written = (columns >= 0) & (columns < lengths[:, None])
    cells = flat.take(starts[:, None] + columns, mode="clip") * is_written
    if any(is_a(STEP, title) for title in titles):
        # The header comes again where a restart appended to the file, or files were joined.
        is_data = (cells != [positions.get(title, 0) for title in titles]).any(axis=1)
        cells, lines = cells[is_data], lines[is_data]
    column_axis = titles[len(index_names) - 1] if index_names else None
    titles[: len(index_names)] = index_names
    return Grid(texts, cells, lines, titles, header_line, column_axis, delimiter)


def _header(rows: list[list[str]], width: int, delimiter: str) -> tuple[int | None, list[str], int]:
    """The header's row, the names of pandas' index below it, and the first row of sizes."""
    header, is_settled, index_names, first = None, False, [], 0
    for number, cells in enumerate(rows):
        labels = [*map(stands_for_a_number, cells), True].index(True)
        are_titles = all(is_a(f"{AXIS}|{DEVICE}|{INDEX}", cell) for cell in cells[:labels])
        is_short, has_numbers = len(cells) < width, labels < len(cells)
        if are_titles and is_short and not has_numbers and any(map(str.isidentifier, cells)):
            index_names = cells
        elif is_settled:
            # Only a line of units may stand between the header and the sizes.
            if has_numbers or not re.fullmatch(r"(?i)|-+|units?|[\[(].*", cells[0]):
                break
        elif not has_numbers:
            if len(cells) >= (width - 3 if delimiter in " |" else max(min(2, width), width - 1)):
                header, index_names = number, []
                known = f"{AXIS}|{A_RANK}|{A_FEATURE}"
                is_settled = len(cells) >= width - 1 and any(is_a(known, cell) for cell in cells)
                # Above a pivot table's header, the name of its values may stand with no corner.
                may_name_values = delimiter != "|" and all_are(SIZE, cells)
                is_settled |= not (cells[0] or may_name_values) and len(cells) == width
        else:
            numbers = [cell for cell in cells[labels:] if not is_a(SUMMARY, cell)]
            is_counting = counts_up(numbers) or (labels > 0 and counts_up(numbers, 1))
            is_cornered = labels > 0 and is_a(f"{AXIS}|{UNTITLED}", cells[labels - 1])
            if are_titles and (is_cornered or (is_counting and (labels > 0 or is_short))):
                header, is_settled, index_names = number, True, []
            elif labels and cells[0] and len(cells) != width and header is None:
                continue  # a title such as "Exported,2026", but only if a header follows
            else:
                break
        first = number + 1
    return header, index_names, first


def parse_literal(text: str, suffix: str) -> Any:
    """JSON, JSON lines, or what Python prints of a list, a dict, an array or a tensor."""
    if re.match(r'\s*{".*}\s*\n\s*{', text):
        text = "[" + re.sub(r"}(?=\s*\n\s*{)", "},", text) + "]"
    try:
        return parse_document(text, ".json")
    except UserError as error:
        is_json = "given twice" in str(error) or (suffix == ".json" and "'" not in text)
        if is_json or len(text) > _MOST_PRINTED_CHARACTERS:
            raise
    if "..." in text:
        raise UserError(_ELIDED)
    text = WRAPPED.sub(r"\1", text.strip())
    if "," not in text:  # as print(array) leaves it
        text = re.sub(r"(?<=[\d.\]])(?=\s+[-\d.\[])", ",", text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UserError(
            "it is neither JSON nor one printed array, tensor, list or dict of numbers"
        ) from None


def is_table(document: dict[str, Any]) -> bool:
    """Whether an object is a table, and neither a spec nor a spec with a misspelt key."""
    if "data" in document and document.keys() & {"columns", "index", "schema"}:
        return True
    if not document or not all(isinstance(value, list | dict) for value in document.values()):
        return False
    if document.keys() & {"feature", "rank", "step"} and len(document) > 1:
        return "batch_sizes" not in document
    keys = list(document)[:20]
    return not any(difflib.get_close_matches(key, _SPEC_KEYS, cutoff=0.85) for key in keys)


def as_csv(document: Any) -> str:
    """What to_csv would write for what to_json or to_dict wrote, in any of their orients."""
    import pandas  # slow to import

    try:
        match document:
            case {"data": rows, "schema": _} | ([dict(), *_] as rows):
                frame = pandas.DataFrame(rows)
            case {"data": rows, "columns": _} | {"data": rows, "index": _}:
                index = document.get("index") and list(map(str, document["index"]))
                titles = document.get("columns") and list(map(str, document["columns"]))
                frame = pandas.DataFrame(rows, index, titles)
            case dict():
                columns = {str(key): pandas.Series(cells) for key, cells in document.items()}
                frame = _oriented(pandas.DataFrame(columns).T)
                has_two_levels = any(isinstance(each, list | dict) for each in document.values())
                if has_two_levels and all(str(key).isdecimal() for key in (*columns, *frame)):
                    raise ValueError(
                        "its keys are all numbers, so either level could be the ranks; name the "
                        "features, or call the ranks rank0, rank1 and so on"
                    )
            case _:
                return pandas.DataFrame(document).to_csv(header=False, index=False)
        # Each level of a MultiIndex gets a column.
        frame.index = pandas.MultiIndex.from_tuples(tuple(_parts(str(key))) for key in frame.index)
        return frame.to_csv()
    except (ValueError, TypeError, AttributeError, IndexError, AssertionError) as error:
        raise UserError(error) from None


def _oriented(frame: "pandas.DataFrame") -> "pandas.DataFrame":
    """The frame has a row for each key, but the keys may be a table's columns."""
    has_levels = len(_parts(str(frame.columns[0]))) > 1 and len(frame) == 1
    has_names = any(is_text(str(cell)) for cell in frame.iloc[:, -1])
    has_titles = any(is_a(f"feature|{RANK}|{STEP}", key) for key in frame.index)
    return frame.T if has_levels or has_names or has_titles else frame
