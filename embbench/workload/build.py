"""From loose fields (a preset, a file, flags) to a checked Workload."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embbench.errors import UserError, blaming
from embbench.units import counted
from embbench.workload.inputs import draw_matrix_rows
from embbench.workload.spec import (
    DENSE,
    DRAW_FIELDS,
    FIELDS,
    LISTS,
    Fields,
    Workload,
    field_name,
    flag,
)
from embbench.workload.steps import StepSizes, holds_steps
from embbench.workload.values import check_bags, check_cells

_JOB_FIELDS = ("steps", "step_sizes")


def parse_fields(
    raw: Mapping[Any, Any], *, as_flags: bool = False, other_keys: Sequence[str] = ()
) -> Fields:
    parsed: Fields = {}
    job = None
    for key, value in raw.items():
        name = field_name(key, other_keys)
        if name in parsed:
            raise UserError(f"the key {name!r} is given twice")
        if value is not None:
            with blaming(flag(name) if as_flags else key):
                if name == "step_sizes" or (name == "batch_sizes" and holds_steps(value)):
                    job = value if isinstance(value, StepSizes) else StepSizes.checked(value)
                else:
                    parsed[name] = FIELDS[name].parse(value)
    if lookups := parsed.get("step_lookups"):
        job = job or StepSizes.checked([parsed.get("batch_sizes")])
        if list(map(np.shape, lookups)) != list(map(np.shape, job.sizes)):
            raise UserError("step_lookups must have a matrix like that of each step")
        job = replace(job, lookups=np.array(lookups))
    if job is None:
        return parsed
    # Until its steps are chosen, a job's first matrix stands in for its shape.
    return parsed | {"step_sizes": job, "batch_sizes": job.first_matrix()}


def override(base: Fields, changes: Fields) -> Fields:
    """`changes` laid over `base`. A given matrix replaces a drawn one, and the other way round."""
    merged = dict(base)
    if "batch_sizes" in changes:
        merged = {
            name: value for name, value in base.items() if name not in DRAW_FIELDS + _JOB_FIELDS
        }
        if "feature_names" in base and "feature_names" in changes:
            changes = changes | _in_order_of(base["feature_names"], changes)
    elif "batch_sizes" in base and _asks_for_a_draw(base, changes):
        matrix = merged.pop("batch_sizes")
        means = tuple(sum(row) / len(row) for row in matrix)
        merged.pop("steps", None)
        if job := merged.pop("step_sizes", None):
            means = tuple(job.sizes.mean(axis=(0, 2)).tolist())
            if job.lookups is not None and changes.get("features", len(matrix)) == len(matrix):
                merged.setdefault("bag_size", job.bag_sizes())
        if changes.get("features", len(matrix)) != len(matrix):
            means = (sum(means) / len(means),)
        merged |= {"features": len(matrix), "ranks": len(matrix[0]), "batch_size": means}
    merged |= changes
    has_other_bags = "bag_size" in changes or ("bag_size" in base and "step_sizes" in changes)
    if has_other_bags and "step_sizes" in merged and "step_lookups" not in changes:
        merged["step_sizes"] = replace(merged["step_sizes"], lookups=None)
    return merged


def _in_order_of(names: tuple[str, ...], table: Fields) -> Fields:
    """A matrix that names its features is matched to the workload's by name, not by position."""
    rows = dict(zip(table["feature_names"], table["batch_sizes"], strict=False))
    if odd := sorted(rows.keys() ^ set(names)):
        raise UserError(
            f"feature {odd[0]!r} is in the batch sizes or in the workload, but not in both"
        )
    ordered: Fields = {"feature_names": names, "batch_sizes": tuple(rows[name] for name in names)}
    if "step_sizes" in table:
        places = {name: place for place, name in enumerate(table["feature_names"])}
        ordered["step_sizes"] = table["step_sizes"].of_features([places[name] for name in names])
    return ordered


def _asks_for_a_draw(base: Fields, changes: Fields) -> bool:
    as_it_is = {
        "features": len(base["batch_sizes"]),
        "ranks": len(base["batch_sizes"][0]),
        "redraw": False,
    }
    return any(name in changes and changes[name] != as_it_is.get(name) for name in DRAW_FIELDS)


