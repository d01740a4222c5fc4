import gzip
import json
import logging
import re
import textwrap
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path

import pytest
import torch

from embbench.notes import substitute_needed
from embbench.sources.load import load
from embbench.sources.options import WorkloadOptions
from embbench.worker.loading import load_backend
from embbench.worker.phases import PHASES
from embbench.worker.survey import why_declined
from embbench.workload.spec import flag
from tests.support.fake_client import scripted
from tests.support.helpers import load_workloads, verified

WORLD, BATCH = 4, 8
TABLES = {  # rows, dim, sharding, pooling factors, batch sizes
    "wide": (1000, 256, "column_wise", [10.0], None),
    "tall": (4002, 16, "row_wise", [8.0, 4.0], None),
    "plain": (300, 32, "table_wise", [2.5, 2.5, 2.5], [4, 4, 2]),
    "copied": (10, 8, "data_parallel", [1.0], None),
    "hosted": (800, 8, "table_row_wise", [6.0], None),
}


@cache
def planned(**other_tables):
    """The real planner's plan and the lines that it logs."""
    from torchrec import (
        EmbeddingBagCollection,
        EmbeddingBagConfig,
        EmbeddingCollection,
        EmbeddingConfig,
    )
    from torchrec.distributed.planner import (
        EmbeddingShardingPlanner,
        ParameterConstraints,
        Topology,
    )
    from torchrec.distributed.planner.stats import EmbeddingStats
    from torchrec.distributed.sharding_plan import get_default_sharders

    configs, constraints = [], {}
    for name, (rows, dim, sharding, lengths, sizes) in (TABLES | other_tables).items():
        features = [f"{name}{number}" for number in range(len(lengths))]
        configs.append(EmbeddingBagConfig(rows, dim, name, feature_names=features))
        kernel = "dense" if sharding == "data_parallel" else "fused"
        lengths, sizes = list(lengths), sizes and list(sizes)
        constraints[name] = ParameterConstraints(
            [sharding], [kernel], min_partition=32, pooling_factors=lengths, batch_sizes=sizes
        )
    constraints["events"] = ParameterConstraints(["row_wise"], ["fused"], pooling_factors=[40.0])
    meta, stats = torch.device("meta"), EmbeddingStats()
    model = torch.nn.ModuleDict(
        {
            "bags": EmbeddingBagCollection(configs, device=meta),
            "sequences": EmbeddingCollection(
                [EmbeddingConfig(2000, 8, "events", feature_names=["e"])], meta
            ),
        }
    )
    topology = Topology(WORLD, "cuda", local_world_size=2)
    planner = EmbeddingShardingPlanner(topology, BATCH, constraints=constraints, stats=stats)
    plan = planner.plan(model, get_default_sharders())
    return plan.plan, "\n".join(stats._stats_table) + "\n"


@pytest.fixture
def log(cli):
    Path("plan.log").write_text(planned()[1])
    return "plan.log"


def tables_of(workloads):
    return sorted(
        (re.split(r"[.\[]", name)[0], rows, dim)
        for one in workloads
        for name, rows, dim in zip(one.table_names, one.rows, one.dim, strict=True)
    )


@pytest.mark.parametrize("owner", range(WORLD))
def test_an_owner_has_the_shards_that_the_plan_gave_it(log, owner):
    expected = [("copied", 10, 8)]
    for module in planned()[0].values():
        for name, table in module.items():
            for shard in table.sharding_spec.shards if table.sharding_spec else []:
                if shard.placement.rank() == owner:
                    expected.append((name, *shard.shard_sizes))
    assert tables_of(load_workloads([log], {"owner": owner})) == sorted(expected)


