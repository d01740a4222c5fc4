"""An FBGEMM module's settings as workload fields, and notes on those that no field holds."""

from dataclasses import dataclass
from typing import Any

import torch

from embbench.recording.finding import LocatedModule, class_names
from embbench.sources.entries import OUTPUT_DTYPES
from embbench.sources.fbgemm_optimizer import OptimizerArguments, Settings, optimizer_settings
from embbench.workload.spec import BOUNDS_CHECK_MODES, DTYPE_BITS, POOLINGS
from embbench.workload.values import distinct_names

_PLACEMENTS = {"MANAGED": "uvm", "MANAGED_CACHING": "uvm-cached"}  # by FBGEMM's EmbeddingLocation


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
        "experimental_tbe": getattr(module, "is_experimental", None),
        "row_alignment": getattr(module, "row_alignment", None),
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


def _bounds_check_mode(module: Any, is_inference: bool) -> str:
    if not hasattr(module, "bounds_check_mode_int"):  # the dense module checks nothing
        return "none"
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
    if places == ["device"]:
        return fields, {}
    # The training module does not keep enforce_hbm, but lists the tensors that are really in UVM.
    in_uvm = getattr(module, "_uvm_tensors_log", ["weights_uvm"])
    is_in_hbm = module.weights_uvm.numel() and "weights_uvm" not in in_uvm
    oddities = {
        "uvm_host_mapped": getattr(module, "uvm_host_mapped", False),
        "enforce_hbm": getattr(module, "enforce_hbm", is_in_hbm),
    }
    if places == ["uvm-cached"]:
        # The load factor is not kept, and FBGEMM shrinks a cache that would not fit the GPU.
        if slots := len(module.lxu_cache_weights):
            fields["cache_ratio"] = min(1.0, slots / int(module.total_cache_hash_size))
        oddities |= _cache_oddities(module, is_inference)
    if odd := " and ".join(name for name, applies in oddities.items() if applies):
        return fields, {"placement": f"The module is {places[0]} with {odd}"}
    return fields, {}


def _cache_oddities(module: Any, is_inference: bool) -> dict[str, Any]:
    return {
        "an LFU cache": module.cache_algorithm.name != "LRU",
        "a direct-mapped cache": getattr(module, "cache_assoc", None) == 1,
        "a prefetch pipeline": getattr(module, "prefetch_pipeline", False),
        "a cache of another type than its rows": not is_inference
        and module.lxu_cache_weights.dtype != module.weights_precision.as_dtype(),
        "cache statistics": module.gather_uvm_cache_stats or any(module.record_cache_metrics),
        "raw embedding streaming": getattr(module, "enable_raw_embedding_streaming", False),
    }


def _optimizer(module: Any) -> Settings:
    given = module.optimizer_args
    arguments = OptimizerArguments(
        module.optimizer.name.lower(),
        float(given.max_gradient) if given.gradient_clipping else None,
        float(given.weight_decay),
        int(module.weight_decay_mode),
        given.max_norm,
        getattr(module, "use_rowwise_bias_correction", False),
    )
    state_places = getattr(module, "momentum1_physical_placements", ())  # SGD has no state
    has_state_in_uvm = any(place.name == "MANAGED" for place in state_places)
    others = {
        "a writeback hook": getattr(module, "use_writeback_bwd_prehook", False),
        "uvm_non_rowwise_momentum": has_state_in_uvm and not module.weights_uvm.numel(),
    }
    return optimizer_settings(arguments, others)
