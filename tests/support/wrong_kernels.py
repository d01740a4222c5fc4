"""Kernels that run, and compute something else than they should, or cache what they must not."""

from dataclasses import replace

import torch

from embbench.backends.torch.bag import TorchBag
from tests.support.faulty import SkipsUpdate, SlightlyOff

__all__ = ["SkipsUpdate", "SlightlyOff"]


class FeatureMajor(TorchBag):
    def _reorder(self, flat, matrix, *, to_rank_major):
        return flat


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


class GradientTimes2(TorchBag):
    factor = 2

    def backward(self, batch, output, gradient):
        super().backward(batch, output, gradient.float() * self.factor)


class GradientTimes1000(GradientTimes2):
    factor = 1000


class GradientHalved(GradientTimes2):
    factor = 0.5


class ForgetsMeanDivisor(TorchBag):
    def _row_gradients(self, part, per_bag):
        return super()._row_gradients(part, per_bag * part.offsets.diff().clamp(min=1).unsqueeze(1))


class LastDuplicateWins(TorchBag):
    def _row_gradients(self, part, per_bag):
        rows, slots = part.rows.unique(return_inverse=True)
        summed = per_bag.new_zeros(len(rows), per_bag.shape[1])
        summed[slots] = per_bag.repeat_interleave(part.offsets.diff(), dim=0)
        return rows, summed


class _Counted(TorchBag):
    forwards = backwards = 0
    is_training = False

    def start_training(self):
        super().start_training()
        self.is_training = True

    def forward(self, batch):
        self.forwards += 1
        return self.spoil(super().forward(batch))

    def backward(self, batch, output, gradient):
        self.backwards += 1
        if not self.skips():
            super().backward(batch, output, gradient)

    def spoil(self, output):
        return output

    def skips(self):
        return False


class ZerosAfter5(_Counted):
    def spoil(self, output):
        return output if self.forwards <= 5 else torch.zeros_like(output)


class WrongInOneTimedCall(_Counted):
    def spoil(self, output):
        return output + 1 if self.forwards == 12 else output


class LastValueWrongAfter10(_Counted):
    def spoil(self, output):
        output.view(-1)[-1] += self.forwards > 10
        return output


class WrongOnlyInTraining(_Counted):
    def spoil(self, output):
        return output * 1.5 if self.is_training else output


class StopsUpdatingAfter10(_Counted):
    def skips(self):
        return self.backwards > 10


class SkipsOneTimedUpdate(_Counted):
    def skips(self):
        return self.backwards == 12


class ReadsRowsThatNeverChange(TorchBag):
    def __init__(self, workload, tables, device):
        super().__init__(workload, tables, device)
        self.frozen = TorchBag(workload, tables, device)

    def forward(self, batch):
        return self.frozen.forward(batch)


class _Caches(TorchBag):
    """Forgets at every update, so that only the key decides whether it is right."""

    def forward(self, batch):
        cache = vars(self).setdefault("cache", {})
        if (key := self.key(batch)) not in cache:
            cache[key] = batch, super().forward(batch)
        return cache[key][1]

    def backward(self, batch, output, gradient):
        self.cache.clear()
        super().backward(batch, output, gradient)


class CachesByAddress(_Caches):
    def key(self, batch):
        return batch.indices.data_ptr()


class CachesByVersion(_Caches):
    def key(self, batch):
        return batch.indices.data_ptr(), batch.indices._version


class CachesItsSort(TorchBag):
    def backward(self, batch, output, gradient):
        cache = vars(self).setdefault("cache", {})
        remembered = replace(batch, indices=batch.indices.clone())
        _, remembered = cache.setdefault(batch.indices.data_ptr(), (batch, remembered))
        super().backward(remembered, output, gradient)


class CachesItsGradient(TorchBag):
    def backward(self, batch, output, gradient):
        self.calls = vars(self).get("calls", 0) + 1
        if self.calls <= 8:
            self.gradient = gradient.clone()
        super().backward(batch, output, self.gradient)


class DefersWithoutCatchingUp(TorchBag):
    """Its forward reads rows that are one update behind."""

    pending = None

    def catch_up(self):
        if self.pending:
            super().backward(*self.pending)
        self.pending = None

    def backward(self, batch, output, gradient):
        self.catch_up()
        self.pending = batch, output, gradient

    def read_rows(self, table, rows):
        self.catch_up()
        return super().read_rows(table, rows)


class WrongWeightGradients(TorchBag):
    def read_weight_gradients(self):
        return super().read_weight_gradients().roll(1)


class SkipsSomeRowsAfter10(_Counted):
    """One row in a step, which a sample is unlikely to hold."""

    def _row_gradients(self, part, per_bag):
        rows, summed = super()._row_gradients(part, per_bag)
        if self.backwards > 10:
            summed[len(rows) // 3] = 0
        return rows, summed


class ClipsItsGradient(TorchBag):
    def backward(self, batch, output, gradient):
        super().backward(batch, output, gradient.clamp(-1, 1))
