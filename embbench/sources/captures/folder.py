"""A capture's folder as one WORKLOAD: a workload for each call that a rank makes in a step.

For a plan to place its tables, it is read as one workload instead, which joins those calls.
"""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.sources.traces.capture_file import CaptureFile
from embbench.sources.traces.capture_meta import CapturedJob, CapturePlace
from embbench.sources.traces.captured_steps import step_of_job
from embbench.sources.traces.joined_tables import ranks_of
from embbench.sources.traces.reader import short_name
from embbench.sources.traces.trace_files import holds_sizes_alone, read_calls, read_capture_meta
from embbench.system.privacy import file_name
from embbench.units import first_few, listed, listed_up_to
from embbench.workload.build import Fields
from embbench.workload.draws import Ints
from embbench.workload.summary import ModelPart
from embbench.workload.values import label

_LISTED_RANKS = 8
_NEARLY_ALL = 0.9  # of the steps; a killed job's files end a few steps apart


@dataclass(frozen=True)
class _File:
    path: Path
    place: CapturePlace
    job: CapturedJob
    model: str  # captures under different names are different models

    @property
    def rank(self) -> int:
        return self.place.rank or 0

    @cached_property
    def calls(self) -> Ints:
        with blaming(self.path.name):
            return read_calls(self.path)


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    files, notes = _last_run(source, changes.get("owner"))
    trained = {file.model for file in files if file.job.trains}
    by_model = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.model, not file.job.trains, file.rank)):
        if file.job.trains or file.model not in trained:
            by_model[file.model].append(file)
        elif "step" not in changes:  # which names a step of training
            by_model[f"{file.model}.eval"].append(file)
    return [
        replace(entry, notes=notes + entry.notes)
        for model, own in by_model.items()
        for entry in _entries(model, own, changes)
    ]


def _last_run(source: Source, owner: int | None) -> tuple[list[_File], tuple[Note, ...]]:
    every_file = [file for place in source.paths for file in _files(place)]
    files = [file for file in every_file if _is_of_the_last_run(file, every_file)]
    return files, _notes_on(files, every_file, owner)


def _read_joined(source: Source, changes: Fields) -> list[WorkloadEntry]:
    """The calls that train, if there are any."""
    files, notes = _last_run(source, None)
    if len(files) == 1 and files[0].place.rank is None and not files[0].job.steps:
        return _read(source, changes)  # an early capture of one module, with nothing to join
    files = [file for file in files if file.job.trains] or files
    _check_one_model(files)
    _check_every_rank(files)
    notes += tuple(filter(None, (_missing_modules(file, files) for file in files)))
    for file in files:
        if "call" in file.place.tag:
            raise UserError(
                f"{file.path.name} is a further call of its module in the same step, and a plan "
                "makes one call; to reshard the first calls, copy the folder without such files"
            )
    names = tuple(str(file.path.relative_to(source.place)) for file in files)
    fields = {"name": files[0].model, "trace": str(source.place), "trace_files": names}
    return [WorkloadEntry(fields, notes=notes)]


def _check_one_model(files: list[_File]) -> None:
    if len(models := sorted({file.model for file in files})) > 1:
        raise UserError(
            f"a plan places one model, and the folder holds {listed_up_to(models)}; "
            "give each a folder of its own"
        )


def _check_every_rank(files: list[_File]) -> None:
    place = files[0].place
    if place.rank is None:  # one process held every table
        return
    # Without a process group, only the matrix says how many ranks the job had.
    world_size = place.world_size or ranks_of([CaptureFile.read(file.path) for file in files])
    if missing := _missing_ranks(files, world_size):
        raise UserError(f"{missing[0].text} A plan needs the tables of every rank")


def _missing_modules(file: _File, files: list[_File]) -> Note | None:
    """`files` are those of its model."""
    found = len({other.place.module for other in files if other.rank == file.rank})
    if found >= (file.place.modules or 0):
        return None
    counts = {"files": found, "modules": file.place.modules}
    return InputNote.MISSING_MODULES.note(0, rank=file.rank, model=file.model, **counts)


