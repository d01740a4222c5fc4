"""Training logs and JSON lines as records.

A line says its own step, rank and names. What it leaves out may come from its file's name, from a
launcher's prefix or from the lines above. Nothing else is guessed: --match says the rest.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import gcd
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming, brief
from embbench.lists import distinct
from embbench.sources.documents import without_colours
from embbench.sources.options import Reading
from embbench.sources.sizes.job import ABSENT, Records
from embbench.workload import values
from embbench.workload.draws import Ints, rounded

MAX_LINES = 2**23
_SIZES_AT_A_TIME = 2**18
_QUOTED_CHARACTERS = 160
_OPENING_CHARACTERS, _OPENINGS_COMPARED = 24, 20

# The keys of sizes. Only JSON lines may use the plainer ones, or none at all.
_KEY = "stride_per_key(?:_per_rank)?|batch_size_per_feature_per_rank"
_JSON_KEY = rf'{_KEY}|(?<=")(?:batch_sizes|Bs_per_feature_per_rank|matrix)'
_NO_KEY = r"^(?=\s*\[)"
_BARE_MATRICES = re.compile(r"\s*\[ *\[[^\[].*\] *\] *\n\s*\[ *\[")
_LOOKUPS_KEYS = ("length_per_key", "lookups")

_CALL = r"(?:[\w.]*(?:tensor|array)\(\s*)?"
WRAPPED = re.compile(r"[\w.]*(?:tensor|array|int\d+|float\d+)\(([^()]*?)(?:,\s*\w+=[^()]*)?\)")
_ROW = r"[\[(][^\[\]()=:]*+[\])]"
_NAME = r"""'[^']*'|"[^"]*\""""
_NAMED_ROW = re.compile(rf"({_NAME}): *({_ROW}|\d+)")
# What follows a key of sizes. A traceback quotes code such as `[[size] for size in sizes]`.
_STARTS = (
    rf"""(?:(?:\(\))?["']?[\s=:]+["']?|^){_CALL}"""
    r"""(?=[\[(][\s\[("]*(?:[-\d\]]|nan|np\.|tensor|array|$)|{\s*["']|None|null|(?<=[=:])\s*$)"""
)
_VALUE = (  # which is missing where the line is cut off
    rf"(?P<value>{_ROW}|[\[(](?:[\s,.]*+{_ROW})++[\s,]*[\])]"
    rf"|{{(?:[\s,]*(?:{_NAME}): *(?:{_ROW}|\d+))+\s*}}|None|null)?"
)
_NAMES = re.compile(
    r"""(?:keys(?<!issing.keys)(?<!nexpected.keys)|feature_names|features(?=\W+["']\w))"""
    r"""(?:\(\))?["']?[\s=:]+(?:dict_keys\()?[\[(]"""
    rf"((?:\s*+(?:{_NAME}|[\w./-]++)(?=[\s,\])]),?)*+)\s*[\])]"
)
_ROUNDED = re.compile(r"\.\d{4}e\+(?!0[0-4])")  # as torch prints a large float

_SIZES_MARK = "\0"  # stands for the sizes in a line's context

