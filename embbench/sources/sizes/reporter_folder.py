"""The folder that FBGEMM's params reporter fills, with a config for each module and step."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from embbench.errors import UserError, blaming
from embbench.notes.inputs import InputNote
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.sources.fbgemm_config import reader as config
from embbench.workload.build import Fields, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.steps import StepSizes, check_steps, choose_steps

_FILE_NAME = re.compile(r"(tbe-.*)-config-estimation-(\d{1,15})\.json(?:\.gz)?")
_TABLE_FIELDS = ("feature_tables", "rows", "dim")


def _modules(folder: Path) -> dict[str, dict[int, Path]]:
    modules: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in sorted(folder.rglob("tbe-*")):
        if named := _FILE_NAME.fullmatch(file.name):
            module = ".".join([*file.parent.relative_to(folder).parts, named[1]])
            modules[module][int(named[2])] = file
    return {module: dict(sorted(files.items())) for module, files in modules.items()}


def _takes(source: Source) -> bool:
    return source.path.is_dir() and bool(_modules(source.path))


def _read(source: Source, changes: Fields) -> list[WorkloadEntry]:
    return [_module(source, name, files, changes) for name, files in _modules(source.path).items()]


def _module(folder: Source, name: str, files: dict[int, Path], changes: Fields) -> WorkloadEntry:
    """The sizes are every step's. The bags and the skew are those of one step."""
    paths = list(files.values())
    first = _step(folder, paths[0], changes).fields
    check_steps(len(paths), *np.shape(first["batch_sizes"]))
    matrices: list[Ints] = []
    bag_sizes, is_fixed = [], True
    for path in paths:
        fields = _step(folder, path, changes).fields
        if any(fields[key] != first[key] for key in _TABLE_FIELDS):
            raise UserError(f"{path.name} has other tables than {paths[0].name}")
        # The ranks take turns at the rest of an even split, or rank 0 would seem the busiest.
        matrices.append(np.roll(fields["batch_sizes"], len(matrices), axis=1))
        bag_sizes.append(fields["bag_size"])
        is_fixed &= "layout" in fields
    lookups = np.rint(np.array(matrices) * np.array(bag_sizes)[:, :, None]).astype(np.int64)
    job = StepSizes.checked(matrices, list(files), None if "bag_size" in changes else lookups)
    position = job.position_of(choose_steps(job, changes, changes.get("bag_size", (1.0,))).typical)
    entry = _step(folder, paths[position], changes)
    fields = {key: value for key, value in entry.fields.items() if is_fixed or key != "layout"}
    return replace(
        entry,
        fields=fields | parse_fields({"name": name, "batch_sizes": job}),
        notes=(*entry.notes, InputNote.BAGS_OF_ONE_STEP.note(step=job.numbers[position])),
    )


def _one_file(folder: Source, path: Path) -> Source:
    return Source((path,))


def _step(folder: Source, path: Path, changes: Fields) -> WorkloadEntry:
    source = folder.once(_one_file, path)
    with blaming(path.name):
        entries = config.READER.read(source, changes) if config.READER.takes(source) else []
        if not entries or "batch_sizes" not in entries[0].fields:
            raise UserError("it is not a config with batch sizes, as FBGEMM's reporter writes")
    return entries[0]


READER = Reader(_takes, _read)
