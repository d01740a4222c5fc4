"""A workload for each module of a profile, with what the profile lacked assumed and noted.

A profile does not name the module behind a lookup. Modules whose settings differ are told apart
by those. Modules that are alike are told apart by their turn: a model calls them in the same order
in every step.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise, zip_longest
from statistics import fmean

import numpy as np

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError
from embbench.lists import first_few, grouped
from embbench.notes import InputNote, Note
from embbench.sources.entries import (
    Reader,
    Source,
    WorkloadEntry,
    lacking_note,
    missing_ranks,
)
from embbench.sources.kineto.calls import (
    Call,
    KernelSettings,
    ProfileFile,
    calls_in,
    files_by_rank,
    is_trace,
    takes_several,
)
from embbench.workload import values
from embbench.workload.build import parse_fields
from embbench.workload.spec import DTYPE_BITS, INTEGER_ROW_DTYPES, Fields, Workload
from embbench.workload.steps import (
    StepSizes,
    check_steps,
    choose_steps,
    split_evenly,
)
from embbench.workload.summary import ModelPart
from embbench.workload.sweeps import MAX_SWEEP
from embbench.workload.values import distinct_names

# A module's mean bag changes little from step to step, even where its batch does.
_OTHER_MODULES_BAGS = 2
_MOST_TURNS = 64

_DIM_MULTIPLE = 4


@dataclass(frozen=True)
class Module:
    calls: dict[int, Call]  # by step
    is_validation: bool = False
    # Where it is one kind of a module's calls: a name that the kinds share, and "" or "fixed".
    shared: tuple[str, str] | None = None

    @property
    def first(self) -> Call:
        return next(iter(self.calls.values()))

    @property
    def ending(self) -> str:
        """Of its name and its model's. Validation is no part of a step, so it has its own total."""
        return ".validation" if self.is_validation else ""

    @property
    def is_vbe(self) -> bool:
        return any(call.is_vbe for call in self.calls.values())


def _modules_of(rank: int, calls: list[Call]) -> list[Module]:
    """`calls` are in the order in which they were made, and so are the modules."""
    next_calls = dict(pairwise(calls))
    modules = []
    for alike in grouped(calls, lambda call: call.kernel).values():
        # Old releases never say that autograd was on, so only a difference shows validation.
        training = [call for call in alike if call.lookup.has_autograd] or alike
        trained = list(_training_modules(training, next_calls))
        modules += trained
        if len(training) < len(alike):
            validation = [call for call in alike if not call.lookup.has_autograd]
            for of_module in _in_turns(validation, len(trained)):
                modules.append(Module(dict(enumerate(of_module)), is_validation=True))
    places = {call: place for place, call in enumerate(calls)}
    with_bags = [
        of_kind
        for number, module in enumerate(modules)
        for of_kind in _by_kind_of_batch(module, f"rank{rank}.module{number}")
        if any(call.bags for call in of_kind.calls.values())
    ]
    return sorted(with_bags, key=lambda module: places[module.first])


def _by_kind_of_batch(module: Module, name: str) -> list[Module]:
    """Its VBE calls and its fixed ones, if the profile shows every VBE call by its matrix."""
    vbe = {step: call for step, call in module.calls.items() if call.is_vbe}
    fixed = {step: call for step, call in module.calls.items() if step not in vbe}
    if not (vbe and fixed and all(call.ranks for call in vbe.values())):
        return [module]
    return [
        replace(module, calls=calls, shared=(name, kind))
        for kind, calls in (("", vbe), ("fixed", fixed))
    ]


def _training_modules(alike: list[Call], next_calls: dict[Call, Call]) -> Iterator[Module]:
    if alike[0].lookup.step is not None:
        for of_module in _by_turn(alike, lambda call: call.lookup.step):
            yield Module({call.lookup.step or 0: call for call in of_module})
        return
    if any(call.lookup.next_backward is not None for call in alike):
        turns = _by_turn(alike, lambda call: call.lookup.next_backward)
    else:
        followers = [next_calls[call].kernel for call in alike if call in next_calls]
        turns = _in_turns(alike, _period(followers))
    for turn in turns:
        for of_module in _in_turns(turn, _period_of_bags(turn)):
            yield Module(dict(enumerate(of_module)))