# A word and the whole number after it: `step=17`, `Step 17/200`, `"rank": 1`, `[rank1]`. Neither a
# time, as in `step: 35 ms`, nor the line in a logger's `module:step:88` is one.
_WORDS = ("step", "iteration", "iter", "batch_idx", "rank", "epoch", "world_size")
_LABEL = re.compile(
    r"\b(?<!/)(?<!local[ -])(?<!node[ -])(?<!per[ -])(?!(?<=[a-z_]:)\w+:\d)\d*"
    rf"(?:train(?:ing|er)?[_/])?(global[ _]?)?({'|'.join(_WORDS)})(?:_?(?:idx|id|num))?"
    r"""(?:\s?(=|["']:)|[_-])?[\s:#]*+["'\[]?\s*+(\d{1,3}(?:,\d{3})+|\d{1,15})(?:\.0+)?"""
    r"(?![\w%{]|\.\d| (?:[mu]?s|sec)\b(?![=:]))(?:/(\d{1,9}))?"
)
_MAY_HAVE_LABELS = re.compile(r"step|iter|batch_idx|epoch|keys|feature")
_PROGRESS_BAR = re.compile(r"\|[^|]*\| *\S+ \[[^\[\]]*\]")
_WORDS_OF_THE_NEXT = re.compile(r"""(?<=[\]}])[^\s,\]}][^="']*\W$""")  # as in `...]eval `
_LAUNCHERS_RANK = re.compile(r"^\s*(\d{1,5}): |\[(?:default|trainer|gpu) ?(\d{1,5})\]")
_EVALUATION = re.compile(
    r"(?<![a-z_/.-])(?:eval(?:uat(?:e|ion|ing))?|val(?:id(?:at(?:e|ion|ing))?)?|test(?:ing)?)"
    r"(?![a-z]|[_/](?!step|iter|batch|\0))",
    re.IGNORECASE,
)

# What launchers and loggers put before every line, also before each row of a wrapped matrix.
_PREFIX = re.compile(
    r"(?:\s*(?:(?P<writer>\[[a-z][\w/-]*\d[\w/]*\]:?|\d{1,5}:(?= |$)"
    r"|(?:\w+/\d+ )?\[[\d,]+\](?:<std\w+>)?:|\(\w+ pid=\d+[^)]*\)|[a-z][\w-]*-\d+ +\|)"
    r"|\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"
    rf"(?: std(?:out|err) F)?|[IWE]\d{{4}} [\d:.]+ +\d+ \S+:\d+\]))*\s*{_CALL}(?P<rest>.*)"
)
_FURTHER_ROWS = re.compile(r"[\d\s,.e+\[\]-]*(?:$|\]\s*\])|[\d\s,.e+-]*\]")


@dataclass(slots=True)
class Line:
    """What a line says. Two writers that share a stream may leave two of these in one."""

    place: str
    start: str  # of its text
    context: str  # its text without the sizes and names
    sizes: str | None  # None where they are cut off
    lookups: str | None
    shape: tuple[int, int]
    names: tuple[str, ...]
    step: int = ABSENT
    epoch: int = ABSENT
    rank: int = ABSENT
    launchers_rank: int = ABSENT
    world_size: int = 0
    count: int = 0  # of its writer's earlier lines, which stands in for a step

    @property
    def quote(self) -> str:
        return f"{self.place} ({self.start!r})"

    @property
    def writer(self) -> int:
        return self.launchers_rank if self.rank == ABSENT else self.rank


def prints_sizes(text: str) -> bool:
    text = _plain(text)
    return bool(re.search(f"(?:{_key_of(text)}){_STARTS}", text))


def _plain(text: str) -> str:
    """Without colours, and without the escapes of a collector that puts each message in JSON."""
    if text.startswith("{"):
        text = text.replace('\\"', '"').replace("\\n", " ")
    return without_colours(text)


def _key_of(text: str) -> str:
    if _BARE_MATRICES.match(text):
        return _NO_KEY
    return _JSON_KEY if text.startswith('{"') and "_per_key" not in text else _KEY


