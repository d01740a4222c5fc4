"""Tables on ranks as blocks: the counted load, and the rank that the others wait for."""

import json
import re
import textwrap
from dataclasses import asdict
from statistics import fmean

from embbench.analysis.stragglers import (
    LEAST_SAVING,
    balance_would_save_us,
    confirmed_straggler,
    headline_cases,
    slowest_rank,
)
from embbench.formats import OWNERS_HEADING
from embbench.lists import first_few
from embbench.notes import missing_parts, sentences
from embbench.render.blocks import (
    Block,
    Cells,
    Table,
    Text,
    capped_table,
    label_column,
    warnings,
)
from embbench.render.view import View
from embbench.render.views.rows import in_one_cell
from embbench.report.records import Case, Report
from embbench.units import counted, duration, size, times
from embbench.workload.summary import RankLoad, Sharding

_LISTED_RANKS = 16
_NAMED_TABLES = 3
_LIST_WIDTH = 72
_COUNTED = (
    "Load is the bytes that a rank's lookups move. "
    "These are counted, not timed, and are of forward in the typical step."
)


def plan_view(sharding: Sharding) -> View:
    """It ends in TOML, so that what is printed can be given back as a --plan."""
    loads = [load.lookup_bytes for load in sharding.ranks]
    balance = (
        f"Plan {sharding.plan}: rank {loads.index(max(loads))} has the heaviest load, "
        f"{times(max(loads) / fmean(loads) if any(loads) else 1)} the mean of "
        f"{counted(len(loads), 'rank')}, in counted bytes."
    )
    blocks: list[Block] = [
        Text(balance, "strong"),
        _load_table(sharding),
        *warnings(sentences(sharding.caveats)),
        Text("Save this output as a file for --plan. A list splits a table's columns."),
        Text(OWNERS_HEADING, "command"),
    ]
    for table, name in enumerate(sharding.table_names):
        # A CI log would have some uses of # changed.
        quoted = json.dumps(name, ensure_ascii=False).replace("#", r"\u0023")
        key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else quoted
        first, *rest = textwrap.wrap(
            _placement(sharding, table), _LIST_WIDTH, break_on_hyphens=False
        )
        blocks += [Text(line, "command") for line in (f"{key} = {first}", *rest)]
    return View(blocks, title=f"Plan {sharding.plan}")


def _placement(sharding: Sharding, table: int) -> str:
    kind, ranks = sharding.shardings[table], sharding.shard_owners[table]
    if kind in ("table-wise", "column-wise"):
        return str(ranks[0] if kind == "table-wise" else ranks)
    if kind in ("row-wise", "data-parallel") and ranks == list(range(sharding.world_size)):
        return f'"{kind}"'
    columns = sharding.column_shards[table]
    return f'{{sharding="{kind}",column_shards={columns},ranks={ranks}}}'


def _load_table(sharding: Sharding) -> Table:
    rows: list[Cells] = [
        {
            label_column("rank"): str(load.rank),
            "lookups": load.lookups,
            "load": size(load.lookup_bytes),
            "sent": size(load.sent_bytes),
            "received": size(load.received_bytes),
            "table size": size(load.table_bytes),
            label_column("tables"): first_few(_held(load, sharding), _NAMED_TABLES) or "none",
        }
        for load in sorted(sharding.ranks, key=lambda load: -load.lookup_bytes)
    ]
    title = f"Each rank's load under plan {sharding.plan}"
    return capped_table(title, [rows], _LISTED_RANKS, [_COUNTED])


def _held(load: RankLoad, sharding: Sharding) -> list[str]:
    """A rank's tables, with its share of their shards. Reports before 0.3 have no names."""
    groups = (group for group in sharding.replicas if load.rank in group)
    place, names = next(groups, range(sharding.world_size)).index(load.rank), []
    for table in load.tables:
        name = sharding.table_names[table] if sharding.table_names else f"t{table}"
        owners = sharding.shard_owners[table] if sharding.shard_owners else [place]
        held = owners.count(place)
        is_copy = sharding.shardings and sharding.shardings[table] == "data-parallel"
        names.append(name if held == len(owners) or is_copy else f"{held}/{len(owners)} of {name}")
    return names


def sharding_rows(sharding: Sharding) -> list[dict[str, object]]:
    return [
        asdict(rank)
        | {
            "tables": len(rank.tables),
            "heaviest_features": ", ".join(rank.heaviest_features),
            "table_names": ", ".join(_held(rank, sharding)),
            "notes": in_one_cell(sharding.caveats),
        }
        for rank in sharding.ranks
    ]


def counted_load(report: Report) -> list[Table]:
    sharding = report.sharding
    return [_load_table(sharding)] if sharding and sharding.world_size > 1 else []


def stragglers(report: Report) -> list[Text]:
    cases = headline_cases(report)
    if cases and (missing := missing_parts(report.input_notes())):
        return [Text(f"Cannot tell which rank is the slowest. {missing[0].text}", "warning")]
    return [Text(f"{case.backend} {case.phase}: {_verdict(case)}") for case in cases]


def _verdict(case: Case) -> str:
    """It names no table, since a call's time does not follow the bytes that were counted."""
    rank, share = slowest_rank(case), balance_would_save_us(case) / case.time_us
    if share < LEAST_SAVING:
        return f"even kernel times would save less than {LEAST_SAVING:.0%}."
    if not confirmed_straggler(case):
        processes = counted(len(case.ranks), "process", "processes")
        return f"cannot tell from {processes} if rank {rank} is the slowest; more --processes may."
    return (
        f"the others wait for rank {rank}. Even kernel times would save up to "
        f"{duration(balance_would_save_us(case))}, or {share:.0%}. "
        f"The explain command, with this plan and --owner {rank}, times its tables."
    )
