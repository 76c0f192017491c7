"""The head of a sequence classifier, in the place of the vocabulary's."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightron_core.model.head import Head
from lightron_core.parameters import Init, declare

SCORE, STORED_SCORE = "lm_head.scores", "score.weight"
"""Its parameter's name, and transformers'."""


class ScoreHead(Head):
    """No rank cuts it. Those that would cut the vocabulary all compute the same scores."""

    scores: Tensor

    def __init__(self, labels: int, hidden: int, init: Init) -> None:
        super().__init__(labels, hidden, None)
        declare(self, "scores", [("labels", labels), ("hidden", hidden)], init)
        self.operations = []

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        """[rows, length, labels]."""
        scores = F.linear(x, self.scores.to(x.dtype))
        # Those ranks' gradients are summed, so only the first one's may count.
        return scores.detach() + 0 * scores if self.vocab_start else scores
