import numpy as np
import pytest

from tests.support.fake_client import scripted

SMALL = ("--num-tables=2", "--num-embeddings=50", "--batch-size=4", "--format=json")


@pytest.fixture(autouse=True)
def without_workers(monkeypatch):
    scripted(monkeypatch, lambda call: 10)


def spec_of(result):
    (record,) = result.json["workloads"].values()
    return record["spec"]


@pytest.mark.needs_fbgemm
def test_device_has_fbgemms_defaults(cli):
    result = cli("device", *SMALL)
    spec = spec_of(result)
    assert (spec["layout"], spec["dim"], spec["bag_size"], spec["zipf"]) == (
        "padded",
        [128] * 2,
        [20] * 2,
        [0] * 2,
    )
    assert (spec["optimizer"], spec["stochastic_rounding"]) == ("rowwise-adagrad", False)
    assert spec["bounds_check_mode"] == "none" and not result.json["environment"]["switches"]


@pytest.mark.needs_fbgemm
def test_device_honours_its_flags(cli):
    flags = "--mixed --alpha 1.15 --no-row-wise --weighted --weights-precision fp16 --iters 50"
    result = cli("device", *SMALL, *flags.split(), "--bounds-check-mode=1", "--reuse=0.0")
    spec = spec_of(result)
    np.random.seed(42)
    assert spec["dim"] == [-(-np.random.randint(64, 192) // 4) * 4 for _ in range(2)]
    assert (spec["zipf"], spec["optimizer"], spec["weights_dtype"]) == (
        [1.15] * 2,
        "adagrad",
        "fp16",
    )
    assert spec["weight_gradients"] and spec["bounds_check_mode"] == "warning"
    assert result.json["settings"]["min_samples"] == 10


@pytest.mark.needs_fbgemm
def test_device_takes_the_newer_scripts_names(cli):
    flags = "--tbe-num-tables 3 --tbe-batch-size=2 --tbe-num-embeddings 9 --emb-pooling-mode mean"
    spec = spec_of(cli("device", *flags.split(), "--tbe-indices-zipf", 2, 1.2, "--format=json"))
    assert (spec["rows"], spec["batch_size"], spec["pooling"]) == ([9] * 3, [2] * 3, "mean")
    assert (spec["zipf_offset"], spec["zipf"]) == ([2] * 3, [1.2] * 3)


@pytest.mark.needs_fbgemm
def test_nbit_cpu_is_the_inference_modules_forward(cli):
    result = cli("nbit-cpu", *SMALL)
    spec = spec_of(result)
    assert list(result.cases) == ["fbgemm-nbit/forward"]
    assert [spec[f"{one}_dtype"] for one in ("weights", "output", "index")] == [
        "int4",
        "fp16",
        "int32",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "device --dense",
        "device --reuse 0.5",
        "device --tbe-mixed-dim",
        "nbit-cpu --index-remapping",
        "nbit-cpu --copies 2",
    ],
)
def test_what_is_not_honoured_is_refused_by_name(cli, line):
    assert cli(*line.split()).is_refusal(line.split()[1], "not honoured")


def test_the_environment_does_not_overrule_the_bounds_check_flag(cli, monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "3")
    assert cli("device", *SMALL, "--bounds-check-mode=1").is_refusal("would overrule")
