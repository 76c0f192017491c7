"""Copies between a device and pinned host memory, on a stream that runs beside the compute."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.parallel import has_values


def host_tensor(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Only pinned memory is copied in the background, and `plan` counts it as the host's."""
    is_pinned = like.is_cuda or not has_values(like)
    return torch.empty(like.shape, dtype=dtype or like.dtype, pin_memory=is_pinned)


class Copies:
    """Some that have been started. Until `wait` it keeps their memory from being used again."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], done: Any) -> None:
        self._pairs, self._done = pairs, done

    def wait(self) -> None:
        """The device's later work waits for them. The host does not."""
        if self._done:
            torch.cuda.current_stream().wait_event(self._done)
        self._pairs, self._done = (), None

    def finish(self) -> None:
        """The host waits."""
        if self._done:
            self._done.synchronize()
        self._pairs, self._done = (), None


class Copier:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @torch.no_grad()
    def start(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Copies:
        """Each pair is (target, source). They are copied after the work that is queued so far."""
        if not self._stream:
            for target, source in pairs:
                target.copy_(source)
            return Copies(pairs, None)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return Copies(pairs, self._stream.record_event())
