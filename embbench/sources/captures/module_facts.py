"""An FBGEMM module's settings as workload fields, and notes on those that no field holds."""

from dataclasses import dataclass
from typing import Any

import torch

from embbench.sources.captures.finding import LocatedModule, class_names
from embbench.sources.entries import OPTIMIZERS, OUTPUT_DTYPES
from embbench.workload.spec import BOUNDS_CHECK_MODES, DTYPE_BITS, POOLINGS
from embbench.workload.values import MAX_COUNT, distinct_names

_PLACEMENTS = {"MANAGED": "uvm", "MANAGED_CACHING": "uvm-cached"}  # by FBGEMM's EmbeddingLocation
_DECAY_MODES = {"L2": "l2", "DECOUPLE": "decouple"}  # by its WeightDecayMode

Settings = tuple[dict[str, Any], dict[str, str]]  # some fields, and notes on what they lack


@dataclass(frozen=True)
class ModuleFacts:
    fields: dict[str, Any]
    notes: dict[str, str]  # by subject; traces/capture_substitutes.py reads them
    table_dtypes: list[str]
    real_rows: list[int]  # an empty shard has none
    is_inference: bool


def module_facts(located: LocatedModule) -> ModuleFacts:
    module: Any = located.module
    specs = module.embedding_specs
    is_inference = isinstance(specs[0][0], str)  # its specs start with a name
    is_dense = "DenseTableBatchedEmbeddingBagsCodegen" in class_names(module)
    shapes = [spec[1:3] if is_inference else spec[:2] for spec in specs]
    precisions = [spec[3] if is_inference else module.weights_precision for spec in specs]
    dtypes = [str(precision.value) for precision in precisions]
    feature_tables = _feature_tables(module)
    fields = {
        "rows": [max(1, int(rows)) for rows, _ in shapes],
        "dim": [int(dim) for _, dim in shapes],
        "feature_tables": feature_tables,
        "pooling": POOLINGS[int(module.pooling_mode)],
        "weights_dtype": dtypes[0] if dtypes[0] in DTYPE_BITS else None,
        "output_dtype": OUTPUT_DTYPES.get(module.output_dtype),
        "bounds_check_mode": _bounds_check_mode(module, is_inference),
        "stochastic_rounding": getattr(module, "stochastic_rounding", None),
        "table_names": _names(_table_names(located, is_inference), len(specs)),
        "feature_names": _names(_feature_names(located), len(feature_tables)),
    }
    if getattr(module, "embedding_table_index_type", None) == torch.int32:  # it casts any others
        fields["index_dtype"] = "int32"
    notes = {} if fields["output_dtype"] else {"output_dtype": "The module's output is quantised"}
    if is_dense:
        fields["optimizer"] = "sgd"
        notes["dense"] = "The module is FBGEMM's dense one"
    else:
        placement, placement_notes = _placement(module, is_inference)
        optimizer, optimizer_notes = ({}, {}) if is_inference else _optimizer(module)
        fields |= placement | optimizer
        notes |= placement_notes | optimizer_notes
    real_rows = [int(rows) for rows, _ in shapes]
    if 0 in real_rows:
        notes["empty"] = "A table without rows is replayed as one row that nothing looks up."
    return ModuleFacts(fields, notes, dtypes, real_rows, is_inference)


def _feature_tables(module: Any) -> list[int]:
    if hasattr(module, "feature_table_map"):
        return [int(table) for table in module.feature_table_map]
    # The dense module keeps only where each feature's table starts.
    starts = list(module.weights_physical_offsets)
    return [starts.index(start) for start in module.weights_offsets.tolist()]


def _table_names(located: LocatedModule, is_inference: bool) -> list[str] | None:
    module: Any = located.module
    if located.config:
        return list(located.config.table_names())
    if is_inference:
        return [spec[0] for spec in module.embedding_specs]
    return getattr(module, "table_names", None)


def _feature_names(located: LocatedModule) -> list[str]:
    if located.config:
        return list(located.config.feature_names())
    by_table = getattr(located.module, "feature_names_per_table", None) or []
    return [name for names in by_table for name in names]


