"""The clipped surrogate of PPO and GRPO, and its variants, on the examples' own advantages."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from lightron_core.api import Options
from lightron_core.api.learning import Column, Objective, Prediction, SecondModel, Terms


class PolicyGradientOptions(Options):
    clip: PositiveFloat = 0.2
    """A target gains nothing once its probability has moved by this share of its old one."""
    clip_high: PositiveFloat | None = None
    """Another share for a rise, as in DAPO. By default it is `clip`."""
    variant: Literal["ppo", "gspo", "cispo"] = "ppo"
    """`gspo` clips an answer's mean ratio as a whole. `cispo` caps a weight, and drops no token."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of an auxiliary term: GRPO's estimate of the KL divergence to the reference."""
    temperature: PositiveFloat | None = None
    """The one that the examples were sampled at. By default that of `rollouts`, or 1."""


class PolicyGradient(Objective):
    """Make targets likelier by their `advantage`, within a range around their `old_logprobs`."""

    options_model = PolicyGradientOptions
    options: PolicyGradientOptions
    handles_shared_prompts = True

    def __init__(self, name: str, place: str, options: Any) -> None:
        super().__init__(name, place, options)
        self.scoring_temperature = getattr(options, "temperature", None) or 1.0

    @property
    def fields(self) -> Mapping[str, Column]:
        old = Column("old_logprobs", required=False, typical=(-5.0, -3.0))
        return {"advantage": Column("advantage"), "old_logprobs": old}

    @property
    def metrics(self) -> Sequence[str]:
        return ["clipped_share", "logprob_gap", *(["kl"] if self.options.kl_weight else [])]

    @property
    def second_model(self) -> SecondModel | None:
        return SecondModel() if self.options.kl_weight else None

    def loss(self, prediction: Prediction) -> Terms:
        logprobs, batch = prediction.logprobs, prediction.batch
        # Without old ones, the examples are taken to come from this very model.
        is_given = prediction.is_target & ~batch["old_logprobs"].isnan()
        old = torch.where(is_given, batch["old_logprobs"], prediction.constant(logprobs))
        gains, is_clipped = self._gains(prediction, logprobs - old)
        metrics = {"clipped_share": is_clipped.sum(), "logprob_gap": (logprobs - old).abs().sum()}
        if not self.options.kl_weight:
            return Terms(-gains.sum(), metrics=metrics)
        gap = prediction.observed - logprobs
        kl = (gap.expm1() - gap).sum()
        return Terms(-gains.sum(), self.options.kl_weight * kl, metrics | {"kl": kl})

    def _gains(self, prediction: Prediction, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        options, is_target = self.options, prediction.is_target
        lowest, highest = 1 - options.clip, 1 + (options.clip_high or options.clip)
        advantage = prediction.batch["advantage"] * is_target
        if options.variant == "cispo":
            ratio = prediction.constant(log_ratio).exp()
            weights = ratio.clamp(max=highest)
            return weights * advantage * prediction.logprobs, weights < ratio
        if options.variant == "gspo":
            lengths = prediction.total(is_target.to(log_ratio.dtype)).clamp(min=1)
            log_ratio = prediction.total(log_ratio) / lengths
        ratio = log_ratio.exp()
        free, clipped = ratio * advantage, ratio.clamp(lowest, highest) * advantage
        return torch.where(clipped < free, clipped, free), clipped < free
