import json
import shlex
from importlib import import_module

import click
import numpy as np
import pytest
import torch

from embbench.cli import fbgemm
from embbench.commands import catalog
from embbench.sources.load import load
from tests.support.fake_client import scripted, serve_in_process

SMALL = "--num-tables=2 --num-embeddings=50 --batch-size=4"
VBE = (
    "vbe --num-tables 2 --batch-size-list 8,2 --embedding-dim-list 8,16 --bag-size-list 3,1 "
    "--num-embeddings-list 30,70"
)
# The flags of FBGEMM's CI. Its table has 10,000,000 rows and its batch 13,107 bags.
CI = (
    "device --tbe-batch-size 13 --tbe-embedding-dim 256 --tbe-pooling-size 55 "
    "--tbe-num-embeddings 1000 --tbe-num-tables 1 --tbe-indices-zipf 1.0 1.15 "
    "--emb-weights-dtype fp16 --emb-cache-dtype {cache} --emb-output-dtype fp16 "
    "--emb-location {location} --emb-pooling-mode sum --row-wise --bench-iterations 100 "
    "--bench-warmup-iterations 50 --bench-export-trace --bench-trace-url test.json"
)


@pytest.fixture
def meaning(cli, monkeypatch):
    """The workload and the options that a line would run."""
    asked = []

    def run(command, front, sources, measuring):
        asked.append((*load(sources), measuring))
        return 0

    monkeypatch.setattr(catalog.Command, "run", run)

    def of(line):
        result = cli(*shlex.split(line))
        assert result.code == 0, result.err
        return asked.pop()

    return of


def fields_of(workload, expected):
    return {name: workload.to_spec().get(name) for name in expected}


@pytest.mark.needs_fbgemm
def test_device_has_fbgemms_defaults(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 10)
    report = cli("device", *SMALL.split(), "--format=json").json
    expected = {
        "layout": "padded",
        "dim": [128] * 2,
        "bag_size": [20] * 2,
        "zipf": [0] * 2,
        "optimizer": "rowwise-adagrad",
        "stochastic_rounding": False,
        "bounds_check_mode": "none",
    }
    assert report["workloads"]["device"]["spec"].items() >= expected.items()
    assert (report["settings"]["cache"], report["environment"]["switches"]) == ("warm", {})


@pytest.mark.needs_fbgemm
@pytest.mark.parametrize("cache", ["fp16", "fp32"])
def test_the_line_of_fbgemms_ci_runs(cli, monkeypatch, cache):
    serve_in_process(monkeypatch)
    line = CI.format(cache=cache, location="host")
    result = cli(*line.split(), "--processes=1", "--format=json")
    assert result.code == 0 and result.json["settings"]["device"] == "cpu"
    assert [(case["status"], case["lookups"]) for case in result.cases.values()] == [
        ("ok", 13 * 55)
    ] * 3
    assert all(len(case["samples_us"][0]) >= 100 for case in result.cases.values())
    assert "--bench-export-trace has no effect: no trace is written" in result.said


