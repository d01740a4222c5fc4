"""Weight decay and clipping: right kernels pass, and one that leaves either out fails."""

from dataclasses import replace

import pytest
import torch

from embbench.backends.protocol import decline
from embbench.backends.torch.bag import TorchBag
from tests.support.helpers import failure, measured, tiny

CPU = torch.device("cpu")
L2 = {"weight_decay_mode": "l2"}
FP16 = {"weights_dtype": "fp16"}
MANY_BAGS = {"batch_sizes": [[9, 4], [3, 8]], "rows": 500}


class Plain(TorchBag):
    def __init__(self, workload, tables, device):
        super().__init__(replace(workload, weight_decay=0.0, max_gradient=0.0), tables, device)


class DecouplesAlways(TorchBag):
    def __init__(self, workload, tables, device):
        super().__init__(replace(workload, weight_decay_mode="decouple"), tables, device)


class ClipsTheRowsSum(Plain):
    def _row_gradients(self, part, per_bag):
        rows, summed = super()._row_gradients(part, per_bag)
        return rows, summed.clamp(-1, 1)


@pytest.mark.parametrize("backend", ["fbgemm", "torch"])
@pytest.mark.parametrize(
    "fields",
    [
        {"weight_decay": 0.01, "feature_tables": [0, 0]},
        {"weight_decay": 1e-5, "feature_tables": [0, 0], **L2},
        {"weight_decay": 1, "output_dtype": "fp16", "max_gradient": 0.001, **L2},
        {"weight_decay": 0.1, "layout": "padded", "pooling": "none"},
        {"max_gradient": 1e-6, "output_dtype": "fp16"},
        {"max_gradient": 0.3, "weighted": True, "weight_gradients": True, "optimizer": "sgd"},
        {"max_gradient": 1, "pooling": "mean", "output_dtype": "fp16", **FP16},
    ],
)
def test_right_kernels_pass(backend, fields):
    workload = tiny(**MANY_BAGS | fields)
    assert len(measured(backend, workload, ["step"], min_samples=9)["step"].samples_us) == 9


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        ("Plain", {"weight_decay": 1e-5}),
        ("Plain", {"weight_decay": 1e-5, "optimizer": "adam"}),
        ("Plain", {"weight_decay": 0.01, **FP16}),
        ("Plain", {"weight_decay": 1e-8, **L2, **FP16}),
        ("DecouplesAlways", {"weight_decay": 1e-5, **L2}),
        ("ClipsTheRowsSum", {"max_gradient": 1, "optimizer": "sgd"}),
        *[
            ("Plain", {"max_gradient": bound, "optimizer": optimizer, **FP16})
            for bound in (0.001, 1, 100)
            for optimizer in ("sgd", "rowwise-adagrad", "adam")
        ],
    ],
)
def test_a_kernel_that_leaves_it_out_fails(kernel, fields):
    error = failure(f"{__name__}:{kernel}", tiny(**MANY_BAGS | fields), ["step"], min_samples=9)
    assert error.mistakes.wrong_values


def test_fbgemms_fp32_cpu_step_ignores_decay_and_is_declined():
    from embbench.backends.fbgemm.training import FbgemmTraining

    workload = tiny(weight_decay=0.1)
    assert "--weight-decay 0" in decline(FbgemmTraining, workload, CPU, "backward")
    assert decline(FbgemmTraining, workload, CPU, "forward") is None
    assert "row" in failure("fbgemm", workload, ["backward"]).mistakes.first


class Undeclared(TorchBag):
    honours = ()


@pytest.mark.parametrize(
    ("backend", "fields", "declined", "words"),
    [
        (Undeclared, {"weight_decay": 0.1}, "backward", "use --weight-decay 0"),
        (Undeclared, {"max_gradient": 1}, "backward", "use --max-gradient 0"),
        (Undeclared, {"bounds_check_mode": "none"}, "forward", "use --bounds-check-mode warning"),
        (TorchBag, {"weight_decay": 0.1, "optimizer": "sgd"}, "backward", "use --weight-decay 0"),
        (TorchBag, {"weight_decay": 0.1, "optimizer": "adam", **L2}, "backward", "mode decouple"),
    ],
)
def test_what_would_be_ignored_is_declined(backend, fields, declined, words):
    reasons = {
        name: decline(backend, tiny(**fields), CPU, name) for name in ("forward", "backward")
    }
    assert words in reasons.pop(declined) and not any(reasons.values())
