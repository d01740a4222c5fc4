"""Makes a large torch.zeros on the host about twice as fast, by asking Linux for all its pages in
one call.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Since Linux 5.14; where it fails, zero_() faults the pages in one by one.
_MADV_POPULATE_WRITE = 23
_LARGE_BYTES = 2**24


class PrefaultedZeros(TorchFunctionMode):
    """The tensors, and the size of their pages, are the same as without it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.zeros or kwargs.keys() - {"device", "dtype"}:
            return func(*args, **kwargs)
        tensor = torch.empty(*args, **kwargs)
        if (
            sys.platform == "linux"
            and tensor.untyped_storage().device.type == "cpu"
            and tensor.nbytes >= _LARGE_BYTES
        ):
            first_page = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(first_page), ctypes.c_size_t(tensor.nbytes), _MADV_POPULATE_WRITE
            )
        return tensor.zero_()
