"""No wrong kernel gets a time, in the first process or in a later one."""

import pytest

from embbench.worker.verify.tolerance import WrongResultError
from tests.support import wrong_kernels
from tests.support.helpers import QUICK, TINY, measured, tiny

FEW_DUPLICATES = {"rows": 10**6, "bag_size": 1}
SIXTEEN_BITS = [
    {"weights_dtype": "fp16", "output_dtype": "fp16"},
    {"weights_dtype": "bf16", "output_dtype": "bf16"},
]
OPTIMIZERS = [{"optimizer": name} for name in ("sgd", "rowwise-adagrad", "adagrad", "adam")]

WRONG_FORWARD = [
    ("FeatureMajor", {}, "feature 0, rank 1, sample 0"),
    ("SlightlyOff", {}, "feature 0, rank 0, sample 0"),
    ("ReturnsNan", {}, ": nan where"),
    ("ReturnsNan", SIXTEEN_BITS[0], ": nan where"),
    ("IgnoresWeights", {"weighted": True, "weights_dtype": "bf16"}, "feature 0"),
    ("ClearsIndices", {}, "changed its inputs"),
    ("RemembersOutput", {}, "feature"),
    ("CachesByBatch", {}, "feature"),
    ("CachesByAddress", {}, "reused from an earlier call"),
    ("CachesByVersion", {}, "reused from an earlier call"),
    ("ZerosAfter5", {}, "feature"),
    ("WrongInOneTimedCall", {}, "in a timed call"),
    ("LastValueWrongAfter10", {}, "feature 1, rank 1, sample 2, column 7"),
]
WRONG_TRAINING = [
    ("SlightlyOff", {}, "in training"),
    ("WrongOnlyInTraining", {}, "in training"),
    ("WrongInOneTimedCall", {}, "in a timed call"),
    ("ReadsRowsThatNeverChange", {}, "sample"),
    ("SkipsUpdate", {}, "table 0"),
    ("SkipsUpdate", {"weights_dtype": "bf16", "pooling": "mean", "bag_size": 200}, "table 0"),
    ("DecaysEveryRow", {"rows": 100_000}, "row 99999"),
    ("WrongWeightGradients", {"weighted": True, "weight_gradients": True}, "gradient of weight"),
    ("ClipsItsGradient", {"optimizer": "sgd"}, "row"),
    ("CachesItsGradient", {}, "row |sample"),
    *[("ForgetsState", fields, "row |sample") for fields in OPTIMIZERS[1:]],
    *[("StopsUpdatingAfter10", fields, "row |sample") for fields in OPTIMIZERS + SIXTEEN_BITS],
    *[("SkipsOneTimedUpdate", fields, "row |sample") for fields in OPTIMIZERS],
    *[("DropsDuplicates", FEW_DUPLICATES | fields, "row |sample") for fields in OPTIMIZERS],
    *[("LastDuplicateWins", FEW_DUPLICATES | fields, "row |sample") for fields in OPTIMIZERS],
    *[
        (kernel, {"pooling": "mean"} | optimizer | fields, "row |sample")
        for kernel in (
            "GradientTimes2",
            "GradientHalved",
            "GradientTimes1000",
            "ForgetsMeanDivisor",
        )
        for optimizer in OPTIMIZERS
        for fields in ({}, {"rows": 3, "bag_size": 50}, *SIXTEEN_BITS)
    ],
]


def run(kernel, fields, phase, process):
    target = f"{wrong_kernels.__name__}:{kernel}"
    return measured(target, tiny(**fields), [phase], process=process, min_samples=18)


@pytest.mark.parametrize("process", [0, 1])
@pytest.mark.parametrize(("kernel", "fields", "words"), WRONG_FORWARD)
def test_a_wrong_forward(kernel, fields, words, process):
    with pytest.raises(WrongResultError, match=words):
        run(kernel, fields, "forward", process)


@pytest.mark.parametrize(("phase", "process"), [("backward", 0), ("step", 1)])
@pytest.mark.parametrize(("kernel", "fields", "words"), WRONG_TRAINING)
def test_wrong_training(kernel, fields, words, phase, process):
    with pytest.raises(WrongResultError, match=words):
        run(kernel, fields, phase, process)


@pytest.mark.parametrize("kernel", ["DefersWithoutCatchingUp", "CachesItsSort"])
def test_wrong_training_that_the_first_process_shows(kernel):
    with pytest.raises(WrongResultError, match=r"row |sample"):
        run(kernel, {}, "backward", 0)


def test_a_few_rows_that_go_wrong_late():
    fields = {"batch_sizes": [[3000], [3000]], "rows": 10**6}
    with pytest.raises(WrongResultError, match="in a step after the timing"):
        run("SkipsSomeRowsAfter10", fields, "step", 0)


@pytest.mark.parametrize("command", [["run"], ["explain"], ["ab", "backend:torch"]])
def test_every_command_checks_the_timed_calls(cli, command):
    kernel = "wrong_kernels:ZerosAfter5"
    named = f"backend:{kernel}" if command[0] == "ab" else f"--backend={kernel}"
    result = cli(*command, named, *TINY, *QUICK, "--phase=forward", "--format=json")
    assert result.code == 1 and "wrong result" in result.out


def test_a_named_backend_that_does_not_load_fails_beside_one_that_ran(cli):
    result = cli("run", *TINY, *QUICK, "--backend=torch", "--backend=absent:K", "--format=json")
    assert (result.code, result.cases["torch/step"]["status"]) == (1, "ok")
    assert "does not load" in result.cases["absent:K/step"]["reason"]
