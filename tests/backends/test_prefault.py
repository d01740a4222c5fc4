import pytest
import torch

from embbench.backends.fbgemm.prefault import PrefaultedZeros


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16, "device": "cpu"}, {"requires_grad": True}]
)
@pytest.mark.parametrize("shape", [(0,), (3, 5), (2**23 + 1,)])
def test_the_tensors_are_those_of_plain_zeros(shape, options):
    torch.ones(shape)  # leaves dirty memory for the allocator to hand out again
    with PrefaultedZeros():
        found = torch.zeros(*shape, **options)
    plain = torch.zeros(*shape, **options)
    assert torch.equal(found, plain) and (found.dtype, found.requires_grad) == (
        plain.dtype,
        plain.requires_grad,
    )
