from dataclasses import replace

import pytest

from embbench.analysis.summary import summarise
from embbench.report.records import RankTimes
from embbench.sources.plans import plan_sharding
from tests.support.helpers import tiny
from tests.support.reports import case, report, saved


@pytest.mark.parametrize(
    ("lookups_us", "sentence"),
    [
        (
            [(20, 80), (20, 80), (90, 80)],
            "rank 1 is the straggler, in 2 of 3 processes (its bytes: f1 100%).",
        ),
        ([(20, 80)] * 3, "Perfect balance would save 30.0 us, 30% of the step."),
        ([(79, 80)] * 3, "no rank stands out"),
    ],
)
def test_the_straggler_is_named_only_when_there_is_one(cli, tmp_path, lookups_us, sentence):
    ranks = [[RankTimes(lookup_us, 10, 0) for lookup_us in process] for process in lookups_us]
    sharded = replace(
        report(case([100] * 3, ranks=ranks)), sharding=plan_sharding(tiny(), "round-robin")
    )
    assert sentence in cli("show", saved(tmp_path / "r.json", summarise(sharded))).out
