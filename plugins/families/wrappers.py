"""A decoder beside a vision tower, as multimodal models are published.

A run on text does not build the tower, and its export carries that through.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from lightron_core.api.family import Decoder, Family, Layer, Naming, Spec, Unsupported
from lightron_plugins.families.llama import Llama
from lightron_plugins.families.ministral import Ministral3
from lightron_plugins.families.pictures.decoder import SeeingDecoder
from lightron_plugins.families.pictures.processor import ImageProcessor
from lightron_plugins.families.pictures.processors import Idefics3Processor, PixtralProcessor

SMALL_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "patch_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
}


def wrapped(family: type[Family], file_place: str = "wrapped") -> Naming:
    return replace(family.naming, place="wrapped", file_place=file_place)


def test_config_of(
    family: type[Family], tower: Mapping[str, Any] | None, **text: Any
) -> dict[str, Any]:
    text_config = {**family.test_config, **text}
    return {"text_config": text_config, "vision_config": tower, "tie_word_embeddings": True}


class Wrapper(Family):
    processor_class: ClassVar[type[ImageProcessor]]
    tower_parts: ClassVar[tuple[str, ...]]
    """The modules of transformers' base model that make a picture's features."""
    seeing_class: ClassVar[type[SeeingDecoder]] = SeeingDecoder

    def spec(self) -> Spec:
        return super().spec().changed(tied=bool(self.config.tie_word_embeddings))

    def make_processor(self, folder: Path | None, options: Mapping[str, Any]) -> Any:
        has_tower = self.config.vision_config is not None
        return self.processor_class(self.config, folder, options) if has_tower else None

    def build(self, spec: Spec, dtype: torch.dtype) -> Decoder:
        if not isinstance(self.processor, ImageProcessor):
            return super().build(spec, dtype)
        decoder = self.seeing_class(self.text_config, spec, dtype, self.layer, self.rotary(spec))
        decoder.add_tower(self.tower_parts, self.processor)
        return decoder


class Mistral3Wrapper(Wrapper, Ministral3):
    """Mistral Small 3 and Ministral 3, with their vision tower."""

    naming = wrapped(Ministral3, "wrapped first")
    test_config = test_config_of(Ministral3, SMALL_TOWER, model_type="ministral3")
    processor_class = PixtralProcessor
    tower_parts = "vision_tower", "multi_modal_projector"

    def layer(self, spec: Spec, number: int) -> nn.Module:
        kind = self.text_config.model_type
        if kind not in ("mistral", "ministral3"):
            raise Unsupported.key(self.text_config, "model_type", "mistral or ministral3")
        return Layer(spec, number) if kind == "mistral" else super().layer(spec, number)

    def shrunk_tower(self, hidden_size: int) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        tower = SMALL_TOWER | {"model_type": "pixtral", "image_size": 12, "head_dim": 8}
        config = {"vision_config": tower, "spatial_merge_size": 2, "vision_feature_layer": -1}
        return config, {"size": {"longest_edge": 12}}


class Idefics3(Wrapper, Llama):
    """SmolVLM and Idefics3: a llama beside a vision tower."""

    naming = Naming(place="text model", file_place="text model")
    test_config = test_config_of(Llama, SMALL_TOWER, model_type="llama")
    processor_class = Idefics3Processor
    tower_parts = "vision_model", "connector"

    def spec(self) -> Spec:
        if self.text_config.model_type != "llama":
            raise Unsupported.key(self.text_config, "model_type", "llama")
        return super().spec()

    def shrunk_tower(self, hidden_size: int) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
        return {"vision_config": SMALL_TOWER, "scale_factor": 4}, sizes
