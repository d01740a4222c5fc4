"""Traces and captures as a WORKLOAD. A capture's folder gives each call of a training step."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.entries import Reader, Source, WorkloadEntry, named_after
from embbench.sources.sizes.files import ARRAYS_READER
from embbench.sources.traces.capture_file import CaptureFile
from embbench.sources.traces.capture_meta import CapturedJob, CaptureMeta, CapturePlace
from embbench.sources.traces.joined import JoinedCapture
from embbench.sources.traces.trace_files import (
    SavedBatches,
    Trace,
    holds_batches,
    load_saved,
    read_capture_meta,
)
from embbench.system.privacy import file_name
from embbench.units import first_few, listed
from embbench.workload.model import Model
from embbench.workload.spec import Workload
from embbench.workload.summary import ModelPart
from embbench.workload.values import label

_LISTED_RANKS = 8


def open_trace(path: str, files: Sequence[str] = ()) -> Trace:
    """A workload's `trace`, which is a folder if it has `trace_files`."""
    if files:
        return _join(Path(path), [_file(Path(path, name)).trace() for name in files])
    meta = read_capture_meta(Path(path))
    if meta and meta.job:
        return CaptureFile(Path(path), meta)
    return SavedBatches(Path(path), load_saved(Path(path)))


def _join(folder: Path, traces: list[Trace]) -> JoinedCapture:
    files = [trace for trace in traces if isinstance(trace, CaptureFile)]
    if len(files) < len(traces):
        raise UserError(
            "captures before embbench 0.3 do not say which step a call belongs to, so their files "
            "cannot be joined; capture the job again"
        )
    return JoinedCapture(folder, files)


def _read_file(source: Source) -> list[WorkloadEntry]:
    meta = read_capture_meta(source.path)
    is_lazy = meta and meta.job
    trace = (
        CaptureFile(source.path, meta)
        if meta and is_lazy
        else SavedBatches(source.path, source.saved)
    )
    return [_entry(trace, meta.place if meta else CapturePlace())]


def _entry(trace: Trace, place: CapturePlace, prefix: str = "") -> WorkloadEntry:
    name = prefix + named_after(trace.path)
    if place.module:
        name = name.replace(f".{place.module}", f".{place.short_module}")
    return WorkloadEntry({"name": name, "trace": str(trace.path)}, trace=trace)


@dataclass(frozen=True)
class _File:
    path: Path
    meta: CaptureMeta
    place: CapturePlace
    job: CapturedJob
    model: str  # captures under different names are different models

    @property
    def rank(self) -> int:
        return self.place.rank or 0

    def trace(self) -> Trace:
        if self.meta.job:
            return CaptureFile(self.path, self.meta)
        with blaming(self.path.name):
            return SavedBatches(self.path, load_saved(self.path))


def _file(path: Path) -> _File:
    with blaming(path.name):
        meta = read_capture_meta(path)
        if meta is None:
            raise UserError("it is not a capture; give other traces as files")
    place, model = meta.place, file_name(path.stem.removesuffix(meta.place.name_ending))
    if place.modules is None:  # the earliest captures say their rank and module only in the name
        model = file_name(path.stem).partition(".")[0]
    if place.rank is None and (in_the_name := re.search(r"\.rank(\d{1,9})$", path.stem)):
        place = replace(place, rank=int(in_the_name[1]))
        model = model.replace(in_the_name[0], "")
    return _File(path, meta, place, meta.job or CapturedJob(), label(model))


def _files(place: Path) -> list[_File]:
    if not place.is_dir():
        return [_file(place)]
    return [_file(path) for path in sorted(place.glob("*.npz")) if not path.name.startswith(".")]


def _read_folder(source: Source) -> list[WorkloadEntry]:
    """Validation is no part of a step, so its files count only where nothing trained."""
    every_file = [file for place in source.paths for file in _files(place)]
    by_model = defaultdict(list)
    for file in sorted(every_file, key=lambda file: (file.model, file.rank)):
        by_model[file.model].append(file)
    entries: list[WorkloadEntry] = []
    for name, files in by_model.items():
        last_run = _of_the_last_run(files)
        earlier = [file.path.name for file in files if file not in last_run]
        notes = [InputNote.EARLIER_CAPTURE.note(files=listed(earlier, "files"))] if earlier else []
        trained = [file for file in last_run if file.job.trains]
        entries += _calls(source, source.prefix + name, trained or last_run, notes, last_run)
    return entries


def _of_the_last_run(files: list[_File]) -> list[_File]:
    def run_key(file: _File) -> int | None:
        """Ranks without a process group cannot agree on a token, so each has its own last run."""
        return None if file.place.world_size else file.place.rank

    in_order = sorted(files, key=lambda file: file.job.started_ns)
    last_runs = {run_key(file): file.job.run for file in in_order}
    if None in last_runs:  # one run wrote all the ranks, and replaces or is replaced by the others
        is_last = run_key(in_order[-1]) is None
        last_runs = {key: run for key, run in last_runs.items() if (key is None) == is_last}
    return [file for file in files if last_runs.get(run_key(file)) == file.job.run]