def test_each_call_has_its_own_bags_and_runs(log):
    owner = planned()[0]["bags"]["plain"].ranks[0]
    calls = {one.name: one for one in load_workloads([log], {"owner": owner})}
    assert calls["bags.tw"].batch_sizes == ((4,) * WORLD, (4,) * WORLD, (2,) * WORLD)
    assert (calls["bags.tw"].layout, calls["bags.tw"].bag_size) == ("vbe", (2.5,) * 3)
    assert calls["bags.rw"].bag_size == pytest.approx([6 / WORLD] * 2, rel=0.01)
    assert calls["bags.dp"].batch_sizes == ((BATCH,),)
    assert (calls["sequences.rw"].pooling, calls["sequences.rw"].bag_size) == ("none", (10,))
    assert all(verified("fbgemm", one).samples_us for one in calls.values())

    scaled = load_workloads([log], {"owner": owner, "batch_size": 4, "max_rows": 50})
    (plain,) = [one for one in scaled if one.name == "bags.tw"]
    assert (plain.batch_sizes[0], plain.rows, plain.part.is_scaled) == ((2,) * WORLD, (50,), True)


def test_params_of_the_whole_model(cli, log):
    found = cli("params", log, "--format=json").json["workloads"].values()
    assert sum(one["tables"] for one in found) == len(TABLES) + 1
    per_sample = 10 + 12 + 1 + 6 + 40
    assert sum(one["indices"] for one in found) == WORLD * (BATCH * per_sample + 2.5 * 10)


def test_a_plan_places_every_module_and_the_log_is_a_plan_too(cli, log):
    def placed(source, plan):
        found = cli("params", source, "--plan", plan, "--format=json").json
        return dict(
            zip(
                found["table_names"],
                zip(found["shardings"], found["shard_owners"], strict=True),
                strict=True,
            )
        )

    assert placed(log, "column-wise").keys() == {*TABLES, "events"}
    assert placed(log, log) == placed(log, "captured")
    assert placed(log, log)["tall"] == ("row-wise", [0, 1, 2, 3])
    Path("two.toml").write_text("ranks = 4\n[tables]\nwide = { dim = 256 }\nplain = {}")
    assert [ranks for _, ranks in placed("two.toml", log).values()] == [
        sorted(planned()[0]["bags"][name].ranks) for name in ("wide", "plain")
    ]


@pytest.mark.parametrize(("processes", "is_named"), [(2, False), (3, True)])
def test_no_rank_is_named_the_slowest_on_too_few_rounds(cli, log, monkeypatch, processes, is_named):
    scripted(monkeypatch, lambda call: 500 if call.workload.part.owner == 2 else 10 + call.process)
    result = cli(
        "run",
        log,
        "--sweep=owner=0-3",
        "--backend=torch",
        f"--processes={processes}",
        "--format=json",
    )
    assert {times["slowest_rank"] for times in result.json["models"]} == {2 if is_named else None}


def test_a_sweep_names_the_slowest_rank_beside_the_prediction(cli, log, monkeypatch):
    scripted(monkeypatch, lambda call: 500 if call.workload.part.owner == 2 else 10 + call.process)
    result = cli("run", log, "--sweep=owner=0-3", "--backend=torch", "--format=json")
    forward = result.json["models"][0]
    logged = re.findall(r"^# +\d .*\(([\d.e-]+),[^ ]*\)  ", planned()[1], re.MULTILINE)
    predicted = [rank["predicted_us"] for rank in forward["ranks"]]
    assert predicted == pytest.approx([1000 * float(time) for time in logged])
    assert (forward["slowest_rank"], forward["slowest_in"], forward["by_order_only"]) == (
        2,
        5,
        True,
    )


@pytest.mark.parametrize("flags", [(), ("--sweep=owner=0-3",)])
def test_explain_costs_each_table_once_whatever_its_sharding(cli, log, monkeypatch, flags):
    scripted(monkeypatch, lambda call: 100)
    monkeypatch.setattr(
        "embbench.commands.explain.command.compare_deduplication", lambda *_, **__: []
    )
    found = cli("explain", log, *flags, "--backend=torch", "--processes=1", "--format=json").json
    tables = [(one["table"], one["dim"], one["lookups"]) for one in found["explanation"]["tables"]]
    expected = [
        (name, dim, WORLD * sum(lengths) * (sum(sizes) / len(sizes) if sizes else BATCH))
        for name, (_, dim, _, lengths, sizes) in (TABLES | {"events": (0, 8, 0, [40], 0)}).items()
    ]
    assert sorted(tables) == [(*named, pytest.approx(n, rel=0.1)) for *named, n in sorted(expected)]


