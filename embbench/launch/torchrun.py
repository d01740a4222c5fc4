"""Being one of torchrun's ranks."""

import os

from embbench.launch.local_ranks import end_with_parent
from embbench.launch.peers import Peers, Place


def own_place() -> Place | None:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")):
        return None
    return Place(
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["LOCAL_RANK"]),
        int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    )


def join_peers() -> Peers:
    from torch import distributed  # slow to import

    end_with_parent()
    store, rank, world_size = next(distributed.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Peers(store, rank, world_size, f"embbench/{attempt}")
