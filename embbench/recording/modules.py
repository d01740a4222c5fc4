"""Finds the FBGEMM modules in a model, with their settings and what TorchRec knows of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from embbench.sources.fbgemm_settings import (
    OUTPUT_DTYPES,
    Settings,
    optimizer_settings,
)
from embbench.sources.traces.capture_meta import CaptureMeta, FeatureOrigin
from embbench.workload.model import sharding_name
from embbench.workload.spec import BOUNDS_CHECK_MODES, DTYPE_BITS, POOLINGS
from embbench.workload.values import distinct_names

_DENSE = "DenseTableBatchedEmbeddingBagsCodegen"
_RECORDED = {
    "SplitTableBatchedEmbeddingBagsCodegen",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    _DENSE,
}
_NOT_RECORDED = {"SSDTableBatchedEmbeddingBags", "SSDIntNBitTableBatchedEmbeddingBags"}
_WITH_OWNED_FORWARD = {"ShardedModule", "ScriptModule", "GraphModule"}
_LONGEST_LIST = 10_000

_PLACEMENTS = {"MANAGED": "uvm", "MANAGED_CACHING": "uvm-cached"}  # by FBGEMM's EmbeddingLocation


@dataclass(frozen=True)
class LocatedModule:
    path: str
    module: Any
    holders: tuple[torch.nn.Module, ...]  # from the model down

    @property
    def name(self) -> str:
        return self.path or "the module"

    @property
    def is_embedding(self) -> bool:
        return bool(class_names(self.module) & (_RECORDED | _NOT_RECORDED))

    @property
    def is_sharded(self) -> bool:
        return "ShardedModule" in class_names(self.module)

    @property
    def is_inference(self) -> bool:
        return isinstance(self.module.embedding_specs[0][0], str)  # its specs start with a name

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each table's rows and dim. An empty shard has no rows."""
        first = int(self.is_inference)
        return [(int(spec[first]), int(spec[first + 1])) for spec in self.module.embedding_specs]

    @property
    def config(self) -> Any:
        """TorchRec's description of the tables in this module, or None."""
        config = getattr(self.holders[-1], "config", None) if self.holders else None
        return config if hasattr(config, "feature_names") else None

    @property
    def origins(self) -> tuple[FeatureOrigin, ...]:
        """What each feature's table is a shard of, if TorchRec sharded it."""
        plan = getattr(self._sharded_holder, "module_sharding_plan", {})
        return tuple(
            FeatureOrigin(
                feature,
                table.name,
                table.num_embeddings,
                table.embedding_dim,
                table.local_metadata.shard_offsets[0] if table.local_metadata else None,
                table.local_metadata.shard_offsets[1] if table.local_metadata else 0,
                sharding_name(plan[table.name].sharding_type) if table.name in plan else None,
                table.pooling.value.lower(),
            )
            for table in (self.config.embedding_tables if self.config else ())
            for feature in table.feature_names
        )

    @property
    def _sharded_holder(self) -> Any:
        """The nearest one, which has the plan and the process group."""
        return next(
            (one for one in self.holders[::-1] if "ShardedModule" in class_names(one)), None
        )

    @property
    def replica(self) -> tuple[int, ...]:
        """The ranks that it is sharded over, if they are not all of the job's."""
        env = getattr(self._sharded_holder, "_env", None)
        group = getattr(env, "sharding_pg", getattr(env, "process_group", None))
        if group is None or group.size() == torch.distributed.get_world_size():
            return ()
        return tuple(torch.distributed.get_process_group_ranks(group))

    @property
    def short_path(self) -> str:
        """Without TorchRec's private wrappers, and their positions in lists."""
        kept, is_private = [], False
        for part in self.path.split("."):
            is_private = part.startswith("_") or (is_private and part.isdecimal())
            if not is_private and part != "module":
                kept.append(part)
        return ".".join(kept[-2:]) or "tables"


def class_names(module: object) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def all_modules(model: torch.nn.Module) -> list[LocatedModule]:
    return list(_below(LocatedModule("", model, ()), set()))


def idle_ranks(model: torch.nn.Module, world_size: int) -> tuple[int, ...]:
    """The ranks on which TorchRec's plan puts no table of the model."""
    plans = [getattr(holder, "module_sharding_plan", None) for holder in model.modules()]
    tables = [table for plan in plans if isinstance(plan, dict) for table in plan.values()]
    everyone = range(world_size)
    busy = {rank for table in tables for rank in getattr(table, "ranks", None) or everyone}
    return tuple(rank for rank in everyone if busy and rank not in busy)


def common_holders(modules: list[LocatedModule]) -> Iterator[torch.nn.Module]:
    """The modules that hold them all, from the model down, whose `forward` is free to wrap."""
    for holder, *others in zip(*(located.holders for located in modules), strict=False):
        is_shared = all(other is holder for other in others)
        # TorchRec's pipelines, TorchScript and torch.fx each put in a `forward` that they rely on.
        if not is_shared or holder._compiled_call_impl or class_names(holder) & _WITH_OWNED_FORWARD:
            return
        yield holder
        if "OptimizedModule" in class_names(holder):  # torch.compile's wrapper
            return


