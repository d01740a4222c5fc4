"""Tables on ranks as blocks: the counted load, and the measured times."""

from collections.abc import Iterator
from dataclasses import asdict

from embbench.analysis.stragglers import (
    balance_would_save_share,
    confirmed_straggler,
    typical_times,
)
from embbench.render.blocks import Column, Table, Text, label_column
from embbench.render.views.params import cut_note, largest
from embbench.report.records import Case, Report
from embbench.units import counted, duration, size
from embbench.workload.summary import Shard, Sharding

_LISTED_RANKS = 16


def sharding_table(sharding: Sharding) -> Table:
    loads = [shard.lookup_bytes for shard in sharding.ranks]
    shown = [sharding.ranks[rank] for rank in largest(loads, _LISTED_RANKS)]
    columns = [
        label_column("rank"),
        Column("tables"),
        Column("features", expendable=2),
        Column("table size", expendable=1),
        Column("lookups"),
        Column("lookup bytes"),
        Column("sent"),
        Column("received"),
    ]
    imbalance = max(loads) * len(loads) / sum(loads)
    notes = [
        f"The heaviest rank moves {imbalance:.2f}x the mean. "
        "Sent and received are forward's all-to-all; backward swaps them.",
        *cut_note(len(shown), len(loads), "heaviest ranks"),
    ]
    ranks = counted(sharding.world_size, "rank")
    title = f"Load under plan {sharding.plan} on {ranks} (counted, not timed)"
    return Table(title, columns, [_shard_row(shard) for shard in shown], notes)


def _shard_row(shard: Shard) -> list[str | Text]:
    return [
        str(shard.rank),
        f"{len(shard.tables):,}",
        f"{shard.features:,}",
        size(shard.table_bytes),
        f"{shard.lookups:,}",
        size(shard.lookup_bytes),
        size(shard.sent_bytes),
        size(shard.received_bytes),
    ]


def sharding_rows(sharding: Sharding) -> list[dict[str, object]]:
    return [
        asdict(rank)
        | {"tables": len(rank.tables), "heaviest_features": ", ".join(rank.heaviest_features)}
        for rank in sharding.ranks
    ]


def counted_load(report: Report) -> list[Table]:
    return [sharding_table(report.sharding)] if report.sharding else []


def _on_ranks(report: Report) -> list[Case]:
    return [case for case in report.cases if case.ranks and not case.simulated]


def stragglers(report: Report) -> list[Text]:
    return [Text(_sentence(case)) for case in _on_ranks(report)]


def times_by_rank(report: Report) -> Iterator[Table]:
    cases = _on_ranks(report)
    if report.sharding is None or not cases:
        return
    columns = [
        label_column("backend"),
        label_column("phase"),
        Column("rank"),
        Column("lookup"),
        Column("exchange"),
        Column("waiting"),
    ]
    notes = [
        "A step is the slowest rank's sum. Backward's lookup is its update. "
        "Waiting includes one small all-reduce.",
        *cut_note(_LISTED_RANKS, report.sharding.world_size, "ranks with the longest lookups"),
    ]
    rows = [row for case in cases for row in _rows(case)]
    yield Table("Time by rank", columns, rows, notes)


def _rows(case: Case) -> Iterator[list[str | Text]]:
    times = typical_times(case)
    straggler = confirmed_straggler(case)
    shown = largest([time.lookup_us for time in times], _LISTED_RANKS)
    for rank in shown:
        rank_times = times[rank]
        is_straggler = straggler is not None and straggler.rank == rank
        names = [case.backend, case.phase] if rank == shown[0] else ["", ""]
        lookup = Text(duration(rank_times.lookup_us), "strong" if is_straggler else "plain")
        yield [
            *names,
            str(rank),
            lookup,
            duration(rank_times.exchange_us),
            duration(rank_times.waiting_us),
        ]


def _sentence(case: Case) -> str:
    name = f"{case.backend} {case.phase}"
    saving = balance_would_save_share(case)
    straggler = confirmed_straggler(case)
    if straggler is None:
        return f"{name}: no rank stands out. Perfect balance would save {saving:.1%} of the step."
    features = ", ".join(f"{feature} {share:.0%}" for feature, share in straggler.features.items())
    processes = counted(len(case.ranks), "process", "processes")
    return (
        f"{name}: rank {straggler.rank} is the straggler, in {straggler.slowest_in} of {processes} "
        f"(its bytes: {features or 'none'}). Perfect balance would save "
        f"{duration(straggler.balance_would_save_us)}, {saving:.0%} of the step."
    )
