"""The WORKLOAD arguments and flags, as checked workloads."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from embbench.cli.options import Flags
from embbench.errors import UserError, blaming
from embbench.sources.files import file_workloads, finish
from embbench.sources.size_tables import with_size_table
from embbench.workload.build import Fields, parse_fields
from embbench.workload.presets import DEFAULT_PRESET, PRESETS, preset_fields
from embbench.workload.spec import SETTINGS, Workload, flag
from embbench.workload.sweeps import combinations, swept_name


def load_workloads(sources: Sequence[str], flags: Flags) -> list[Workload]:
    _check_output_spares_inputs([*sources, flags.get("batch_sizes")], flags.get("output"))
    typed = {name: flags[name] for name in SETTINGS if flags.get(name) is not None}
    workloads = []
    for source in sources or [""]:
        for swept in combinations(flags.get("sweeps", ())):
            if both := sorted(typed.keys() & swept.keys()):
                raise UserError(f"{flag(both[0])} is both set and swept")
            raw, notes = with_size_table(typed | swept, Path())
            workloads += [
                replace(one, name=swept_name(one.name, swept), swept=tuple(swept.items()), notes=(*notes, *one.notes))
                for one in _from_source(source, parse_fields(raw, as_flags=True))
            ]
    name, count = Counter(workload.name for workload in workloads).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} workloads are named {name!r}; each needs a name of its own")
    return workloads


def load_one_workload(source: str | None, flags: Flags) -> Workload:
    workload, *others = load_workloads([source] if source else [], flags)
    if others:
        raise UserError(f"this takes one workload, not {len(others) + 1}; `embbench run` takes suites and sweeps")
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


def _check_output_spares_inputs(inputs: list[str | None], output: str | None) -> None:
    if (
        output
        and os.path.isfile(output)
        and any(i and os.path.isfile(i) and os.path.samefile(i, output) for i in inputs)
    ):
        raise UserError(f"-o {output} would overwrite the file that the workload comes from")
