"""Files of batch sizes, as a WORKLOAD or as --batch-sizes: which are one job, and in what form."""

import json
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from embbench import formats
from embbench.errors import UserError, blaming
from embbench.lists import by_number, grouped
from embbench.notes import Note
from embbench.report.stored_params import decode_params
from embbench.sources.entries import Reader, Source, WorkloadEntry, joined_by_job, rank_in_path
from embbench.sources.fbgemm_config import FOLDER_READER as REPORTERS_FOLDER
from embbench.sources.options import Reading
from embbench.sources.sizes import grids, logs, tables
from embbench.sources.sizes.job import ABSENT, Records, assemble
from embbench.sources.traces.archives import holds_batches, open_archive
from embbench.sources.traces.archives import reading as reading_archive
from embbench.sources.traces.unpack import SIZES_KEYS, has_only_sizes
from embbench.textfile import content_suffix
from embbench.workload import values
from embbench.workload.build import parse_fields
from embbench.workload.draws import Ints
from embbench.workload.spec import Fields
from embbench.workload.steps import MAX_CELLS_OF_ALL_STEPS, MAX_STEPS, StepSizes, holds_steps

_ROTATED = re.compile(
    r"(?:(?<=\.log|\.out|\.err|\.txt)|(?<=\.jsonl))"
    r"[.-](?:(?P<number>\d{1,5})|\d[\d_.T:-]{6,})(?:\.gz)?$"
)
_JSON_LINES = re.compile(r"\s*{.*}\s*\n\s*{|\s*\[.*\]\s*\n\s*\[")
_STARTS_A_LITERAL = re.compile(r"""\s*(\[\s*[-\[\d{"'(a-z]|{|([a-z]+\.)?(array|tensor)\()""")
# In a folder, these hold no sizes, whatever is in them: code, settings, pictures and checkpoints.
_OF_ANOTHER_KIND = re.compile(
    r"(?:^|/)(?:\.|README)|tfevents|\.(?:pyc?|ipynb|sh|sbatch|ya?ml|toml|html|png|jpe?g|svg|pdf)$"
    r"|\.(?:pid|lock|ckpt|safetensors|distcp)$|(?:checkpoint|ckpt|model|optim).*\.(?:pth?|bin)$"
)
_A_LOG = re.compile(r"\.(?:log|out|err|stdout|stderr)\b[^/]*$")
_A_TABLE = re.compile(r"\.(?:csv|tsv|parquet)\b")
_HEADER_OF_METRICS = re.compile(r"(?!.*(?:size|stride|feature|rank)).*loss")
_NAMES_A_RANK = re.compile(r"(?<![a-z])rank[_.=-]?\d")


def _read(source: Source, flags: Fields) -> list[WorkloadEntry]:
    may_be_params = content_suffix(source.path) == ".json"  # which hold two steps
    return source.once(_entries, flags.get("step") if may_be_params else None)


def _entries(source: Source, step: object) -> list[WorkloadEntry]:
    parts, lines = _records(source, step)
    if not parts:
        among = " that matches --match" if source.reading.match else ""
        raise UserError(f"there is no table, no array and no line{among} with batch sizes")
    advice = logs.evident_match(lines, source.reading)
    try:
        logs.check_are_steps(lines)
        job, names, notes = assemble(parts, source.reading)
    except UserError as error:
        raise UserError(f"{error}. {advice}" if advice else error) from None
    if advice:
        raise UserError(advice)
    is_one_matrix = job.numbers.tolist() == [0] and job.lookups is None
    fields = {
        "name": source.job_name,
        "batch_sizes": job.matrix(0) if is_one_matrix else job,
        "feature_names": names or None,
    }
    return [WorkloadEntry(parse_fields(fields), notes=tuple(notes), has_sizes_alone=True)]