def read_lines(texts: dict[str, str], files_rank: int | None, reading: Reading) -> list[Line]:
    """The lines with sizes in one log. `texts` are its files by name, the oldest first."""
    if sum(text.count("\n") for text in texts.values()) > MAX_LINES:
        raise UserError(f"the log has more lines than the limit of {MAX_LINES:,}")
    lines, steps_above = [], []
    # What the lines without sizes have said, by their writer.
    steps: dict[int, int] = {}
    epochs: dict[int, int] = {}
    lone_names = defaultdict(set)
    for file, text in texts.items():
        for line in _lines_of(file, _plain(text), reading.pattern):
            if _SIZES_MARK in line.context:
                steps_above.append(
                    steps.pop(line.writer, ABSENT) if line.step == ABSENT else ABSENT
                )
                if line.epoch == ABSENT:
                    line.epoch = epochs.get(line.writer, epochs.get(ABSENT, ABSENT))
                lines.append(line)
                continue
            lone_names[line.writer, len(line.names)].add(line.names)
            for said, number in ((steps, line.step), (epochs, line.epoch)):
                if number != ABSENT:
                    said[line.writer] = number

    # If a later step ends the log, each may as well be printed below its sizes.
    are_above = ABSENT not in steps_above and max([0, *steps.values()]) <= max([0, *steps_above])
    has_one_writer = len({line.launchers_rank for line in lines}) == 1
    for line, step_above in zip(lines, steps_above, strict=True):
        if are_above:
            line.step = step_above
        if not line.names:
            fitting = lone_names[line.writer, line.shape[0]] or lone_names[ABSENT, line.shape[0]]
            line.names = min(fitting) if len(fitting) == 1 else ()
        # The file's name comes before a launcher, which may count the ranks of one host only.
        if line.rank == ABSENT and has_one_writer and files_rank is not None:
            line.rank = files_rank
        line.rank = line.writer
    unended_line = text.count("\n") + 1
    if len(lines) > 1 and lines[-1].place == f"{file}line {unended_line}":
        # The log may end within a line, which then lacks a label or some of its digits.
        before, last = lines[-2:]
        if text[-1:].isdigit() and last.step < before.step:
            last.step = ABSENT
        if last.step == ABSENT != before.step or last.rank == ABSENT != before.rank:
            last.sizes = None
    return lines


def _lines_of(file: str, text: str, pattern: re.Pattern[str]) -> Iterator[Line]:
    key = _key_of(text)
    sizes_key = re.compile(f"(?:{key}){_STARTS}")
    fields_key = re.compile(f"(?P<key>{key}|{'|'.join(_LOOKUPS_KEYS)}){_STARTS}{_VALUE}")
    rows = text.split("\n")
    opening = _usual_opening(filter(None, map(sizes_key.search, rows)))
    # A cut opening may run into the next one, so a match takes only its first character.
    openings = re.compile(
        f"{re.escape(opening[0])}(?={re.escape(opening[1:])})".replace("0", r"\d+")
    )
    for at, row in enumerate(rows):
        if first := sizes_key.search(row):
            depth = row.count("[", first.start()) - row.count("]", first.start())
            if depth > 0 or row.rstrip().endswith(("=", ":")):
                row = _with_wrapped_rows(rows, at, depth, sizes_key)
        elif not _MAY_HAVE_LABELS.search(row.lower()):
            continue
        row = WRAPPED.sub(r"\1", row) if "(" in row else row
        for statement in _statements(row, opening, openings):
            if match := pattern.search(statement):
                yield _line(f"{file}line {at + 1}", statement, fields_key, match.groupdict())


def _usual_opening(keys: Iterator[re.Match[str]]) -> str:
    """How most lines with sizes start, with a 0 for each number."""
    starts = (key.string[: key.end() + 2] for key in islice(keys, _OPENINGS_COMPARED))
    openings = [_outline(_PROGRESS_BAR.split(start)[-1])[:_OPENING_CHARACTERS] for start in starts]
    return max(openings, key=openings.count, default="\n")


def _outline(text: str) -> str:
    return re.sub(r"\d+", "0", text)


def _statements(row: str, opening: str, openings: re.Pattern[str]) -> Iterator[str]:
    """A line starts anew where a rank prints into another's, or where a killed job goes on.

    Words before an opening, such as `eval`, belong to its line.
    """
    start = 0
    for count, match in enumerate(openings.finditer(row)):
        head = row[start : match.start()]
        if head and (count or head[-1].isalnum() or opening.startswith(_outline(head))):
            head = _WORDS_OF_THE_NEXT.sub("", head) if count else head
            yield head
            start += len(head)
    yield row[start:]


