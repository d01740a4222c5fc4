"""Text as a grid of cells under one line of titles."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from embbench.errors import UserError, brief
from embbench.sources.size_tables import words
from embbench.sources.size_tables.cells import LINE_END, cells_of_rows, cells_of_text
from embbench.sources.size_tables.words import counts_up, is_a, stands_for_a_number
from embbench.workload.draws import Ints

TUPLE = r"\(((?:'[^',|]*'|\d+)(?:, (?:'[^',|]*'|\d+))+)\)"  # a label of pandas' MultiIndex
ELIDED = "the print leaves sizes out ('...'); write all of them, as to_csv or numpy.savetxt do"
ADD_A_HEADER = "add a header such as feature,rank0,rank1 or rank,user,item"
ADD_STEPS = "give them a column titled step, or save an array of [steps, features, ranks]"
_TOP_LINES = 50
_STEP_COMMENT = re.compile(r"(?im)^#+ *(?:global_)?(?:step|iter|iteration)\W*\d+ *$")
_MOST_BLANKS_AT_AN_END = 8
_COMMENT = r"#+ +[^\d\s].*"  # unlike #DIV/0!
_DECORATION = re.compile(
    rf"(?m)^(?:{_COMMENT}|```\w*|(?=.{{3}})[ |+:]*[-=][-|+:= ]*"
    r"|(Name: .*, )?dtype: \w+|\[\d+ rows x .*)$"
)


@dataclass(frozen=True)
class Grid:
    """A cell is a position in `texts`, so that each distinct text is looked at only once."""

    texts: list[str]  # the first is ""
    cells: Ints  # [line, column]
    lines: Ints  # each line's number in the file
    titles: list[str]  # all blank without a header
    header_line: int | None
    column_axis: str | None  # a pivot table's name for its columns, if it names its index below
    delimiter: str  # "" for JSON

    def top(self, column: int) -> list[str]:
        """Enough of a column to tell what kind it is."""
        return [self.texts[cell] for cell in self.cells[:1000, column]]

    def place(self, row: int | None, column: int) -> str:
        """Row None is the header."""
        if not self.delimiter:
            return f"{'the keys' if row is None else f'entry {row + 1}'}, value {column + 1}"
        line = (self.header_line or self.lines[0]) if row is None else self.lines[row]
        return f"line {line}, column {column + 1}"


def grid_of_text(text: str) -> Grid:
    if not text.isascii():
        # Spreadsheets group digits with no-break and thin spaces; pasted text has zero-width ones.
        text = re.sub(r"(?<=\d)[\xa0\u202f\u2009](?=\d)", "'", unicodedata.normalize("NFC", text))
        text = re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ")
        text = re.sub("[\u2500-\u257f]", "-", re.sub("[\u2502\u2503\u2551]", "|", text))  # boxes
    if len(_STEP_COMMENT.findall(text) if "#" in text else ()) > 1:
        raise UserError(f"its comments number several steps; {ADD_STEPS}")
    if hint := re.match(r'"?sep=(.)"?[^\n]*', text):  # Excel's way to state the delimiter
        text = text[hint.end() :]
    delimiter = hint[1] if hint else _delimiter(text[:100_000])
    text = _with_commented_header(text, delimiter)
    if any(
        mark in text for mark in ("#", "`", "--", "==", ":-", "-:", "-|", "dtype: ", " rows x ")
    ):
        text = _DECORATION.sub("", text)
    if delimiter == "|":
        text = re.sub(rf"(?m)^\| {TUPLE}", lambda label: "|" + "|".join(parts(label[0][2:])), text)
    if delimiter == " ":
        joined, labels = re.subn(r"\b([Rr]ank|GPU|gpu) (\d+)\b", r"\1_\2", text)
        text = joined if labels > 1 else text  # a lone "rank 0" starts the header "rank 0 1"
    return _grid(*cells_of_text(text, delimiter), delimiter)


def parts(label: str) -> list[str]:
    levels = re.fullmatch(TUPLE, label)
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
    top = re.match(r"(?:#.*\n|\n)*?(?P<mark># *)(?P<titles>[^\W\d].*)\n(?P<sizes>\d.*)", text)
    if not top:
        return text
    titles, sizes = re.split(r"[\s,;|]+", top["titles"].strip()), top["sizes"].strip()
    if any(map(stands_for_a_number, (titles[0], f"#{titles[0]}"))):
        return text
    is_labelled = is_a(words.AXIS, titles[0]) or words.all_are(
        f"{words.A_RANK}|{words.A_FEATURE}", titles
    )
    is_as_wide = len(titles) == len(re.split(f"{re.escape(delimiter)}+", sizes))
    is_prose = re.search(r"[A-Z]\w* |: |\b(the|of|for|from|per|by|x|sizes)\b", top["titles"])
    if words.all_are(words.A_RANK, titles) or (is_as_wide and is_labelled and not is_prose):
        return text[: top.start("mark")] + delimiter.join(titles) + text[top.end("titles") :]
    if not is_as_wide or is_prose or len(titles) == 1:
        return text
    if delimiter == " ":
        line = text.count("\n", 0, top.start("mark")) + 1
        raise UserError(
            f"line {line}: {brief(top['titles'])} could be a comment or the names of features; "
            "remove the line, or its '#'"
        )
    return text[: top.start("mark")] + text[top.end("mark") :]


def grid_of_rows(rows: Iterable[list[str]]) -> Grid:
    return _grid(*cells_of_rows(rows), "")


def _grid(texts: list[str], flat: Ints, delimiter: str) -> Grid:
    ends, filled = np.flatnonzero(flat == LINE_END), np.flatnonzero(flat > LINE_END)
    if not len(filled):
        raise UserError("the file is empty")
    starts = np.append(0, ends[:-1] + 1)
    lengths = np.append(-1, filled)[np.searchsorted(filled, ends)] + 1 - starts
    lines = np.flatnonzero(lengths > 0) + 1
    starts, lengths = starts[lines - 1], lengths[lines - 1]
    for mark in {"...", ".."} & set(texts):
        raise UserError(
            f"line {np.searchsorted(ends, np.argmax(flat == texts.index(mark))) + 1}: {ELIDED}"
        )

    def row(number: int) -> list[str]:
        return [texts[cell] for cell in flat[starts[number] :][: lengths[number]].tolist()]

    width = int(lengths[-_TOP_LINES:][-max(1, len(lines) // 2) :].max())
    header, index_names, first = _header(map(row, range(len(lines))), width, delimiter)
    if first >= len(lines):
        raise UserError(f"it holds no row of numbers; its last line is {brief(row(-1))}")
    titles = [] if header is None else [parts(title)[-1] for title in row(header)]
    width = int(lengths[first:].max())
    if titles and len(titles) < width:
        index = {texts[cell] for cell in flat[starts[first:][lengths[first:] == width]].tolist()}
        numbered = [set(map(str, range(start, start + len(index)))) for start in (0, 1)]
        is_index = not all(map(stands_for_a_number, index)) or index in numbered
        if index_names or (is_index and (delimiter == " " or not is_a(words.AXIS, titles[0]))):
            titles = [""] * (width - len(titles)) + titles  # as R and print(frame) leave them
    measure = header if titles and header is not None else first + int(lengths[first:].argmax())
    width = len(titles) or width
    # Blanks at a line's end are judged as cells. Between spaces, only repeated labels are blank.
    lacking = width - lengths[first:]
    may_lack = titles or index_names or (delimiter == " " and words.is_text(row(first)[0]))
    is_ragged = (lacking < 0) | (lacking > (_MOST_BLANKS_AT_AN_END if may_lack else 0))
    for odd in np.flatnonzero(is_ragged)[:1] + first:
        raise UserError(
            f"line {lines[odd]} has {lengths[odd]} cells, but line {lines[measure]} has "
            f"{lengths[measure]}; write 0 for no samples, and quote a number with a separator in it"
        )
    columns = np.arange(width) - (lacking[:, None] if delimiter == " " else 0)
    is_written = (columns >= 0) & (columns < lengths[first:, None])
    cells = flat.take(starts[first:, None] + columns, mode="clip") * is_written
    titles = titles or [""] * width
    column_axis = titles[len(index_names) - 1] if index_names else None
    titles[: len(index_names)] = index_names
    if header is not None:  # again where a restart appended to the file, or files were joined
        is_header = (cells == flat.take(starts[header] + np.arange(width), mode="clip")).all(axis=1)
        if is_header.any() and any(is_a(words.STEP, title) for title in titles):
            cells = cells[~is_header]
            lines = np.append(lines[:first], lines[first:][~is_header])
    header_line = int(lines[first - 1 if header is None else header])
    has_header = header is not None or bool(index_names)
    return Grid(
        texts,
        cells,
        lines[first:],
        titles,
        header_line if has_header else None,
        column_axis,
        delimiter,
    )


def _header(
    rows: Iterable[list[str]], width: int, delimiter: str
) -> tuple[int | None, list[str], int]:
    """The header's row, the names of pandas' index below it, and the first row of sizes."""
    label_title = f"{words.AXIS}|{words.DEVICE}|{words.INDEX}"
    header, is_settled, index_names, first = None, False, [], 0
    for number, cells in zip(range(_TOP_LINES), rows, strict=False):
        labels = next(
            (at for at, cell in enumerate(cells) if stands_for_a_number(cell)), len(cells)
        )
        are_titles = all(is_a(label_title, cell) for cell in cells[:labels])
        is_short = len(cells) < width
        if labels == len(cells) and are_titles and is_short and any(map(str.isidentifier, cells)):
            index_names = cells
        elif is_settled:
            # Only a line of units may stand between the header and the sizes.
            if labels < len(cells) or not re.fullmatch(r"(?i)|-+|units?|[\[(].*", cells[0]):
                break
        elif labels == len(cells):
            if len(cells) >= (width - 3 if delimiter in " |" else max(min(2, width), width - 1)):
                header, index_names = number, []
                known = f"{words.AXIS}|{words.A_RANK}|{words.A_FEATURE}"
                is_settled = len(cells) >= width - 1 and any(is_a(known, cell) for cell in cells)
                # Above a pivot table's header, the name of its values may stand with no corner.
                is_settled |= (
                    not cells[0] and not words.all_are(words.SIZE, cells) and len(cells) == width
                )
        else:
            numbers = [cell for cell in cells[labels:] if not is_a(words.SUMMARY, cell)]
            is_counting = counts_up(numbers) or (labels > 0 and counts_up(numbers, 1))
            is_cornered = labels > 0 and is_a(f"{words.AXIS}|{words.UNTITLED}", cells[labels - 1])
            if are_titles and (is_cornered or (is_counting and (labels > 0 or is_short))):
                header, is_settled, index_names = number, True, []
            elif labels and cells[0] and len(cells) != width and header is None:
                continue  # a title such as "Exported,2026", but only if a header follows
            else:
                break
        first = number + 1
    return header, index_names, first