def test_two_tables_of_one_name_are_both_kept(cli):
    Path("plan.log").write_text(planned()[1].replace("bags.wide", "bags.tall"))
    assert sum(one.tables for one in load_workloads(["plan.log"], {})) == len(TABLES) + 1


def test_a_rerun_report_keeps_swept_models_apart(cli, log, monkeypatch):
    scripted(monkeypatch, lambda call: 10)
    flags = ("--backend=torch", "--phase=step", "--format=json")
    first = cli("run", log, "--owner=0", "--sweep=batch_size=4,8", *flags, "-o", "r.json")
    totals = [
        [one["ranks"][0]["median_us"] for one in result.json["models"]]
        for result in (first, cli("run", "r.json", *flags))
    ]
    assert totals[0] == totals[1] == [10 * len(first.json["cases"]) / 2] * 2


def declined(workload):
    backend, cpu = load_backend("embbench.backends.torch.bag:TorchBag"), torch.device("cpu")
    return {name: why_declined(backend, workload, cpu, phase) for name, phase in PHASES.items()}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (True, "sgd", "rowwise-adagrad")),
        ({"optimizer": "adagrad"}, (True, "sgd", "adagrad")),
        ({"optimizer": "adagrad", "dense": False}, (False, "adagrad", "adagrad")),
    ],
)
def test_a_data_parallel_table_is_dense_whatever_the_others_optimizer(log, flags, expected):
    calls = {call.name: call for call in load_workloads([log], {"owner": 0} | flags)}
    copy = calls["bags.dp"]
    assert (copy.dense, copy.optimizer, calls["bags.rw"].optimizer) == expected
    assert not any(declined(copy).values())


@pytest.mark.parametrize(
    ("kernel", "field", "value"),
    [
        ("key_value", "placement", "device"),
        ("fused_uvm_caching", "placement", "device"),
    ],
)
def test_another_compute_kernel_is_timed_only_as_a_flag_says(log, kernel, field, value):
    Path(log).write_text(planned()[1].replace("   fused  ", f"   {kernel}  "))
    as_planned = load_workloads([log], {"owner": 0})[0]
    assert all(flag(field) in reason for reason in declined(as_planned).values())
    assert not any(declined(load_workloads([log], {"owner": 0, field: value})[0]).values())


def test_summed_pooling_factors_under_vbe_need_each_features_own(cli):
    plan, text = planned(plain=(300, 32, "table_wise", (1.0, 50.0), (64, 2)))
    Path("plan.log").write_text(text)
    assert cli("params", "plan.log").is_refusal("plain", "--bag-size", "2 features")
    (owner,) = plan["bags"]["plain"].ranks
    assert load_workloads(["plan.log"], {"owner": (owner + 1) % WORLD})
    calls = load_workloads(["plan.log"], {"owner": owner, "bag_size": "1,50"})
    by_name = {call.name: call for call in calls}
    assert by_name["bags.tw"].bag_size == (1, 50)
    assert by_name["sequences.rw"].bag_size == (10,)
    assert not by_name["bags.tw"].part.is_scaled


def test_a_host_with_several_grid_shards_has_the_same_block_of_each(cli):
    plan, text = planned(wide=(1001, 128, "grid_shard", (4.0,), None))
    Path("plan.log").write_text(text)
    for owner in range(WORLD):
        shards = plan["bags"]["wide"].sharding_spec.shards
        held = [("wide", *shard.shard_sizes) for shard in shards if shard.placement.rank() == owner]
        read = tables_of(load_workloads(["plan.log"], {"owner": owner}))
        assert [table for table in read if table[0] == "wide"] == held