def writer_of(line: str) -> str:
    """The launcher's prefix that tells one rank's lines from another's, if the line has one."""
    return str(_PREFIX.findall(line)[0][0])


def _with_wrapped_rows(rows: list[str], at: int, depth: int, sizes_key: re.Pattern[str]) -> str:
    """Takes the rest of a matrix out of the next rows, among which others may have printed."""
    pieces = [rows[at]]
    writer = writer_of(rows[at])
    writers = {writer, ""}  # a logger prefixes only the first row of a message
    for later in range(at + 1, len(rows)):
        later_writer, rest = _PREFIX.findall(rows[later])[0]
        if sizes_key.search(rest):
            if later_writer == writer:
                break
            writers = {writer}
        elif later_writer in writers and _FURTHER_ROWS.match(rest):
            pieces.append(rest)
            rows[later] = ""
            depth += rest.count("[") - rest.count("]")
            if depth <= 0 and "]" in rest:
                break
    return " ".join(pieces)


def _line(place: str, text: str, fields_key: re.Pattern[str], groups: dict[str, str]) -> Line:
    context, printed = text, {}
    for field in fields_key.finditer(text):
        key = "lookups" if field["key"] in _LOOKUPS_KEYS else field["key"]
        if key in printed:
            raise UserError(
                f"{place} has {field['key']} twice. Print each on a line of its own, or leave "
                "the line out with --match REGEX"
            )
        printed[key] = field["value"]
        context = context.replace(field[0], " " if key == "lookups" else _SIZES_MARK)
    lookups = printed.pop("lookups", None)
    pieces = _NAMES.split(context)
    context, listed = " ".join(pieces[::2]), pieces[1::2]
    labels = _labels(context)
    for word in ("step", "rank"):
        if groups.get(word) is not None:
            with blaming(f"{place}: the group {word} of --match"):
                labels[word] = values.whole()(groups[word])

    # stride_per_key adds up the ranks, so a matrix beside it says more.
    keys = sorted(printed, key=len, reverse=True)
    given = [printed[key] for key in keys if printed[key] not in ("[]", "None", "null")]
    if printed and not given:
        if "step" in labels or "[]" in printed.values():
            raise UserError(
                f"{place}: an empty matrix means a fixed batch, and does not say its size; print "
                "stride_per_key=kjt.stride_per_key(), or leave such lines out with --match REGEX"
            )
        context = context.replace(_SIZES_MARK, " ")  # a traceback's `stride_per_key=None`
    sizes = given[0] if given else None
    if sizes and sizes.startswith("{"):
        names, rows = zip(*_NAMED_ROW.findall(sizes), strict=True)
        listed, sizes = [", ".join(names)], f"[{', '.join(rows)}]"
    shape = _shape_of(sizes) if sizes else (0, 0)
    every_names = distinct(filter(None, map(_names, listed)))
    fitting = [names for names in every_names if len(names) == shape[0] or not sizes]
    if sizes and every_names and len(fitting) != 1:
        raise UserError(
            f"{place} has sizes of {shape[0]:,} features, and {len(fitting)} lists of as many "
            "keys; print one such list"
        )
    start = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
    return Line(
        place, start, context, sizes, lookups, shape, fitting[-1] if fitting else (), **labels
    )


def _labels(context: str) -> dict[str, int]:
    """`step=` and `rank=` come first. Of other equals, the nearest before the sizes counts."""
    context = context.lower()
    before, _, after = _PROGRESS_BAR.sub(" ", context).partition(_SIZES_MARK)
    found = _LABEL.findall(before)[::-1] + _LABEL.findall(after)
    labels: dict[str, int] = {}
    for _, word, _, digits, total in sorted(found, key=_precedence):
        labels.setdefault("step" if word in _WORDS[:4] else word, int(digits.replace(",", "")))
        if total and word == "rank":
            labels.setdefault("world_size", int(total))
    if tags := _LAUNCHERS_RANK.findall(context):
        labels["launchers_rank"] = int("".join(tags[-1]))
    return labels


