"""Kernels that are functions, right and wrong."""

from functools import partial
from itertools import accumulate

import torch
from torch.nn.functional import embedding_bag


def sparse(weight, indices, offsets, mode="sum", per_sample_weights=None, sparse=True):
    options = {"mode": mode, "per_sample_weights": per_sample_weights, "sparse": sparse}
    return embedding_bag(indices, weight, offsets, include_last_offset=True, **options)


def plain(table, ids, bounds):
    return sparse(table, ids, bounds)


dense = partial(sparse, sparse=False)
means = partial(sparse, mode="mean")
compiled = torch.compile(plain, backend="eager")


def fused(weights, batch, *, workload):
    matrix, starts = batch.batch_size_per_feature_per_rank, batch.offset_per_feature
    bags, blocks = list(accumulate(map(sum, matrix), initial=0)), []
    for feature, weight in enumerate(weights):
        span = slice(starts[feature], starts[feature + 1])
        if workload.pooling == "none":
            blocks.append(weight[batch.indices[span]])
            continue
        offsets = batch.offsets[bags[feature] : bags[feature + 1] + 1] - span.start
        scales = batch.per_sample_weights[span].to(weight) if workload.weighted else None
        blocks.append(sparse(weight, batch.indices[span], offsets, workload.pooling, scales))
    if workload.pooling == "none" or workload.layout == "padded":
        return torch.cat(blocks, dim=int(workload.pooling != "none"))
    by_rank = zip(*map(torch.split, blocks, matrix), strict=True)
    return torch.cat([block.flatten() for rank in by_rank for block in rank])


class Usual:
    pooling, layout, weighted = "sum", "vbe", False


def fused_sums(weights, batch):
    return fused(weights, batch, workload=Usual)


class Module(torch.nn.Module):
    def forward(self, weight, indices, offsets=None, *, mode):
        return sparse(weight, indices, offsets, mode)


module = Module()
compiled_module = torch.compile(Module(), backend="eager")


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, indices, offsets, unused=3, mode="sum"):
        ctx.call = (weight, indices, offsets, mode)
        return sparse(weight, indices, offsets, mode)


class Manual(NoBackward):
    @staticmethod
    def backward(ctx, gradient):
        weight, indices, offsets, mode = ctx.call
        lengths = offsets.diff()
        if mode == "mean":
            gradient = gradient / lengths.unsqueeze(1)
        terms = gradient.repeat_interleave(lengths, dim=0)
        return torch.zeros_like(weight).index_add_(0, indices, terms), None, None, None, None


def with_gradient(change):
    def function(weight, indices, offsets):
        weight = weight.view_as(weight)
        if weight.requires_grad:
            weight.register_hook(lambda gradient: change(gradient, indices))
        return dense(weight, indices, offsets)

    return function


doubled = with_gradient(lambda gradient, _: 2 * gradient)
stray = with_gradient(
    lambda gradient, rows: torch.ones_like(gradient).index_copy(0, rows, gradient[rows])
)


class NonzeroRows(NoBackward):
    @staticmethod
    def backward(ctx, gradient):
        return Manual.backward(ctx, gradient)[0].to_sparse(1), None, None, None, None


class Reversed(torch.autograd.Function):
    """Its sparse gradient lists the lookups backwards, and then row 1 with zeros, as padding."""

    shift = 0

    @staticmethod
    def forward(ctx, weight, indices, offsets):
        ctx.call = (weight.shape, indices, offsets)
        return sparse(weight, indices, offsets)

    @classmethod
    def backward(cls, ctx, gradient):
        shape, indices, offsets = ctx.call
        terms = gradient.repeat_interleave(offsets.diff(), dim=0, output_size=len(indices))
        rows = torch.cat([indices.flip(0) + cls.shift, indices.new_ones(1)]) % shape[0]
        terms = torch.cat([terms.flip(0), terms.new_zeros(1, shape[1])])
        return torch.sparse_coo_tensor(rows[None], terms, shape, check_invariants=False), None, None


class ListsTheNextRows(Reversed):
    shift = 1


def detached(weight, indices, offsets):
    return sparse(weight.detach(), indices, offsets)


def through_numpy(weight, indices, offsets):
    return sparse(torch.from_numpy(weight.numpy()), indices, offsets)


class Subclass(torch.Tensor):
    pass


def subclassed(weight, indices, offsets):
    return sparse(weight, indices, offsets).as_subclass(Subclass)


def fused_subclassed(weights, batch):
    return fused_sums(weights, batch).as_subclass(Subclass)


def specialised(weight, indices, offsets, mode):
    if weight.shape[1] % 8 or (offsets.diff() != 5).any():
        raise NotImplementedError("bags of 5, and dims in eights")
    return sparse(weight, indices, offsets, mode)


def fixed_batch(weights, batch, workload):
    if len({size for sizes in batch.batch_size_per_feature_per_rank for size in sizes}) > 1:
        raise NotImplementedError("one batch size")
    return fused(weights, batch, workload=workload)


def sized_by_workload(weights, batch, workload):
    tables = [weight.detach().view(workload.rows[0], -1) for weight in weights]
    return fused(tables, batch, workload=workload)


def misspelt_in_training(weight, indices, offsets):
    return plain(weight, indices.contigous() if weight.requires_grad else indices, offsets)


def gather(weights, batch):
    by_feature = batch.indices.tensor_split(batch.offset_per_feature[1:-1])
    return torch.cat([weight[ids] for weight, ids in zip(weights, by_feature, strict=True)])


def one_bag_more(weight, indices, offsets):
    return embedding_bag(indices, weight, offsets, mode="sum")


def needs_more(weight, indices, offsets, *, block):
    raise AssertionError


def no_offsets(weight, indices):
    raise AssertionError
