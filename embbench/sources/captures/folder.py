"""A capture's folder as one WORKLOAD: a kernel call for each module of each rank."""

import re
from collections import Counter
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.sources.traces.capture_meta import CapturePlace
from embbench.sources.traces.reader import short_name
from embbench.sources.traces.trace_files import read_capture_meta
from embbench.units import listed
from embbench.workload.build import Fields
from embbench.workload.summary import ModelPart
from embbench.workload.values import label

_LISTED_RANKS = 8


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    files = sorted(file for file in source.path.glob("*.npz") if not file.name.startswith("."))
    if not files:
        raise UserError("the folder holds no .npz file of a capture")
    places = {file: _place(file) for file in files}
    # Captures under different names are different models.
    owners = {file: (_model(file, places[file]), places[file].rank or 0) for file in files}
    calls = Counter(owners.values())
    ranks = {rank for _, rank in calls}
    owner = changes.get("owner")
    if owner is not None and owner not in ranks:
        raise UserError(f"--owner: the folder holds no capture of rank {owner}")
    world_sizes = {place.world_size for place in places.values() if place.world_size}
    if len(world_sizes) > 1:
        raise UserError(
            f"it mixes captures of jobs of {listed(list(map(str, sorted(world_sizes))))} ranks"
        )
    notes = _missing_ranks(ranks, max(world_sizes, default=0)) if owner is None else ()

    prefix = f"{changes['name']}." if "name" in changes else ""
    entries = []
    for file in sorted(files, key=lambda file: owners[file]):
        model, rank = owners[file]
        if owner in (None, rank):
            fields = {"name": prefix + short_name(file, places[file]), "trace": str(file)}
            part = ModelPart(prefix + model, rank, calls[model, rank])
            entries.append(
                WorkloadEntry(fields, notes=notes + _missing_modules(part, places[file]), part=part)
            )
    return entries


def _place(file: Path) -> CapturePlace:
    with blaming(file.name):
        meta = read_capture_meta(file)
        if meta is None:
            raise UserError("it is not a capture; give other traces as files")
    in_the_name = re.search(r"\.rank(\d{1,9})$", file.stem)
    if meta.place.rank is None and in_the_name:  # the earliest captures say it nowhere else
        return CapturePlace(rank=int(in_the_name[1]))
    return meta.place


def _model(file: Path, place: CapturePlace) -> str:
    if place.modules is None:  # the earliest captures do not say where the module's path begins
        return label(file.stem.partition(".")[0])
    return label(file.stem.removesuffix(f".rank{place.rank}").removesuffix(f".{place.module}"))


def _missing_modules(part: ModelPart, place: CapturePlace) -> tuple[Note, ...]:
    if part.calls >= (place.modules or 0):
        return ()
    return (
        InputNote.MISSING_MODULES.note(
            rank=part.owner, model=part.model, files=part.calls, modules=place.modules
        ),
    )


def _missing_ranks(ranks: set[int], world_size: int) -> tuple[Note, ...]:
    count = world_size - len(ranks)
    if count <= 0:
        return ()
    first = [
        rank for rank in range(min(world_size, len(ranks) + _LISTED_RANKS)) if rank not in ranks
    ]
    named = ", ".join(map(str, first)) + (", ..." if count > len(first) else "")
    return (InputNote.MISSING_RANKS.note(count=count, world_size=world_size, ranks=named),)


READER = Reader(lambda source: source.path.is_dir(), _read, applies=("owner", "name"))