def _below(located: LocatedModule, seen: set[int]) -> Iterator[LocatedModule]:
    holder = located.module
    if id(holder) in seen:
        return
    seen.add(id(holder))
    yield located
    if located.is_embedding:
        return
    # TorchRec keeps its lookups in plain lists, where named_modules() does not look.
    lists = {key: items for key, items in vars(holder).items() if isinstance(items, list | tuple)}
    unlisted = [
        (f"{key}.{number}", item)
        for key, items in lists.items()
        for number, item in enumerate(items[:_LONGEST_LIST])
    ]
    for key, child in [*holder._modules.items(), *unlisted]:
        if isinstance(child, torch.nn.Module):
            path = f"{located.path}.{key}".lstrip(".")
            yield from _below(LocatedModule(path, child, (*located.holders, holder)), seen)


def module_meta(located: LocatedModule) -> CaptureMeta:
    """The module's settings as workload fields, and facts on those that no field holds."""
    module = located.module
    if not class_names(module) & _RECORDED:
        raise TypeError(f"embbench does not replay {type(module).__name__}")
    specs = module.embedding_specs
    is_inference, shapes = located.is_inference, located.shapes
    precisions = [spec[3] if is_inference else module.weights_precision for spec in specs]
    dtypes = [str(precision.value) for precision in precisions]
    feature_tables = _feature_tables(module)
    if located.config:
        tables, features = located.config.table_names(), located.config.feature_names()
    else:
        tables = (
            [spec[0] for spec in specs] if is_inference else getattr(module, "table_names", None)
        )
        features = list(chain(*getattr(module, "feature_names_per_table", None) or ()))
    fields = {
        "rows": [max(1, rows) for rows, _ in shapes],
        "dim": [dim for _, dim in shapes],
        "feature_tables": feature_tables,
        "pooling": POOLINGS[int(module.pooling_mode)],
        "weights_dtype": dtypes[0] if dtypes[0] in DTYPE_BITS else None,
        "output_dtype": OUTPUT_DTYPES.get(module.output_dtype),
        "bounds_check_mode": _bounds_check_mode(module, is_inference),
        "stochastic_rounding": getattr(module, "stochastic_rounding", None),
        "experimental_tbe": getattr(module, "is_experimental", None),
        "row_alignment": getattr(module, "row_alignment", None),
        "table_names": _names(tables, len(specs)),
        "feature_names": _names(features, len(feature_tables)),
    }
    if getattr(module, "embedding_table_index_type", None) == torch.int32:  # it casts any others
        fields["index_dtype"] = "int32"
    notes = {} if fields["output_dtype"] else {"output_dtype": "The module's output is quantised"}
    if _DENSE in class_names(module):
        fields["optimizer"] = "sgd"
        notes["dense"] = "The module is FBGEMM's dense one"
    else:
        placement, placement_notes = _placement(module, is_inference)
        optimizer, optimizer_notes = ({}, {}) if is_inference else _optimizer(module)
        fields |= placement | optimizer
        notes |= placement_notes | optimizer_notes
    if not all(rows for rows, _ in shapes):
        notes["empty"] = "A table without rows is replayed as one row that nothing looks up."
    return CaptureMeta(fields, notes=notes, table_dtypes=tuple(dtypes), is_inference=is_inference)


def _feature_tables(module: Any) -> list[int]:
    if hasattr(module, "feature_table_map"):
        return [int(table) for table in module.feature_table_map]
    # The dense module keeps only where each feature's table starts.
    starts = list(module.weights_physical_offsets)
    return [starts.index(start) for start in module.weights_offsets.tolist()]


def _names(names: list[str] | None, count: int) -> Sequence[str] | None:
    """Column shards of one table share its name."""
    if names and len(names) == count and all(name.strip() and name.isprintable() for name in names):
        return distinct_names(names)
    return None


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
        oddities |= {
            "an LFU cache": module.cache_algorithm.name != "LRU",
            "a direct-mapped cache": getattr(module, "cache_assoc", None) == 1,
            "a prefetch pipeline": getattr(module, "prefetch_pipeline", False),
            "a cache of another type than its rows": not is_inference
            and module.lxu_cache_weights.dtype != module.weights_precision.as_dtype(),
            "cache statistics": module.gather_uvm_cache_stats or any(module.record_cache_metrics),
            "raw embedding streaming": getattr(module, "enable_raw_embedding_streaming", False),
        }
    if odd := " and ".join(name for name, applies in oddities.items() if applies):
        return fields, {"placement": f"The module is {places[0]} with {odd}"}
    return fields, {}


def _optimizer(module: Any) -> Settings:
    given = module.optimizer_args
    state_places = getattr(module, "momentum1_physical_placements", ())  # SGD has no state
    has_state_in_uvm = any(place.name == "MANAGED" for place in state_places)
    others = {
        "a writeback hook": getattr(module, "use_writeback_bwd_prehook", False),
        "uvm_non_rowwise_momentum": has_state_in_uvm and not module.weights_uvm.numel(),
    }
    return optimizer_settings(
        module.optimizer.name.lower(),
        others,
        float(given.max_gradient) if given.gradient_clipping else None,
        float(given.weight_decay),
        int(module.weight_decay_mode),
        given.max_norm,
        getattr(module, "use_rowwise_bias_correction", False),
    )
