"""Cross-entropy on each next token, for pretraining and supervised fine-tuning."""

from collections.abc import Mapping

from pydantic import NonNegativeFloat

from lightron_core.api import Options
from lightron_core.api.learning import Column, Objective, Prediction, Terms


class NextTokenOptions(Options):
    weights: str | None = None
    """A column that scales the loss: one number an example, or one a token, like `labels`."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of an auxiliary term: the square of each target's log-sum-exp of logits."""


class NextToken(Objective):
    """Predict each next token."""

    options_model = NextTokenOptions
    options: NextTokenOptions
    handles_shared_prompts = True

    @property
    def is_cross_entropy(self) -> bool:
        return self.options.weights is None

    @property
    def fields(self) -> Mapping[str, Column]:
        return {"weights": Column(self.options.weights)} if self.options.weights else {}

    def loss(self, prediction: Prediction) -> Terms:
        weights, z_loss = self.options.weights, self.options.z_loss
        if not weights and not z_loss:
            if type(self) is NextToken:  # a subclass may go on to compute with it
                return Terms(prediction.deferred_cross_entropy())
            return Terms(prediction.cross_entropy())
        logprobs = prediction.logprobs * (prediction.batch["weights"] if weights else 1)
        auxiliary = z_loss * prediction.log_normalisers.square().sum() if z_loss else None
        return Terms(-logprobs.sum(), auxiliary)
