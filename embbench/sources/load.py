"""The WORKLOAD arguments and their flags, as checked workloads.

    file --reader--> entries --Chosen--------> a workload for each call that the file holds
                             --chosen_model--> a Model --calls_of--> a workload for each call

The second way is taken under a plan, and for planner statistics, which hold whole tables. A file is
read once, whatever is swept.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from embbench.errors import UserError, blaming
from embbench.notes import InputNote, Note
from embbench.sources import captures, fbgemm_config, reports, specs
from embbench.sources.choose import Chosen, chosen_model
from embbench.sources.entries import Reader, Source, WorkloadEntry
from embbench.sources.kineto import reader as kineto
from embbench.sources.kineto.calls import of_one_profile
from embbench.sources.options import WorkloadOptions
from embbench.sources.planner import reader as planner
from embbench.sources.plans import plan_of
from embbench.sources.sizes import files as size_files
from embbench.sources.sizes.files import of_one_job, with_size_table
from embbench.sources.traces.joined import JoinedCapture
from embbench.sources.traces.trace import Trace
from embbench.system.privacy import without_folders_of_user
from embbench.workload.build import parse_fields
from embbench.workload.model import ABBREVIATIONS, Model, Plan, calls_of
from embbench.workload.presets import DEFAULT_PRESET, PRESETS, preset_fields
from embbench.workload.spec import Fields, Workload, field_name, flag
from embbench.workload.sweeps import check_swept, combinations, swept_name
from embbench.workload.values import distinct_names, dotted

# The first that takes a source reads it, so a narrow reader goes above a broad one.
_READERS = (
    size_files.ARRAYS_READER,  # .npy, and a .pt or .npz of sizes alone
    captures.FOLDER_READER,  # a capture's folder or files, or the folders of one job's hosts
    fbgemm_config.FOLDER_READER,
    kineto.FILES_READER,  # several profiles, or their folder
    size_files.FILES_READER,  # any other folder, several files of one job, and Parquet
    captures.FILE_READER,  # .pt, .pt.gz and .npz; the readers below see only text files
    kineto.READER,
    planner.READER,
    size_files.READER,  # a matrix in a document, and any text that is no document
    reports.READER,
    fbgemm_config.READER,
    specs.READER,  # any other document
)


class Loader:
    """Holds what it has read, so that more can be asked of the same files."""

    def __init__(self, options: WorkloadOptions) -> None:
        self._options = options
        self._last_asked: object = None
        groups = of_one_profile([(argument,) for argument in options.sources or [""]])
        groups = of_one_job(groups, options.reading)
        prefixed = captures.with_hosts_joined(groups)
        self._sources = [_Argument(group, options, prefix) for group, prefix in prefixed]
        raw, self._notes = with_size_table(dict(options.overrides), Path(), options.reading)
        self._flags = parse_fields(raw, as_flags=True)

    def workloads(self) -> list[Workload]:
        workloads, swept_count = [], 0
        for source in self._sources:
            for swept in combinations(self._options.sweeps):
                workloads += (calls := self._with_swept_values(source, swept))
                if swept:  # a model counts once, however many kernel calls it makes
                    swept_count += len({call.part.model or call.name for call in calls})
                    check_swept(swept_count)
        if not workloads:
            raise UserError("--owner: that rank owns no table, or none with any bags")
        if len({workload.name for workload in workloads}) < len(workloads):
            # Two plans name their kernel calls alike, and the model's name tells them apart.
            workloads = [
                replace(call, name=dotted(call.part.model, call.name)) for call in workloads
            ]
        name, count = Counter(workload.name for workload in workloads).most_common(1)[0]
        if count > 1:
            raise UserError(f"{count} workloads are named {name!r}; each needs a name of its own")
        return workloads

    def one_source(self) -> "Loader":
        if (count := len(self._sources)) > 1:
            raise UserError(
                f"this command takes one WORKLOAD, or one job's logs or profiles, but got {count}; "
                "`embbench run` takes several"
            )
        return self

    def planned_model(self) -> tuple[Model, str, Plan]:
        """The one model, and the plan's name and shards."""
        (source,), sweep = self.one_source()._sources, combinations(self._options.sweeps)
        _check_just_one(len(sweep))
        flags, notes = self._flags_with(sweep[0])
        model = self._model(source, flags)
        whole = replace(model.whole, notes=(*notes, *model.whole.notes))
        return replace(model, whole=whole), *plan_of(model, self._options.plan)

    def captured_models(self) -> Iterator[tuple[str, WorkloadEntry]]:
        """The name and an entry of each captured model whose calls can be joined."""
        if not (self._options.plan or self._options.sweeps or "owner" in self._flags):
            for source in self._sources:
                entries = source.entries(self._flags)
                name = self._flags.get("name")
                yield from {
                    dotted(name, entry.part.model): entry for entry in entries if entry.joined
                }.items()

    def described_whole(self, entry: WorkloadEntry, step: int) -> Model:
        """With each feature once, however many tables read it. `step` is what --step has chosen for
        its calls.
        """
        assert entry.joined
        whole, flags = entry.joined(), dict(self._flags)
        assert isinstance(whole.trace, JoinedCapture)
        if "step" in flags:
            flags["step"] = step
        if wanted := flags.get("select_features"):
            flags["select_features"] = whole.trace.numbered_in_their_calls(wanted) or wanted
        else:
            whole = replace(whole, fields=whole.fields | whole.trace.distinct_features())
        return chosen_model(whole, flags)

    def _flags_with(self, swept: dict[str, str]) -> tuple[Fields, list[Note]]:
        if both := sorted(self._options.overrides.keys() & swept.keys()):
            raise UserError(f"{flag(both[0])} is both set and swept")
        raw, notes = with_size_table(dict(swept), Path(), self._options.reading)
        return self._flags | parse_fields(raw, as_flags=True), [*self._notes, *notes]

    def _with_swept_values(self, source: "_Argument", swept: dict[str, str]) -> list[Workload]:
        flags, notes = self._flags_with(swept)
        owner = flags.pop("owner", None)
        if self._last_asked != (source, flags):  # a sweep over the owners chooses only once
            self._last_asked, self._calls = (source, flags), self._chosen(source, flags)
        shown = {name: without_folders_of_user(value) for name, value in swept.items()}
        with source.blaming():
            calls = self._calls(owner)
        return [
            replace(
                call,
                name=swept_name(without_folders_of_user(call.name), shown),
                swept=tuple(shown.items()) or call.swept,
                notes=(*notes, *call.notes),
            )
            for call in calls
        ]

    def _chosen(self, source: "_Argument", flags: Fields) -> Callable[[int | None], list[Workload]]:
        """The result gives the calls of one rank, or with None those of all."""
        entries = source.entries(flags)
        if self._options.plan:
            model = self._model(source, flags)
            return partial(_planned_calls, model, plan_of(model, self._options.plan)[1])
        if entries[0].model:
            return partial(_planners_calls, self._model(source, flags), flags.get("name"))
        with source.blaming():
            # --sweep replaces a file's sweeps.
            return Chosen(entries if self._options.sweeps else _swept(entries, flags), flags).calls

    def _model(self, source: "_Argument", flags: Fields) -> Model:
        entries = source.entries(flags)
        with source.blaming():
            if entries[0].joined:
                _check_just_one(len({entry.joined for entry in entries}))
                entries = [entries[0].joined()]
            _check_just_one(sum(len(combinations(entry.sweeps)) for entry in entries))
            return chosen_model(entries[0], flags)