def test_a_quantised_plan_needs_its_dims_and_is_fed_by_one_process(cli, caplog):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.inference.modules import quantize_inference_model, shard_quant_model

    dims = {"a": 16, "b": 64}
    configs = [EmbeddingBagConfig(100, dims[name], name, feature_names=[name]) for name in dims]
    model = quantize_inference_model(torch.nn.ModuleDict({"bags": EmbeddingBagCollection(configs)}))
    with caplog.at_level(logging.INFO, "torchrec.distributed.planner.stats"):
        shard_quant_model(model, world_size=2, compute_device="cuda", sharding_device="meta")
    Path("plan.log").write_text(caplog.text)
    assert cli("params", "plan.log").is_refusal("quantised", "--dim", "a, b")
    assert cli("params", "plan.log", "--dim=4,4,4").is_refusal("2 quantised tables")

    flags = {"dim": "16,64", "batch_size": 8}
    (untyped,) = load_workloads(["plan.log"], flags)
    assert "--weights-dtype" in declined(untyped)["forward"]
    flags["weights_dtype"] = "int8"
    calls = [load_workloads(["plan.log"], flags | {"owner": owner})[0] for owner in range(2)]
    assert tables_of(calls) == [("a", 100, 16), ("b", 100, 64)]
    assert {(call.batch_sizes, call.phases) for call in calls} == {(((8,),), ("forward",))}
    assert verified(calls[0].backends[0], calls[0], ["forward"]).samples_us


def test_tables_planned_in_uvm_are_placed_there(log):
    Path(log).write_text(planned()[1].replace("   fused  ", "   fused_uvm  "))
    placements = {call.name: call.placement for call in load_workloads([log], {"owner": 0})}
    assert (placements["bags.rw"], placements["bags.dp"]) == ("uvm", "device")


def test_tables_that_differ_share_a_plan_but_not_a_call(log):
    lines = planned()[1].splitlines()
    weighted = [
        line.replace("unweighted", "weighted") if "bags.plain" in line else line for line in lines
    ]
    Path(log).write_text("\n".join(weighted))
    Path("one.json").write_text(str([0] * (len(TABLES) + 1)))
    calls = load(WorkloadOptions((log,), plan="one.json"))
    assert {(call.weighted, call.pooling, call.tables) for call in calls} == {
        (True, "sum", 1),
        (False, "sum", len(TABLES) - 1),
        (False, "none", 1),
    }


def test_feature_processed_tables_have_weights_and_their_gradient(log):
    sharder = "EmbeddingBagCollectionSharder"
    Path(log).write_text(planned()[1].replace(sharder, f"FeatureProcessed{sharder}"))
    for call in load_workloads([log], {"owner": 0}):
        assert call.weighted == call.weight_gradients == (call.pooling == "sum")


def test_a_report_remembers_which_call_is_dense(cli, log, monkeypatch):
    scripted(monkeypatch, lambda call: 10)
    cli("run", log, "--owner=0", "--backend=torch", "--phase=forward", "-o", "r.json")
    assert [call.name for call in load_workloads(["r.json"], {}) if call.dense] == ["bags.dp"]


def test_flags_apply_where_they_can_and_two_plans_go_together(log):
    Path("new.log").write_text(planned()[1].replace("   fused  ", "   key_value  "))
    calls = load_workloads([log, "new.log"], {"owner": 0, "weighted": True, "placement": "device"})
    assert all(one.weighted == (one.pooling == "sum") for one in calls)
    (sequences,) = [one for one in calls if one.name == "new.sequences.rw"]
    assert sequences.part.batch_size == BATCH


def test_pooling_is_for_the_pooled_tables_only(log):
    calls = load_workloads([log], {"pooling": "mean"})
    assert {(one.name.partition(".")[0], one.pooling) for one in calls} == {
        ("bags", "mean"),
        ("sequences", "none"),
    }


def prefixed(text):
    return "".join(
        f"[rank0]:I1225 10:00 stats.py:1] {line} (step=0)\nother output\n"
        for line in text.splitlines()
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: prefixed(text).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace(" ", "\u00a0").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: "".join(line * 2 for line in text.splitlines(keepends=True)).encode(),
        lambda text: text[text.index("Parameter Info") :].encode(),
        lambda text: (
            text.replace("Sum Pooling", "Pooling").replace("Num Indices", "Other").encode()
        ),
    ],
    ids=["prefixes", "windows", "web page", "gzip", "two ranks", "tables only", "older columns"],
)
def test_a_log_reads_as_people_save_it(log, saved):
    Path("saved.txt").write_bytes(saved(planned()[1]))
    assert load_workloads(["saved.txt"], {"owner": 1}) == load_workloads([log], {"owner": 1})


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda text: text[: text.index("Parameter Info")], [], "list no tables"),
        (lambda text: text[: text.rindex("\n", 0, text.rindex(" fused  "))], [], "cut off"),
        (lambda text: text[: text.rindex(" fused  ") + 30], [], "cut off"),
        (str, ["--owner=4"], "no rank 4"),
        (str, ["--ranks=2"], "--batch-size"),
    ],
)
def test_what_cannot_be_read_is_refused(cli, change, flags, words):
    Path("plan.log").write_text(change(planned()[1]))
    assert cli("params", "plan.log", *flags).is_refusal("plan.log", words)


