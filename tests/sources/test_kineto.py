import gzip
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import embbench
from embbench.backends.fbgemm.nbit import FbgemmNbit
from embbench.backends.fbgemm.training import FbgemmTraining
from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.notes import substitute_needed
from embbench.workload.inputs import timed_batches
from tests.sources.test_whole_or_no_verdict import call, tables
from tests.support.fake_client import scripted
from tests.support.helpers import load_workloads, tiny, verified

CPU = torch.device("cpu")
FIXED = tiny(batch_sizes=[6, 6], layout="padded", dim=[16, 8], pooling="mean", optimizer="adagrad")
VBE = tiny(batch_sizes=[[5, 4], [1, 1]], weights_dtype="fp16", output_dtype="fp16", weighted=True)
NBIT = tiny(batch_sizes=[4, 4], layout="padded", weights_dtype="int8", index_dtype="int32", dim=60)
RECORDED = ("features", "ranks", "dim", "bag_size", "pooling", "weighted", "layout")
RECORDED += ("weights_dtype", "output_dtype", "index_dtype", "optimizer")


def profile(path, *workloads, record_shapes=True):
    calls = []
    for workload in workloads:
        kind = FbgemmNbit if workload is NBIT else FbgemmTraining
        backend = kind(workload, Tables(workload, CPU), CPU)
        calls += [(backend, to_device(workload, one, CPU)) for one in timed_batches(workload)]
    with torch.profiler.profile(record_shapes=record_shapes) as profiler:
        for backend, batch in calls:
            if (output := backend.forward(batch)).requires_grad:
                output.sum().backward()
    profiler.export_chrome_trace(path)
    return path


@pytest.mark.parametrize("name", ["p.json", "p.pt.trace.json.gz"])
def test_each_module_is_a_workload(cli, name):
    longer = replace(FIXED, bag_size=(30.0, 30.0), rows=(70, 70))
    found = load_workloads([profile(name, FIXED, longer, VBE, NBIT)], {})
    for real, read in zip((FIXED, longer, VBE, NBIT), found, strict=True):
        assert [getattr(read, one) for one in RECORDED] == [getattr(real, one) for one in RECORDED]
        assert list(map(sum, read.batch_sizes)) == list(map(sum, real.batch_sizes))
        assert read.rows == pytest.approx(real.rows, rel=0.05)
        assert "--rows" in read.notes[0].text and "--zipf" in read.notes[0].text
        assert verified((read.backends or ["fbgemm"])[0], read, ["forward"]).samples_us


def lookups(*bag_sizes):
    """A step's forward pass through alike modules, one for each bag size."""
    backend = FbgemmTraining(FIXED, Tables(FIXED, CPU), CPU)

    def forward(samples=6, scale=1):
        outputs = []
        for bag_size in bag_sizes:
            sizes = {"batch_sizes": ((samples,),) * 2, "bag_size": (bag_size * scale,) * 2}
            workload = replace(FIXED, bag_std=(0, 0), batches=1, **sizes)
            outputs.append(backend.forward(to_device(workload, timed_batches(workload)[0], CPU)))
        return sum(output.sum() for output in outputs)

    return forward


def record(path, run_step, steps, is_marked=True):
    """Step 0 warms a scheduled profiler up. `path` may hold {}, for a file every two steps."""
    options = {}
    if is_marked:
        active = 2 if "{}" in path else len(steps)
        options["schedule"] = torch.profiler.schedule(wait=0, warmup=1, active=active)
        steps = [steps[0], *steps]
    with torch.profiler.profile(
        record_shapes=True,
        on_trace_ready=lambda done: done.export_chrome_trace(path.format(done.step_num)),
        **options,
    ) as profiler:
        for step in steps:
            run_step(step)
            profiler.step()
    return path


def bags_by_step(workload):
    sizes = workload.job.sizes[:, 0, 0].tolist()
    return dict(zip(workload.job.numbers.tolist(), sizes, strict=True))


