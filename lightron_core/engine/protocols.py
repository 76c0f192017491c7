"""What a step and a model hand each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Chunk:
    """A run of layers. The first chunk begins with the embedding, the last ends in the loss."""

    layers: range
    first: bool
    last: bool


class Backlog:
    """Runs the work on weight gradients, or collects it for later."""

    def __init__(self) -> None:
        self._postponed: list[Callable[[], None]] | None = None

    def submit(self, work: Callable[[], None]) -> None:
        if self._postponed is None:
            work()
        else:
            self._postponed.append(torch.no_grad()(work))

    @contextmanager
    def collect(self) -> Iterator[list[Callable[[], None]]]:
        self._postponed = []
        try:
            yield self._postponed
        finally:
            self._postponed = None


class Result(Protocol):
    """Of one chunk on one micro-batch. Every term is a sum over this rank's tokens."""

    @property
    def hidden(self) -> tuple[Tensor, ...]: ...
    @property
    def loss(self) -> Tensor | None: ...
    @property
    def extra_loss(self) -> Tensor | None: ...
    @property
    def aux_loss(self) -> Tensor | None: ...
    @property
    def statistics(self) -> Iterable[tuple[str, Any, Tensor]]:
        """The name of a statistic, an index into it, and what to add there."""