def with_column(text, title, value):
    """The log with a further column, before the first of the tables' numbers."""
    text = text.replace("Compute Kernel  ", f"Compute Kernel  {title}  ", 1)
    return re.sub(r"(  (?:fused|dense)  )", rf"\g<1>{value}  ", text)


@pytest.mark.parametrize("title", ["Weighted", "Weighing"])
def test_weights_are_read_under_each_releases_title(log, title):
    Path(log).write_text(planned()[1].replace("Weighted", title).replace("unweighted", "weighted"))
    for call in load_workloads([log], {"owner": 0}):
        assert call.weighted == call.weight_gradients == (call.pooling == "sum")
        assert [note.kind for note in call.notes] == ["not-in-file"]


@pytest.mark.parametrize("title", ["Sum Num Poolings", "Num Poolings", "Number of Poolings"])
def test_bags_for_each_sample_are_read_under_each_releases_title(cli, title):
    titles = f"FQN  Sharding  Compute Kernel  Pooling Factor  {title}  Output  Features"
    Path("old.log").write_text(
        f"# {titles}  Emb Dim  Hash Size  Ranks #\n"
        "# m.a  TW  fused  2.0  4.0  pooled  1  16  50  0 #\n# Batch Size: 10 #"
    )
    (call,) = load_workloads(["old.log"], {})
    assert (call.batch_sizes, call.bag_size) == (((40,),), (2,))


def test_a_column_that_is_not_known_is_named(log):
    Path(log).write_text(with_column(planned()[1], "Pruning", "0.5"))
    note = load_workloads([log], {"owner": 0})[0].notes[0]
    assert note.kind == "unknown-columns" and "'Pruning'" in note.text


def test_tables_that_share_a_cache_have_the_mean_of_their_load_factors(cli):
    titles = "FQN  Sharding  Compute Kernel  Cache Load Factor  Sum Pooling Factor  Output"
    rows = [
        f"# m.t{rows}  TW  fused_uvm_caching  {ratio}  1.0  pooled  1  16  {rows}  {rank} #\n"
        for ratio, rows, rank in [(0.1, 300, 0), (0.5, 100, 0), (0.7, 50, 1)]
    ]
    Path("uvm.log").write_text(
        f"# {titles}  Features  Emb Dim  Hash Size  Ranks #\n{''.join(rows)}# Batch Size: 10 #"
    )
    calls = load_workloads(["uvm.log"], {"sweeps": ["owner=0-1"]})
    assert [call.cache_ratio for call in calls] == pytest.approx([0.2, 0.7])
    assert not any(substitute_needed(call.notes, ["forward"]) for call in calls)


def test_a_note_on_some_tables_names_them(log):
    Path(log).write_text(re.sub(r"((?:tall|events) +RW +)fused", r"\1key_value", planned()[1]))
    notes = {note for call in load_workloads([log], {"owner": 0}) for note in call.notes}
    (note,) = [note for note in notes if note.kind == "other-placement"]
    assert set(note.text.partition(": ")[0].split(" and ")) == {"tall", "events"}


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r".*bags\.plain.*\n", ""),
        (r"(.*bags\.)plain(.*\n)", r"\1plain\2\1other\2"),
        (r"# +{owner} .*TW: 1.*\n", ""),
    ],
    ids=["a table less", "a table more", "a rank less"],
)
def test_statistics_that_do_not_add_up_give_no_plan(cli, log, pattern, replacement):
    (owner,) = planned()[0]["bags"]["plain"].ranks
    Path(log).write_text(re.sub(pattern.format(owner=owner), replacement, planned()[1], count=1))
    for flag_given in (f"--owner={owner}", "--plan=balanced", "--plan=captured"):
        assert cli("params", log, flag_given).is_refusal(f"rank {owner}")
    for call in load_workloads([log], {"owner": (owner + 1) % WORLD}):
        assert "missing-shards" in [note.kind for note in call.notes]


