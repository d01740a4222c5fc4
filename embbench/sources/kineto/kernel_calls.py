"""A workload for each module of a profile, with what the profile lacked assumed and noted."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from embbench.backends.registry import INFERENCE_BACKEND
from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.entries import (
    OUTPUT_DTYPES,
    Reader,
    Source,
    WorkloadEntry,
    lacking_note,
)
from embbench.sources.fbgemm_optimizer import OPTIMIZERS, optimizer_settings
from embbench.sources.kineto.events import is_execution_trace, is_trace
from embbench.sources.kineto.files import ProfileFile, files_by_rank, takes_several
from embbench.sources.kineto.lookups import Call, KernelSettings, read_call
from embbench.sources.kineto.modules import Module, modules_of
from embbench.sources.traces.capture_meta import substitute_notes
from embbench.units import first_few
from embbench.workload import values
from embbench.workload.build import Fields, parse_fields
from embbench.workload.draws import Ints
from embbench.workload.spec import DENSE, DTYPE_BITS, INTEGER_ROW_DTYPES, POOLINGS, Workload
from embbench.workload.steps import (
    StepSizes,
    check_steps,
    choose_steps,
    split_evenly,
    steps_of_model,
)
from embbench.workload.summary import ModelPart
from embbench.workload.sweeps import MAX_SWEEP
from embbench.workload.values import distinct_names

_DIM_MULTIPLE = 4
_POOLINGS: dict[int | None, str] = dict(enumerate(POOLINGS))
_ByRank = dict[int, list[Module]]


def _takes(source: Source) -> bool:
    return is_trace(source.text) or is_execution_trace(source.text)


def _modules(source: Source) -> tuple[_ByRank, tuple[Note, ...]]:
    by_rank = files_by_rank(source)
    held = {
        rank: modules_of([call for file in files for call in _calls(file)])
        for rank, files in by_rank.items()
    }
    if not any(held.values()):
        raise UserError("its lookups hold no bags")
    if (count := sum(map(len, held.values()))) > MAX_SWEEP:
        raise UserError(f"it has {count:,} modules or more, above the limit of {MAX_SWEEP:,}")
    return held, _missing_ranks(by_rank) if len(held) > 1 else ()


def _read(source: Source, flags: Fields) -> list[WorkloadEntry]:
    held, notes = source.once(_modules)
    model = flags.get("name", source.model_name if source.place.is_file() else source.job_name)
    has_ranks = len(held) > 1
    step = _training_step(held, flags["step"]) if "step" in flags else None
    has_trained = any(not module.is_validation for modules in held.values() for module in modules)
    entries = []
    for rank, modules in held.items():
        prefix = f"{model}.rank{rank}" if has_ranks else model
        names = distinct_names([f"{prefix}.{_kind(module)}" for module in modules])
        for name, module in zip(names, modules, strict=True):
            # Validation is no part of a training step, so it has a total of its own.
            part = ModelPart(
                f"{model}.validation" if module.is_validation else model,
                rank if has_ranks else None,
            )
            is_in_step = step in module.calls and not (module.is_validation and has_trained)
            if step is None or (is_in_step and module.calls[step].bags):
                entry = _entry(name, module, flags if step is None else flags | {"step": step})
                entries.append(replace(entry, part=part, notes=entry.notes + notes))
    return entries


def _training_step(held: _ByRank, step: int | str) -> int:
    """Its number is needed here, since the bag size is that of the timed step."""
    modules = [(rank, module) for rank, of_rank in held.items() for module in of_rank]
    trained = [(rank, module) for rank, module in modules if not module.is_validation] or modules
    job = steps_of_model([(rank, _job(module, {})) for rank, module in trained])
    return choose_steps(job, {"step": step}).typical


def _calls(file: ProfileFile) -> list[Call]:
    # Each step repeats the same backward events. Dropping repeats keeps matching them quick.
    distinct = {
        (backward.name, str(backward.args and backward.args.dims)): backward
        for backward in file.events.backwards
    }
    backwards = list(distinct.values())
    return [read_call(lookup, backwards) for lookup in file.events.lookups]


def _missing_ranks(by_rank: dict[int, list[ProfileFile]]) -> tuple[Note, ...]:
    world_size = max(files[0].events.world_size for files in by_rank.values())
    if world_size <= len(by_rank):
        return ()
    return (InputNote.SOME_PROFILES.note(ranks=first_few(list(by_rank)), world_size=world_size),)


def _kind(module: Module) -> str:
    kernel = module.first.kernel
    kind = "nbit" if kernel.is_inference else (kernel.optimizer or kernel.module).replace("_", "-")
    return f"{kind}.validation" if module.is_validation else kind


def _entry(name: str, module: Module, changes: Fields) -> WorkloadEntry:
    kernel = module.first.kernel
    if kernel.total_dim is None:
        widths = (call.gradient_width for call in module.calls.values())
        kernel = replace(kernel, total_dim=next(filter(None, widths), None))
    assumed = {"zipf": "uniform indices"}
    training_fields, training_notes = _training(kernel, changes, assumed)
    fields = _kernel_fields(kernel, assumed) | training_fields
    if kernel.module == "dense":
        fields |= DENSE | {"bounds_check_mode": Workload.bounds_check_mode}  # it has no mode
    if changes.get("weighted") is False:
        fields["weight_gradients"] = False
    dims = _dims(kernel, assumed)
    # So that tables of a given dim still add up to the recorded size.
    mean_dim = fmean(changes.get("dim", dims))
    rows = _rows(kernel, mean_dim, fields["weights_dtype"])
    assumed["rows"] = f"a table of {rows:,} rows for each feature, from the weights' total size"

    job = _job(module, changes)
    step = choose_steps(job, changes).typical
    call = module.calls[step]
    assumed["bag_size"] = f"step {step}'s mean bag, {call.bag_size:.4g}, in every feature"
    if module.is_vbe:
        assumed["batch_sizes"] = "each step's bags spread evenly over the features"
        if call.most_bags and kernel.features > 1:
            assumed["batch_sizes"] += ", except for the largest feature, which is put first"
    fields |= {
        "name": name,
        "step": changes.get("step"),
        "batch_sizes": job,
        "rows": rows,
        "dim": dims,
        "bag_size": call.bag_size,
        "layout": "vbe" if module.is_vbe else "padded",
    }
    notes = [*lacking_note(f"the trace of {name}", assumed, changes), *_substitutions(kernel)]
    notes += training_notes
    if call.lookup.step is None and len(job) > 1:
        notes.append(InputNote.NO_STEP_MARKS.note())
    return WorkloadEntry(
        parse_fields(fields),
        backends=(INFERENCE_BACKEND,) if kernel.is_inference else (),
        phases=("forward",) if kernel.is_inference or module.is_validation else (),
        notes=tuple(notes),
        settled=frozenset({"name", "step"}),
    )


def _job(module: Module, changes: Fields) -> StepSizes:
    calls = module.calls.values()
    ranks = max(call.ranks or 1 for call in calls)
    check_steps(len(calls), module.first.kernel.features, ranks)
    sizes = np.stack([split_evenly(_bags_by_feature(call), ranks) for call in calls])
    bag_sizes = np.array([call.bag_size for call in calls])
    lookups = np.rint(sizes * bag_sizes[:, None, None]).astype(np.int64)
    return StepSizes.checked(sizes, list(module.calls), None if "bag_size" in changes else lookups)


def _kernel_fields(kernel: KernelSettings, assumed: dict[str, str]) -> Fields:
    optimizer = "sgd" if kernel.module == "dense" else OPTIMIZERS.get(kernel.optimizer or "")
    recorded = {
        "weights_dtype": next(iter(kernel.weights_dtypes), None),
        "pooling": _POOLINGS.get(kernel.pooling),
        "output_dtype": OUTPUT_DTYPES.get(kernel.output_dtype),
        "bounds_check_mode": kernel.bounds_check_mode,
    }
    for name, what in (
        ("weights_dtype", "rows"),
        ("pooling", "pooling"),
        ("output_dtype", "output"),
        ("bounds_check_mode", "as the bounds check"),
    ):
        if recorded[name] is None:
            recorded[name] = getattr(Workload, name)
            assumed[name] = f"{recorded[name]} {what}"
    is_weighted = kernel.is_weighted and recorded["pooling"] != "none"
    if is_weighted and not kernel.is_inference and kernel.has_weight_gradients is None:
        assumed["weight_gradients"] = "no gradient for the per-sample weights"
    return recorded | {
        "optimizer": optimizer,
        "weighted": is_weighted,
        "weight_gradients": is_weighted and kernel.has_weight_gradients,
        "row_alignment": kernel.row_alignment,
        "index_dtype": "int32" if kernel.has_int32_indices else "int64",
    }


def _training(
    kernel: KernelSettings, changes: Fields, assumed: dict[str, str]
) -> tuple[Fields, list[Note]]:
    optimizer, options = OPTIMIZERS.get(kernel.optimizer or ""), kernel.training
    if not options:
        if optimizer:
            assumed["max_gradient"] = "no clipping"
        if optimizer in ("rowwise-adagrad", "adam"):
            assumed["weight_decay"] = "no weight decay"
        return {}, []
    fields, lacking = optimizer_settings(options.optimizer, {})
    del fields["optimizer"]
    if changes.get("optimizer", optimizer) != optimizer:  # the decay belongs to the optimizer
        fields.pop("weight_decay", None)
    fields["experimental_tbe"] = options.is_experimental
    fields["stochastic_rounding"] = options.rounds_stochastically
    if not optimizer:  # which has a note of its own
        return fields, []
    return fields, [note for item in lacking.items() for note in substitute_notes(*item, optimizer)]


def _dims(kernel: KernelSettings, assumed: dict[str, str]) -> list[int]:
    """A dim for each feature, from the sum and the largest, which is all that a trace has."""
    features = values.whole(1, values.MAX_FEATURES)(kernel.features)
    if not kernel.total_dim:
        assumed["dim"] = f"dim {Workload.dim[0]}"
        return [Workload.dim[0]] * features
    if kernel.max_dim and kernel.max_dim * features == kernel.total_dim:
        return [kernel.max_dim] * features
    widest = [kernel.max_dim] if kernel.max_dim and features > 1 else []
    left = kernel.total_dim - sum(widest)
    unit = _DIM_MULTIPLE if left % _DIM_MULTIPLE == 0 else 1
    others = split_evenly(np.array([left // unit]), features - len(widest))[0] * unit
    if len(others) > 1:
        assumed["dim"] = f"even dims that add up to {kernel.total_dim:,}"
    return [*widest, *others.tolist()]


def _rows(kernel: KernelSettings, dim: float, dtype: str) -> int:
    row_elements = dim
    if kernel.is_inference:  # whose weights are bytes, with a scale and a bias in integer rows
        row_elements = dim * DTYPE_BITS[dtype] / 8 + (4 if dtype in INTEGER_ROW_DTYPES else 0)
        row_elements += -row_elements % (kernel.row_alignment or 1)
    return max(1, round(kernel.weight_elements / row_elements / kernel.features))


def _bags_by_feature(call: Call) -> Ints:
    features = call.kernel.features
    largest = [call.most_bags] if call.most_bags and features > 1 else []
    left = values.whole()(call.bags - sum(largest))
    others = split_evenly(np.array([left]), features - len(largest))[0]
    return np.array([*largest, *others])


def _substitutions(kernel: KernelSettings) -> Iterator[Note]:
    if kernel.optimizer not in OPTIMIZERS and kernel.module != "dense" and not kernel.is_inference:
        yield InputNote.OTHER_OPTIMIZER.note(optimizer=kernel.optimizer)
    if kernel.module == "ssd":
        yield InputNote.OTHER_PLACEMENT.note(tables="The trace has rows on SSD, behind a cache")
    elif kernel.has_uvm:
        yield InputNote.OTHER_PLACEMENT.note(tables="The trace has rows in UVM")
    if kernel.output_dtype is not None and kernel.output_dtype not in OUTPUT_DTYPES:
        yield InputNote.CAPTURED_OUTPUT.note()
    if kernel.is_remapped:
        yield InputNote.CAPTURED_REMAPPING.note()
    if len(kernel.weights_dtypes) > 1:
        dtypes = " and ".join(kernel.weights_dtypes)
        yield InputNote.OTHER_DTYPE.note(tables=f"One lookup has {dtypes} tables")


READER = Reader(_takes, _read)
FILES_READER = replace(READER, takes=takes_several)
