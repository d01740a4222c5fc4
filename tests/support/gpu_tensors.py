"""Tensors that say they are on cuda:0, and follow CUDA's rules for mixing devices and for waiting.

Their memory is the host's, so values are real. A mark on the storage says that it is the GPU's.
"""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
GB_PER_S = 2000
LAUNCH_US = 5  # the host's time for one of torch's own operators that the GPU is charged for
LARGE_BYTES = 2**20

_MOVES = ("to", "cpu", "cuda")
_INDEXING = ("__getitem__", "__setitem__")
_GATHERS = ("index_select", "take")
_FROM_PYTHON = ("tensor", "as_tensor", "new_tensor")
# Their result depends on a tensor's values, and so the host needs those. torch tags the others.
_UNTAGGED_READS = ("_unique", "_coalesce", "_to_sparse")


def _storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place(tensor):
    """One of "gpu", "pinned" and "pageable"."""
    return getattr(_storage(tensor), "place", "pageable")


def _is_on_gpu(tensor):
    return _place(tensor) == "gpu"


def _put(tensor, place):
    _storage(tensor).place = place
    return tensor


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return []


def _device_type(value):
    """Of an argument that names a device."""
    name = str(value).partition(":")[0] if isinstance(value, str | torch.device) else None
    return name if name in ("cpu", "cuda") else None


def _with_cpu(value):
    return CPU if _device_type(value) == "cuda" else value


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_gpu = _device_type(device) == "cuda"


class GpuTensors(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and func is not torch.device:
            device = CUDA if _is_on_gpu(args[0]) else CPU
            return {"device": device, "is_cuda": device == CUDA, "is_cpu": device == CPU}[name]
        if name == "pin_memory":
            assert not _is_on_gpu(args[0]), "only the host's memory can be pinned"
            return _put(args[0].clone(), "pinned")
        if name in _MOVES:
            return self._moved(name, args, kwargs)

        tensors = _tensors([*args, *kwargs.values()])
        asked = _device_type(kwargs.get("device"))
        runs_on_gpu = asked == "cuda" if asked else any(map(_is_on_gpu, tensors))
        if (generator := kwargs.get("generator")) and runs_on_gpu != generator.is_on_gpu:
            raise RuntimeError(f"{name}: the generator is on another device")
        if not runs_on_gpu or func is torch.device:
            return func(*args, **kwargs)

        self._follow_rules(name, args, kwargs, tensors)
        with _Operators(self.gpu) if self.gpu.is_timing else nullcontext():
            result = func(*args, **{key: _with_cpu(value) for key, value in kwargs.items()})
        if name != "copy_":
            for tensor in _tensors(result):
                _put(tensor, "gpu")
        self._charge(name, args, result)
        return result

    def _moved(self, name, args, kwargs):
        source, *options = args
        target = "cuda" if _is_on_gpu(source) else "cpu"
        for option in (name, *options, *kwargs.values()):
            if isinstance(option, torch.Tensor):
                option = "cuda" if _is_on_gpu(option) else "cpu"
            target = _device_type(option) or target
        moved = source
        if name == "to":
            keywords = {key: _with_cpu(value) for key, value in kwargs.items()}
            moved = source.to(*map(_with_cpu, options), **keywords)
        if (target == "cuda") != _is_on_gpu(source):
            self._cross(name, source, kwargs)
            moved = moved.clone()
        return _put(moved, "gpu") if target == "cuda" else moved

    def _cross(self, name, on_host, kwargs):
        """CUDA promises not to wait for a copy only if the host's memory is pinned."""
        if not (kwargs.get("non_blocking") and _place(on_host) == "pinned"):
            self.gpu.wait_in(name)

    def _follow_rules(self, name, args, kwargs, tensors):
        on_host = [tensor for tensor in tensors if not _is_on_gpu(tensor)]
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on cuda:0 cannot become a numpy array")
        if name == "tolist" or name in _FROM_PYTHON:
            self.gpu.wait_in(name)
        elif name == "copy_" and on_host:
            self._cross(name, on_host[0], kwargs)
        elif name in _INDEXING:
            self._index(name, on_host, *args)
        elif on_host and not name.endswith("_like"):
            # A scalar on the host may be read by a kernel, and not written.
            is_written = name.endswith("_") and not name.endswith("__") and on_host[0] is args[0]
            if is_written or any(tensor.dim() for tensor in on_host):
                raise RuntimeError(f"{name}: its tensors are on two devices, cuda:0 and cpu")

    def _index(self, name, on_host, tensor, index, value=None):
        """An index may come from the host, and so may a value that goes into a plain slice."""
        parts = index if isinstance(index, tuple) else (index,)
        has_list = any(isinstance(part, list) or hasattr(part, "dtype") for part in parts)
        places = [place for place in _tensors(parts) if place.dim()]
        is_gpu_index_into_host = not _is_on_gpu(tensor) and any(map(_is_on_gpu, places))
        is_value_apart = any(
            values.dim() and _is_on_gpu(values) != _is_on_gpu(tensor) for values in _tensors(value)
        )
        if is_gpu_index_into_host or (has_list and is_value_apart):
            raise RuntimeError(f"{name}: its tensors are on two devices, cuda:0 and cpu")
        is_scalar_scattered = has_list and isinstance(value, int | float)
        if on_host or is_scalar_scattered or (has_list and not _tensors(parts)):
            self.gpu.wait_in(name)

    def _charge(self, name, args, result):
        """Only moving large tensors takes the GPU any time."""
        if name == "embedding_bag" and args[1].nbytes >= LARGE_BYTES:
            moved_bytes = args[0].nbytes + args[0].numel() * args[1][0].nbytes + result.nbytes
        elif name not in ("zero_", "copy_", *_GATHERS) or args[0].nbytes < LARGE_BYTES:
            return
        elif name == "zero_":
            self.gpu.flushes += 1
            moved_bytes = result.nbytes
        else:
            moved_bytes = 2 * result.nbytes + (args[-1].nbytes if name in _GATHERS else 0)
        self.gpu.host_us += LAUNCH_US
        self.gpu.launch(moved_bytes / GB_PER_S / 1000)


class _Operators(TorchDispatchMode):
    """Watches the ATen operators that a call on the GPU comes down to, autograd's among them."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if _reads_values(name, func.tags, args, kwargs):
            self.gpu.wait_in(name)
        result = func(*args, **kwargs)
        if name == "index_select" and result.dim() == 2:
            # CUDA gives each row a block of threads, if the row is whole vectors of 16 bytes.
            vectors, rest = divmod(result.shape[1] * result.element_size(), 16)
            if not rest and 1 <= vectors < 16:
                self.gpu.mostly_idle_blocks += len(result)
        return result


def _reads_values(name, tags, args, kwargs):
    if name in ("index", "index_put_", "index_put"):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    if kwargs.get("output_size") is not None:
        return False
    is_tagged = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    return is_tagged or name in _UNTAGGED_READS
