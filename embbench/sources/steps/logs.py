"""Training logs and JSON lines as a WORKLOAD: one file, a file for each rank, or their folder."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.documents import parse_document
from embbench.sources.entries import Reader, Source, WorkloadEntry, joined_by_job
from embbench.sources.steps.join import join
from embbench.sources.steps.labels import rank_in_path
from embbench.sources.steps.scan import Printed, Scan, printing_ranks, prints_sizes
from embbench.sources.steps.series import Series, shape_of
from embbench.textfile import content_suffix
from embbench.units import by_number, first_few
from embbench.workload.build import Fields, parse_fields

_LOG_SUFFIX = re.compile(r"|\.(?:log|txt|out|err|stdout|stderr|jsonl|ndjson|(?:rank)?\d+)")

_ATTEMPT = re.compile(r"attempt_\d+")  # torchrun's folder for each restart. They continue one log


class _Logs:
    """Sorts the matrices of a job's logs into series."""

    def __init__(self) -> None:
        self.series: dict[tuple[object, ...], Series] = {}
        self.ranks: set[int] = set()
        self.world_size = 0
        self.cut_off: list[str] = []
        self.fixed: list[str] = []
        self._counted: Counter[tuple[object, ...]] = Counter()  # matrices without a step
        self._first_place: dict[tuple[str, bool], str] = {}

    def add_file(self, source: Source, file: str) -> None:
        files_rank = rank_in_path(source.path)
        scan = Scan(_text(source), files_rank)
        matrices = list(scan)
        above = [printed.step_above for printed in matrices if printed.step_above is not None]
        # If a later step ends the log, each may as well be printed below its matrix.
        has_steps_above = len(above) == len(matrices) and scan.last_step_below() <= max([0, *above])
        for printed in matrices:
            self._add(printed, printed.step_above if has_steps_above else printed.labels.step, file)
        if files_rank is not None and not (matrices and matrices[-1].matrix):
            self.ranks.add(files_rank)  # so that a rank is missed if it printed nothing
        for series in self.series.values():
            if series.file == file and not series.names:
                lone = scan.lone_names[series.rank] or scan.lone_names[None]
                fitting = [names for names in lone if len(names) == series.shape[0]]
                series.names = fitting[0] if len(fitting) == 1 else ()

    def _add(self, printed: Printed, step: int | None, file: str) -> None:
        line, (_, epoch, rank, world_size, names), matrix, _ = printed
        kind = "step", step is None
        log = _ATTEMPT.sub("", file) if "attempt_" in file else file
        if step is None:
            counter = log, rank, frozenset(names)
            step, epoch = self._counted[counter], None
            self._counted[counter] += 1
        if matrix is None:
            self.cut_off.append(f"{file}line {line}")
            return
        if rank is not None:
            self.ranks.add(rank)
        self.world_size = max(self.world_size, world_size)
        shape = shape_of(matrix)
        if 0 in shape:
            self.fixed.append(f"{file}line {line}")
            return
        series = self.series.get((log, rank, names, shape, kind))
        if series is None:
            series = self.series[log, rank, names, shape, kind] = Series(file, rank, names, shape)
            for label in (kind, ("rank", rank is None)):
                self._first_place.setdefault(label, f"{file}line {line}")
        series.lines.append(line)
        series.steps.append(step)
        series.epochs.append(-1 if epoch is None else epoch)
        series.matrices.append(matrix)

    def check_labels(self) -> None:
        if not self.series and self.fixed:
            raise UserError(
                f"{self.fixed[0]}: an empty matrix means a fixed batch, and does not say its size; "
                "give --features and --batch-size instead"
            )
        if not self.series:
            where = f"; the one at {self.cut_off[0]} is cut off" if self.cut_off else ""
            raise UserError(
                "no line has a whole batch_size_per_feature_per_rank or "
                f"stride_per_key_per_rank{where}"
            )
        for label in ("step", "rank"):
            lacking, having = (self._first_place.get((label, lacks)) for lacks in (True, False))
            if lacking and having:
                raise UserError(f"{lacking} names no {label}, but {having} does")
        if ("rank", True) in self._first_place:
            self._check_unranked()
        if ("step", True) in self._first_place:
            self._check_counts()

    def _check_unranked(self) -> None:
        first, *others = self.series.values()
        for series in others:
            if series.file != first.file and series.shape[1] == 1:
                raise UserError(
                    f"{first.place()} and {series.place()} name no rank; print rank=N, or name "
                    "the files like rank0.log"
                )

    def _check_counts(self) -> None:
        """Without step numbers, nothing says which steps a shorter log lacks."""
        counts: Counter[object] = Counter()
        for (_, rank, names), count in self._counted.items():
            if any(series.rank == rank for series in self.series.values()):
                counts[rank, names] += count
        fewest, most = min(counts.values()), max(counts.values())
        if most - fewest > bool(self.cut_off):
            raise UserError(
                f"one rank or module printed {most:,} matrices and another {fewest:,}, so they "
                "cannot be matched by their order; print step=N on each line"
            )

    def column_ranks(self) -> int:
        """How many ranks print a column each. 0 where one rank prints, or all print whole rows."""
        if len(self.ranks) < 2 or any(series.shape[1] > 1 for series in self.series.values()):
            return 0
        printing = {series.rank for series in self.series.values()}
        count = max(max(self.ranks) + 1, self.world_size)
        if len(printing) < count:
            missing = next(rank for rank in range(count) if rank not in printing)
            raise UserError(f"the job has {count} ranks or more, but no sizes for rank {missing}")
        return count

    def notes(self, columns: int) -> list[Note]:
        notes = [
            wording.note(count=len(places), named=first_few(places))
            for wording, places in (
                (InputNote.MATRICES_CUT_OFF, self.cut_off),
                (InputNote.FIXED_BATCHES, self.fixed),
            )
            if places
        ]
        has_own_features = len({frozenset(series.names) for series in self.series.values()}) > 1
        lacks_features = has_own_features and 0 < len(self.ranks) < columns
        if lacks_features or (columns == 1 and (self.world_size > 1 or any(self.ranks))):
            notes.append(InputNote.SOME_RANKS.note(ranks=first_few(sorted(self.ranks))))
        return notes