def _calls(
    source: Source, model: str, files: list[_File], notes: list[Note], recorded: list[_File]
) -> Iterator[WorkloadEntry]:
    """`recorded` are the files of its run, with those of validation."""
    traces = [file.trace() for file in files]
    served = (trace.steps.sizes.shape[2] for trace in traces if isinstance(trace, CaptureFile))
    missing = list(_missing(model, recorded, served))
    has_nothing_to_join = len(files) == 1 and not files[0].meta.job
    joined = cache(partial(_whole_tables, source.place, model, traces, missing, notes))
    for file, trace in zip(files, traces, strict=True):
        yield replace(
            _entry(trace, file.place, source.prefix),
            notes=(*missing, *notes),
            part=ModelPart(model, file.rank),
            joined=None if has_nothing_to_join else joined,
        )


def _missing(model: str, files: list[_File], served: Iterator[int]) -> Iterator[Note]:
    """`served` is how many ranks' samples each call had, which a job has at least."""
    world_sizes = sorted({file.place.world_size for file in files if file.place.world_size})
    if len(world_sizes) > 1:
        raise UserError(f"it mixes captures of jobs of {listed(list(map(str, world_sizes)))} ranks")
    modules = defaultdict(set)
    for file in files:
        modules[file.rank, file.place.modules or 0].add(file.place.module)
    for (rank, expected), found in modules.items():
        if len(found) < expected:
            yield InputNote.MISSING_MODULES.note(
                0, rank=rank, model=model, files=len(found), modules=expected
            )
    ranks = {file.rank for file in files}.union(files[0].place.idle_ranks)
    world_size = max(world_sizes, default=0)
    if not world_size and files[0].place.rank is not None:
        world_size = max([max(ranks) + 1, *served])
    if (count := world_size - len(ranks)) > 0:
        missing = (rank for rank in range(world_size) if rank not in ranks)
        named = first_few(list(islice(missing, _LISTED_RANKS + 1)), _LISTED_RANKS)
        yield InputNote.MISSING_RANKS.note(count=count, world_size=world_size, ranks=named)


def _whole_tables(
    folder: Path, model: str, traces: list[Trace], missing: list[Note], notes: list[Note]
) -> WorkloadEntry:
    if missing:
        raise UserError(missing[0].text)
    joined = _join(folder, traces)
    tables = joined.tables()

    def as_model(whole: Workload) -> Model:
        replicas = joined.replicas if whole.ranks == joined.ranks else [range(whole.ranks)]
        chosen = [tables[name] for name in whole.table_names]
        return Model(whole, chosen, replicas, recorded_ranks=joined.ranks)

    names = tuple(str(trace.path.relative_to(folder)) for trace in traces)
    fields = {"name": model, "trace": str(folder), "trace_files": names}
    return WorkloadEntry(fields, notes=tuple(notes), trace=joined, as_model=as_model)


def written_to(path: Path) -> tuple[Path, ...]:
    """The files of a capture that was given this path, and added modules and ranks to its name."""
    stem = path.name.removesuffix(".npz")
    files = sorted(path.parent.glob(f"{glob.escape(stem)}.*npz")) if stem else []
    return tuple(file for file in files if _is_named(file, stem))


def _is_named(path: Path, stem: str) -> bool:
    with blaming(path.name):
        meta = read_capture_meta(path)
    return path.stem == stem + (meta.place.name_ending if meta else "")


def is_capture_folder(path: Path) -> bool:
    """And not a folder with a file of sizes for each rank."""
    files = (Source((file,)) for file in path.glob("[!.]*.npz"))
    return path.is_dir() and not all(map(ARRAYS_READER.takes, files))


def with_hosts_joined(groups: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The groups of WORKLOAD arguments, with the folders of one job's hosts put together."""
    joined: list[tuple[str, ...]] = []
    jobs: dict[frozenset[object], tuple[int, set[int]]] = {}  # its position and its ranks
    for group in groups:
        if len(groups) > 1 and is_capture_folder(folder := Path(group[0])) and len(group) == 1:
            with blaming(folder):
                files = _files(folder)
            job = frozenset((file.model, file.place.world_size and file.job.run) for file in files)
            position, ranks = jobs.setdefault(job, (len(joined), set()))
            is_other_host = bool(ranks) and ranks.isdisjoint(file.rank for file in files)
            ranks.update(file.rank for file in files)
            if is_other_host:
                joined[position] += group
                continue
        joined.append(group)
    return joined


def prefixes(groups: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Captures of one name in several folders are several models, named after those folders."""
    folders = {
        group: Path(group[0]).resolve()
        for group in groups
        if len(groups) > 1 and is_capture_folder(Path(group[0]))
    }
    models = [name for path in folders.values() for name in {file.model for file in _files(path)}]
    if len(set(models)) == len(models):
        return {}
    shared = os.path.commonpath([path.parent for path in folders.values()])
    return {
        group: label(file_name(".".join(path.relative_to(shared).parts))) + "."
        for group, path in folders.items()
    }


def _takes_folder(source: Source) -> bool:
    are_its_files = len(source.paths) > 1 and source.path.suffix == ".npz"  # from `written_to`
    return are_its_files or all(map(is_capture_folder, source.paths))


FILE_READER = Reader(
    lambda source: holds_batches(source.path), lambda source, _: source.once(_read_file)
)
FOLDER_READER = Reader(_takes_folder, lambda source, _: source.once(_read_folder))