def _records(source: Source, step: object) -> tuple[list[Records], list[logs.Line]]:
    """Of all the source's files, in the order in which they were written."""
    parts: dict[str, list[Records]] = defaultdict(list)  # by the file's name without its numbers
    lines: list[logs.Line] = []
    others: dict[Path, Any] = {}  # what the files that are no logs hold
    is_folder, count = source.path.is_dir(), 0

    def count_sizes(more: int) -> None:
        nonlocal count
        count += more
        if count > MAX_CELLS_OF_ALL_STEPS:
            raise UserError(f"it has more sizes than the limit of {MAX_CELLS_OF_ALL_STEPS:,}")

    for log, paths in _files_by_log(source).items():
        contents = {}
        for path in sorted(paths, key=_age):
            with source.blaming(path):
                contents[path] = _content(source.of_file(path))
        if any(isinstance(text, str) and logs.prints_sizes(text) for text in contents.values()):
            texts = {_name(source, path): text for path, text in contents.items()}
            found = logs.read_lines(texts, rank_in_path(log), source.reading)
            count_sizes(sum(prod(line.shape) for line in found))
            parts[re.sub(r"\d", "", str(log))] += logs.records_of(found, source.reading)
            lines += [line for line in found if line.sizes]
        else:
            others |= contents
    for path, content in others.items():
        if not (is_folder and _plainly_has_no_sizes(path, content, bool(lines))):
            with source.blaming(path):
                part = _of_its_rank(_records_of(content, source, path, step), source, path)
            parts[re.sub(r"\d", "", str(path))].append(part)
            count_sizes(part.sizes.size)
    # A job that is started again under another name goes on from a later step.
    every = list(chain(*sorted(parts.values(), key=_first_step)))
    if is_folder and (ranks := _ranks_of(every)) and every[0].sizes.shape[2] == 1:
        for path in others:
            if rank_in_path(path) not in {None, *ranks}:
                raise UserError(f"{_name(source, path)}is named after a rank, but has no sizes")
    return every, lines


def _first_step(parts: list[Records]) -> float:
    return min((part.steps.min() for part in parts if part.sizes.size), default=np.inf)


def _of_its_rank(part: Records, source: Source, path: Path) -> Records:
    is_one_rank = part.sizes.shape[2] == 1 and np.ptp(part.ranks) == 0
    is_one_matrix = part.are_steps_counted and not part.steps.any()
    if is_one_matrix and not is_one_rank and _NAMES_A_RANK.search(_name(source, path)):
        raise UserError(f"it is one rank's file, so its rows could be steps; {grids.ADD_STEPS}")
    rank = rank_in_path(path)
    lacks_its_rank = is_one_rank and rank is not None and np.max(part.ranks) == ABSENT
    return replace(part, ranks=rank) if lacks_its_rank else part


def _ranks_of(parts: list[Records]) -> set[int]:
    return {rank for part in parts for rank in np.unique(part.ranks).tolist()} - {ABSENT}


def _name(source: Source, path: Path) -> str:
    """As a message puts it before a line's number. A lone file needs none."""
    return "" if path == source.place else f"{path.relative_to(source.place)} "


def _files_by_log(source: Source) -> dict[Path, list[Path]]:
    """Files that were rotated out of one log go together."""
    paths: Iterable[Path] = source.paths
    if source.path.is_dir():
        paths = sorted(filter(Path.is_file, source.path.rglob("*")), key=by_number)
    wanted = (path for path in paths if not _OF_ANOTHER_KIND.search(_name(source, path).strip()))
    return grouped(wanted, lambda path: Path(_ROTATED.sub("", str(path))))


def _age(path: Path) -> tuple[int, Path]:
    """As train.log.2, train.log.1, train.log. Dates sort as they are."""
    turn = _ROTATED.search(path.name)
    return -int(turn["number"] or 1) if turn else 1, path


def _content(source: Source) -> Any:
    """A log's or a table's text, or else the data that the file holds."""
    path, suffix = source.path, content_suffix(source.path)
    if path.suffix.lower() == ".npy" or holds_batches(path):
        content = _saved(source)
    elif suffix == ".parquet":
        content = _parquet(path)
    elif re.match(r"""\s*\[\s*{\s*["']""", source.text) or (
        suffix == ".json" and not _JSON_LINES.match(source.text)
    ):
        content = grids.parse_literal(source.text, suffix)
    else:
        return source.text
    # A record for each step is a line of a log.
    if isinstance(content, list | tuple) and content and _has_sizes_key(content[0]):
        with reading_archive(path):
            return "".join(json.dumps(each, default=values.plain) + "\n" for each in content)
    return content


def _has_sizes_key(content: Any) -> bool:
    return isinstance(content, dict) and any(np.iterable(content.get(key)) for key in SIZES_KEYS)


def _plainly_has_no_sizes(path: Path, content: Any, is_beside_logs: bool) -> bool:
    """Of a file in a folder, which prints none as a log does."""
    if not isinstance(content, str):
        is_settings = isinstance(content, dict) and content_suffix(path) == ".json"
        return is_settings and (
            "format" in content
            or not (_has_sizes_key(content) or (grids.is_table(content) and not is_beside_logs))
        )
    is_other_text = _A_LOG.search(path.name) or (is_beside_logs and not _A_TABLE.search(path.name))
    return bool(is_other_text or _HEADER_OF_METRICS.match(content))


