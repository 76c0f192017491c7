"""Label smoothing: a share of each target's probability is spread over the whole vocabulary.

That takes the mean of a target's logits. `map_logits` makes them a few targets at a time, and
`vocabulary.sum` adds up over all ranks that hold a slice.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightron_core.api import Options
from lightron_core.api.learning import Objective, Prediction, Terms, Vocabulary


class SmoothingOptions(Options):
    share: float = 0.1
    """The probability that is spread."""


class LabelSmoothing(Objective):
    """Cross-entropy against smoothed targets."""

    api_version = 1
    options_model = SmoothingOptions

    @property
    def metrics(self) -> Sequence[str]:
        return ["cross_entropy"]

    def loss(self, prediction: Prediction) -> Terms:
        sharp = -prediction.logprobs.sum()
        flat = (prediction.log_normalisers - prediction.map_logits(mean_logit)).sum()
        return Terms(sharp.lerp(flat, self.options.share), metrics={"cross_entropy": sharp})


def mean_logit(vocabulary: Vocabulary, logits: Tensor) -> Tensor:
    return vocabulary.sum(logits) / vocabulary.sum(torch.ones_like(logits))