class _Argument:
    """One WORKLOAD: a preset, a file, or one job's files or folders."""

    def __init__(self, arguments: tuple[str, ...], options: WorkloadOptions, prefix: str) -> None:
        self._name = first = arguments[0]
        sizes = options.overrides.get("batch_sizes")
        self._is_typed = not (isinstance(sizes, str) and os.path.exists(os.path.expanduser(sizes)))
        self._open_trace = cache(captures.open_trace)
        self._files = None
        if len(arguments) == 1 and first not in PRESETS:
            arguments = captures.written_to(Path(first)) or arguments
        if len(arguments) > 1:
            paths = tuple(Path(os.path.abspath(argument)) for argument in arguments)
            self._files = Source(paths, options.reading, prefix)
        elif first not in PRESETS and (
            os.path.exists(arguments[0]) or re.search(r"/|\.\w+$", first)
        ):
            self._files = Source((Path(arguments[0]),), options.reading, prefix)

    def blaming(self) -> AbstractContextManager[None]:
        return blaming(self._files.place) if self._files else nullcontext()

    def entries(self, flags: Fields) -> list[WorkloadEntry]:
        if self._files:
            with self.blaming():
                entries = self._files.once(_reader_for).read(self._files, flags)
                return [_with_its_trace(entry, self._open_trace) for entry in entries]
        if not self._name and ("batch_sizes" in flags or "features" in flags):
            has_sizes_alone = not self._is_typed or flags.keys() <= {"batch_sizes", "step_sizes"}
            return [WorkloadEntry({}, has_sizes_alone=has_sizes_alone, is_typed=self._is_typed)]
        with blaming("WORKLOAD"):
            return [WorkloadEntry(preset_fields(self._name or DEFAULT_PRESET))]