def _saved(source: Source) -> Any:
    path = source.path
    with reading_archive(path):
        if path.suffix.lower() == ".npy":  # mapped, so that its shape is checked before it is read
            saved: Any = np.lib.format.open_memmap(path, mode="r")
            has_more = path.stat().st_size > saved.offset + saved.nbytes
        else:
            saved, has_more = source.saved if _holds_sizes_alone(source) else None, False
            if zipfile.is_zipfile(path):  # it finds a file's last archive, and torch the first
                with zipfile.ZipFile(path) as archive:
                    has_more = all(member.header_offset for member in archive.infolist())
    if has_more:
        raise UserError("it was saved to several times; collect the steps in a list and save once")
    if saved is None:
        raise UserError("it holds batches, and not their sizes alone; give it as its own WORKLOAD")
    if isinstance(saved, dict) and all(isinstance(key, int) for key in saved):
        return {"batch_sizes": list(saved.values()), "steps": list(saved)}
    return saved


def _parquet(path: Path) -> Any:
    import pandas  # slow to import

    with reading_archive(path):
        try:
            frame = pandas.read_parquet(path)
        except ImportError:
            raise UserError(
                "Parquet needs the package pyarrow; run `pip install pyarrow`"
            ) from None
        grids.check_size(*frame.shape)
        records = frame.reset_index()
        has_lists = _has_sizes_key(records.iloc[0].to_dict())
        return records.to_dict("records") if has_lists else frame.to_csv()


def _records_of(content: Any, source: Source, path: Path, step: object) -> Records:
    """Of anything but a log."""
    name = _name(source, path)
    if isinstance(content, str) and _STARTS_A_LITERAL.match(content):
        content = grids.parse_literal(content, "")
    match content:
        case str():
            return tables.records_of(grids.grid_of_text(content), source.reading, name)
        case {"per_feature": _, "version": _} | {"format": formats.PARAMS_FORMAT}:
            return _records_of_arrays(_of_params(Source((path,)).text, step), name)
        case dict() if _has_sizes_key(content):
            return _records_of_arrays(content, name)
        case dict() | [dict(), *_] | [[str(), *_] | [_, str(), *_] | [*_, str()], *_]:
            with blaming("written as CSV"):
                return _records_of(grids.as_csv(content), source, path, step)
    return _records_of_arrays({"batch_sizes": content}, name)


def _of_params(text: str, step: object) -> dict[str, Any]:
    """Of a job's steps, stored params hold the typical one and the worst."""
    stored = decode_params(text)
    params, *others = (stored.whole_models() or stored.workloads).values()
    if others:
        raise UserError("these params are of several workloads; give the files that they describe")
    matrix, number = params.batch_size_per_feature_per_rank, params.typical_step
    if params.worst and step in ("worst", params.worst_step):
        matrix, number = params.worst.batch_size_per_feature_per_rank, params.worst_step
    elif (params.steps or 1) > 1 and step not in ("typical", number):
        raise UserError(
            f"these params hold only two of the job's {params.steps:,} steps; give --step typical "
            "or --step worst. `embbench show` prints the statistics of all"
        )
    names = [feature.name for feature in params.per_feature]
    return {"batch_sizes": matrix, "keys": names, "step": number or 0}


def _records_of_arrays(saved: dict[Any, Any], name: str) -> Records:
    def under(pattern: str, parse: Callable[[Any], Any], default: Any) -> Any:
        given = [value for key, value in saved.items() if re.fullmatch(pattern, str(key))]
        return parse(given[0]) if given else default

    def by_step(given: Any) -> Ints:
        if holds_steps([given]) and ("stride_per_key" in saved or len(steps) > 1):
            with suppress(ValueError):  # it has a row for each step, of one rank's sizes
                given = np.array(given)[:, :, None]
        if holds_steps(given) or getattr(given, "ndim", 0) > 3:
            return StepSizes.checked(given).sizes
        return np.array([values.matrix(given)])

    steps = under("(global_)?steps?", values.listed(values.whole(), most=MAX_STEPS), ())
    names = under("feature_names|.*keys", values.listed(values.label), ())
    sizes = under("|".join(SIZES_KEYS), by_step, None)
    lookups = under("lookups|length_per_key", by_step, ABSENT)
    if (
        len(steps) not in (0, len(sizes))
        or len(names) not in (0, sizes.shape[1])
        or np.shape(lookups) not in ((), sizes.shape)
    ):
        raise UserError(f"its steps, names or lookups do not fit its sizes, {list(sizes.shape)}")
    return Records(
        sizes,
        lambda record: f"{name}matrix {record + 1}",
        np.reshape(steps or range(len(sizes)), (-1, 1, 1)),
        not steps,
        values.distinct_names(names),
        ranks=under("rank", values.whole(), ABSENT),
        lookups=lookups,
    )