@pytest.mark.parametrize(
    ("is_marked", "trains", "bag_sizes"),
    [(True, True, (3, 3)), (True, False, (3, 3)), (False, True, (3, 3)), (False, False, (2, 9))],
)
def test_alike_modules_stay_apart_through_a_smaller_last_batch(cli, is_marked, trains, bag_sizes):
    forward = lookups(*bag_sizes)
    run_step = (lambda samples: forward(samples).backward()) if trains else forward
    modules = load_workloads([record("p.json", run_step, [6, 6, 5], is_marked)], {})
    expected = dict(enumerate([6, 6, 5], start=int(is_marked)))
    assert [bags_by_step(module) for module in modules] == [expected] * 2
    assert [module.bag_size for module in modules] == [(size, size) for size in bag_sizes]


def test_the_worst_step_has_its_own_bags(cli):
    forward = lookups(2)
    record("p.json", lambda scale: forward(scale=scale).backward(), [1, 10, 1])
    (job,) = load_workloads(["p.json"], {})
    (worst,) = load_workloads(["p.json"], {"step": "worst"})
    assert (job.bag_size, worst.bag_size, worst.steps) == ((2, 2), (20, 20), (2,))


def test_a_named_step_is_the_same_in_every_module(cli):
    forward = lookups(2)
    steps = [(9, 1), (1, 9), (7, 7), (1, 1)]
    record("p.json", lambda scales: sum(forward(scale=n) for n in scales).backward(), steps)
    worst = load_workloads(["p.json"], {"step": "worst"})
    assert [(module.steps, module.bag_size) for module in worst] == [((3,), (14, 14))] * 2
    assert cli("params", "p.json", "--step=9").is_refusal("9")
    assert cli("params", "p.json", "--step=3", "--batch-std=2").is_refusal("--step")


@pytest.mark.parametrize("is_marked", [True, False])
def test_validation_is_kept_apart_and_runs_forward_only(cli, is_marked):
    forward = lookups(3)

    def run_step(validations):
        forward().backward()
        with torch.no_grad():
            for _ in range(validations):
                forward(samples=9)

    training, validation = load_workloads([record("p.json", run_step, [0, 3, 0], is_marked)], {})
    assert (list(bags_by_step(training).values()), training.phases) == ([6] * 3, ())
    assert (list(bags_by_step(validation).values()), validation.phases) == ([9] * 3, ("forward",))


def test_the_files_of_ranks_and_cycles_are_one_model(cli):
    forward = lookups(3)
    Path("job").mkdir()
    record("job/a{}.json", lambda samples: forward(samples).backward(), [6, 6, 1, 6, 5])
    cycles = sorted(map(str, Path("job").iterdir()), reverse=True)
    for sources in (cycles, ["job"]):
        (module,) = load_workloads(sources, {})
        assert bags_by_step(module) == {1: 6, 2: 6, 4: 6, 5: 5}

    Path("job/copy.json").write_text(Path(cycles[0]).read_text())
    assert cli("params", "job").is_refusal("copy.json", "steps repeat")
    assert len(load_workloads([cycles[0], "job/copy.json"], {})) == 2

    trace = json.loads(Path(cycles[0]).read_text())
    trace["distributedInfo"] = {"rank": 1, "world_size": 4}
    Path("job/copy.json").write_text(json.dumps(trace))
    for sources in ([*cycles, "job/copy.json"], ["job"]):
        ranks = load_workloads(sources, {})
        assert [(rank.name, rank.part.owner, len(rank.job)) for rank in ranks] == [
            ("job.rank0.adagrad", 0, 4),
            ("job.rank1.adagrad", 1, 2),
        ]
    assert load_workloads(["job"], {"owner": 1}) == ranks[1:]


def test_a_flag_supplies_what_the_trace_lacked(cli):
    (read,) = load_workloads([profile("p.json", VBE)], {"rows": "7,9", "zipf": "1.1"})
    assert (read.rows, read.zipf) == ((7, 9), (1.1, 1.1))
    assert "--rows" not in read.notes[0].text and "--batch-sizes" in read.notes[0].text


