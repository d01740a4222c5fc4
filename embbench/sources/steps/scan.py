"""Finds the matrices that a log prints. They stay text here, to be parsed many at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from embbench.errors import UserError, brief
from embbench.sources.steps.labels import Labels, read_labels

_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_CALL = r"(?:[\w.]*(?:tensor|array)\(\s*)?"
_VALUE = rf"""(?:\(\))?["']?(?:\s*[=:]\s*$|[\s=:]+["']?{_CALL}(?=\[|None|null))"""
# A pattern that starts with plain text is searched for many times faster than one that does not.
_KEY = re.compile(
    rf"_per_rank(?:(?<=batch_size_per_feature_per_rank)|(?<=stride_per_key_per_rank)){_VALUE}",
    re.MULTILINE,
)
_JSON_KEY = re.compile(r'"batch_sizes":\s*(?=\[)')
_LINE_START = re.compile(r"^\s*(?=\[)")
_TWO_BARE_MATRICES = re.compile(r"\s*\[ *\[.*\] *\] *\n\s*\[ *\[")
_FIELD_OF_A_DICT = re.compile(r"""\s*{?\s*["']\w+""")
_LABEL_ON_ITS_OWN = re.compile(
    r"""^[ {]*["'](?:global_)?(?:step|rank)["']: *\d+[,}]*$""", re.MULTILINE
)
_NUMBERS_AND_BRACKETS = re.compile(r"[0-9\[\] \t,.e+-]*")
# What launchers and log collectors put before every line, also those of a wrapped matrix.
_PREFIX = re.compile(
    r"(?:\s*(?:(?P<writer>\[[a-z_]+\d+\]:?|\d{1,5}:(?= |$))"
    r"|\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"
    rf"|[IWE]\d{{4}} [\d:.]+ +\d+ \S+:\d+\]))*\s*{_CALL}"
)


class Printed(NamedTuple):
    line: int
    labels: Labels
    matrix: str | None  # None where it is cut off, and "[]" for a fixed batch


@dataclass
class _Unclosed:
    line: int
    before: str
    pieces: list[str] = field(default_factory=list)
    depth: int = 0


def prints_sizes(text: str) -> bool:
    text = _COLOUR.sub("", text)
    return any(
        not match[0].rstrip().endswith((":", "=")) or "[" in text[match.end() : match.end() + 200]
        for match in _key_of(text).finditer(text)
    )


def printing_ranks(text: str, files_rank: int | None) -> set[int | None]:
    return {printed.labels.rank for printed in Scan(text, files_rank) if printed.matrix}


def _key_of(text: str) -> re.Pattern[str]:
    if _TWO_BARE_MATRICES.match(text):
        return _LINE_START
    is_json_lines = re.match(r"\s*{.*}\s*\n\s*{", text)
    return _JSON_KEY if is_json_lines and "_per_rank" not in text else _KEY


class Scan:
    """Iterates over a log's matrices, each when its last line is reached."""

    def __init__(self, text: str, files_rank: int | None) -> None:
        self._text = _COLOUR.sub("", text)
        self._files_rank = files_rank
        self._key = _key_of(self._text)
        # Ranks may print their wrapped matrices in between each other's.
        self._unclosed: dict[tuple[str | None, int | None], _Unclosed] = {}
        self._latest: dict[int | None, Labels] = {}
        self._writers: dict[str, int] = {}  # of the lines that get the file's rank
        self.lone_names: dict[int | None, set[tuple[str, ...]]] = defaultdict(set)  # by rank

    def __iter__(self) -> Iterator[Printed]:
        for number, match in enumerate(re.finditer(r".*\n|.+", self._text), start=1):
            line = match[0].removesuffix("\n")
            for printed in self._read_line(number, line):
                if line == match[0] and self._has_lost_its_end(printed.labels):
                    printed = printed._replace(matrix=None)
                self._latest[printed.labels.rank] = printed.labels
                yield printed
        yield from map(self._cut_off, self._unclosed.values())

    def _read_line(self, number: int, line: str) -> Iterator[Printed]:
        key = self._key.search(line)
        if not key and self._unclosed:
            yield from self._continue(number, line)
        if not key and ("keys" in line or "feature_names" in line):
            labels = read_labels(line, self._files_rank)
            self.lone_names[labels.rank].add(labels.names)
        while key:
            matrix = _Unclosed(number, line[: key.start()])
            after = _extend(matrix, number, line[key.end() :])
            if after is None or self._unclosed:
                owner = _prefix(line)["writer"], read_labels(matrix.before, self._files_rank).rank
                if owner in self._unclosed:  # the job was killed there, and has started again
                    yield self._cut_off(self._unclosed.pop(owner))
                if after is None:
                    self._unclosed[owner] = matrix
                    return
            # Ranks that share a stream may both print before either ends its line.
            line, key = after, self._key.search(after)
            if key and read_labels(line[: key.start()], None)[:3] == (None, 0, None):
                raise UserError(f"line {number} has two matrices; print one on each line")
            yield self._closed(matrix, "" if key else after)

    def _continue(self, number: int, line: str) -> Iterator[Printed]:
        prefix = _prefix(line)
        rest = line[prefix.end() :]
        run = _run_of_numbers(rest)
        if not run.strip() or (run != rest and "]" not in run):
            return  # something else was logged in between
        owners = [owner for owner in self._unclosed if prefix["writer"] in (None, owner[0])]
        if len(owners) > 1:
            first, second = (self._unclosed[owner].line for owner in owners[:2])
            raise UserError(
                f"line {number} may belong to the matrix of line {first} or to that of line "
                f"{second}; print each on one line, with tolist()"
            )
        if owners and (after := _extend(self._unclosed[owners[0]], number, rest)) is not None:
            yield self._closed(self._unclosed.pop(owners[0]), after)
            yield from self._read_line(number, after) if self._key.search(after) else ()

    def _closed(self, matrix: _Unclosed, after: str) -> Printed:
        after = "" if self._key.search(after) else after
        labels = read_labels(f"{matrix.before} | {after}", self._files_rank)
        if (
            labels.step is None
            and _FIELD_OF_A_DICT.fullmatch(matrix.before)
            and self._has_lone_label
        ):
            raise UserError(
                f"line {matrix.line}: its step or rank is on another line; print each record on "
                "one line, as json.dumps does without indent"
            )
        if self._files_rank is not None and labels.rank == self._files_rank:
            self._check_one_writer(matrix)
        return Printed(matrix.line, labels, " ".join(matrix.pieces).strip())

    @cached_property
    def _has_lone_label(self) -> bool:
        return bool(_LABEL_ON_ITS_OWN.search(self._text))

    def _check_one_writer(self, matrix: _Unclosed) -> None:
        if writer := _prefix(matrix.before)["writer"]:
            self._writers.setdefault(writer, matrix.line)
        if len(self._writers) > 1:
            raise UserError(
                f"the file's name says rank {self._files_rank}, but lines "
                f"{' and '.join(map(str, self._writers.values()))} are of different processes; "
                "print rank=N, or rename the file"
            )

    def _cut_off(self, matrix: _Unclosed) -> Printed:
        return self._closed(matrix, "")._replace(matrix=None)

    def _has_lost_its_end(self, labels: Labels) -> bool:
        """Whether an unfinished last line lacks a step or rank, or some of their digits."""
        earlier = self._latest.get(labels.rank)
        if earlier is None:
            return labels.rank is None and bool(self._latest)
        if earlier.step is None or labels.step is None:
            return earlier.step != labels.step
        return self._text[-1].isdigit() and labels.step <= earlier.step


def _extend(matrix: _Unclosed, number: int, text: str) -> str | None:
    """Adds a line's numbers to the matrix. Gives the rest of the line once the matrix is whole."""
    if text.startswith(("None", "null")):
        text = "[]" + text[4:]
    run = _run_of_numbers(text)
    closing = run[: run.rfind("]") + 1]
    is_whole = closing and matrix.depth + closing.count("[") <= closing.count("]")
    piece = closing if is_whole else run
    if "..." in piece:
        raise UserError(f"line {number}: '...' stands for sizes that are left out; print tolist()")
    matrix.pieces.append(piece)
    if is_whole:
        return text[len(piece) :]
    if run != text:
        raise UserError(f"line {number}: the matrix breaks off at {brief(text[len(run) :])}")
    matrix.depth += run.count("[") - run.count("]")
    return None


def _run_of_numbers(text: str) -> str:
    run = _NUMBERS_AND_BRACKETS.match(text)
    assert run, "the pattern matches nothing too"
    return run[0]


def _prefix(line: str) -> re.Match[str]:
    prefix = _PREFIX.match(line)
    assert prefix, "the pattern matches nothing too"
    return prefix