def _precedence(label: tuple[str, ...]) -> tuple[bool, bool, int]:
    is_global, word, is_assigned, *_ = label
    return not (is_assigned and word in ("step", "rank")), not is_global, _WORDS.index(word)


@lru_cache(maxsize=1024)
def _names(listed: str) -> tuple[str, ...]:
    names = [name.strip("'\"") for name in re.findall(rf"{_NAME}|[^\s,]+", listed)]
    with suppress(ValueError):  # JSON escapes letters that are not ASCII
        names = list(map(str, json.loads(f"[{listed}]")))
    return values.distinct_names(names)


def _shape_of(matrix: str) -> tuple[int, int]:
    """As far as its first row tells. A flat list is one column."""
    matrix = matrix.replace("(", "[").replace(")", "]")
    in_first_row = len(matrix[: matrix.find("]")].replace("[", " ").replace(",", " ").split())
    rows = matrix.count("[") - 1
    return (rows, in_first_row) if rows else (in_first_row, 1)


def records_of(lines: list[Line], reading: Reading) -> Iterator[Records]:
    """Of one log. Lines that are alike are parsed together, which is many times faster."""
    alike: dict[tuple[object, ...], list[Line]] = defaultdict(list)
    counts: Counter[object] = Counter()
    for line in lines:
        if line.sizes:
            alike[line.names, line.shape, line.step == ABSENT, not line.lookups].append(line)
            writer = line.rank, frozenset(line.names)
            line.count = counts[writer]
            counts[writer] += 1
        # The step of a line that is cut off must be whole without it, or else be the last.
        elif line.step != ABSENT or line is lines[-1] or reading.restarted:
            yield _cut_off(line)
        else:
            raise UserError(
                f"{line.quote} is cut off, and shows no step; if the job was restarted there, "
                "give --restarted, or else leave it out with --match REGEX"
            )
    # A line may be cut off before its lookups, so a copy that has them comes last.
    for similar in sorted(alike.values(), key=lambda similar: bool(similar[0].lookups)):
        rows, columns = similar[0].shape
        values.check_cells(rows, columns)
        count = _SIZES_AT_A_TIME // (rows * columns + 1) + 1
        for start in range(0, len(similar), count):
            yield _parsed(similar[start : start + count])


def _cut_off(line: Line) -> Records:
    steps, epochs = np.array([[line.step], [line.epoch]])[:, : int(line.step != ABSENT)]
    nothing = np.empty((0, 0, 1), np.int64)
    return Records(nothing, lambda _: line.quote, steps, False, ranks=line.rank, epochs=epochs)


def check_are_steps(lines: list[Line]) -> None:
    """Lines without a step are counted as steps, unless they could be something else."""
    copies = Counter((line.rank, line.names, line.sizes) for line in lines if line.step == ABSENT)
    writers = {(rank, names) for rank, names, _ in copies}
    if not len(lines) == copies.total() > len(writers):
        return
    if lines[0].rank == ABSENT and lines[0].shape[1] == 1:
        raise UserError(
            f"{lines[0].quote} shows neither a step nor a rank, so the lines could be either. "
            "Print both, or find them with the groups step and rank of --match. If one process "
            "wrote them all, name the file like rank0.log"
        )
    if len(copies) > len(writers) and gcd(*copies.values()) > 1:
        raise UserError(
            f"{lines[0].quote} shows no step, and all sizes repeat, so the lines could be steps "
            "or copies. Print step=N, or choose lines with --match REGEX"
        )