def _takes_arrays(source: Source) -> bool:
    with suppress(UserError):  # the reader of batches says what is wrong with it
        if holds_batches(source.path):
            return _holds_sizes_alone(source)
    return source.path.suffix.lower() == ".npy"


def _holds_sizes_alone(source: Source) -> bool:
    if source.path.suffix.lower() == ".npz":  # its names may settle it, and a capture is large
        with open_archive(source.path) as archive:
            has_names = len(archive) != 1 and "arr_0" not in archive
            if has_names and not has_only_sizes(dict.fromkeys(archive)):
                return False
    return has_only_sizes(source.saved)


def _takes_several(source: Source) -> bool:
    return len(source.paths) > 1 or source.path.is_dir() or source.path.suffix.lower() == ".parquet"


def _takes(source: Source) -> bool:
    """Any file but a spec, a config or a report."""
    is_json = content_suffix(source.path) == ".json"
    if not source.is_document or (is_json and _JSON_LINES.match(source.text)):
        return True
    keys = source.top_level()
    is_table = is_json and ("stride_per_key" in keys or grids.is_table(keys))
    is_params = "per_feature" in keys or keys.get("format") == formats.PARAMS_FORMAT
    return is_table or is_params or isinstance(source.document, list)


ARRAYS_READER = Reader(_takes_arrays, _read)
FILES_READER = Reader(_takes_several, _read)
READER = Reader(_takes, _read)


def of_one_job(groups: list[tuple[str, ...]], reading: Reading) -> list[tuple[str, ...]]:
    """The groups of WORKLOAD arguments, with the ranks' and the rotated files of a job together."""
    names = [name for name, *others in groups if not others and os.path.isfile(name)]
    ranks: dict[str, set[int]] = {name: set() for name in names if _A_LOG.search(name)}
    for name in names if len(names) > 1 else ():
        source = Source((Path(name),), reading)
        with suppress(UserError):  # its own reader says what is wrong with it
            if _takes(source):
                ranks[name] = _ranks_of(_records(source, None)[0])
                if _NAMES_A_RANK.search(source.path.name):  # whatever its rows are taken for
                    ranks[name] = {rank_in_path(source.path) or 0}

    def log_of(name: str) -> str:
        """torchrun has a folder for each attempt, and they continue one log."""
        return re.sub(r"attempt_\d+", "", _ROTATED.sub("", name))

    def are_one_job(files: list[str]) -> bool:
        writers = {(log_of(file), rank) for file in files for rank in ranks[file]}
        every_log = set(map(log_of, files))
        have_ranks = {log for log, _ in writers} == every_log
        return len(every_log) == 1 or (
            have_ranks and len({rank for _, rank in writers}) == len(writers)
        )

    def without_its_rank(name: str) -> str:
        return re.sub(rf"(?<!\d)0*{rank_in_path(Path(name))}(?=\D*$)", "", log_of(name))

    return joined_by_job(groups, list(ranks), are_one_job, without_its_rank)


def with_size_table(
    raw: dict[str, Any], folder: Path, reading: Reading
) -> tuple[dict[str, Any], tuple[Note, ...]]:
    """The fields with a file named in `batch_sizes` read in, and notes on how it was read."""
    key = "batch-sizes" if "batch-sizes" in raw else "batch_sizes"
    given = raw.get(key)
    if not isinstance(given, str) or re.fullmatch(r"(?s)\s*\[.*|[\d\s,;.+eE-]*", given):
        return raw, ()
    path = folder / os.path.expanduser(given)
    if not (os.path.exists(path) or re.search(r"/|\.[A-Za-z]\w*$", given)):
        return raw, ()
    source, step = Source((path,), reading), parse_fields({"step": raw.get("step")}, as_flags=True)
    reader = REPORTERS_FOLDER if REPORTERS_FOLDER.takes(source) else READER
    with blaming(path):
        entry, *others = reader.read(source, step)
        if others:
            raise UserError("it holds the sizes of several modules; give it as a WORKLOAD")
    sizes = entry.fields.get("step_sizes") or entry.fields["batch_sizes"]
    # The reporter's notes are on its tables and bags, which are not taken.
    notes = entry.notes if entry.has_sizes_alone else ()
    return {"feature_names": entry.fields.get("feature_names")} | raw | {key: sizes}, notes