def printed_plan():
    """Two modules, with a table of one name that they split differently."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.types import ShardingPlan

    tables = EmbeddingBagCollection([EmbeddingBagConfig(9, 12, "t")], device=torch.device("meta"))
    plans = {
        f"net.{module}": sharding_plan.construct_module_sharding_plan(
            tables, {"t": sharding_plan.column_wise(size_per_rank=dims)}, None, 2, 2, "cpu"
        )
        for module, dims in (("first", [4, 8]), ("second", [8, 4]))
    }
    return str(ShardingPlan(plans))


def two_ranks_at_once(text):
    first, second = ([f"[rank{n}]: {line}" for line in text.splitlines()] for n in (0, 1))
    return "\n".join(chain(*zip_longest(first, [""] * 5 + second, fillvalue="")))


TWO_MODULES = """
# FQN  Sharding  Compute Kernel  Pooling Factor  Output  Features  Emb Dim  Hash Size  Ranks #
# net.first.t  TW  fused  1.0  pooled  1  12  9  0 #
# net.second.t  TW  fused  1.0  pooled  1  12  9  1 #
# Batch Size: 2 #
"""


@pytest.mark.parametrize(
    "output",
    [
        prefixed,
        two_ranks_at_once,
        lambda text: text + text + "step 0",
        lambda text: f"INFO:root:the plan is {text}",
        lambda text: textwrap.indent(text, "trainer-1  | 10:00:01 | INFO | "),
        lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()),
        lambda text: json.dumps({"level": "info", "message": text}),
        lambda text: text.replace("|", " "),
        lambda text: TWO_MODULES + text,
    ],
    ids=["prefixes", "mixed", "no newline", "logged", "bars", "colours", "JSON", "spaces", "both"],
)
def test_a_printed_plan_reads_as_a_jobs_output_holds_it(cli, output):
    Path("model.log").write_text(TWO_MODULES)
    Path("job.log").write_text(output(printed_plan()))
    calls = load(WorkloadOptions(("model.log",), plan="job.log"))
    assert [(call.part.owner, call.shards[0].module, *call.dim) for call in calls] == [
        (0, "net.first", 4),
        (0, "net.second", 8),
        (1, "net.first", 8),
        (1, "net.second", 4),
    ]


@pytest.mark.parametrize("lost_lines", [1, 2, 5])
def test_a_printed_plan_that_is_cut_off_is_refused(cli, lost_lines):
    Path("model.log").write_text(TWO_MODULES)
    Path("job.log").write_text("\n".join(printed_plan().splitlines()[:-lost_lines]))
    assert cli("params", "model.log", "--plan=job.log").is_refusal("cut off")


def test_a_renamed_model_is_matched_though_its_column_shards_are_alike(cli, log, monkeypatch):
    scripted(monkeypatch, lambda call: 10)
    flags = ("--sweep=owner=0-3", "--backend=torch", "--phase=forward")
    cli("run", log, *flags, "-o", "old.json")
    cli("run", log, *flags, "--name=new", "-o", "new.json")
    cases = cli("compare", "old.json", "new.json", "--format=json").json["cases"]
    assert {case["ratio"] for case in cases} == {1}


def test_selected_features_have_no_prediction(log):
    assert all(call.part.prediction for call in load_workloads([log], {"owner": 0}))
    (call,) = load_workloads([log], {"owner": 0, "select_features": "tall"})
    assert call.part.prediction is None


def test_several_bags_of_a_sample_are_not_taken_for_a_larger_batch(cli, log, monkeypatch):
    scripted(monkeypatch, lambda call: 10)
    text = re.sub(r"(?m)^(.*bags\.wide .*?10\.0\s+)1\.0", r"\g<1>4.0", Path(log).read_text())
    Path("several.log").write_text(text)
    flags = ("--select-features=wide,hosted", "--backend=torch", "--phase=forward")
    report = cli("explain", "several.log", *flags, "--format=json").json
    assert report["explanation"]["deduplication"] == []
    assert "repeats-unknown" in [note["kind"] for note in report["caveats"]]
