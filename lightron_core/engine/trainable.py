"""All that the engine knows of a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightron_core.batches import Batch
from lightron_core.engine.context import Context
from lightron_core.engine.protocols import Backlog, Chunk, Result


class Trainable(Protocol):
    """A torch module with these members. `Model` explains them."""

    compute_dtype: torch.dtype
    backlog: Backlog
    may_defer_loss: bool

    @property
    def extra_fields(self) -> Sequence[str]: ...
    @property
    def statistics(self) -> Mapping[str, tuple[int, ...]]: ...
    def __call__(self, batch: Batch, chunk: Chunk, inputs: Sequence[Tensor]) -> Result: ...
    def blocks(self) -> dict[int, nn.Module]: ...
    def last_modules(self) -> list[nn.Module]: ...

    def count(self, batch: Batch) -> int: ...
    def predicting(self, receive: Callable[[Any], None]) -> AbstractContextManager[None]: ...
    def train(self, mode: bool = True) -> object: ...
    def finish_set_up(self, ctx: Context) -> None: ...
    def after_update(self, statistics: Mapping[str, Tensor]) -> None: ...