@pytest.mark.parametrize(
    ("location", "cache", "placement"),
    [
        ("device", "fp32", "device"),
        ("managed", "fp32", "uvm"),
        ("managed_caching", "fp16", "uvm-cached"),
    ],
)
def test_its_lines_for_a_gpu(meaning, location, cache, placement):
    workload, _ = meaning(CI.format(cache=cache, location=location) + " --device cuda")
    assert workload.placement == placement


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"device {SMALL} --alpha 1.15 --no-row-wise --weighted --weights-precision fp16 "
            "--bounds-check-mode=1 --indices-dtype 32 --num-requests 7 --stoc",
            {
                "zipf": [1.15] * 2,
                "optimizer": "adagrad",
                "weight_gradients": True,
                "weights_dtype": "fp16",
                "bounds_check_mode": "warning",
                "index_dtype": "int32",
                "batches": 7,
                "stochastic_rounding": True,
            },
        ),
        (
            "device --tbe-num-tables 3 --tbe-batch-size=2 --tbe-num-embeddings 9 "
            "--emb-pooling-mode mean --tbe-indices-zipf 2 1.2 --tbe-indices-hitters 0.2,0.1 "
            "--tbe-pooling-vl-sigma 3",
            {
                "rows": [9] * 3,
                "batch_size": [2] * 3,
                "pooling": "mean",
                "zipf": [1.2] * 3,
                "zipf_offset": [4] * 3,
                "heavy_hitters": [[0.2, 0.1]] * 3,
                "bag_std": [3] * 3,
                "bounds_check_mode": "warning",
            },
        ),
        (
            "device --tbe-num-tables 5 --tbe-num-embeddings-list 30,70 "
            "--tbe-embedding-dim-list 8,16 --tbe-batch-sizes-list 4,4",
            {"rows": [30, 70], "dim": [8, 16], "batch_size": [4, 4], "layout": "padded"},
        ),
        (
            "device --tbe-num-embeddings 9 --tbe-batch-sizes-list 4,2,1",
            {"rows": [9] * 3, "batch_sizes": [[4], [2], [1]], "layout": "vbe"},
        ),
        (
            f"device {SMALL} --tbe-batch-vbe-sigma 2 --tbe-batch-vbe-ranks 3",
            {"ranks": 3, "batch_size": [4] * 2, "batch_std": [2] * 2, "layout": "vbe"},
        ),
        (
            f"device {SMALL} --tbe-batch-vbe-sigma 10 --tbe-batch-vbe-dist uniform",
            {"batch_size": [7] * 2, "batch_std": [2] * 2, "batch_dist": "uniform"},
        ),
        (
            "device --tbe-embedding-specs '(30, 8),(70,16,0,1)' --tbe-feature-table-map 0,0,1",
            {"rows": [30, 70], "dim": [8, 16], "feature_tables": [0, 0, 1]},
        ),
        (
            f"device {SMALL} --emb-op-type dense --emb-weights-dtype fp16",
            {"dense": True, "weights_dtype": "fp32"},
        ),
        (f"device {SMALL} --max-rows 7 --seed 3", {"rows": [7, 7], "seed": 3}),
        ("device-with-spec", {"rows": [100_000], "dim": [128], "batch_size": [512]}),
        (
            "device-with-spec --num-embeddings-list 30,70 --embedding-dim-list 8,16 "
            "--bag-size-list 3,10 --bag-size-sigma-list 0,2 --alpha 1.15 --device cuda "
            "--managed managed_caching",
            {
                "rows": [30, 70],
                "dim": [8, 16],
                "bag_size": [3, 10],
                "bag_std": [0, 2],
                "zipf": [1.15] * 2,
                "layout": "padded",
                "bounds_check_mode": "none",
                "placement": "uvm",
            },
        ),
        (
            f"{VBE} --alpha-list 1.15,1 --weighted --emb-bounds-check 3 --bag-size-sigma-list None",
            {
                "batch_sizes": [[8], [2]],
                "zipf": [1.15, 0],
                "layout": "vbe",
                "weight_gradients": True,
                "bounds_check_mode": "none",
            },
        ),
        (
            f"nbit-cpu {SMALL}",
            {"weights_dtype": "int4", "output_dtype": "fp16", "index_dtype": "int32"},
        ),
        (
            f"nbit-device {SMALL} --managed managed --device cuda",
            {"weights_dtype": "int4", "bounds_check_mode": "none", "placement": "uvm"},
        ),
    ],
)
def test_flags_become_fields(meaning, line, expected):
    assert fields_of(meaning(line)[0], expected) == expected


def test_flags_become_settings(meaning):
    flags = "--iters 50 --warmup-runs 4 --flush-gpu-cache-size-mb 512"
    settings = meaning(f"device-with-spec {flags}")[1].settings
    assert (settings.min_samples, settings.warmup_calls, settings.cache) == (10, 4, "auto")
    assert meaning(f"device-with-spec {flags} --cache cold")[1].settings.cache == "cold"
    for name, device in (("nbit-cpu", "cpu"), ("nbit-device", "auto")):
        options = meaning(name)[1]
        assert (options.backends, options.phases) == (("fbgemm-nbit",), ("forward",))
        assert options.settings.device == device