def _by_turn(calls: list[Call], step_of: Callable[[Call], object]) -> list[list[Call]]:
    """Every step's first call, every step's second, and so on."""
    steps = [list(step) for _, step in groupby(calls, step_of)]
    return [[call for call in turn if call] for turn in zip_longest(*steps)]


def _in_turns(calls: list[Call], modules: int) -> list[list[Call]]:
    return [calls[turn::modules] for turn in range(min(modules, len(calls)))]


def _period(followers: list[KernelSettings]) -> int:
    """After how many alike calls the lookups that follow them repeat."""
    lengths = range(1, min(len(followers), _MOST_TURNS) + 1)
    return next((turns for turns in lengths if followers[turns:] == followers[:-turns]), 1)


def _period_of_bags(calls: list[Call]) -> int:
    """Where nothing else parts alike modules, short and long bags that take turns still do."""
    means = [call.bag_size for call in calls]
    for turns in range(1, min(len(calls) // 2, _MOST_TURNS) + 1):
        pairs = zip(means, means[turns:], strict=False)
        if all(max(pair) <= _OTHER_MODULES_BAGS * min(pair) for pair in pairs):
            return turns
    return 1


def _modules(source: Source) -> tuple[dict[int, list[Module]], tuple[Note, ...]]:
    by_rank = files_by_rank(source)
    held = {
        rank: _modules_of(rank, [call for file in files for call in calls_in(file)])
        for rank, files in by_rank.items()
        if files
    }
    if not any(held.values()):
        raise UserError("its lookups hold no bags")
    if (count := sum(map(len, held.values()))) > MAX_SWEEP:
        raise UserError(f"it has {count:,} modules or more, above the limit of {MAX_SWEEP:,}")
    # One rank's file is a workload by itself, and makes no claim to be the model.
    return held, tuple(_missing(by_rank)) if len(by_rank) > 1 or source.path.is_dir() else ()


def _read(source: Source, flags: Fields) -> list[WorkloadEntry]:
    held, notes = source.once(_modules)
    model = flags.get("name", source.model_name if source.place.is_file() else source.job_name)
    every = list(chain(*held.values()))
    steps = {
        ending: {step for module in modules for step in module.calls}
        for ending, modules in grouped(every, lambda module: module.ending).items()
    }
    shows_autograd = any(module.first.lookup.has_autograd for module in every)
    entries = []
    # What the profile does not say is mostly the same for all its modules, so it has one note.
    defaults = ["zipf"]
    assumed = {
        "rows": "a table for each feature, with an equal share of the weights' total size",
        "bag_size": "a step's mean bag in every feature",
    }
    for rank, modules in held.items():
        prefix, owner = (f"{model}.rank{rank}", rank) if len(held) > 1 else (model, None)
        names = distinct_names(
            f"{prefix}.{each.first.kernel.kind}{each.ending}" for each in modules
        )
        for name, module in zip(names, modules, strict=True):
            if module.is_validation and "" in steps and "step" in flags:
                continue
            entry = _entry(name, module, flags, defaults, assumed)
            if shows_autograd and not module.first.lookup.has_autograd:
                entry = replace(entry, phases=("forward",))
            frequency = round(len(module.calls) / len(steps[module.ending]), 6)
            part = ModelPart(model + module.ending, owner, frequency=frequency)
            entries.append(replace(entry, part=part))
    notes = lacking_note("the profile", flags, *defaults, **assumed) + notes
    return [replace(entry, notes=notes + entry.notes) for entry in entries]


def _missing(by_rank: dict[int, list[ProfileFile]]) -> Iterator[Note]:
    steps = {
        rank: {lookup.step for file in files for lookup in file.lookups if lookup.step is not None}
        for rank, files in by_rank.items()
    }
    every_step = set().union(*steps.values())
    world_size = max(max(by_rank) + 1, *(file.world_size for file in chain(*by_rank.values())))
    yield from missing_ranks(by_rank, world_size)
    for rank, files in by_rank.items():
        if files and (lacking := sorted(every_step - steps[rank])):
            yield InputNote.SOME_PROFILES.note(rank=rank, steps=first_few(lacking))
            break


def _entry(
    name: str, module: Module, flags: Fields, defaults: list[str], assumed: dict[str, str]
) -> WorkloadEntry:
    """Adds to the fields that stand at their `defaults`, and to those that are `assumed`."""
    kernel, job = module.first.kernel, _job(module)
    fields = dict(kernel.fields)
    defaults += [name for name, value in fields.items() if value is None]
    # The decay belongs to the optimizer, and the gradient to the weights.
    if flags.get("optimizer") not in (None, fields.get("optimizer")):
        fields["weight_decay"] = None
    if flags.get("weighted") is False:
        fields["weight_gradients"] = None
    if module.is_vbe:
        assumed["batch_sizes"] = "VBE's bags spread evenly, apart from a recorded largest feature"
    widths = (call.gradient_width for call in module.calls.values())
    if total_dim := kernel.total_dim or next(filter(None, widths), None):
        fields["dim"] = _dims(kernel, total_dim, assumed)
    else:
        defaults.append("dim")
    # So that tables of a given dim still add up to the recorded size.
    rows = _rows(kernel, fmean(flags.get("dim", fields.get("dim", Workload.dim))))
    layout = "vbe" if module.is_vbe else "padded"
    fields |= {"name": name, "batch_sizes": job, "rows": rows, "layout": layout}
    fields["bag_size"] = module.calls[choose_steps(job, {}).typical].bag_size
    fields = parse_fields(fields)
    if any(call.bag_size != module.first.bag_size for call in module.calls.values()):
        fields["step_lookups"] = True  # the job holds them, and they outrank that mean
    notes = kernel.notes
    if module.first.lookup.step is None and len(job) > 1:
        notes += (InputNote.NO_STEP_MARKS.note(),)
    is_inference = kernel.kind == "nbit"
    return WorkloadEntry(
        fields,
        backends=(INFERENCE_BACKEND,) if is_inference else (),
        phases=("forward",) if is_inference else (),
        notes=notes,
        shared_module=module.shared,
        settled=frozenset({"name"}),
    )


def _job(module: Module) -> StepSizes:
    calls = module.calls.values()
    ranks = max(call.ranks or 1 for call in calls)
    check_steps(len(calls), module.first.kernel.features, ranks)
    totals = [_spread(call.bags, call.most_bags, call.kernel.features) for call in calls]
    job = StepSizes.checked(split_evenly(np.array(totals), ranks), list(module.calls))
    return job.with_bag_sizes(np.array([[call.bag_size] for call in calls]))


def _dims(kernel: KernelSettings, total_dim: int, assumed: dict[str, str]) -> list[int]:
    features, widest = kernel.features, kernel.max_dim or 0
    if widest * features == total_dim:
        return [widest] * features
    if features > 1 + bool(widest):
        assumed["dim"] = "even dims that add up to the recorded sum"
    unit = 1 if (total_dim - widest) % _DIM_MULTIPLE else _DIM_MULTIPLE
    return _spread(total_dim, widest, features, unit)


def _rows(kernel: KernelSettings, dim: float) -> int:
    row_elements, fields = dim, dict(kernel.fields)
    if kernel.kind == "nbit":  # whose weights are bytes, with a scale and a bias in integer rows
        dtype = fields["weights_dtype"] or Workload.weights_dtype
        row_elements = dim * DTYPE_BITS[dtype] / 8 + (4 if dtype in INTEGER_ROW_DTYPES else 0)
        row_elements += -row_elements % fields.get("row_alignment", 1)
    return max(1, round(kernel.weight_elements / row_elements / kernel.features))


def _spread(total: int, largest: int | None, features: int, unit: int = 1) -> list[int]:
    """A value for each feature from their sum and perhaps the largest, which is all a trace has."""
    first = [largest] if largest and features > 1 else []
    left = values.whole()(total - sum(first)) // unit
    return [*first, *(split_evenly(np.array(left), features - len(first)) * unit).tolist()]


READER = Reader(lambda source: is_trace(source.text), _read)
FILES_READER = replace(READER, takes=takes_several)