def _names(names: list[str] | None, count: int) -> list[str] | None:
    """Column shards of one table share its name."""
    is_usable = names and len(names) == count and all(n.strip() and n.isprintable() for n in names)
    return distinct_names(names) if names and is_usable else None


def _bounds_check_mode(module: Any, is_inference: bool) -> str | None:
    if not hasattr(module, "bounds_check_mode_int"):  # the dense module has no setting
        return None
    mode = BOUNDS_CHECK_MODES[module.bounds_check_mode_int]
    # The training module splits a v2 mode into the plain one and a version.
    is_v2 = not is_inference and getattr(module, "bounds_check_version", 1) == 2
    return f"v2-{mode}" if is_v2 and mode != "none" else mode


def _placement(module: Any, is_inference: bool) -> Settings:
    locations = [spec[4 if is_inference else 2] for spec in module.embedding_specs]
    places = sorted({_PLACEMENTS.get(location.name, "device") for location in locations})
    if len(places) > 1:
        return {}, {"placement": f"The module mixes {' and '.join(places)} tables"}
    fields: dict[str, Any] = {"placement": places[0]}
    if places != ["uvm-cached"]:
        return fields, {}
    # The load factor is not kept, and FBGEMM shrinks a cache that would not fit the GPU.
    if slots := len(module.lxu_cache_weights):
        fields["cache_ratio"] = min(1.0, slots / int(module.total_cache_hash_size))
    oddities = {
        "an LFU cache": module.cache_algorithm.name != "LRU",
        "a prefetch pipeline": getattr(module, "prefetch_pipeline", False),
        "a cache of another type than its rows": not is_inference
        and module.lxu_cache_weights.dtype != module.weights_precision.as_dtype(),
    }
    if odd := [name for name, applies in oddities.items() if applies]:
        return fields, {"placement": f"The module is uvm-cached with {' and '.join(odd)}"}
    return fields, {}


def _optimizer(module: Any) -> Settings:
    """A setting that FBGEMM ignores under this optimizer was no part of the job, and is dropped."""
    name, arguments = module.optimizer.name.lower(), module.optimizer_args
    optimizer = OPTIMIZERS.get(name.removeprefix("exact_"))
    fields: dict[str, Any] = {"optimizer": optimizer or _nearest_optimizer(name)}
    if arguments.gradient_clipping:
        fields["max_gradient"] = min(float(arguments.max_gradient), MAX_COUNT)  # it may be infinite
    if optimizer is None:
        return fields, {"optimizer": f"The module's optimizer is {name}, which embbench lacks"}
    is_rowwise, mode = optimizer == "rowwise-adagrad", module.weight_decay_mode.name
    if is_rowwise and mode == "DECOUPLE_GLOBAL":
        return fields, {"global decay": "The module has global weight decay"}
    has_decay = optimizer == "adam" or (is_rowwise and mode in _DECAY_MODES)
    decay = float(arguments.weight_decay) if has_decay else 0.0
    if 0 < decay <= 1:
        fields["weight_decay"] = decay
        fields["weight_decay_mode"] = _DECAY_MODES[mode] if is_rowwise else "decouple"
    extras = {
        "a max_norm": is_rowwise and arguments.max_norm,
        "counter-based weight decay": is_rowwise and mode in ("COUNTER", "COWCLIP"),
        f"a weight decay of {decay:g}": not 0 <= decay <= 1,
        "a max_gradient of 0": fields.get("max_gradient") == 0,
        "rowwise bias correction": getattr(module, "use_rowwise_bias_correction", False),
        "a writeback hook": getattr(module, "use_writeback_bwd_prehook", False),
    }
    if lacking := " and ".join(extra for extra, applies in extras.items() if applies):
        return fields, {"optimizer": f"The module's optimizer has {lacking}, which embbench lacks"}
    return fields, {}


def _nearest_optimizer(name: str) -> str:
    if "adam" in name or "lamb" in name:
        return "adam"
    return "sgd" if "sgd" in name or name == "none" else "rowwise-adagrad"
