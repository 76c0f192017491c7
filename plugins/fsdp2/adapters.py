"""Sends FSDP2's collectives through the `communicate` hook.

On a GPU both wait before they return. That only orders FSDP2's own communication stream, so they
still overlap with compute. A CPU has no streams, so there they stay in flight.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightron_core.api.parallel import Group, Handle


class _Work(dist.Work):
    """FSDP2 waits for an all-gather only if it gets one of these."""

    def __init__(self, handle: Handle) -> None:
        super().__init__()
        self._handle = handle

    def wait(self, timeout: Any = None) -> bool:
        self._handle.wait()
        return True


class Reductions:
    """The reduce-scatters in flight, each with what follows it. FSDP2 would drop their handles."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._abandoned: list[Handle] = []
        self._pending: deque[tuple[Handle, Callable[[], None]]] = deque()

    def start(self, begin: Callable[[], Handle], then: Callable[[], None]) -> None:
        if not self._most:
            begin().wait()
            return
        # FSDP2 would add to a unit's earlier result at once, so that must have been taken.
        while len(self._pending) >= self._most or any(then is t for _, t in self._pending):
            self._finish_oldest()
        self._pending.append((begin(), then))

    def finish(self) -> None:
        while self._abandoned:
            self._abandoned.pop(0).wait()
        while self._pending:
            self._finish_oldest()

    def abandon(self) -> None:
        """It does not wait, since the other ranks may never come. Handles keep their buffers."""
        self._abandoned += [handle for handle, _ in self._pending]
        self._pending.clear()

    def _finish_oldest(self) -> None:
        handle, then = self._pending.popleft()
        handle.wait()
        then()


@dataclass
class _Collective:
    group: Group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> _Work | None:
        handle = self.group.all_gather(output_tensor, input_tensor, "parameter")
        if output_tensor.is_cpu:
            return _Work(handle)
        handle.wait()
        return None


@dataclass
class ReduceScatter(_Collective):
    reductions: Reductions
    take_gradients: Callable[[], None]

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.reductions.start(
            lambda: self.group.reduce_scatter(output_tensor, input_tensor, "gradient"),
            self.take_gradients,
        )
