"""Files that transformers rearranges on loading, for a model that runs through its module."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightron_core.boxes import Box
from lightron_core.checkpoint.tensor_files import SafetensorsWeights
from lightron_core.engine.exports import LazyTensor
from lightron_core.errors import LightronError
from lightron_core.loading.progress_bars import without_bars


class ConvertedWeights:
    """It holds the model whole."""

    def __init__(
        self, stored: SafetensorsWeights, folder: Path, config: Any, trusted: bool
    ) -> None:
        from transformers import AutoModelForCausalLM, logging
        from transformers.core_model_loading import revert_weight_conversion

        with without_bars(logging):
            model, report = AutoModelForCausalLM.from_pretrained(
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


def unconverted(tensors: dict[str, LazyTensor], model_folder: Path) -> dict[str, LazyTensor]:
    """The tensors as transformers would save them. All of them are in memory at once."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model_folder, trust_remote_code=False)
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    stored = revert_weight_conversion(model, {name: each.load() for name, each in tensors.items()})
    return {key: LazyTensor(tuple(t.shape), partial(stored.get, key)) for key, t in stored.items()}