def test_without_recorded_values_the_dims_come_from_backward(cli):
    trace = json.loads(Path(profile("p.json", FIXED)).read_text())
    for event in trace["traceEvents"]:
        event.get("args", {}).pop("Concrete Inputs", None)
    Path("old.json").write_text(json.dumps(trace), encoding="utf-16")
    (read,) = load_workloads(["old.json"], {})
    assert (
        read.dim == (12, 12) and "--pooling" in read.notes[0].text and "--dim" in read.notes[0].text
    )


def test_files_that_are_not_read_are_named_for_what_they_are(cli):
    assert cli("params", profile("bare.json", FIXED, record_shapes=False)).is_refusal(
        "record_shapes"
    )
    assert cli("params", profile("none.json")).is_refusal("no FBGEMM lookup")
    Path("cut.json.gz").write_bytes(gzip.compress(Path("bare.json").read_bytes()[:5000]))
    assert cli("params", "cut.json.gz").is_refusal("cut off")

    observer = torch.profiler.ExecutionTraceObserver().register_callback("et.json")
    observer.start()
    torch.ones(1).sum()
    observer.stop()
    observer.unregister_callback()
    assert cli("params", "et.json").is_refusal("execution trace")


@pytest.mark.parametrize("name", ["t.pt.gz", "t.pt", "c.npz", "p.json.gz", "s.csv", "r.json"])
def test_a_git_lfs_pointer_is_named(cli, name):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n")
    assert cli("params", name).is_refusal(name, "git-lfs")


def test_an_optimizer_that_embbench_lacks_is_not_timed_as_another(cli):
    text = Path(profile("p.json", FIXED)).read_text()
    Path("p.json").write_text(text.replace("lookup_adagrad", "lookup_lamb"))
    (read,) = load_workloads(["p.json"], {})
    assert not substitute_needed(read.notes, ["forward"])
    assert "lamb" in substitute_needed(read.notes, ["backward"])
    (asked,) = load_workloads(["p.json"], {"optimizer": "sgd"})
    assert not substitute_needed(asked.notes, ["backward"])


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_lookup_that_checkpointing_repeats_is_one_module(cli, is_reentrant, is_marked):
    forward, scale = lookups(5), torch.ones(1, requires_grad=True)

    def train(samples):
        loss = checkpoint(lambda by: forward(samples) * by, scale, use_reentrant=is_reentrant)
        loss.backward()

    record("p.json", train, [3, 4, 5], is_marked)
    trained, *others = sorted(load_workloads(["p.json"], {}), key=lambda workload: workload.name)
    assert trained.job.sizes[:, 0, 0].tolist() == [3, 4, 5]
    # The reentrant kind makes its first call without gradients.
    assert [other.name for other in others] == ["p.adagrad.validation"] * is_reentrant


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({0: "a3"}, "1 of the job's 2 ranks: 1"),
        ({0: "a3", 1: "a6"}, "rank 0 lacks steps that others have: 4, 5"),
        ({0: "a3", 1: "a3"}, None),
        ({0: "a3", 1: "idle"}, None),
    ],
)
def test_a_profile_that_lacks_a_rank_or_its_steps_has_no_worst_step(cli, files, named):
    forward = lookups(3)
    record("a{}.json", lambda samples: forward(samples).backward(), [6] * 5)
    profile("idle.json")
    Path("job").mkdir()
    for rank, name in files.items():
        trace = json.loads(Path(f"{name}.json").read_text())
        trace["distributedInfo"] = {"rank": rank, "world_size": 2}
        Path(f"job/{rank}.json").write_text(json.dumps(trace))
    result = cli("params", "job", "--step=worst")
    assert result.is_refusal("whole model", named) if named else result.code == 0


