import pytest
import torch

from embbench.backends.fbgemm import nbit as fbgemm_nbit
from embbench.backends.fbgemm.limits import CPU_MAX_ADAGRAD_DIM, inference_limits, training_limits
from embbench.backends.fbgemm.training import build_module
from tests.support.helpers import tiny, verified


@pytest.mark.parametrize(
    ("device", "phase", "fields", "words"),
    [
        ("cpu", "forward", {"index_dtype": "int32"}, "int32"),
        ("cpu", "forward", {"weighted": True, "pooling": "mean"}, "weighted mean"),
        ("cpu", "backward", {"dim": 32_768}, "Adagrad"),
        ("cpu", "forward", {"optimizer": "adam"}, "Adam"),
        ("cpu", "forward", {"pooling": "none"}, "--layout padded"),
        ("cpu", "forward", {"dim": 6}, "multiple of 4"),
        ("cpu", "backward", {"features": 3, "feature_tables": [0, 1, 0]}, "list f2 right after f0"),
        ("cuda", "backward", {"index_dtype": "int32", "rows": 2**30}, "all tables"),
        ("cuda", "forward", {"dim": 2052}, "2,048"),
        ("cuda", "forward", {"batch_sizes": [2**30, 1]}, "1,073,741,823"),
        ("cuda", "forward", {"batch_sizes": [[1] * 65_536]}, "65,535"),
        ("cuda", "forward", {"batch_sizes": [1, 0, 0]}, "uninitialised"),
        ("cuda", "forward", {"batch_sizes": [2**20], "bag_size": 2**11}, "2,147,483,648"),
    ],
)
def test_declined_with_the_reason(device, phase, fields, words):
    assert words in next(training_limits(tiny(**fields), device, phase))


@pytest.mark.parametrize(
    "fields", [{"dim": 2048}, {"batch_sizes": [2**30 - 1, 1], "bag_size": 1}, {"optimizer": "adam"}]
)
def test_cuda_limits_are_not_too_tight(fields):
    assert not list(training_limits(tiny(**fields), "cuda", "backward"))


def test_what_is_just_allowed_on_cpu_runs():
    assert verified("fbgemm", tiny(dim=CPU_MAX_ADAGRAD_DIM)).samples_us
    assert verified("fbgemm", tiny(features=3, feature_tables=[0, 1, 0]), ["forward"]).samples_us


def test_features_train_in_another_order_than_their_tables():
    workload = tiny(features=4, feature_tables=[2, 2, 0, 1], rows=[30, 40, 50], dim=[4, 8, 16])
    assert verified("fbgemm", workload, ["backward"]).samples_us


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise-adagrad", "adam"])
def test_cuda_arguments_construct_on_meta(optimizer):
    workload = tiny(
        dim=[8, 16],
        optimizer=optimizer,
        weights_dtype="fp16",
        output_dtype="bf16",
        index_dtype="int32",
    )
    module = build_module(workload, torch.device("meta"))
    assert [(spec[2].name, spec[3].name) for spec in module.embedding_specs] == [
        ("DEVICE", "CUDA")
    ] * 2
    assert [(w.shape, w.dtype) for w in module.split_embedding_weights()] == [
        ((50, d), torch.half) for d in (8, 16)
    ]


def test_uvm_and_inference_arguments_construct_on_meta():
    meta = torch.device("meta")
    assert build_module(tiny(placement="uvm"), meta).embedding_specs[0][2].name == "MANAGED"
    inference = fbgemm_nbit.build_module(tiny(layout="padded", weights_dtype="int4"), meta)
    assert (inference.embedding_specs[0][4].name, inference.row_alignment) == ("DEVICE", 16)


def test_the_inference_row_limit_on_cuda():
    limits = [
        next(inference_limits(tiny(layout="padded", weights_dtype="int8", dim=dim), "cuda"), None)
        for dim in (4092, 4096)
    ]
    assert limits[0] is None and "4,096 bytes" in limits[1]
