"""An FBGEMM module's settings as workload fields, and notes on those that no field holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from embbench.sources.captures.finding import LocatedModule, class_names
from embbench.sources.entries import (
    DENSE_NOTE,
    OPTIMIZERS,
    OUTPUT_DTYPES,
    POOLINGS,
    distinct_names,
)
from embbench.workload.spec import DTYPE_BITS

_DEFAULT_BOUNDS_CHECK = 1
_PLACEMENTS = {"MANAGED": "uvm", "MANAGED_CACHING": "uvm-cached and its --cache-ratio"}
_OPTIMIZER_EXTRAS = ("gradient_clipping", "weight_decay", "max_norm")


@dataclass(frozen=True)
class ModuleFacts:
    fields: dict[str, Any]
    notes: dict[str, str]  # by the field that overrules each, or else by subject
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
    optimizer = getattr(getattr(module, "optimizer", None), "name", "").lower()
    feature_tables = _feature_tables(module)
    fields = {
        "rows": [max(1, int(rows)) for rows, _ in shapes],
        "dim": [int(dim) for _, dim in shapes],
        "feature_tables": feature_tables,
        "pooling": POOLINGS[int(module.pooling_mode)],
        "weights_dtype": dtypes[0] if dtypes[0] in DTYPE_BITS else None,
        "output_dtype": OUTPUT_DTYPES.get(module.output_dtype),
        "optimizer": "sgd" if is_dense else OPTIMIZERS.get(optimizer.removeprefix("exact_")),
        "stochastic_rounding": getattr(module, "stochastic_rounding", None),
        "table_names": _names(_table_names(located, is_inference), len(specs)),
        "feature_names": _names(_feature_names(located), len(feature_tables)),
    }
    notes = dict(_substitutions(module, fields, dtypes))
    if is_dense:
        notes["dense"] = DENSE_NOTE
    elif not is_inference and not fields["optimizer"]:
        notes["optimizer"] = (
            f"The module's optimizer is {optimizer}, which embbench lacks; "
            "rowwise Adagrad is replayed unless --optimizer says otherwise."
        )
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


def _substitutions(
    module: Any, fields: dict[str, Any], dtypes: list[str]
) -> Iterator[tuple[str, str]]:
    if not fields["weights_dtype"]:
        yield "weights_dtype", f"The module's {dtypes[0]} rows are replayed as fp32."
    if not fields["output_dtype"]:
        yield "output_dtype", "The module's quantised output is replayed as fp32."
    places = {getattr(item, "name", None) for spec in module.embedding_specs for item in spec}
    if managed := [_PLACEMENTS[place] for place in _PLACEMENTS if place in places]:
        text = (
            "The module has tables in UVM; they are replayed so only with --placement "
            f"{managed[-1]}."
        )
        yield "placement", text
    mode = getattr(module, "bounds_check_mode_int", _DEFAULT_BOUNDS_CHECK)
    if mode != _DEFAULT_BOUNDS_CHECK:
        text = (
            f"The module checks bounds in mode {mode}; FBGEMM_TBE_BOUNDS_CHECK_MODE={mode} "
            "replays that."
        )
        yield "bounds check", text
    settings = getattr(module, "optimizer_args", None)
    if extras := [name for name in _OPTIMIZER_EXTRAS if getattr(settings, name, None)]:
        yield "optimizer extras", f"The module's {' and '.join(extras)} is not replayed."
