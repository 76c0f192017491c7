"""All that the engine knows of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from lightron_core.batches import Batch

if TYPE_CHECKING:
    from lightron_core.engine.context import Context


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


class Trainable(Protocol):
    """A torch module with these members. `Model` explains them."""

    compute_dtype: torch.dtype
    backlog: Backlog

    @property
    def extra_fields(self) -> Sequence[str]: ...
    @property
    def statistics(self) -> Mapping[str, tuple[int, ...]]: ...
    def __call__(self, batch: Batch, chunk: Chunk, inputs: Sequence[Tensor]) -> Result: ...
    def blocks(self) -> dict[int, nn.Module]: ...
    def last_modules(self) -> list[nn.Module]: ...

    def count(self, batch: Batch) -> int: ...
    def train(self, mode: bool = True) -> object: ...
    def finish_set_up(self, ctx: Context) -> None: ...
    def after_update(self, statistics: Mapping[str, Tensor]) -> None: ...


class HasStatistics:
    """Each of `statistics` can also be read as an attribute."""

    statistics: dict[str, Tensor]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("statistics", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return self.statistics[name]
