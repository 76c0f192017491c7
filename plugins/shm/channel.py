"""The shared memory and the barrier of one group.

Both are anonymous files, which ranks open through each other's /proc entries. So they take no room
in /dev/shm, and they end with the last process that holds them, however that ends. A waiting rank
sleeps on a pipe, and leaves the core to those that still have work.
"""

import mmap
import os
import secrets
import select
from collections.abc import Callable

import torch
from torch import Tensor

from lightron_core.api.parallel import Group

_TOKEN_BYTES = 64  # at the start of each rank's memory: proof that the file opened is that rank's


class Channel:
    def __init__(
        self, group: Group, memories: list[Tensor], inbox: int, outboxes: list[int], pids: list[int]
    ) -> None:
        self.size, self.index = group.size, group.index
        self._slots = [memory[_TOKEN_BYTES:].view(2, -1) for memory in memories]
        self._inbox, self._outboxes, self._pids = inbox, outboxes, pids
        self._poll = select.poll()
        self._poll.register(inbox, select.POLLIN)
        self._side = 0

    def capacity(self, like: Tensor) -> int:
        return self._slots[0].shape[1] // like.element_size()

    def next_slots(self, dtype: torch.dtype) -> list[Tensor]:
        """Every rank's slot. Two take turns, so that one barrier a round is enough."""
        self._side = 1 - self._side
        return [slots[self._side].view(dtype) for slots in self._slots]

    def barrier(self) -> None:
        for outbox in self._outboxes:
            os.write(outbox, b"!")
        missing = self.size - 1
        while missing:
            if self._poll.poll(1000):
                missing -= len(os.read(self._inbox, missing))
            elif gone := [pid for pid in self._pids if not os.access(f"/proc/{pid}/fd/2", os.F_OK)]:
                raise ConnectionError(f"the process {gone[0]} of this group is gone")


def _map(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def connect(group: Group, slot_bytes: int, gather: Callable[[Tensor], Tensor]) -> Channel | None:
    """Called by all ranks of `group`. None, on all, unless each can open every other's files."""
    if not hasattr(os, "memfd_create"):
        return None
    size = _TOKEN_BYTES + 2 * max(slot_bytes, 64 * group.size)
    memory = os.memfd_create("lightron")
    inbox, inbox_door = os.pipe()
    os.ftruncate(memory, size)
    token = secrets.randbits(63)
    os.pwrite(memory, token.to_bytes(8), 0)
    addresses = gather(torch.tensor([os.getpid(), memory, inbox_door, token])).tolist()

    memories, outboxes = [], []
    for rank, (pid, their_memory, their_door, their_token) in enumerate(addresses):
        if (opened := _open_memory(pid, their_memory, their_token)) is None:
            break
        memories.append(_map(opened, size))
        os.close(opened)
        if rank != group.index:
            outboxes.append(os.open(f"/proc/{pid}/fd/{their_door}", os.O_WRONLY))
    if gather(torch.tensor([len(memories) == group.size])).all():
        return Channel(group, memories, inbox, outboxes, [pid for pid, *_ in addresses])
    for descriptor in (memory, inbox, inbox_door, *outboxes):
        os.close(descriptor)
    return None


def _open_memory(pid: int, descriptor: int, token: int) -> int | None:
    """On another machine or in another container, the same numbers may be a stranger's."""
    path = f"/proc/{pid}/fd/{descriptor}"
    try:
        if not os.readlink(path).startswith("/memfd:lightron"):  # noqa: PTH115
            return None
        opened = os.open(path, os.O_RDWR)
    except OSError:
        return None
    if os.pread(opened, 8, 0) == token.to_bytes(8):
        return opened
    os.close(opened)
    return None