def test_files_take_the_place_of_drawn_batches(meaning, tmp_path):
    lengths = torch.tensor([[1, 2], [0, 3]])
    torch.save((torch.arange(6), torch.tensor([0, 1, 3, 3, 6]), lengths), "batch.pt")
    workload, _ = meaning(f"nbit-cpu {SMALL} --requests_data_file batch.pt")
    assert (workload.inputs.batch(0).indices.tolist(), workload.rows) == ([*range(6)], (50, 50))
    shape = {"T": 3, "E": 9, "D": 8, "batch_params": {"B": 2}, "pooling_params": {"L": 1}}
    for weighted in (False, True):
        (tmp_path / "c.json").write_text(json.dumps(shape | {"weighted": weighted}))
        workload, _ = meaning("device --tbe-config c.json --tbe-num-tables 5 --tbe-weighted")
        assert (workload.rows, workload.weight_gradients) == ((9, 9, 9), weighted)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (
            f"device {SMALL}",
            "--reuse=0.0 --cache-precision fp16 --cache-load-factor 0.5 --uvm-host-mapped "
            "--ssd-prefix /x --tables 0 --weighted-num-requires-grad 1 --export-trace "
            "--trace-url t.json",
        ),
        (
            f"device {SMALL} --tbe-weighted",
            "--tbe-batch-vbe-ranks 4 --tbe-batch-vbe-dist uniform --tbe-pooling-vl-dist uniform "
            "--tbe-max-indices 99 --emb-op-type split --upload-perf-data --tbe-offsets-dtype 32 "
            "--weighted-num-requires-grad 2",
        ),
        (
            VBE,
            "--emb-location managed --emb-cache-dtype fp16 --ssd-prefix /x --bench-export-trace "
            "--print-kernel-summary --merge-output-num-ranks 4 --merge-output-num-tbe-ops 3",
        ),
        (
            f"nbit-cpu {SMALL}",
            "--stoc --no-row-wise --managed managed --fp8-exponent-bits 5 --copies 1 --sweep",
        ),
        (
            f"nbit-device {SMALL} --weights-precision fp8",
            "--fp8-exponent-bits 4 --pruning-ratio 0 --pruning-hash-load-factor 0.5 "
            "--use-array-for-index-remapping --check-median --runs-of-iters 3 --warmup-ms 50 "
            "--report-aibench --run-reference",
        ),
    ],
)
def test_a_flag_that_does_not_change_the_work_is_accepted(meaning, line, flags):
    assert meaning(f"{line} {flags}") == meaning(line)


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        (
            "device --weighted --tables 0",
            ["--ssd", "--reuse 0.5", "--weighted-num-requires-grad=3", "--indices-file i.pt"],
        ),
        (
            "device --device cuda --emb-location managed_caching --tbe-pooling-vl-sigma 30",
            [
                "--emb-op-type ssd",
                "--emb-cache-dtype fp16",
                "--emb-uvm-host-mapped",
                "--emb-output-dtype int8",
                "--tbe-pooling-vl-dist uniform",
                "--tbe-indices-zipf 0 1",
                "--alpha 1.15",
                "--no-such-flag 3",
            ],
        ),
        ("device --device cuda", ["--emb-location host", "--emb-weights-dtype nfp8"]),
        ("device --device cpu --tbe-num-tables 3", ["--managed managed", "--bag-size-list 1,2"]),
        ("device --mixed", ["--tbe-num-embeddings 0", "--tbe-num-tables 0", "--emb-location mtia"]),
        ("device", ["--managed=", "--tbe-config=", "--tbe-num-embeddings-list None"]),
        ("device --requests_data_file b.pt", ["--tables 0,2"]),
        ("device-with-spec --embedding-dim-list 8,8,8", ["--bag-size-list 1,2", "--reuse 0.1"]),
        (VBE, ["--ssd", "--merge-output", "--alpha-list 1,2,3", "--batch-size-list 1,x"]),
        ("nbit-cpu", ["--index-remapping", "--copies 2", "--start-script perf.sh"]),
        ("nbit-device --weights-precision fp8", ["--pruning-ratio 0.5", "--fp8-exponent-bias 15"]),
    ],
)
def test_all_that_cannot_be_followed_is_named_as_typed(cli, line, refused):
    result = cli(*line.split(), *" ".join(refused).split())
    assert result.is_refusal(*(f" {typed} (" for typed in refused))
    assert result.err.count("); -") == len(refused) - 1


