"""A program's own loss over log-probabilities, under any stack.

No rank need hold a whole example, so it takes two passes. The first gives the log-probabilities,
and autograd the loss's gradient at each. The second trains on their sum, weighted by that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lightron_core.batches import NO_TARGET, SIDE, Row
from lightron_core.errors import LightronError
from lightron_core.model.base import Model
from lightron_core.model.objective import Column, Objective, Terms
from lightron_core.model.prediction import Prediction

OwnLoss = Callable[[list[Tensor]], Tensor]


class _Weighted(Objective):
    @property
    def fields(self) -> Mapping[str, Column]:
        return {"weights": Column("weights")}

    def loss(self, prediction: Prediction) -> Terms:
        return Terms((prediction.logprobs * prediction.batch["weights"]).sum())


def weighted_rows(
    loss: OwnLoss, rows: list[Row], logprobs: list[Tensor]
) -> tuple[float, list[Row]]:
    """The loss, and rows on which the weighted sum has its gradient."""
    with torch.enable_grad():
        value = loss([each.requires_grad_() for each in logprobs])
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise LightronError(
                "forward_backward: `loss` must return one number, as a tensor computed from the "
                f"log-probabilities. It returned {value!r:.60}."
            )
        gradients = torch.autograd.grad(value, logprobs, materialize_grads=True)
    count = sum(map(len, logprobs))  # by which the step divides
    weighted = []
    for row, gradient in zip(rows, gradients, strict=True):
        weights = np.zeros(len(row["targets"]))
        weights[row["targets"] != NO_TARGET] = gradient.numpy() * count
        weighted.append({name: row[name] for name in row if name != SIDE} | {"weights": weights})
    return float(value.detach()), weighted


@contextmanager
def training_on_weights(model: Model) -> Iterator[None]:
    usual, weighted = model.objective, _Weighted("loss", "forward_backward", None)
    weighted.scoring_temperature = usual.scoring_temperature
    model.objective = weighted
    try:
        yield
    finally:
        model.objective = usual
