"""Tables on ranks as blocks: the counted load, and the measured times."""

from collections.abc import Iterator
from dataclasses import asdict

from embbench.analysis.stragglers import typical_times
from embbench.render.blocks import Block, Column, Table, Text, label_column
from embbench.render.params_view import cut_note, largest
from embbench.report.records import Case, Report, Straggler
from embbench.units import counted, duration, size
from embbench.workload.summary import Sharding

_LISTED_RANKS = 16
_EVEN_SHARE = 0.02


def sharding_table(sharding: Sharding) -> Table:
    loads = [shard.lookup_bytes for shard in sharding.ranks]
    shown = [sharding.ranks[rank] for rank in largest(loads, _LISTED_RANKS)]
    columns = [
        label_column("rank"),
        Column("tables"),
        Column("features", expendable=2),
        Column("table size", expendable=1),
    ]
    notes = [
        f"The heaviest rank moves {max(loads) * len(loads) / sum(loads):.2f}x the mean. Sent and received are "
        "forward's all-to-all; backward swaps them."
    ]
    return Table(
        f"Load under plan {sharding.plan} on {counted(sharding.world_size, 'rank')} (counted, not timed)",
        [*columns, Column("lookups"), Column("lookup bytes"), Column("sent"), Column("received")],
        [
            [
                *(
                    str(shard.rank),
                    f"{len(shard.tables):,}",
                    f"{shard.features:,}",
                    size(shard.table_bytes),
                ),
                *(
                    f"{shard.lookups:,}",
                    *map(size, (shard.lookup_bytes, shard.sent_bytes, shard.received_bytes)),
                ),
            ]
            for shard in shown
        ],
        notes + cut_note(len(shown), len(loads), "heaviest ranks"),
    )


def sharding_rows(sharding: Sharding) -> list[dict[str, object]]:
    return [
        asdict(one)
        | {"tables": len(one.tables), "heaviest_features": ", ".join(one.heaviest_features)}
        for one in sharding.ranks
    ]


def dist_view(report: Report) -> Iterator[Block]:
    if report.sharding is None:
        return
    yield sharding_table(report.sharding)
    if not (cases := [case for case in report.cases if case.ranks and not case.simulated]):
        return
    columns = [
        label_column("backend"),
        label_column("phase"),
        Column("rank"),
        Column("lookup"),
        Column("exchange"),
    ]
    note = "A step is the slowest rank's sum. Backward's lookup is its update. Waiting includes one small all-reduce."
    notes = [
        note,
        *cut_note(_LISTED_RANKS, report.sharding.world_size, "ranks with the longest lookups"),
    ]
    yield Table(
        "Time by rank",
        [*columns, Column("waiting")],
        [row for case in cases for row in _rows(case)],
        notes,
    )
    yield from (Text(_sentence(case, case.straggler)) for case in cases if case.straggler)


def _rows(case: Case) -> Iterator[list[str | Text]]:
    times = typical_times(case)
    for number, rank in enumerate(largest([one.lookup_us for one in times], _LISTED_RANKS)):
        is_straggler, one = case.straggler and case.straggler.rank == rank, times[rank]
        names = [case.backend, case.phase] if number == 0 else ["", ""]
        lookup = Text(duration(one.lookup_us), "strong" if is_straggler else "plain")
        yield [*names, str(rank), lookup, duration(one.exchange_us), duration(one.waiting_us)]


def _sentence(case: Case, straggler: Straggler) -> str:
    features = ", ".join(f"{name} {share:.0%}" for name, share in straggler.features.items())
    share = straggler.balance_would_save_us / (case.median_us or 1)
    if share < _EVEN_SHARE:
        return f"{case.backend} {case.phase}: no rank stands out. Perfect balance would save {share:.1%} of the step."
    return (
        f"{case.backend} {case.phase}: rank {straggler.rank} is the straggler, in {straggler.slowest_in} of "
        f"{counted(len(case.ranks), 'process', 'processes')} (its bytes: {features or 'none'}). "
        f"Perfect balance would save {duration(straggler.balance_would_save_us)}, {share:.0%} of the step."
    )
