"""The WORKLOAD arguments and their flags, as checked workloads."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.sources import trace_files
from embbench.sources.files import file_workloads, finish
from embbench.sources.size_tables import with_size_table
from embbench.system.privacy import scrub
from embbench.workload.build import Fields, parse_fields
from embbench.workload.presets import DEFAULT_PRESET, PRESETS, preset_fields
from embbench.workload.spec import Workload, flag
from embbench.workload.sweeps import combinations, swept_name

_INPUT_SUFFIXES = (*trace_files.SUFFIXES, ".csv", ".tsv", ".toml", ".yaml", ".yml")


@dataclass(frozen=True)
class WorkloadOptions:
    sources: tuple[str, ...] = ()  # presets and files
    overrides: Mapping[str, object] = field(default_factory=dict)  # by workload field
    sweeps: tuple[str, ...] = ()


def load(options: WorkloadOptions) -> list[Workload]:
    workloads = []
    for source in options.sources or [""]:
        for swept in combinations(options.sweeps):
            workloads += _with_swept_values(source, options.overrides, swept)
    name, count = Counter(workload.name for workload in workloads).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} workloads are named {name!r}; each needs a name of its own")
    return workloads


def load_one(options: WorkloadOptions) -> Workload:
    workload, *others = load(options)
    if others:
        raise UserError(
            f"this takes one workload, not {len(others) + 1}; "
            "`embbench run` takes suites and sweeps"
        )
    return workload


def _with_swept_values(
    source: str, overrides: Mapping[str, object], swept: dict[str, str]
) -> list[Workload]:
    if both := sorted(overrides.keys() & swept.keys()):
        raise UserError(f"{flag(both[0])} is both set and swept")
    raw, notes = with_size_table({**overrides, **swept}, Path())
    shown = {name: scrub(value) for name, value in swept.items()}  # a value may be a path
    return [
        replace(
            workload,
            name=swept_name(workload.name, shown),
            swept=tuple(shown.items()) or workload.swept,
            notes=(*notes, *workload.notes),
        )
        for workload in _from_source(source, parse_fields(raw, as_flags=True), bool(swept))
    ]


def _from_source(source: str, changes: Fields, is_swept: bool) -> list[Workload]:
    if not source:
        is_ad_hoc = "batch_sizes" in changes or "features" in changes
        return [finish({} if is_ad_hoc else preset_fields(DEFAULT_PRESET), changes)]
    looks_like_a_file = os.path.exists(source) or re.search(r"/|\.\w+$", source)
    if looks_like_a_file and source not in PRESETS:
        return file_workloads(Path(source), changes, is_swept=is_swept)
    with blaming("WORKLOAD"):
        fields = preset_fields(source)
    return [finish(fields, changes)]


def check_spares_inputs(
    name: str, output: str | Path | None, options: WorkloadOptions, more_inputs: Iterable[str] = ()
) -> None:
    """Refuse an output, given under the flag `name`, that would overwrite an input."""
    if not output or not os.path.isfile(output):
        return
    given = [*options.sources, options.overrides.get("batch_sizes"), *more_inputs]
    inputs = [path for path in given if isinstance(path, str) and os.path.isfile(path)]
    # By its kind too, since a spec can name further files.
    is_input_kind = Path(output).suffix.lower() in _INPUT_SUFFIXES
    if is_input_kind or any(os.path.samefile(path, output) for path in inputs):
        raise UserError(f"{name} {output} would overwrite a workload's file")
