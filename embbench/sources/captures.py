"""Traces and captures as a WORKLOAD.

A capture has a file for each call that a rank makes in a step, and its folder gives an entry for
each of those files. They are replayed as they were recorded. Only for another plan, or to describe
the model, are they joined into whole tables.
"""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.lists import grouped, listed, listed_up_to
from embbench.notes import InputNote, Note, check_whole
from embbench.sources.entries import (
    Reader,
    Source,
    WorkloadEntry,
    joined_by_job,
    missing_ranks,
    named_after,
)
from embbench.sources.sizes.files import ARRAYS_READER
from embbench.sources.traces.archives import holds_batches
from embbench.sources.traces.capture_file import CaptureFile
from embbench.sources.traces.capture_meta import KIND_TAG, read_capture_meta
from embbench.sources.traces.joined import JoinedCapture
from embbench.sources.traces.trace import SavedBatches, Trace
from embbench.system.privacy import file_name
from embbench.workload.summary import ModelPart
from embbench.workload.values import label


def open_trace(path: str | Path, files: Sequence[str] = ()) -> Trace:
    """A workload's `trace`, which is a folder if it has `trace_files`."""
    path = Path(path)
    if files:
        return JoinedCapture(path, [CaptureFile(path / name) for name in files])
    return _trace_in(Source((path,)))


def _trace_in(source: Source) -> Trace:
    path = source.path
    return CaptureFile(path) if read_capture_meta(path) else SavedBatches(path, source.saved)


def _entry(trace: Trace, prefix: str = "") -> WorkloadEntry:
    name = prefix + named_after(trace.path)
    if isinstance(trace, CaptureFile) and trace.place.module:
        name = name.replace(f".{trace.place.module}", f".{trace.place.short_module}")
    return WorkloadEntry({"name": name, "trace": str(trace.path)}, trace=trace)


def _files(*places: Path) -> list[CaptureFile]:
    paths = (sorted(place.glob("[!.]*.npz")) if place.is_dir() else [place] for place in places)
    return [CaptureFile(path) for of_place in paths for path in of_place]


def _read_folder(source: Source) -> list[WorkloadEntry]:
    """Captures under different names are different models."""
    every = sorted(_files(*source.paths), key=lambda file: (file.capture_name, file.rank))
    by_name = grouped(every, lambda file: source.prefix + file.capture_name)
    return [entry for name, files in by_name.items() for entry in _calls(source, name, files)]


def _calls(source: Source, model: str, files: list[CaptureFile]) -> Iterator[WorkloadEntry]:
    last_run = _of_the_last_run(files)
    # Validation is no part of a step, so its files count only where nothing trained.
    calls = [file for file in last_run if file.job.trains] or last_run
    notes = [*_missing_calls(model, last_run, calls), *_missing_ranks(last_run, calls)]
    if any(file.ended_early for file in calls):
        notes.append(InputNote.ENDED_EARLY.note())
    shortest, longest = (extreme(calls, key=lambda file: file.end) for extreme in (min, max))
    if shortest.end < longest.end:
        notes.append(
            InputNote.FILES_END_APART.note(
                steps=shortest.end, file=shortest.path.name, most=longest.end
            )
        )
    if earlier := [file.path.name for file in files if file not in last_run]:
        notes.append(InputNote.EARLIER_CAPTURE.note(files=listed(earlier, "files")))

    @cache
    def joined() -> WorkloadEntry:
        check_whole(notes, "a plan")
        folder = source.place
        whole = JoinedCapture(folder, calls)
        names = tuple(str(file.path.relative_to(folder)) for file in calls)
        fields = {"name": model, "trace": str(folder), "trace_files": names}
        return WorkloadEntry(fields, notes=tuple(notes), trace=whole, model=whole.as_model())

    for file in calls:
        yield replace(
            _entry(file, source.prefix),
            notes=tuple(notes),
            part=ModelPart(model, file.rank),
            joined=joined if file.meta.job or len(calls) > 1 else None,
        )


def _of_the_last_run(files: list[CaptureFile]) -> list[CaptureFile]:
    def run_key(file: CaptureFile) -> int | None:
        """Ranks that share no token each have a last run."""
        return None if file.shared_run is not None else file.place.rank

    in_order = sorted(files, key=lambda file: file.job.started_ns)
    last_runs = {run_key(file): file.job.run for file in in_order}
    if None in last_runs:  # one run wrote all the ranks, and replaces or is replaced by the others
        is_last = run_key(in_order[-1]) is None
        last_runs = {key: run for key, run in last_runs.items() if (key is None) == is_last}
    return [file for file in files if last_runs.get(run_key(file)) == file.job.run]