def build(given: Fields) -> Workload:
    workload = Workload(**(given | _matrix_shape(given)))
    matrices = workload.batches if workload.redraw else 1
    check_cells(workload.features, workload.ranks, matrices)
    workload = _spread(workload)
    if workload.max_rows:
        workload = replace(
            workload, rows=tuple(min(rows, workload.max_rows) for rows in workload.rows)
        )
    check_together(workload)
    if workload.batch_sizes is None:
        check_bags(sum(workload.batch_size) * workload.ranks)
        # `any` stops at the first row with a bag, so this takes neither time nor memory.
        if not all(any(map(np.any, draw_matrix_rows(workload, n))) for n in range(matrices)):
            raise UserError(
                f"--batch-size {_typed(workload.batch_size)} drew a matrix that is all zero"
            )
    return workload


def _matrix_shape(given: Fields) -> Fields:
    matrix = given.get("batch_sizes")
    if matrix is None:
        longest = max((len(given[name]) for name in LISTS if name in given), default=1)
        return {"features": given.get("features", longest)}
    if _asks_for_a_draw(given, given):
        others = ", ".join(
            f"{flag(name)} {_typed(given[name])}" for name in DRAW_FIELDS if name in given
        )
        raise UserError(
            f"--batch-sizes gives a {len(matrix)} x {len(matrix[0])} matrix, "
            f"but {others} asks for a drawn one. "
            "Use one or the other"
        )
    return {"features": len(matrix), "ranks": len(matrix[0])}


def _spread(workload: Workload) -> Workload:
    """Repeat single values, so that there is one for each table or feature."""
    tables = workload.feature_tables or tuple(range(workload.features))
    if unread := set(range(max(tables))) - set(tables):
        raise UserError(
            f"--feature-tables: {_typed(tables)} leaves table {min(unread)} without a feature"
        )
    counts = {"table": max(tables) + 1, "feature": workload.features}
    spread: Fields = {"feature_tables": tables}
    for name, per in LISTS.items():
        items, count = getattr(workload, name), counts[per]
        if FIELDS[name].per and len(items) == 1:
            spread[name] = items * count
        elif len(items) not in (0, count):
            raise UserError(
                f"{flag(name)}: {_typed(items)} has {counted(len(items), 'value')}, "
                f"but the workload has {counted(count, per)}"
            )
    return replace(workload, **spread)


def check_together(workload: Workload) -> None:
    if workload.pooling == "none" and workload.weighted:
        raise UserError("--weighted needs pooling, so it cannot be used with --pooling none")
    if workload.dense and (fused := [n for n in DENSE if getattr(workload, n) != DENSE[n]]):
        raise UserError(
            f"FBGEMM's dense module is timed with {flag(fused[0])} {DENSE[fused[0]]}; "
            "--no-dense asks for the fused one"
        )
    if not workload.uncut and max(workload.served_ranks, default=0) >= workload.ranks:
        raise UserError(f"served_ranks: there is no rank {max(workload.served_ranks)}")
    if workload.weight_gradients and not workload.weighted:
        raise UserError("--weight-gradients needs --weighted")
    if workload.pooling == "none" and len(set(workload.dim)) > 1:
        raise UserError(
            f"--pooling none needs one --dim for all tables, not {_typed(workload.dim)}"
        )
    if workload.index_dtype == "int32" and max(workload.rows) > 2**31:
        raise UserError(f"--index-dtype int32 cannot address {max(workload.rows):,} rows")
    for feature, hottest in enumerate(workload.heavy_hitters):
        if math.fsum(hottest) > 1.001:
            raise UserError(
                f"heavy_hitters: feature {feature}'s probabilities add up to "
                f"{math.fsum(hottest):.3f}"
            )
    # A fractional mean is rounded at random, so it varies even with no std.
    has_whole_means = all(mean % 1 == 0 for mean in workload.batch_size)
    if workload.redraw and has_whole_means and not any(workload.batch_std):
        raise UserError("--redraw would draw the same matrix every time, because --batch-std is 0")


def _typed(value: Any) -> str:
    items = value if isinstance(value, tuple) else (value,)
    shown = [f"{item:g}" if isinstance(item, float) else str(item) for item in items[:8]]
    return ",".join(shown) + (",..." if len(items) > 8 else "")
