"""AdEMAMix (Pagliardini et al., 2024): AdamW with a second, much slower average of gradients.

Each element is updated by itself, so the optimizer need not know how its tensors are cut.
"""

from collections.abc import Sequence

from lightron_core.api import Options
from lightron_core.api.learning import Optimizer, Update
from lightron_core.api.parallel import Context, Entry


class AdEMAMixOptions(Options):
    slow_beta: float = 0.9999
    """The decay of the slow average."""
    slow_weight: float = 5.0
    """How much of it each update takes."""


class AdEMAMix(Optimizer):
    """AdamW with a slow average of gradients beside the fast one."""

    api_version = 1
    options_model = AdEMAMixOptions
    reads_betas = True

    def state_names(self, entry: Entry) -> Sequence[str]:
        return "fast", "slow", "squares"

    def update(self, ctx: Context, updates: Sequence[Update], count: int) -> None:
        (beta1, beta2), eps = ctx.config.training.betas, ctx.config.training.eps
        for each in updates:
            fast = each.state["fast"].lerp_(each.gradient, 1 - beta1) / (1 - beta1**count)
            slow = each.state["slow"].lerp_(each.gradient, 1 - self.options.slow_beta)
            squares = each.state["squares"].lerp_(each.gradient.square(), 1 - beta2)
            size = (squares / (1 - beta2**count)).sqrt() + eps
            direction = (fast + self.options.slow_weight * slow) / size
            each.weight.sub_(direction + each.weight_decay * each.weight, alpha=each.learning_rate)
