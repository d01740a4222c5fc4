import torch

from embbench.backends.protocol import to_device
from embbench.worker.fresh import Shuffler
from embbench.workload.batches import draw_batches
from embbench.workload.build import build, parse_fields


def test_a_large_feature_keeps_its_lookups_and_repeats_no_bag():
    fields = {"batch_sizes": "40;9000;4096", "bag_size": 8, "rows": 10**6, "batches": 1}
    workload = build(parse_fields(fields))
    (host,) = draw_batches(workload)
    batch = to_device(workload, host, torch.device("cpu"))
    shuffler = Shuffler(workload, host, batch, host.matrix.sum(axis=1), trains=False)
    drawn = [batch.indices, shuffler.draw(1).batch.indices, shuffler.draw(2).batch.indices]
    for span in map(host.span_of, range(3)):
        assert all(torch.equal(ids[span].sort()[0], drawn[0][span].sort()[0]) for ids in drawn)
    bags = torch.cat(drawn).view(-1, 8).sort()[0]
    assert len(set(map(tuple, bags.tolist()))) == len(bags)
