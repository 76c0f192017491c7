"""Files that transformers rearranges on loading, for a model that runs through its module."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightron_core.api import LightronError
from lightron_core.api.family import without_bars
from lightron_core.api.parallel import Box


def auto_class(config: Any, has_tower: bool) -> Any:
    """A wrapper that transformers has no causal model for is built whole, also for text."""
    import transformers

    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if sees and not config.is_encoder_decoder and (has_tower or not is_causal):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


class ConvertedWeights:
    """It holds the model whole."""

    def __init__(
        self, stored: Any, folder: Path, config: Any, trusted: bool, has_tower: bool
    ) -> None:
        from transformers import logging
        from transformers.core_model_loading import revert_weight_conversion

        with without_bars(logging):
            model, report = auto_class(config, has_tower).from_pretrained(
                folder,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=trusted,
            )
        for kind, keys in report.items():
            if keys:
                raise LightronError(f"model.name: its weights have {kind}: {min(keys)}.")
        self._tensors = model.state_dict()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self.fingerprint = stored.fingerprint
        used = revert_weight_conversion(model, dict(self._tensors))
        self.dropped = {key: stored.tensor(key) for key in stored.shapes if key not in used}

    @torch.no_grad()
    def read(self, targets: dict[str, tuple[Box, Tensor]]) -> None:
        for name, (box, target) in targets.items():
            target.copy_(self._tensors[name][box.slices])
