"""Copies small tables to the device without waiting for it."""

from collections import deque

import torch

from embbench.workload.draws import Ints


class Uploader:
    """Goes through pinned buffers that it keeps, since a pageable copy may wait for the stream.

    A buffer is written again only when its last copy has finished. While the host runs ahead of
    the device, there are as many buffers as copies in the queue.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._used: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()  # oldest first

    def upload(self, table: Ints) -> torch.Tensor:
        if self._device.type != "cuda":
            return torch.from_numpy(table).to(self._device)
        buffer, copied = self._free_buffer(len(table))
        buffer.numpy()[:] = table
        uploaded = buffer.to(self._device, non_blocking=True)
        copied.record()
        self._used.append((buffer, copied))
        return uploaded

    def _free_buffer(self, size: int) -> tuple[torch.Tensor, torch.cuda.Event]:
        while self._used and self._used[0][1].query():
            buffer, copied = self._used.popleft()
            if len(buffer) == size:
                return buffer, copied
        return torch.empty(size, dtype=torch.int64).pin_memory(), torch.cuda.Event()