def _parsed(lines: list[Line]) -> Records:
    first = lines[0]
    sizes = _numbers(lines, "sizes", first.shape)
    lookups: Any = ABSENT
    if first.lookups and _shape_of(first.lookups) == first.shape:
        lookups = _numbers(lines, "lookups", first.shape)
    elif first.lookups:
        # length_per_key adds up the ranks, which then share it as they share the bags.
        shares = sizes.cumsum(axis=2) / np.maximum(1, sizes.sum(axis=2, keepdims=True))
        totals = _numbers(lines, "lookups", (first.shape[0], 1))
        lookups = np.diff(rounded(totals * shares), prepend=0)
    labels = np.array([(line.step, line.count, line.rank, line.epoch) for line in lines])
    steps, counts, ranks, epochs = labels.T[:, :, None, None]
    return Records(
        sizes,
        lambda record: lines[record].quote,
        counts if first.step == ABSENT else steps,
        first.step == ABSENT,
        first.names,
        ranks=ranks,
        epochs=epochs,
        lookups=lookups,
        world_size=max(line.world_size for line in lines),
    )


def _numbers(lines: list[Line], what: str, shape: tuple[int, int]) -> Ints:
    # loadtxt gets a line for each row, so that it refuses a ragged matrix.
    row_end = "\n" if shape[1] > 1 else " "
    text = "\n".join(getattr(line, what) for line in lines)
    rows = text.translate(str.maketrans('[(,"])', "    " + 2 * row_end)).split("\n")
    with suppress(ValueError):
        if ("e" in text and _ROUNDED.search(text)) or not all(shape):
            raise ValueError
        numbers = np.loadtxt(rows, comments=None).reshape(len(lines), *shape)
        if ((numbers >= 0) & (numbers <= values.MAX_COUNT) & (numbers == np.floor(numbers))).all():
            return numbers.astype(np.int64)
    if len(lines) > 1:  # to find the line at fault
        return np.concatenate([_numbers([line], what, shape) for line in lines])
    raise UserError(
        f"{lines[0].place}: {brief(text)} is not {shape[0]:,} x {shape[1]:,} {what}, which are "
        "whole numbers from 0. Print lists, as tolist() gives them"
    )


def evident_match(lines: list[Line], reading: Reading) -> str | None:
    """A sentence on the --match that the lines need, if they show what it is.

    Evaluation and unread ranks may leave no differing copies, so this is a reason to refuse too.
    """
    causes, patterns = [], []
    marks = [mark for line in lines if (mark := _EVALUATION.search(line.context))]
    if 0 < len(marks) < len(lines) and reading.match is None:
        causes.append(
            f"{len(marks):,} of the {len(lines):,} lines say {marks[0][0]!r}, and may not be of "
            "training (--match . reads them all the same)"
        )
        patterns.append(rf"^(?!.*\b{marks[0][0]})")
    if tag := _tag_of_ranks(lines):
        causes.append("One number in the lines counts as ranks do")
        patterns.append(tag)
    return f"{'. '.join(causes)}; try {reading.narrowed(*patterns)}" if causes else None


def _tag_of_ranks(lines: list[Line]) -> str | None:
    """A pattern for a number that takes turns from 0, in lines that may be several ranks'."""
    steps = {(line.step, line.names) for line in lines}
    if 2 * len(lines) <= 3 * len(steps) or any(line.rank != ABSENT for line in lines):
        return None
    plainest = min(lines, key=lambda line: len(line.context))
    if plainest.shape[1] > 1 and plainest.step != ABSENT:  # whole rows of a step need no rank
        return None
    for lead in re.findall(r"(?:[^\d\s\0]{1,20} ?|^)(?=\d++(?!\.\d))", plainest.context):
        tag = re.compile((re.escape(lead) or "^") + r"(?P<rank>\d+)")
        found = {match and match["rank"] for match in (tag.search(line.context) for line in lines)}
        is_counting = found == set(map(str, range(len(found)))) and 1 < len(found) < len(lines)
        if is_counting and not _LABEL.search(f"{lead.lower()}0"):
            return tag.pattern
    return None