def test_managed_memory_needs_a_card(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli("device", "--emb-location", "managed").is_refusal("--emb-location managed", "GPU")


def test_vbe_needs_its_lists(cli):
    assert cli("vbe", "--num-tables=2").is_refusal("--batch-size-list")


def test_the_environment_does_not_overrule_the_bounds_check_flag(cli, monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "3")
    assert cli("device", "--bounds-check-mode=1").is_refusal("would overrule")


def fbgemms(*declarations):
    """A command with the flags that the installed FBGEMM declares for its scripts."""
    bench = import_module("fbgemm_gpu.tbe.bench")
    command = click.Command("script")
    for declaration in declarations:
        owner, _, method = declaration.partition(".")
        getattr(getattr(bench, owner), method or "options")(command)
    return command


OLDER = ("TbeBenchClickInterface.common_options", "TbeBenchClickInterface.device_options")
NEWER = ("TBEBenchmarkingConfigLoader", "EmbeddingOpsCommonConfigLoader")


@pytest.mark.needs_fbgemm
@pytest.mark.parametrize(
    ("line", "declarations"),
    [
        ("device", (*OLDER, "TbeBenchClickInterface.table_options")),
        ("device --emb-op-type split", (*NEWER, "TBEDataConfigLoader")),
        ("device-with-spec", (*OLDER, "TbeBenchClickInterface.vbe_options")),
        (VBE, NEWER),
    ],
)
def test_fbgemms_flags_are_known_and_start_from_its_values(meaning, line, declarations):
    ours = {name for flag in fbgemm.ScriptCommand(line.split()[0]).params for name in flag.opts}
    spelled_out = []
    theirs = fbgemms(*declarations)
    for flag in theirs.params:
        assert flag.opts[0] in ours
        value = theirs.make_context("script", []).params[flag.name]
        if value is not None and not flag.is_flag:
            spelled_out += [
                flag.opts[0],
                *np.atleast_1d(getattr(value, "value", value)).astype(str),
            ]
    assert meaning(f"{line} {shlex.join(spelled_out)}") == meaning(line)


@pytest.mark.needs_fbgemm
@pytest.mark.parametrize("chosen", [0, 3])
def test_mixed_dims_are_those_that_fbgemm_draws(meaning, chosen):
    line = f"device --num-tables 7 --weighted-num-requires-grad {chosen}"
    np.random.seed(42)
    if chosen:
        np.random.choice(7, chosen, replace=False)
    dims = [-(-np.random.randint(64, 192) // 4) * 4 for _ in range(7)]
    assert list(meaning(f"{line} --mixed")[0].dim) == dims

    helper = import_module("fbgemm_gpu.tbe.bench.tbe_data_config_bench_helper")
    typed = ["--tbe-num-tables=7", "--tbe-mixed-dim"]
    context = fbgemms("TBEDataConfigLoader").make_context("script", typed)
    config = import_module("fbgemm_gpu.tbe.bench").TBEDataConfigLoader.load(context)
    with torch.random.fork_rng():
        torch.manual_seed(42)
        if chosen:
            helper.generate_feature_requires_grad(config, chosen)
        _, dims = helper.generate_embedding_dims(config)
    assert list(meaning(f"{line} --tbe-mixed-dim")[0].dim) == dims