def of_one_job(arguments: Sequence[str]) -> list[tuple[str, ...]]:
    """The WORKLOAD arguments, with the logs of a job's different ranks put together."""
    ranks = {name: _ranks_of(Path(name)) for name in arguments} if len(arguments) > 1 else {}

    def are_different_ranks(names: list[str]) -> bool:
        printing = [(*_ATTEMPT.findall(name), rank) for name in names for rank in ranks[name]]
        return len(set(printing)) == len(printing)

    def without_its_rank(name: str) -> str:
        own = "|".join(map(str, ranks[name]))
        return re.sub(rf"(?<!\d)0*(?:{own})(?!\d)(?=\D*$)", "", name)

    logs = [name for name in arguments if ranks.get(name)]
    groups = [(name,) for name in arguments]
    return joined_by_job(groups, logs, are_different_ranks, without_its_rank)


def _ranks_of(path: Path) -> set[int]:
    source = Source((path,))
    with suppress(UserError):  # its own reader says what is wrong with it
        is_text = _may_be_a_log(path) or content_suffix(path) == ".json"
        if os.path.isfile(path) and is_text and _takes(source):
            ranks = printing_ranks(_text(source), rank_in_path(path))
            return {rank for rank in ranks if rank is not None}
    return set()


def _may_be_a_log(path: Path) -> bool:
    return bool(_LOG_SUFFIX.fullmatch(content_suffix(path))) and not path.name.startswith(".")


def _logs_in(folder: Path) -> list[Path]:
    files = [file for file in folder.rglob("*") if _may_be_a_log(file) and file.is_file()]
    return sorted(files, key=by_number)


def _text(source: Source) -> str:
    """A JSON list of records or of matrices is read as a line for each."""
    is_json = content_suffix(source.path) in (".json", ".jsonl", ".ndjson")
    if is_json and re.match(r"\s*\[\s*(?:{|\[\s*\[)", source.text):
        records = parse_document(source.text, ".json")
        return "".join(json.dumps(record) + "\n" for record in records)
    return source.text


def _takes(source: Source) -> bool:
    has_records = re.match(
        r"\s*(?:\[\s*{|\[\s*\[\s*\[|{.*}\s*\n\s*{|\[.*\]\s*\n\s*\[)", source.text
    )
    is_json = content_suffix(source.path) == ".json"
    return bool(not source.is_document or (is_json and has_records)) and prints_sizes(_text(source))


def _takes_several(source: Source) -> bool:
    if source.path.is_dir():
        return bool(_logs_in(source.path))
    return len(source.paths) > 1


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    logs = _Logs()
    is_folder = source.path.is_dir()
    if is_folder or len(source.paths) > 1:
        for path in _logs_in(source.path) if is_folder else source.paths:
            file = path.relative_to(source.place)
            with blaming(file):
                logs.add_file(Source((path,)), f"{file} ")
    else:
        logs.add_file(source, "")
    logs.check_labels()
    job, names, notes = join(list(logs.series.values()), logs.column_ranks())
    is_one_matrix = job.numbers.tolist() == [0]
    fields = {
        "name": source.job_name,
        "batch_sizes": job.matrix(0) if is_one_matrix else job,
        "feature_names": names or None,
    }
    return [WorkloadEntry(parse_fields(fields), notes=(*notes, *logs.notes(job.sizes.shape[2])))]


READER = Reader(_takes, _read)
RANKS_READER = Reader(_takes_several, _read)
