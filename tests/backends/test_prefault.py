import ctypes
import mmap
import sys
from types import SimpleNamespace

import pytest
import torch

from embbench.backends.fbgemm.training import PrefaultedZeros

LARGE = (2**23 + 1,)
MADV_POPULATE_WRITE = 23


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16, "device": "cpu"}, {"requires_grad": True}]
)
@pytest.mark.parametrize("shape", [(0,), (3, 5), LARGE])
def test_the_tensors_are_those_of_plain_zeros(monkeypatch, shape, options):
    monkeypatch.setattr(torch, "empty", torch.ones)  # new pages would be zero by luck
    with PrefaultedZeros():
        prefaulted = torch.zeros(*shape, **options)
    plain = torch.zeros(*shape, **options)
    assert torch.equal(prefaulted, plain)
    assert (prefaulted.dtype, prefaulted.requires_grad) == (plain.dtype, plain.requires_grad)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes this advice")
def test_only_a_large_host_tensor_has_its_pages_asked_for_in_one_call(monkeypatch):
    calls, libc = [], ctypes.CDLL(None)

    def madvise(start, length, advice):
        calls.append((start.value, length.value, advice))
        return libc.madvise(start, length, advice)

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(madvise=madvise))
    with PrefaultedZeros():
        torch.zeros(3, 5)
        torch.zeros(LARGE, device="meta")
        large = torch.zeros(LARGE)
    first_page = large.data_ptr() - large.data_ptr() % mmap.PAGESIZE
    assert calls == [(first_page, large.nbytes, MADV_POPULATE_WRITE)]
