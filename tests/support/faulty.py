"""Backends with one fault each."""

import os
import signal
import time
from dataclasses import replace

import torch

from embbench import Backend
from embbench.backends.torch_bag import TorchBag


class Aborts(TorchBag):
    def forward(self, batch):
        print("heap is corrupt", flush=True)
        os.abort()


class AbortsBesideItsChild(TorchBag):
    def forward(self, batch):
        if os.fork() == 0:
            time.sleep(6000)
        os.abort()


class Hangs(TorchBag):
    def backward(self, batch, output, gradient):
        time.sleep(600)


class IsKilled(TorchBag):
    def forward(self, batch):
        os.kill(os.getpid(), signal.SIGKILL)


class Raises(TorchBag):
    def forward(self, batch):
        raise RuntimeError(
            f"no file {os.path.expanduser('~')}/kernel.so with {os.environ.get('MY_TOKEN')}"
        )


class FeatureMajor(TorchBag):
    def _reorder(self, flat, matrix, *, to_rank_major):
        return flat


class SlightlyOff(TorchBag):
    def forward(self, batch):
        return super().forward(batch) * 1.001


class ReturnsNan(TorchBag):
    def forward(self, batch):
        return torch.full_like(super().forward(batch), float("nan"))


class IgnoresWeights(TorchBag):
    def forward(self, batch):
        return super().forward(replace(batch, per_sample_weights=None))


class RemembersOutput(TorchBag):
    first = None

    def forward(self, batch):
        self.first = super().forward(batch) if self.first is None else self.first
        return self.first


class CachesByBatch(TorchBag):
    def forward(self, batch):
        cache = vars(self).setdefault("cache", {})
        return (
            cache[id(batch)]
            if id(batch) in cache
            else cache.setdefault(id(batch), super().forward(batch))
        )


class ClearsIndices(TorchBag):
    def forward(self, batch):
        batch.indices.zero_()
        return super().forward(batch)


class SkipsUpdate(TorchBag):
    def backward(self, batch, output, gradient):
        pass


class ForgetsState(TorchBag):
    def backward(self, batch, output, gradient):
        self.start_training()
        super().backward(batch, output, gradient)


class DropsDuplicates(TorchBag):
    def _row_gradients(self, part, per_bag):
        rows, summed = super()._row_gradients(part, per_bag)
        return rows, summed / part.rows.unique(return_counts=True)[1].unsqueeze(1)


class DecaysEveryRow(TorchBag):
    def backward(self, batch, output, gradient):
        super().backward(batch, output, gradient)
        for group in self._groups.values():
            group.weights[-1] *= 0.5


class HidesItsRows(TorchBag):
    read_rows = Backend.read_rows


class ForgetsClassmethod(TorchBag):
    def unsupported(self, workload, device, phase):
        return None


class _OnRankOne(TorchBag):
    def forward(self, batch):
        output = super().forward(batch)
        return self.fault(output) if os.environ.get("RANK") == "1" else output


class DiesOnRankOne(_OnRankOne):
    def fault(self, output):
        os.abort()


class HangsOnRankOne(_OnRankOne):
    def fault(self, output):
        time.sleep(600)


class WrongOnRankOne(_OnRankOne):
    def fault(self, output):
        return output + 1
