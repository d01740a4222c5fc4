"""The WORKLOAD arguments and their flags, as checked workloads.

Loading flows one way. `readers` picks the reader of an argument, the reader gives entries, and
`overlay` lays the flags over each entry and checks it. A --plan then splits the result.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from embbench.errors import UserError, blaming
from embbench.sources.captures.folder import is_capture_folder, with_hosts_joined, written_to
from embbench.sources.entries import Reading, Source, WorkloadEntry
from embbench.sources.kineto.files import of_one_profile
from embbench.sources.overlay import workloads_of
from embbench.sources.plans import joined_modules, owned_parts
from embbench.sources.readers import reader_for
from embbench.sources.sizes.files import of_one_job, with_size_table
from embbench.system.privacy import file_name, without_folders_of_user
from embbench.workload.build import Fields, parse_fields
from embbench.workload.presets import DEFAULT_PRESET, PRESETS, preset_fields
from embbench.workload.spec import Workload, flag
from embbench.workload.sweeps import check_swept_so_far, combinations, swept_name
from embbench.workload.values import label


@dataclass(frozen=True)
class WorkloadOptions:
    sources: tuple[str, ...] = ()  # presets and files
    overrides: Mapping[str, object] = field(default_factory=dict)  # by workload field
    sweeps: tuple[str, ...] = ()
    plan: str | None = None  # splits each workload into what the ranks own
    reading: Reading = Reading()
    is_for_ranks: bool = False  # a plan follows, so a capture's files are joined as for `plan`


def load(options: WorkloadOptions) -> list[Workload]:
    loaded = []
    swept_count = 0
    for arguments in _grouped(options) or [("",)]:
        own = []
        for swept in combinations(options.sweeps):
            calls = _with_swept_values(arguments, options, swept)
            own += calls
            if swept:  # a model counts once, however many kernel calls it makes
                swept_count += len({call.part.model if call.part else call.name for call in calls})
                check_swept_so_far(swept_count)
        loaded.append((arguments[0], own))
    workloads = _told_apart(loaded)
    if not workloads:
        raise UserError("--owner: that rank owns no table, or none with any bags")
    if len({workload.name for workload in workloads}) < len(workloads):
        # Two plans name their kernel calls alike, and the model's name tells them apart.
        workloads = [
            replace(call, name=f"{call.part.model}.{call.name}") if call.part else call
            for call in workloads
        ]
    name, count = Counter(workload.name for workload in workloads).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} workloads are named {name!r}; each needs a name of its own")
    return workloads


def _grouped(options: WorkloadOptions) -> list[tuple[str, ...]]:
    groups = of_one_profile([(argument,) for argument in options.sources])
    return with_hosts_joined(of_one_job(groups, options.reading))


def _told_apart(loaded: list[tuple[str, list[Workload]]]) -> list[Workload]:
    """Captures of one name in several folders are several models, named after those folders."""
    folders = {
        argument: {call.part.model for call in calls if call.part}
        for argument, calls in loaded
        if argument and is_capture_folder(Path(argument))
    }
    uses = Counter(model for models in folders.values() for model in models)
    is_ambiguous = max(uses.values(), default=0) > 1
    workloads = []
    for argument, calls in loaded:
        for call in calls:
            if is_ambiguous and argument in folders and call.part:
                shared = os.path.commonpath([Path(name).resolve().parent for name in folders])
                prefix = label(
                    file_name(".".join(Path(argument).resolve().relative_to(shared).parts))
                )
                part = replace(call.part, model=f"{prefix}.{call.part.model}")
                call = replace(call, name=f"{prefix}.{call.name}", part=part)
            workloads.append(call)
    return workloads


def load_model(options: WorkloadOptions) -> list[Workload]:
    """One workload, or the kernel calls of one model."""
    workloads = _load_one_source(options)
    # A report of `explain` ends with one of its workloads again, in the other layout.
    *others, last = workloads
    if any(last.name == swept_name(other.name, {"layout": last.layout}) for other in others):
        workloads = others
    if not all(workload.part for workload in workloads):
        _check_just_one(workloads)
    return workloads


def load_for_ranks(options: WorkloadOptions) -> Workload:
    """One workload, whose tables a plan is to place. A planner's modules are placed together."""
    return _as_one(_load_one_source(replace(options, plan=None, is_for_ranks=True)))


