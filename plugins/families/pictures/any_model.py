"""Pictures for the family of last resort: transformers' model takes the pixels itself."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightron_core.api import LightronError, first_line
from lightron_core.api.data import Attachment
from lightron_core.api.parallel import has_values
from lightron_plugins.families.pictures.pixels import pillow
from lightron_plugins.families.pictures.processor import Grid, ImageProcessor
from lightron_plugins.families.pictures.tower import TheirTower


class AnyProcessor(ImageProcessor):
    """It runs the model's whole processor on a blank picture of each size that it meets."""

    def __init__(self, config: Any, folder: Path | None, options: Mapping[str, Any]) -> None:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        super().__init__(config, folder, options)
        # Unless pictures are asked for, a model that has a class for text keeps to that.
        self.is_ready &= type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING

    @cached_property
    def whole(self) -> Any:
        from transformers import AutoProcessor

        pillow()
        try:
            return AutoProcessor.from_pretrained(self.folder, **self.options)
        except Exception as error:  # transformers validates with errors of many kinds
            raise LightronError(
                f"model.name: transformers cannot load its processor: {first_line(error)}"
            ) from None

    @cached_property
    def _ids_for(self) -> Any:
        @lru_cache(4096)
        def ids_for(width: int, height: int) -> list[int]:
            blank, marker = pillow().new("RGB", (width, height)), str(self.whole.image_token)
            made = self.whole(images=[[blank]], text=[marker], add_special_tokens=False)
            return [int(each) for each in made["input_ids"][0]]

        return ids_for

    def grid(self, width: int, height: int) -> Grid:
        placeholders = self._ids_for(width, height).count(self.placeholder_id)
        return Grid(placeholders, patches=placeholders)

    def marker(self, tokenizer: Any) -> tuple[str, str, str]:
        return "", str(self.whole.image_token), ""

    def expanded(self, attachment: Attachment, tokenizer: Any) -> str:
        return tokenizer.decode(self._ids_for(*attachment.details["size"]))


class InnerTower(TheirTower):
    """It stands for modules within transformers' model, which runs them in its own forward pass."""

    def __init__(
        self, model: Any, parts: Iterable[nn.Module], processor: ImageProcessor, dtype: torch.dtype
    ) -> None:
        decoder = model.get_decoder()
        super().__init__([p for p in parts if decoder not in p.modules()], processor, dtype)
        takes = inspect.signature(model.forward).parameters
        self._marks = [name for name in ("mm_token_type_ids",) if name in takes]
        if model.config.model_type == "gemma3":
            self._marks = ["token_type_ids"]
        elif other := {"token_type_ids", "cross_attention_mask"} & set(takes):
            raise LightronError(
                f"model: with pictures a {model.config.model_type} needs `{min(other)}`, which "
                "Lightron cannot make."
            )

    def inputs_for(self, ids: Tensor, pictures: Sequence[Attachment]) -> dict[str, Any]:
        """For the model's `forward`, beside `ids`."""
        if not has_values(torch.zeros(())):  # a rehearsal, in which the tower cannot run
            return {}
        marks = (ids == self.processor.placeholder_id).long()
        pixels = self.on_device(self.processor.inputs_for(*pictures))
        return pixels | dict.fromkeys(self._marks, marks)
