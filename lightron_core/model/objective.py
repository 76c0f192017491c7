"""What an objective is: the form of its examples, and a loss from the model's prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from lightron_core.config.options import PluginChoice
from lightron_core.engine.component import Component
from lightron_core.engine.registry import Registry
from lightron_core.model.prediction import Prediction
from lightron_core.released import ReleasedObjective, by_pairs


@dataclass(frozen=True)
class Column:
    """A column of numbers: one for an example, or one for each token, unshifted like `labels`."""

    name: str
    required: bool = True
    """If not, an example without it has NaN."""
    typical: tuple[float, float] = (-1.0, 2.0)
    """The range from which `verify` makes up values."""
    is_boolean: bool = False
    """An example has true or false, which its tokens get as 1 or 0."""


@dataclass(frozen=True)
class SecondModel:
    """A frozen model that runs under the same stack, just before each step."""

    name: str | None = None
    """As `model.name`. By default it is the model that the run began with."""


class Terms(NamedTuple):
    """Sums over this rank's tokens. The step divides each by its count of targets or examples."""

    loss: Tensor
    auxiliary: Tensor | None = None
    """It is trained on, and reported apart as `aux_loss`."""
    metrics: Mapping[str, Tensor] = MappingProxyType({})


class Objective(Component, ReleasedObjective):
    """The base of every objective. Its own loss is plain cross-entropy."""

    example_form: str = by_pairs("auto", if_pairs="pairs")
    """The name of the form that makes its examples of records; by default "auto"."""
    documents_per_example: int = by_pairs(1, if_pairs=2)
    """By default 1. With more, no row parts them, and the loss is a mean over examples.

    `batch[SIDE]` then has the number of each token's document.
    """

    scoring_temperature = 1.0
    """Logits are divided by it for a prediction's `logprobs`, the second model's too."""
    handles_shared_prompts = False
    """Its loss reads only targets and `total`, not rows or prompts. A subclass must repeat this."""
    head_labels = 0
    """With 1 or more, the model gets a classifier's head of so many, for `last_scores`."""
    counts_examples = False
    """No row parts an example of one document either, and the loss is a mean over examples."""

    @property
    def keeps_examples_whole(self) -> bool:
        return self.counts_examples or self.documents_per_example > 1

    @property
    def is_cross_entropy(self) -> bool:
        """Its loss is plain cross-entropy, so an evaluation has a perplexity."""
        return False

    @property
    def fields(self) -> Mapping[str, Column]:
        """What it needs of the data. `batch[name]` then has the number for each target."""
        return {}

    @property
    def metrics(self) -> Sequence[str]:
        """The names in its terms' `metrics`."""
        return ()

    @property
    def second_model(self) -> SecondModel | None:
        return None

    def observe(self, prediction: Prediction) -> Any:
        """What to keep of the second model's prediction. `loss` gets it as `observed`."""
        return prediction.logprobs

    def loss(self, prediction: Prediction) -> Terms:
        return Terms(prediction.cross_entropy())


OBJECTIVES = Registry("lightron.objectives", Objective, "objective")


def make_objective(choice: PluginChoice) -> Objective:
    return OBJECTIVES.make(choice, f"objective {choice.name}")
