"""Finds the FBGEMM modules in a model, and what TorchRec around them knows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from embbench.sources.traces.capture_meta import FeatureOrigin
from embbench.workload.model import sharding_name

_RECORDED = {
    "SplitTableBatchedEmbeddingBagsCodegen",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "DenseTableBatchedEmbeddingBagsCodegen",
}
_NOT_RECORDED = {"SSDTableBatchedEmbeddingBags", "SSDIntNBitTableBatchedEmbeddingBags"}
_WITH_OWNED_FORWARD = {"ShardedModule", "ScriptModule", "GraphModule"}
_LONGEST_LIST = 10_000


@dataclass(frozen=True)
class LocatedModule:
    path: str
    module: torch.nn.Module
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
    def can_be_recorded(self) -> bool:
        return bool(class_names(self.module) & _RECORDED)

    @property
    def config(self) -> Any:
        """TorchRec's description of the tables in this module, or None."""
        config = getattr(self.holders[-1], "config", None) if self.holders else None
        return config if hasattr(config, "feature_names") else None

    @property
    def origins(self) -> tuple[FeatureOrigin, ...]:
        """What each feature's table is a shard of, if TorchRec sharded it."""
        return tuple(
            FeatureOrigin(
                feature,
                table.name,
                table.num_embeddings,
                table.embedding_dim,
                table.local_metadata.shard_offsets[0] if table.local_metadata else None,
                table.local_metadata.shard_offsets[1] if table.local_metadata else 0,
                self._sharding_of(table.name),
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

    def _sharding_of(self, table: str) -> str | None:
        planned = getattr(self._sharded_holder, "module_sharding_plan", {}).get(table)
        return sharding_name(planned.sharding_type) if planned else None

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