def _missing_calls(
    model: str, files: list[CaptureFile], calls: list[CaptureFile]
) -> Iterator[Note]:
    """`files` are those of one run, and `calls` those among them that make up a step."""
    is_validation = all(file.place.tag.startswith("eval") for file in calls)
    found = {(file.rank, file.place.call_name(file.place.tag)) for file in calls}
    for rank, of_rank in grouped(files, lambda file: file.rank).items():
        places = [file.place for file in of_rank]
        # Before 0.4, files list no calls. But only a module that trained has a file tagged eval.
        expected = {place.call_name("") for place in places if place.tag == "eval"}
        expected.update(*(file.job.calls for file in of_rank))
        lacking = [name for name in sorted(expected) if (rank, name) not in found]
        modules = places[0].modules or 0
        if lacking and not is_validation:
            what = f"the calls of {listed_up_to(lacking)}"
        elif (count := modules - len({place.module for place in places})) > 0:
            what = f"{count} of its {modules} modules"
        else:
            continue
        yield InputNote.MISSING_MODULES.note(rank=rank, model=model, what=what)


def _missing_ranks(files: list[CaptureFile], calls: list[CaptureFile]) -> list[Note]:
    world_sizes = sorted({file.place.world_size for file in files if file.place.world_size})
    if len(world_sizes) > 1:
        raise UserError(f"it mixes captures of jobs of {listed(world_sizes)} ranks")
    ranks = {file.rank for file in files}.union(files[0].place.idle_ranks)
    world_size = max(world_sizes, default=0)
    if not world_size and files[0].place.rank is not None:
        # A job has at least the ranks whose samples a call got.
        world_size = max(max(ranks) + 1, *(file.steps.sizes.shape[2] for file in calls))
    return missing_ranks(ranks, world_size)


def written_to(path: Path) -> tuple[str, ...]:
    """The files of a capture that was given this path, and added modules and ranks to its name.

    A file of that very name stands for itself, unless its module made calls of another kind too.
    """
    stem = path.name.removesuffix(".npz")
    files = sorted(path.parent.glob(f"{glob.escape(stem)}.*npz")) if stem else []
    has_other_kinds = path in files and any(KIND_TAG.search(file.stem) for file in files)
    if path.exists() and not has_other_kinds:
        return ()
    named = []
    for file in files:
        with blaming(file.name):
            meta = read_capture_meta(file)
        if file.stem == stem + (meta.place.name_ending if meta else ""):
            named.append(str(file))
    return tuple(named)


def is_capture_folder(path: Path) -> bool:
    """And not a folder with a file of sizes for each rank."""
    files = (Source((file,)) for file in path.glob("[!.]*.npz"))
    return path.is_dir() and not all(map(ARRAYS_READER.takes, files))


def with_hosts_joined(groups: Sequence[tuple[str, ...]]) -> list[tuple[tuple[str, ...], str]]:
    """The groups of WORKLOAD arguments, with the folders of one job's hosts put together.

    Captures of one name in other folders are several models, so each group comes with a prefix.
    """
    files = {}
    for name, *_ in groups if len(groups) > 1 else ():
        if is_capture_folder(Path(name)):
            with blaming(name):
                files[name] = _files(Path(name))

    def runs(folder: str) -> frozenset[object]:
        return frozenset((f.capture_name, f.shared_run) for f in files[folder])

    def are_hosts(folders: list[str]) -> bool:
        ranks = [rank for folder in folders for rank in {file.rank for file in files[folder]}]
        return len(set(map(runs, folders))) == 1 and len(set(ranks)) == len(ranks)

    groups, prefixes = joined_by_job(groups, list(files), are_hosts, runs), {}
    folders = {group: Path(group[0]).resolve() for group in groups if group[0] in files}
    names = [name for group in folders for name in {file.capture_name for file in files[group[0]]}]
    if len(set(names)) < len(names):
        shared = os.path.commonpath([path.parent for path in folders.values()])
        for group, path in folders.items():
            prefixes[group] = label(file_name(".".join(path.relative_to(shared).parts))) + "."
    return [(group, prefixes.get(group, "")) for group in groups]


def _takes_folder(source: Source) -> bool:
    are_its_files = len(source.paths) > 1 and source.path.suffix == ".npz"  # from `written_to`
    return are_its_files or all(map(is_capture_folder, source.paths))


FILE_READER = Reader(
    lambda source: holds_batches(source.path), lambda source, _: [_entry(source.once(_trace_in))]
)
FOLDER_READER = Reader(_takes_folder, lambda source, _: source.once(_read_folder))