def _reader_for(source: Source) -> Reader:
    return next(reader for reader in _READERS if reader.takes(source))


def _with_its_trace(entry: WorkloadEntry, open_trace: Callable[..., Trace]) -> WorkloadEntry:
    """Opens the trace that a spec or a report names."""
    if entry.trace or "trace" not in entry.fields:
        return entry
    with blaming(path := entry.fields["trace"]):
        return replace(entry, trace=open_trace(path, entry.fields.get("trace_files")))


def _swept(entries: list[WorkloadEntry], flags: Fields) -> list[WorkloadEntry]:
    """An entry for each combination of a file's sweeps. A flag overrules the sweep of its field."""
    every = []
    for entry in entries:
        sweeps = [s for s in entry.sweeps if field_name(s.partition("=")[0]) not in flags]
        every += [replace(entry, swept=swept) for swept in combinations(sweeps)]
        if sweeps:
            check_swept(len(every))
    return every


def _planned_calls(model: Model, plan: Plan, owner: int | None) -> list[Workload]:
    """A rank's calls are numbered from its second on, so two plans' calls meet by their names."""
    calls, made = [], Counter[int | None]()
    for call in calls_of(model, plan, owner):
        made[rank := call.part.owner] += 1
        name = call.name + f".{made[rank]}" * (made[rank] > 1) + f".rank{rank}" * (owner is None)
        part = replace(call.part, prediction=None)  # which was for the planner's own plan
        calls.append(replace(call, name=name, part=part))
    return calls


def _planners_calls(model: Model, prefix: str | None, owner: int | None) -> list[Workload]:
    """What a rank holds by the planner, or without an owner each module's tables whole."""
    if owner is not None and owner in model.missing:
        raise UserError(f"rank {owner} cannot be replayed: {model.missing[owner]}")
    whole_tables = [[model.unsharded(number)] for number in range(model.whole.tables)]
    plan = whole_tables if owner is None else [table.shards for table in model.tables]
    calls, names = [], []
    for call in calls_of(model, plan, owner):
        first = call.shards[0]
        kind = None if owner is None else ABBREVIATIONS[first.sharding].lower()
        names.append(dotted(prefix, first.module.rpartition(".")[2] or "tables", kind))
        if owner is None:
            part = replace(call.part, owner=None, prediction=None, is_unsharded=True)
            call = replace(call, part=part, notes=(*call.notes, InputNote.UNSHARDED.note()))
        calls.append(call)
    return [
        replace(call, name=name) for call, name in zip(calls, distinct_names(names), strict=True)
    ]


def load(options: WorkloadOptions) -> list[Workload]:
    return Loader(options).workloads()


def load_model(options: WorkloadOptions) -> list[Workload]:
    """One workload, or the kernel calls of one model."""
    workloads = Loader(options).one_source().workloads()
    # A report of `explain` ends with one of its workloads again, in the other layout.
    *others, last = workloads
    if any(last.name == swept_name(other.name, {"layout": last.layout}) for other in others):
        workloads = others
    if not all(workload.part for workload in workloads):
        _check_just_one(len(workloads))
    return workloads


def stored_workload(spec: dict[str, Any], report_folders: Sequence[Path]) -> Workload:
    """The workload of a spec that a report holds."""
    entry = WorkloadEntry(reports.stored_fields(spec, report_folders))
    return Chosen([_with_its_trace(entry, captures.open_trace)], {}).calls()[0]


def _check_just_one(count: int) -> None:
    if count > 1:
        raise UserError(
            f"this command takes one workload or model, not {count}; `embbench run` takes suites "
            "and sweeps"
        )
