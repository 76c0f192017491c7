"""How a model reads attachments: a processor on the host, and a tower beside the decoder."""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from lightron_core.attachments import Attachment
from lightron_core.batches import Row
from lightron_core.model.declarations import Block


class Processor:
    """It decides which tokens stand for an attachment. A family makes it, and forms ask it."""

    placeholder_id: int
    """The token whose embedding the tower's features replace."""
    is_ready: bool
    """The model came with its settings, and the libraries that it needs are installed."""
    cost_per_token = 1.0
    """In the run's data, judged by its first examples."""
    samples: Sequence[Attachment] = ()
    """Those of these examples."""

    def key(self) -> Any:
        """JSON that changes when its results do."""
        raise NotImplementedError

    def describe(self, content: bytes, place: str) -> Attachment:
        """Its `length` counts the placeholders alone. Raise LightronError for bad content."""
        raise NotImplementedError

    def marker(self, tokenizer: Any) -> tuple[str, str, str]:
        """What a chat template prints for one: the token that is expanded, between two texts."""
        raise NotImplementedError

    def expanded(self, attachment: Attachment, tokenizer: Any) -> str:
        """The text that takes the marker's place."""
        raise NotImplementedError

    def made_up(self, rng: random.Random) -> Attachment:
        """A small one, for `verify` and `plan`."""
        raise NotImplementedError

    def edit_files(self, files: dict[str, bytes]) -> None:
        """Write its settings among the small files of a model's folder."""


class Tower(Block):
    """From a micro-batch's attachments to [rows, length, width], with zeros at other tokens.

    Ranks that share a row each encode some. Along an axis that splits weights their results are
    still to be summed, as an `Embedding`'s are, so that axis's plugin must claim it.
    """

    def layers(self) -> list[nn.Module]:
        raise NotImplementedError

    def precision(self) -> AbstractContextManager[Any]:
        """The context in which its layers run, for whoever runs one again."""
        return nullcontext()

    def flops_per_token(self) -> float:
        """Forward and backward, spread over all tokens of the run's rows."""
        raise NotImplementedError

    def read_ahead(self, rows: Sequence[Row]) -> None:
        """In a thread: load those of a coming micro-batch's attachments that this rank encodes."""
