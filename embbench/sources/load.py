"""The WORKLOAD arguments and flags, as checked workloads."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming
from embbench.sources import trace_files
from embbench.sources.files import file_workloads, finish
from embbench.sources.size_tables import with_size_table
from embbench.system.privacy import scrub
from embbench.workload.build import Fields, parse_fields
from embbench.workload.presets import DEFAULT_PRESET, PRESETS, preset_fields
from embbench.workload.spec import FIELDS, Workload, flag
from embbench.workload.sweeps import combinations, swept_name


def load_workloads(sources: Sequence[str], flags: dict[str, Any]) -> list[Workload]:
    _check_outputs_spare_inputs(sources, flags)
    typed = {name: flags[name] for name in FIELDS if flags.get(name) is not None}
    workloads = []
    for source in sources or [""]:
        for swept in combinations(flags.get("sweeps", ())):
            if both := sorted(typed.keys() & swept.keys()):
                raise UserError(f"{flag(both[0])} is both set and swept")
            raw, notes = with_size_table(typed | swept, Path())
            shown = {field: scrub(value) for field, value in swept.items()}  # a value may be a path
            workloads += [
                replace(
                    one,
                    name=swept_name(one.name, shown),
                    swept=tuple(shown.items()),
                    notes=(*notes, *one.notes),
                )
                for one in _from_source(source, parse_fields(raw, as_flags=True))
            ]
    name, count = Counter(workload.name for workload in workloads).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} workloads are named {name!r}; each needs a name of its own")
    return workloads


def load_one_workload(source: str | None, flags: dict[str, Any]) -> Workload:
    workload, *others = load_workloads([source] if source else [], flags)
    if others:
        raise UserError(
            f"this takes one workload, not {len(others) + 1}; `embbench run` takes suites and sweeps"
        )
    return workload


def _from_source(source: str, changes: Fields) -> list[Workload]:
    if not source:
        is_ad_hoc = "batch_sizes" in changes or "features" in changes
        return [finish({} if is_ad_hoc else preset_fields(DEFAULT_PRESET), changes)]
    if source not in PRESETS and (os.path.exists(source) or re.search(r"/|\.\w+$", source)):
        return file_workloads(Path(source), changes)
    with blaming("WORKLOAD"):
        fields = preset_fields(source)
    return [finish(fields, changes)]


def _check_outputs_spare_inputs(sources: Sequence[str], flags: dict[str, Any]) -> None:
    given = [*sources, flags.get("batch_sizes"), flags.get("plan")]
    inputs = [path for path in given if isinstance(path, str) and os.path.isfile(path)]
    for name, output in (("-o", flags.get("output")), ("--trace", flags.get("trace_file"))):
        if output and os.path.isfile(output):
            # By its kind too, since a spec can name further files.
            is_input_kind = Path(output).suffix.lower() in (
                *trace_files.SUFFIXES,
                ".csv",
                ".tsv",
                ".toml",
                ".yaml",
                ".yml",
            )
            if is_input_kind or any(os.path.samefile(path, output) for path in inputs):
                raise UserError(f"{name} {output} would overwrite a workload's file")
