from dataclasses import replace

import numpy as np
import pytest

from embbench.analysis.stragglers import find_straggler, stands_out_in
from embbench.analysis.summary import summarise
from embbench.notes import INCOMPLETE_KINDS, Note
from embbench.report.records import RankTimes, Straggler
from embbench.version import METHOD
from tests.support.helpers import plan_sharding, tiny
from tests.support.reports import case, report, saved


def timed(lookups_us, **fields):
    ranks = [[RankTimes(float(time), 10, 0) for time in process] for process in lookups_us]
    return case([100] * len(ranks), ranks=ranks, median_us=100, **fields)


def sharded(one):
    return replace(report(one), sharding=plan_sharding(tiny(), "round-robin"))


def named_ranks(true_us, processes, noise, trials=1000):
    """The rank that each simulated run names, or None."""
    sharding = plan_sharding(tiny(batch_sizes=[[1] * len(true_us)] * 2), "round-robin")
    factors = np.random.default_rng(0).lognormal(0, noise, (trials, processes, len(true_us)))
    found = [find_straggler(timed(run * true_us), sharding) for run in factors]
    return [straggler.rank if straggler else None for straggler in found]


@pytest.mark.parametrize(
    ("lookups_us", "rank", "sentence"),
    [
        ([(20, 80), (20, 80), (90, 80)], 1, "the others wait for rank 1"),
        ([(20, 80)] * 3, 1, "would save up to 30.0 us, or 30%. The explain command"),
        ([(0, 80)], 1, "--owner 1"),
        ([(79, 80)] * 3, None, "even kernel times would save less than 2%"),
        ([(20, 80), (81, 80)], None, "cannot tell from 2 processes if rank 1 is the slowest"),
        ([(1, 80), (81, 80)], None, "more --processes may"),
    ],
)
def test_the_table_and_the_json_name_the_same_straggler(cli, tmp_path, lookups_us, rank, sentence):
    path = saved(tmp_path / "r.json", summarise(sharded(timed(lookups_us))))
    assert sentence in cli("show", path).said
    (stored,) = cli("show", path, "--format=json").json["cases"]
    assert (stored["straggler"] and stored["straggler"]["rank"]) == rank


@pytest.mark.parametrize(("lookups_us", "is_named"), [((70, 80), False), ((20, 80), True)])
def test_a_stored_straggler_is_kept_but_named_only_if_it_stands_out(
    cli, tmp_path, lookups_us, is_named
):
    older = timed([lookups_us] * 2, straggler=Straggler(1, 2, {"f1": 1.0}, 5.0))
    assert bool(stands_out_in(older)) == is_named
    path = saved(tmp_path / "r.json", sharded(older))
    assert ("wait for rank 1" if is_named else "cannot tell") in cli("show", path).said
    assert cli("show", path, "--format=json").json["cases"][0]["straggler"]["rank"] == 1


def test_the_straggler_is_the_steps_in_whatever_order_the_phases_were_named(cli, tmp_path):
    step, forward = timed([(20, 80)] * 3, phase="step"), timed([(80, 20)] * 3)
    stored = summarise(replace(sharded(step), cases=[step, forward]))
    said = cli("show", saved(tmp_path / "r.json", stored)).said
    assert "torch step: the others wait for rank 1" in said


@pytest.mark.parametrize("kind", sorted(INCOMPLETE_KINDS))
def test_an_incomplete_model_has_no_straggler(cli, tmp_path, kind):
    whole = sharded(timed([(20, 80)] * 3))
    notes = [Note(kind, "A part is missing.")]
    workloads = {name: replace(one, caveats=notes) for name, one in whole.workloads.items()}
    partial = summarise(replace(whole, workloads=workloads, method=METHOD))
    assert (summarise(whole).cases[0].straggler.rank, partial.cases[0].straggler) == (1, None)
    said = cli("show", saved(tmp_path / "r.json", partial)).said
    assert "Cannot tell which rank is the slowest. A part is missing." in said


@pytest.mark.parametrize("noise", [0.1, 0.25])
@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("processes", [1, 2, 3, 5])
def test_even_ranks_are_rarely_given_a_straggler(processes, ranks, noise):
    named = named_ranks([80] * ranks, processes, noise)
    assert named.count(None) >= 0.95 * len(named)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("processes", [1, 2, 3])
def test_a_rank_that_takes_three_times_as_long_is_named(processes, ranks):
    named = named_ranks([90] + [30] * (ranks - 1), processes, noise=0.1)
    assert named.count(0) >= 0.95 * len(named)


def test_one_rank_is_no_straggler():
    assert named_ranks([80], processes=3, noise=0.1, trials=1) == [None]
