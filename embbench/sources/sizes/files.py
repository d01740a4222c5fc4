"""Files of batch sizes, as a WORKLOAD or as --batch-sizes: which are one job, and in what form."""

import json
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming
from embbench.notes.note import Note
from embbench.report.stored_params import decode_params
from embbench.sources.entries import (
    Reader,
    Reading,
    Source,
    WorkloadEntry,
    joined_by_job,
    rank_in_path,
)
from embbench.sources.sizes import grids, logs, reporter_folder, tables
from embbench.sources.sizes.job import ABSENT, Records, assemble
from embbench.sources.traces.archives import reading as reading_archive
from embbench.sources.traces.trace_files import holds_batches, holds_sizes_alone, saved_sizes
from embbench.sources.traces.unpack import SIZES_KEYS
from embbench.textfile import content_suffix
from embbench.units import by_number
from embbench.workload import values
from embbench.workload.build import Fields, parse_fields
from embbench.workload.draws import Ints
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
_A_TABLE = r"\.(?:csv|tsv|parquet)(?:\.gz)?$"
# No table of sizes is without digits, or has a setting, a time of day, a version or a loss.
_PROSE = re.compile(r"^\D*$|\w=+\w|\d:\d\d|\d\.\d+\.\d|\b0\.\d*[1-9]")


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    parts, lines = _records(source, changes.get("step"))
    if not parts:
        among = " that matches --match" if source.reading.match else ""
        raise UserError(f"there is no table, no array and no line{among} with batch sizes")
    try:
        job, names, notes = assemble(parts, source.reading)
    except UserError as error:
        advice = logs.evident_match(lines, source.reading, is_refused=True)
        raise UserError(f"{error}. {advice}" if advice else str(error)) from None
    if advice := logs.evident_match(lines, source.reading, is_refused=False):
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
    silent: dict[int | None, str] = {}  # by rank, a file in the folder that has no sizes
    for log, files in _files_by_log(source).items():
        rank, alike = rank_in_path(Path(log)), parts[re.sub(r"\d", "", log)]
        contents = {}
        for name, file in files.items():
            with _blaming(name):
                contents[name] = _content(file)
        if any(isinstance(text, str) and logs.prints_sizes(text) for text in contents.values()):
            found = logs.read_lines(contents, rank, source.reading)
            alike += logs.records_of(found, source.reading)
            lines += found
        elif source.path.is_dir() and not any(_is_sizes(log, each) for each in contents.values()):
            silent[rank] = name
        else:
            for name, content in contents.items():
                with _blaming(name):
                    part = _records_of(content, files[name], name, step)
                if rank is not None and np.max(part.ranks) == ABSENT:
                    part = replace(part, ranks=rank)
                alike.append(part)
        if sum(part.sizes.size for part in chain(*parts.values())) > MAX_CELLS_OF_ALL_STEPS:
            raise UserError(f"it has more sizes than the limit of {MAX_CELLS_OF_ALL_STEPS:,}")
    # A job that is started again under another name goes on from a later step.
    in_order = sorted(
        filter(None, parts.values()), key=lambda alike: alike[0].steps.ravel()[:1].tolist()
    )
    every = list(chain(*in_order))
    if (ranks := _ranks_of(every)) and every[0].sizes.shape[2] == 1:
        for rank in silent.keys() - ranks - {None}:
            raise UserError(f"{silent[rank]}is named like a file of rank {rank}, but has no sizes")
    return every, lines


def _ranks_of(parts: list[Records]) -> set[int]:
    return {rank for part in parts for rank in np.unique(part.ranks).tolist()} - {ABSENT}


def _blaming(name: str) -> AbstractContextManager[None]:
    return blaming(name.strip()) if name else nullcontext()


def _files_by_log(source: Source) -> dict[str, dict[str, Source]]:
    """Files that were rotated out of one log go together, the oldest first.

    Each is under its name as a message puts it before a line's number, which is "" for a lone file.
    """
    paths: Iterable[Path] = source.paths
    if source.path.is_dir():
        paths = sorted(filter(Path.is_file, source.path.rglob("*")), key=by_number)
    elif len(source.paths) == 1:
        return {str(source.path): {"": source}}
    by_log: dict[str, dict[str, Source]] = defaultdict(dict)
    for path in sorted(paths, key=_age):
        name = str(path.relative_to(source.place))
        if not _OF_ANOTHER_KIND.search(name):
            by_log[_ROTATED.sub("", str(path))][f"{name} "] = replace(source, paths=(path,))
    return by_log