def _load_one_source(options: WorkloadOptions) -> list[Workload]:
    if (count := len(_grouped(options))) > 1:
        raise UserError(
            f"this command takes one WORKLOAD, or one job's logs or profiles, but got {count}; "
            "`embbench run` takes several"
        )
    return load(options)


def _as_one(workloads: list[Workload]) -> Workload:
    is_one_plan = all(workload.is_whole_model and not workload.swept for workload in workloads)
    if is_one_plan and len(workloads) > 1:
        return joined_modules(workloads)
    _check_just_one(workloads)
    return workloads[0]


def _check_just_one(workloads: list[Workload]) -> None:
    if len(workloads) > 1:
        raise UserError(
            f"this command takes one workload, not {len(workloads)}; `embbench run` takes suites "
            "and sweeps"
        )


def _with_swept_values(
    arguments: tuple[str, ...], options: WorkloadOptions, swept: dict[str, str]
) -> list[Workload]:
    overrides = options.overrides
    if both := sorted(overrides.keys() & swept.keys()):
        raise UserError(f"{flag(both[0])} is both set and swept")
    given = {**overrides, **swept}
    raw, notes = with_size_table(given, Path(), options.reading)
    shown = {
        name: without_folders_of_user(value) for name, value in swept.items()
    }  # a value may be a path
    changes = parse_fields(raw, as_flags=True)
    owner = changes.pop("owner", None) if options.plan else None
    is_for_a_plan = bool(options.plan) or options.is_for_ranks
    is_from_a_file = raw.get("batch_sizes") is not given.get("batch_sizes")
    if arguments == ("",) and is_from_a_file:
        workloads = list(workloads_of(WorkloadEntry({}, has_sizes_alone=True), changes))
    else:
        workloads = _from_arguments(arguments, options.reading, changes, bool(swept), is_for_a_plan)
    if options.plan:
        workloads = owned_parts(_as_one(workloads), options.plan, owner)
    return [
        replace(
            workload,
            name=swept_name(without_folders_of_user(workload.name), shown),
            swept=tuple(shown.items()) or workload.swept,
            notes=(*notes, *workload.notes),
        )
        for workload in workloads
    ]


def _from_arguments(
    arguments: tuple[str, ...],
    reading: Reading,
    changes: Fields,
    is_swept: bool,
    is_for_a_plan: bool,
) -> list[Workload]:
    if len(arguments) == 1 and arguments[0] not in PRESETS and not os.path.exists(arguments[0]):
        arguments = tuple(map(str, written_to(Path(arguments[0])))) or arguments
    if len(arguments) > 1:
        paths = tuple(Path(os.path.abspath(argument)) for argument in arguments)
        return _from_source(Source(paths, reading), changes, is_swept, is_for_a_plan)
    (argument,) = arguments
    looks_like_a_file = os.path.exists(argument) or re.search(r"/|\.\w+$", argument)
    if looks_like_a_file and argument not in PRESETS:
        return _from_source(Source((Path(argument),), reading), changes, is_swept, is_for_a_plan)
    is_ad_hoc = not argument and ("batch_sizes" in changes or "features" in changes)
    with blaming("WORKLOAD"):
        fields = {} if is_ad_hoc else preset_fields(argument or DEFAULT_PRESET)
    workloads = list(workloads_of(WorkloadEntry(fields), changes))
    if is_ad_hoc and changes.keys() <= {"batch_sizes", "step_sizes"}:  # typed, with no other flag
        return [replace(workloads[0], assumed=("rows", "dim", "bag_size", "zipf"))]
    return workloads


def _from_source(
    source: Source, changes: Fields, is_swept: bool, is_for_a_plan: bool
) -> list[Workload]:
    with blaming(source.place):
        reader = reader_for(source, is_for_a_plan=is_for_a_plan)
        entries = reader.read(source, changes)
    changes = {name: value for name, value in changes.items() if name not in reader.applies}
    workloads: list[Workload] = []
    for entry in entries:
        if is_swept:  # --sweep replaces the file's own sweeps
            entry = replace(entry, sweeps=())
        errors_name_the_file = entry.fields.get("trace") == str(source.place)
        with nullcontext() if errors_name_the_file else blaming(source.place):
            workloads += workloads_of(entry, changes)
            if entry.sweeps:
                check_swept_so_far(len(workloads))
    return workloads
