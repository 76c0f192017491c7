"""Distillation: match a frozen teacher's distribution over the whole vocabulary.

The teacher leaves only its last hidden states. Both models' logits are then made a few targets at a
time, and each rank makes only its own slice of them.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat
from torch import Tensor

from lightron_core.api import Options
from lightron_core.api.learning import Objective, Prediction, SecondModel, Terms, Vocabulary


class DistillOptions(Options):
    teacher: str
    """As `model.name`: a model of one of Lightron's families, with the same tokens."""
    temperature: PositiveFloat = 1.0
    """Both models' logits are divided by it, and the divergence is multiplied by its square."""
    divergence: Literal["forward", "reverse"] = "forward"
    """`forward` is KL(teacher, student), and `reverse` is KL(student, teacher)."""
    hard_weight: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the loss that is plain cross-entropy on the data's own targets."""


class Distill(Objective):
    """Learn a teacher's probabilities for each target."""

    options_model = DistillOptions
    options: DistillOptions
    handles_shared_prompts = True

    @property
    def second_model(self) -> SecondModel:
        return SecondModel(self.options.teacher)

    def observe(self, prediction: Prediction) -> Any:
        return prediction.frozen_logits()

    def loss(self, prediction: Prediction) -> Terms:
        soft = prediction.map_logits(self._divergence, prediction.observed).sum()
        if not (hard_weight := self.options.hard_weight):
            return Terms(soft)
        return Terms((1 - hard_weight) * soft + hard_weight * prediction.cross_entropy())

    def _divergence(self, vocabulary: Vocabulary, student: Tensor, teacher: Tensor) -> Tensor:
        temperature = self.options.temperature
        p, q = (logits / temperature for logits in (teacher, student))
        p, q = p - vocabulary.logsumexp(p), q - vocabulary.logsumexp(q)
        if self.options.divergence == "reverse":
            p, q = q, p
        return temperature**2 * vocabulary.sum(p.exp() * (p - q))