def _entries(model: str, files: list[_File], changes: Fields) -> Iterator[WorkloadEntry]:
    prefix = f"{changes['name']}." if "name" in changes else ""
    missing = {file.path: _missing_modules(file, files) for file in files if model == file.model}
    files = [file for file in files if changes.get("owner") in (None, file.rank)]
    fields: Fields = {}
    if "step" in changes and files:
        complete = min(file.job.steps for file in files)
        each = [(file.rank, file.calls) for file in files]
        fields["step"] = number = step_of_job(each, changes["step"], complete)
        files = [file for file in files if number in file.calls[file.calls[:, 2] > 0, 0]]
    calls = Counter(file.rank for file in files)
    for file in files:
        name = prefix + short_name(file.path, file.place)
        notes = [note] if (note := missing.get(file.path)) else []
        if not fields and file.job.steps and len(file.calls) < _NEARLY_ALL * file.job.steps:
            counts = {"calls": len(file.calls), "steps": file.job.steps}
            notes.append(InputNote.SELDOM_CALLED.note(0, name=name, **counts))
        yield WorkloadEntry(
            fields | {"name": name, "trace": str(file.path)},
            notes=tuple(notes),
            part=ModelPart(prefix + model, file.rank, calls[file.rank]),
        )


def _files(place: Path) -> list[_File]:
    if not place.is_dir():
        return [_file(place)]
    paths = sorted(path for path in place.glob("*.npz") if not path.name.startswith("."))
    return list(map(_file, paths))


def written_to(path: Path) -> tuple[Path, ...]:
    """The files of a capture that was given this path, and added modules and ranks to its name."""
    stem = path.name.removesuffix(".npz")
    files = sorted(path.parent.glob(f"{glob.escape(stem)}.*npz")) if stem else []
    return tuple(file for file in files if _is_named(file, stem))


def _is_named(path: Path, stem: str) -> bool:
    with blaming(path.name):
        meta = read_capture_meta(path)
    return path.stem == stem + (meta.place.name_ending if meta else "")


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
    return _File(path, place, meta.job or CapturedJob(), label(model))


def _is_of_the_last_run(file: _File, files: list[_File]) -> bool:
    def shares_a_token(other: _File) -> bool:
        """Ranks without a process group cannot agree on one."""
        are_apart = all(
            at.rank is not None and not at.world_size for at in (file.place, other.place)
        )
        return other.model == file.model and (other.rank == file.rank or not are_apart)

    last = max(filter(shares_a_token, files), key=lambda other: other.job.started_ns)
    return file.job.run == last.job.run


def _notes_on(files: list[_File], every_file: list[_File], owner: int | None) -> tuple[Note, ...]:
    ranks = {file.rank for file in files}
    if owner is not None and owner not in ranks:
        raise UserError(f"--owner: the folder holds no capture of rank {owner}")
    world_sizes = {file.place.world_size for file in files if file.place.world_size}
    if len(world_sizes) > 1:
        raise UserError(
            f"it mixes captures of jobs of {listed(list(map(str, sorted(world_sizes))))} ranks"
        )
    notes = _missing_ranks(files, max(world_sizes, default=0)) if owner is None else ()
    paths = {file.path for file in files}
    if earlier := [file.path.name for file in every_file if file.path not in paths]:
        notes += (InputNote.EARLIER_CAPTURE.note(files=listed(earlier, "files")),)
    return notes


def _missing_ranks(files: list[_File], world_size: int) -> tuple[Note, ...]:
    ranks = {file.rank for file in files}.union(files[0].place.idle_ranks)
    count = world_size - len(ranks)
    if count <= 0:
        return ()
    missing = (rank for rank in range(world_size) if rank not in ranks)
    named = first_few(list(islice(missing, _LISTED_RANKS + 1)), _LISTED_RANKS)
    return (InputNote.MISSING_RANKS.note(count=count, world_size=world_size, ranks=named),)


def is_capture_folder(path: Path) -> bool:
    return path.is_dir() and not all(map(holds_sizes_alone, path.glob("[!.]*.npz")))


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


def _takes(source: Source) -> bool:
    are_its_files = len(source.paths) > 1 and source.path.suffix == ".npz"  # from `written_to`
    return are_its_files or all(map(is_capture_folder, source.paths))


READER = Reader(_takes, _read, ("owner", "name", "step"))
JOINING_READER = Reader(READER.takes, _read_joined)
