"""A reward model, after Bradley and Terry: the chosen answer should get the higher score."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from lightron_core.api import Options
from lightron_core.api.learning import SIDE, Objective, Prediction, Terms

_TIE = 1e-6  # a smaller margin is rounding, as between two equal answers


class RewardModelOptions(Options):
    centring_weight: NonNegativeFloat = 0.0
    """The weight of an auxiliary term that keeps scores around 0: the square of a pair's sum."""


class RewardModel(Objective):
    """Score an answer at its last token, with a head that transformers' classifiers have."""

    options_model = RewardModelOptions
    options: RewardModelOptions
    handles_shared_prompts = True
    example_form = "pairs"
    documents_per_example = 2
    head_labels = 1

    @property
    def metrics(self) -> Sequence[str]:
        return "reward_margin", "reward_accuracy"

    def loss(self, prediction: Prediction) -> Terms:
        def over_pairs(values: Tensor) -> Tensor:
            return torch.where(prediction.opens_example, values, 0).sum()

        scores, sides = prediction.last_scores[..., 0], prediction.batch[SIDE]
        chosen, rejected = (prediction.total(scores * (sides == n), "example") for n in (0, 1))
        margins = chosen - rejected
        weight = self.options.centring_weight
        auxiliary = weight * over_pairs((chosen + rejected).square()) if weight else None
        sums = over_pairs(margins), over_pairs((margins > _TIE).to(margins.dtype))
        metrics = dict(zip(self.metrics, sums, strict=True))
        return Terms(over_pairs(-F.logsigmoid(margins)), auxiliary, metrics)
