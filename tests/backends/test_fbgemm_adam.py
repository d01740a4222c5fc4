"""FBGEMM's real module counts Adam's steps, and a stand-in for its CUDA kernel uses that count."""

from dataclasses import replace

import pytest
import torch
from fbgemm_gpu.split_embedding_codegen_lookup_invokers import lookup_adam
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.nn.functional import embedding_bag

from embbench.backends.fbgemm import training
from embbench.backends.protocol import ADAM_BETAS, EPSILON, LEARNING_RATE
from tests.support.helpers import measured, tiny

ROWS, DIM = 50, 8


@pytest.fixture
def adam_for_one_table(monkeypatch):
    first, second = torch.zeros(2, ROWS, DIM)
    (beta1, beta2), build_module = ADAM_BETAS, training.build_module

    def build_for_adam(workload, device):
        module = build_module(replace(workload, optimizer="sgd"), device)  # which a CPU may have
        module.optimizer = EmbOptimType.ADAM
        return module

    def lookup(common, options, first_moments, second_moments, step, **others):
        table, ids = common.host_weights.view(ROWS, DIM), common.indices

        def update(gradient):
            rows = ids.unique()
            first[rows] = first[rows].lerp(gradient[rows], 1 - beta1)
            second[rows] = second[rows].lerp(gradient[rows].square(), 1 - beta2)
            divisor = (second[rows] / (1 - beta2**step)).sqrt() + EPSILON
            table[rows] -= LEARNING_RATE * first[rows] / (1 - beta1**step) / divisor

        leaf = table.clone().requires_grad_()
        leaf.register_hook(update)
        return embedding_bag(ids, leaf, common.offsets, mode="sum", include_last_offset=True)

    monkeypatch.setattr(training, "build_module", build_for_adam)
    monkeypatch.setattr(lookup_adam, "invoke", lookup)


@pytest.mark.parametrize("process", [0, 1])
def test_a_forward_without_a_backward_is_no_step(adam_for_one_table, process):
    """The forward phase makes such calls, and so does the search for deferred work."""
    workload = tiny(batch_sizes=[[9]], rows=ROWS, dim=DIM, layout="padded", optimizer="adam")
    assert list(measured("fbgemm", workload, process=process)) == ["forward", "backward", "step"]