def test_fixed_and_vbe_calls_both_replay_as_they_ran(cli):
    module = tables()
    record("p.json", lambda is_vbe: call(module, [4, 4], is_vbe), [True, False, True, True])
    found = load_workloads(["p.json"], {})
    assert [(one.layout, one.job.numbers.tolist(), one.part.frequency) for one in found] == [
        ("vbe", [1, 3, 4], 0.75),
        ("padded", [2], 0.25),
    ]
    assert len({note for one in found for note in one.notes}) == 1


@pytest.mark.parametrize("flags", [[], ["--step=1"], ["--step=2"], ["--select-features=0"]])
@pytest.mark.parametrize("source", ["profile", "capture"])
def test_tables_count_once_in_memory_whichever_kinds_of_call_are_timed(
    cli, monkeypatch, source, flags
):
    Path("job").mkdir()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        step = partial(call, module := tables(f"t{rank}"), [4, 4])
        if source == "profile":
            record(f"job/rank{rank}.json", step, [True, False, True])
        else:
            with embbench.capture(module, "job/"):
                list(map(step, [True, True, False, True]))
    scripted(monkeypatch, lambda call: 10)
    cli("run", "job", "--backend=torch", "--phase=forward", *flags, "-o", "r.json")
    again = cli("run", "r.json", "--backend=torch", "--phase=forward", "--format=json")
    for report in (cli("show", "r.json", "--format=json"), again):
        (model,) = report.json["models"]
        assert [rank["table_bytes"] for rank in model["ranks"]] == [100 * 8 * 4] * 2
    if source == "capture":
        assert (
            cli("params", "job", *flags, "--format=json").json["model"]["table_bytes"]
            == 2 * 100 * 8 * 4
        )


def with_a_rare_module(cli):
    """Four steps. The first module's bags grow, and the second is called only in step 2."""
    usual, rare = lookups(2), lookups(5)

    def run_step(step):
        (usual(scale=step) + (rare() if step == 2 else 0)).backward()

    return record("p.json", run_step, [1, 2, 3, 4])


def test_every_timed_step_has_its_own_lookups_also_in_its_report(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 10)
    assert cli("run", with_a_rare_module(cli), "--backend=torch", "-o", "r.json").code == 0
    for source in ("p.json", "r.json"):
        usual, rare = load_workloads([source], {})
        assert [len(batch.indices) for batch in timed_batches(usual)] == [24, 48, 72, 96]
        assert (rare.part.frequency, rare.note_on_steps) == (0.25, None)
        usual, rare = load_workloads([source], {"step": 2})
        assert (len(timed_batches(usual)[0].indices), rare.part.frequency) == (48, 1)


def test_other_batch_sizes_leave_a_call_as_rare_as_it_was(cli):
    calls = load_workloads([with_a_rare_module(cli)], {"batch_sizes": "9;9"})
    assert [call.part.frequency for call in calls] == [1, 0.25]


def test_a_module_that_never_had_gradients_runs_only_forward(cli):
    trained = lookups(2)
    frozen = FbgemmTraining(VBE, Tables(VBE, CPU), CPU)

    def run_step(_):
        with torch.no_grad():
            frozen.forward(to_device(VBE, timed_batches(VBE)[0], CPU))
        trained().backward()

    calls = load_workloads([record("p.json", run_step, [1, 2])], {})
    assert [call.phases for call in calls] == [("forward",), ()]


def test_a_report_refuses_a_step_that_it_holds_of_only_some_calls(cli, monkeypatch):
    usual, rare = lookups(2), lookups(5)

    def run_step(step):
        (usual(scale=step) + (rare(scale=9) if step == 12 else 0)).backward()

    scripted(monkeypatch, lambda call: 10)
    cli("run", record("p.json", run_step, range(1, 13)), "--backend=torch", "-o", "r.json")
    assert cli("params", "r.json", "--step=12").is_refusal("only the steps that were timed")
    assert len(load_workloads(["r.json"], {"step": 6})) == 1
