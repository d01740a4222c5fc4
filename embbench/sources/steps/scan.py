"""Finds the matrices that a log prints. They stay text here, to be parsed many at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from embbench.errors import UserError, brief
from embbench.sources.steps.labels import Labels, read_labels
from embbench.sources.steps.line_forms import JSON_KEY, KEY, as_lists, prefix, process_tag

_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_LINE_START = re.compile(r"^\s*(?=\[)")
_TWO_BARE_MATRICES = re.compile(r"\s*\[ *\[.*\] *\] *\n\s*\[ *\[")
_FIELD_OF_A_DICT = re.compile(r"""\s*{?\s*["']\w+""")
_LABEL_ON_ITS_OWN = re.compile(
    r"""^[ {]*["'](?:global_)?(?:step|rank)["']: *\d+[,}]*$""", re.MULTILINE
)
_NUMBERS_AND_BRACKETS = re.compile(r"[0-9\[\] \t,.e+-]*")


class Printed(NamedTuple):
    line: int
    labels: Labels
    matrix: str | None  # None where it is cut off, and "[]" for a fixed batch
    step_above: int | None  # where its own line has no step: that of the process's line before


@dataclass
class _Unclosed:
    line: int
    before: str
    pieces: list[str] = field(default_factory=list)
    depth: int = 0
    is_cut_off: bool = False


def prints_sizes(text: str) -> bool:
    text = _plain(text)
    return any(
        not text.startswith("\n", match.end()) or "[" in text[match.end() : match.end() + 200]
        for match in _key_of(text).finditer(text)
    )


def printing_ranks(text: str, files_rank: int | None) -> set[int | None]:
    return {printed.labels.rank for printed in Scan(text, files_rank) if printed.matrix}


def _plain(text: str) -> str:
    """Without colours, and without the escapes of a collector that puts each message in JSON."""
    if text.startswith("{"):
        text = text.replace('\\"', '"').replace("\\n", " ")
    return _COLOUR.sub("", text)


def _key_of(text: str) -> re.Pattern[str]:
    if _TWO_BARE_MATRICES.match(text):
        return _LINE_START
    is_json_lines = re.match(r"\s*{.*}\s*\n\s*{", text)
    return JSON_KEY if is_json_lines and "_per_rank" not in text else KEY


class Scan:
    """Iterates over a log's matrices, each when its last line is reached."""

    def __init__(self, text: str, files_rank: int | None) -> None:
        self._text = _plain(text)
        self._files_rank = files_rank
        self._key = _key_of(self._text)
        # Ranks may print their wrapped matrices in between each other's.
        self._unclosed: dict[tuple[str | None, int | None], _Unclosed] = {}
        self._latest: dict[int | None, Labels] = {}
        self._writers: dict[str, int] = {}  # of the lines that name no rank of their own
        # By writer: what the lines without a matrix have said.
        self._line_above: dict[str | None, str] = {}
        self._epoch_above: dict[str | None, int] = {}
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

    def last_step_below(self) -> int:
        """Of the lines that end the log. -1 if they name none."""
        steps = [read_labels(line, None).step for line in self._line_above.values()]
        return max((step for step in steps if step is not None), default=-1)

    def _read_line(self, number: int, line: str) -> Iterator[Printed]:
        key = self._key.search(line)
        if not key and self._unclosed:
            yield from self._continue(number, line)
        elif not key:
            self._line_above[prefix(line)["writer"]] = line
        if not key and ("keys" in line or "feature" in line or "epoch" in line.lower()):
            labels = read_labels(line, self._files_rank)
            self.lone_names[labels.rank].add(labels.names)
            if labels.epoch is not None:
                self._epoch_above[prefix(line)["writer"]] = labels.epoch
        while key:
            matrix = _Unclosed(number, line[: key.start()])
            after = _extend(matrix, number, as_lists(line[key.end() :]))
            if after is None or self._unclosed:
                owner = prefix(line)["writer"], read_labels(matrix.before, self._files_rank).rank
                if owner in self._unclosed:  # the job was killed there, and has started again
                    yield self._cut_off(self._unclosed.pop(owner))
                if after is None:
                    self._unclosed[owner] = matrix
                    return
            # Ranks that share a stream may both print before either ends its line.
            line, key = after, self._key.search(after)
            if key and read_labels(line[: key.start()], None)[:3] == (None, None, None):
                raise UserError(f"line {number} has two matrices; print one on each line")
            yield self._closed(matrix, "" if key else after)

    def _continue(self, number: int, line: str) -> Iterator[Printed]:
        start = prefix(line)
        rest = line[start.end() :]
        run = _run_of_numbers(rest)
        if not run.strip() or (run != rest and "]" not in run):
            self._line_above[start["writer"]] = line  # something else was logged in between
            return
        owners = [owner for owner in self._unclosed if start["writer"] in (None, owner[0])]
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
        after = "" if matrix.is_cut_off or self._key.search(after) else after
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
        elif labels.rank is None and labels.step is None:
            self._check_no_turns(matrix)
        step_above = None
        if labels.step is None or (labels.epoch is None and self._epoch_above):
            writer = prefix(matrix.before)["writer"]
            if labels.epoch is None:
                labels = labels._replace(epoch=self._epoch_above.get(writer))
            if labels.step is None and (above := self._line_above.pop(writer, None)):
                step, _, rank, *_ = read_labels(above, self._files_rank)
                step_above = step if rank == labels.rank else None
        sizes = None if matrix.is_cut_off else " ".join(matrix.pieces).strip()
        return Printed(matrix.line, labels, sizes, step_above)

    @cached_property
    def _has_lone_label(self) -> bool:
        return bool(_LABEL_ON_ITS_OWN.search(self._text))

    def _check_one_writer(self, matrix: _Unclosed) -> None:
        if writer := prefix(matrix.before)["writer"]:
            self._writers.setdefault(writer, matrix.line)
        if len(self._writers) > 1:
            raise UserError(
                f"the file's name says rank {self._files_rank}, but lines "
                f"{' and '.join(map(str, self._writers.values()))} are of different processes; "
                "print rank=N, or rename the file"
            )

    def _check_no_turns(self, matrix: _Unclosed) -> None:
        """Processes take turns. The tag of a step, or of a restarted process, never comes back."""
        if tag := process_tag(matrix.before):
            self._writers.setdefault(tag, matrix.line)
            if tag != (newest := next(reversed(self._writers))):
                raise UserError(
                    f"lines {self._writers[newest]} and {matrix.line} may be of different "
                    f"processes, {newest} and {tag}; print rank=N and step=N"
                )

    def _cut_off(self, matrix: _Unclosed) -> Printed:
        matrix.is_cut_off = True
        return self._closed(matrix, "")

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
        rest = text[len(run.removesuffix("e")) :]  # which may start "epoch"
        if re.match(r"[^\[\]]*\][\],]", rest):  # the row goes on to its end
            raise UserError(f"line {number}: the matrix breaks off at {brief(rest)}")
        matrix.is_cut_off = True  # the job was killed, and other output follows on the line
        return rest
    matrix.depth += run.count("[") - run.count("]")
    return None


def _run_of_numbers(text: str) -> str:
    run = _NUMBERS_AND_BRACKETS.match(text)
    assert run, "the pattern matches nothing too"
    return run[0]
