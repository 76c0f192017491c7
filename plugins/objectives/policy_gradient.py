"""The clipped surrogate of PPO and GRPO, on advantages that the examples bring."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat

from lightron_core.api import Options
from lightron_core.api.learning import Column, Objective, Prediction, SecondModel, Terms


class PolicyGradientOptions(Options):
    clip: Annotated[float, Field(gt=0)] = 0.2
    """A target gains nothing once its probability has moved by this share of its old one."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of an auxiliary term: GRPO's estimate of the KL divergence to the reference."""


class PolicyGradient(Objective):
    """Make targets likelier by their `advantage`, within a range around their `old_logprobs`."""

    options_model = PolicyGradientOptions
    options: PolicyGradientOptions

    @property
    def fields(self) -> Mapping[str, Column]:
        old = Column("old_logprobs", required=False, typical=(-5.0, -3.0))
        return {"advantage": Column("advantage"), "old_logprobs": old}

    @property
    def metrics(self) -> Sequence[str]:
        return ["clipped_share", *(["kl"] if self.options.kl_weight else [])]

    @property
    def second_model(self) -> SecondModel | None:
        return SecondModel() if self.options.kl_weight else None

    def loss(self, prediction: Prediction) -> Terms:
        logprobs, clip, batch = prediction.logprobs, self.options.clip, prediction.batch
        # Without old ones, the examples are taken to come from this very model.
        is_given = prediction.is_target & ~batch["old_logprobs"].isnan()
        old = torch.where(is_given, batch["old_logprobs"], prediction.constant(logprobs))
        ratio = (logprobs - old).exp()
        advantage = batch["advantage"] * prediction.is_target
        free = ratio * advantage
        clipped = ratio.clamp(1 - clip, 1 + clip) * advantage
        loss = -torch.where(clipped < free, clipped, free).sum()
        metrics = {"clipped_share": (clipped < free).sum()}
        if not self.options.kl_weight:
            return Terms(loss, metrics=metrics)
        gap = prediction.observed - logprobs
        kl = (gap.expm1() - gap).sum()
        return Terms(loss, self.options.kl_weight * kl, metrics | {"kl": kl})
