"""What a sampler is: it writes answers to prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveInt

from lightron_core.attachments import Attached
from lightron_core.config.options import Options
from lightron_core.engine.component import Component
from lightron_core.engine.exports import Export
from lightron_core.engine.registry import Registry
from lightron_core.engine.trainer import Trainer
from lightron_core.model.base import Model
from lightron_core.run.world import World

OWN_SAMPLER = "model"
"""The one that samples the weights under training."""


class SamplingOptions(Options):
    """How tokens are drawn."""

    max_new_tokens: PositiveInt = 256
    """An answer ends after this many tokens."""
    temperature: NonNegativeFloat = 1.0
    """Logits are divided by it. 0 takes the likeliest token."""
    top_k: PositiveInt | None = None
    """Draw among only this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Draw among only the likeliest tokens that together have this probability."""
    stop: tuple[int | str, ...] = ()
    """More tokens that end an answer, by id or by their text."""


class Query(NamedTuple):
    """A prompt, and the answers that are wanted to it."""

    ids: list[int]
    seeds: Sequence[int]
    """One for each answer. With a token's position, it decides that token's draw."""
    max_new_tokens: int
    stop_ids: frozenset[int]
    attachments: Attached = {}  # noqa: RUF012
    """A sampler that cannot show them to its model must raise an error."""


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)
    """The new tokens, up to and with the one that stops it."""
    logprobs: list[float] = field(default_factory=list)
    """At the temperature (1 for 0), before `top_k` and `top_p` cut."""
    finish: Literal["stop", "length"] = "length"
    text: str | None = None
    entropies: list[float] = field(default_factory=list)
    """Of the distribution at each token, if the sampler knows it."""


Groups = list[list[Answer]]


class Sampler(Component):
    """The base of every sampler. All ranks call it alike, and get the same answers."""

    inexact: ClassVar[bool] = False
    """It has weights of its own, or draws of its own, so its answers depend on more than seeds."""
    max_staleness = 0
    """By how many steps its weights may lag. From 1 on, it samples while the run trains."""

    def set_up(self, trainer: Trainer[Model], world: World) -> None:
        """Called once, after the weights are loaded."""
        self.trainer, self.world = trainer, world

    def load_weights(self, export: Callable[[bool], Export]) -> None:
        """The weights have changed. `export(adapter_only)` has them under their names in files.

        All ranks must load its tensors together, in the same order.
        """

    def start(self, queries: Sequence[Query], options: SamplingOptions) -> Callable[[], Groups]:
        """Begin, and return what waits for each query's answers. `options` say how to draw."""
        raise NotImplementedError

    def reserved_bytes(self, answers: int, length: int) -> int:
        """For `plan`: what it takes of this rank's device for `answers` of `length` tokens."""
        return 0

    def close(self) -> None:
        pass


SAMPLERS = Registry("lightron.samplers", Sampler, "sampler")
