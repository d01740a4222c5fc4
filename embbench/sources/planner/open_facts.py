"""What planner statistics leave so open that a guess could change the time severalfold.

A flag gives each such fact for the plan's tables, in the order in which the log lists them.
"""

from collections.abc import Iterable
from dataclasses import replace

from embbench.errors import UserError
from embbench.sources.planner.statistics import PlannedTable, Statistics
from embbench.units import counted, first_few
from embbench.workload.build import Fields

# However a table's ids are shared among its features, its lookups lie between those that its
# smallest and its largest batch would make alone. Up to this ratio, an even share is taken.
_MOST_UNEVEN_BATCHES = 2


def settled(plan: Statistics, changes: Fields) -> tuple[Statistics, set[str]]:
    """The plan with what the flags say of its open facts, and the fields that said it."""
    tables, used = plan.tables, set()
    if "dim" in changes and any(table.is_quantised for table in tables):
        tables = _with_dims(tables, changes["dim"])
        used.add("dim")
    if with_bags := _with_bag_sizes(tables, changes.get("bag_size", ())):
        tables = with_bags
        used.add("bag_size")
    return replace(plan, tables=tables), used


def check_settled(replayed: Iterable[PlannedTable], plan: Statistics, changes: Fields) -> None:
    for table in replayed:
        if table.is_quantised and "dim" not in changes:
            names = [other.name for other in plan.tables if other.is_quantised]
            raise UserError(
                f"table {table.name} is quantised, so its Emb Dim of {table.dim} may count a row's "
                "bytes, with its scale, bias and padding. Pass --dim with the real dim: one value, "
                f"or one for each quantised table ({first_few(names)})"
            )
        if _has_open_bags(table) and "bag_size" not in changes:
            open_tables = list(filter(_has_open_bags, plan.tables))
            features = sum(other.features for other in open_tables)
            raise UserError(
                f"the features of table {table.name} have batch sizes from "
                f"{min(table.batch_sizes):,} to {max(table.batch_sizes):,}, and the planner logs "
                "only the sum of their pooling factors, so their lookups are unknown. Pass "
                f"--bag-size with the pooling factors of the {features:,} features of "
                f"{first_few([other.name for other in open_tables])}"
            )


def _has_open_bags(table: PlannedTable) -> bool:
    sizes = table.batch_sizes or (0,)
    return any(table.bag_sizes) and max(sizes) > _MOST_UNEVEN_BATCHES * min(sizes)


def _with_dims(tables: list[PlannedTable], dims: tuple[int, ...]) -> list[PlannedTable]:
    count = sum(table.is_quantised for table in tables)
    if len(dims) not in (1, count):
        raise UserError(
            f"--dim has {len(dims)} values, but the plan has {counted(count, 'quantised table')}"
        )
    given = iter(dims * (count // len(dims)))
    tables = [replace(table, dim=next(given)) if table.is_quantised else table for table in tables]
    for table in tables:
        if table.dim % table.column_shards:
            raise UserError(
                f"--dim: {table.dim} does not divide into the {table.column_shards} column shards "
                f"of table {table.name}"
            )
    return tables


def _with_bag_sizes(tables: list[PlannedTable], sizes: tuple[float, ...]) -> list[PlannedTable]:
    """Empty, unless there is a size for each feature of the open tables, or of all tables."""
    if not any(map(_has_open_bags, tables)):
        return []
    is_for_all = len(sizes) == sum(table.features for table in tables)
    if not is_for_all and len(sizes) != sum(
        table.features for table in tables if _has_open_bags(table)
    ):
        return []
    given = iter(sizes)
    return [
        replace(table, bag_sizes=tuple(next(given) for _ in range(table.features)))
        if is_for_all or _has_open_bags(table)
        else table
        for table in tables
    ]
