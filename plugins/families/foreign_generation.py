"""transformers' `generate`, with its caches, while the caller chooses each token."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Finished(Exception):
    pass


def generate_with(
    model: Any,
    ids: Tensor,
    most: int,
    choose: Callable[[Tensor], Any],
    pictures: dict[str, Any],
) -> None:
    """The prompts have one length, since not every model can skip padding."""
    from transformers import GenerationConfig, LogitsProcessorList

    def force(_: Tensor, logits: Tensor) -> Tensor:
        if (chosen := choose(logits)) is None:
            raise _Finished
        chosen = torch.tensor(chosen, device=logits.device)
        return torch.full_like(logits, -math.inf).scatter_(1, chosen[:, None], 0)

    # The model's own settings would fill in end tokens and penalties.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most,
            use_cache=True,
            logits_processor=LogitsProcessorList([force]),
            **pictures,
        )
    except _Finished:
        pass
    finally:
        model.generation_config = own