def _age(path: Path) -> tuple[int, str]:
    """As train.log.2, train.log.1, train.log. Dates sort as they are."""
    turn = _ROTATED.search(path.name)
    return (-int(turn["number"] or 1), turn[0]) if turn else (0, "")


def _content(source: Source) -> Any:
    """A log's or a table's text, or else the data that the file holds."""
    path, suffix = source.path, content_suffix(source.path)
    if path.suffix.lower() == ".npy" or holds_batches(path):
        content = _saved(path)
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


def _is_sizes(path: str, content: Any) -> bool:
    """Whether a file in a folder must be read, though it prints no sizes as a log does."""
    if isinstance(content, str):
        return bool(
            re.search(_A_TABLE, path) or not (_A_LOG.search(path) or _PROSE.search(content[:2000]))
        )
    is_json = isinstance(content, dict) and ".json" in Path(path).name
    return not is_json or (
        "format" not in content and (_has_sizes_key(content) or grids.is_table(content))
    )


def _saved(path: Path) -> Any:
    with reading_archive(path):
        if path.suffix.lower() == ".npy":  # mapped, so that its shape is checked before it is read
            saved = np.lib.format.open_memmap(path, mode="r")
            has_more = path.stat().st_size > saved.offset + saved.nbytes
        else:
            saved, has_more = saved_sizes(path), False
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


def _records_of(content: Any, source: Source, name: str, step: object) -> Records:
    """Of anything but a log."""
    if isinstance(content, str) and _STARTS_A_LITERAL.match(content):
        content = grids.parse_literal(content, "")
    match content:
        case str():
            grid = grids.grid_of_text(content)
        case {"per_feature": _, "version": _}:
            return _records_of_arrays(_of_params(source, step), name)
        case dict() if _has_sizes_key(content):
            return _records_of_arrays(content, name)
        case dict() | [dict(), *_] | [[str(), *_] | [_, str(), *_] | [*_, str()], *_]:
            grid = grids.grid_of_document(content)
        case _:
            return _records_of_arrays({"batch_sizes": content}, name)
    return tables.records_of(grid, source.reading.pattern, name)


def _of_params(source: Source, step: object) -> dict[str, Any]:
    """Of a job's steps, stored params hold the typical one and the worst."""
    params, *_ = decode_params(source.text).workloads.values()
    matrix, number = params.batch_size_per_feature_per_rank, params.typical_step
    if params.worst and step in ("worst", params.worst_step):
        matrix, number = params.worst.batch_size_per_feature_per_rank, params.worst_step
    elif params.worst and step not in ("typical", number):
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
        tuple(values.distinct_names(names)),
        ranks=under("rank", values.whole(), ABSENT),
        lookups=lookups,
    )


def _takes_arrays(source: Source) -> bool:
    return source.path.suffix.lower() == ".npy" or holds_sizes_alone(source.path)


def _takes_several(source: Source) -> bool:
    return len(source.paths) > 1 or source.path.is_dir() or source.path.suffix == ".parquet"


def _takes(source: Source) -> bool:
    """Any file but a spec, a config or a report."""
    is_json = content_suffix(source.path) == ".json"
    if not source.is_document or (is_json and _JSON_LINES.match(source.text)):
        return True
    keys = source.top_level()
    is_table = is_json and ("stride_per_key" in keys or grids.is_table(keys))
    return is_table or "per_feature" in keys or isinstance(source.document, list)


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
    reader = reporter_folder.READER if reporter_folder.READER.takes(source) else READER
    with blaming(path):
        entry, *others = reader.read(source, step)
        if others:
            raise UserError("it holds the sizes of several modules; give it as a WORKLOAD")
    sizes = entry.fields.get("step_sizes") or entry.fields["batch_sizes"]
    # The reporter's notes are on its tables and bags, which are not taken.
    notes = entry.notes if entry.has_sizes_alone else ()
    return {"feature_names": entry.fields.get("feature_names")} | raw | {key: sizes}, notes
