"""Mistral 3 and Idefics3 with their towers, and the names of all the other wrappers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightron_core.api.family import Layer, Naming, Spec, Unsupported
from lightron_plugins.families.gemma_wrappers import Gemma3Wrapper, Gemma4Wrapper
from lightron_plugins.families.llama import Llama
from lightron_plugins.families.ministral import Ministral3
from lightron_plugins.families.pictures.processors import Idefics3Processor, PixtralProcessor
from lightron_plugins.families.qwen_wrappers import Qwen35MoeWrapper, Qwen35Wrapper
from lightron_plugins.families.wrapper import SMALL_TOWER, Wrapper, test_config_of, wrapped

__all__ = [
    "Gemma3Wrapper",
    "Gemma4Wrapper",
    "Idefics3",
    "Mistral3Wrapper",
    "Qwen35MoeWrapper",
    "Qwen35Wrapper",
    "Wrapper",
]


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
