"""AdamW. Each element is updated by itself, so it does not matter how a tensor is cut."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from lightron_core.api.learning import Optimizer, Update
from lightron_core.api.parallel import Context, Entry


class AdamW(Optimizer):
    """Adam with decoupled weight decay, on torch's fused kernel."""

    reads_betas = True

    def state_names(self, entry: Entry) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def update(self, ctx: Context, updates: Sequence[Update], count: int) -> None:
        alike: dict[tuple[float, float], list[Update]] = defaultdict(list)
        for update in updates:
            if update.weight.numel():
                alike[update.learning_rate, update.weight_decay].append(update)
        training = ctx.config.training
        for (rate, decay), group in alike.items():
            first, second = self.state_names(group[0].entry)
            # The kernel adds one to each tensor's count of updates.
            counts = torch.full([len(group)], count - 1.0, device=group[0].weight.device)
            adamw(
                [each.weight for each in group],
                [each.gradient for each in group],
                [each.state[first] for each in group],
                [each.state[second] for each in group],
                [],
                list(counts),
                fused=True,
                amsgrad=False,
                beta1=training.betas[0],
                beta2=training.betas[1],
                lr=rate,
                weight_decay=decay,
                eps=training.eps,
                maximize=False,
            )
