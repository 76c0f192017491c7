"""Multimodal models, trained on text. The towers are not built; an export carries them through."""

from dataclasses import replace
from typing import Any

from torch import nn

from lightron_core.api.family import Family, Layer, Naming, Spec, Unsupported
from lightron_plugins.families.gemma import Gemma3
from lightron_plugins.families.gemma4 import Gemma4
from lightron_plugins.families.ministral import Ministral3
from lightron_plugins.families.qwen_hybrids import Qwen35, Qwen35Moe

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
_QWEN_TOWER = _TOWER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 24,
    "num_position_embeddings": 16,
}
_OTHER_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}


def _wrapped(family: type[Family], file_place: str = "wrapped") -> Naming:
    return replace(family.naming, place="wrapped", file_place=file_place)


def _test_config(family: type[Family], tower: dict[str, Any] | None, **text: Any) -> dict[str, Any]:
    text_config = {**family.test_config, **text}
    return {"text_config": text_config, "vision_config": tower, "tie_word_embeddings": True}


class Wrapper(Family):
    def spec(self) -> Spec:
        return super().spec().changed(tied=bool(self.config.tie_word_embeddings))


class Qwen35Wrapper(Wrapper, Qwen35):
    """The dense Qwen3.5 as published, with its vision tower."""

    naming = _wrapped(Qwen35)
    test_config = _test_config(Qwen35, _QWEN_TOWER)


class Qwen35MoeWrapper(Wrapper, Qwen35Moe):
    """Qwen3.5 with experts as published, with its vision tower."""

    naming = replace(_wrapped(Qwen35Moe), experts_apart=False)
    test_config = _test_config(Qwen35Moe, _QWEN_TOWER)


class Gemma3Wrapper(Wrapper, Gemma3):
    """Gemma 3 from 4B up, with its vision tower."""

    naming = _wrapped(Gemma3, "wrapped first")
    test_config = _test_config(Gemma3, _OTHER_TOWER)

    def spec(self) -> Spec:
        return super().spec().changed(logit_cap=None)  # only the text model's head applies it


class Gemma4Wrapper(Wrapper, Gemma4):
    """Gemma 4 as published, with its towers."""

    naming = _wrapped(Gemma4)
    test_config = _test_config(Gemma4, None)


class Mistral3Wrapper(Wrapper, Ministral3):
    """Mistral Small 3 and Ministral 3, with their vision tower."""

    naming = _wrapped(Ministral3, "wrapped first")
    test_config = _test_config(Ministral3, _OTHER_TOWER, model_type="ministral3")

    def layer(self, spec: Spec, number: int) -> nn.Module:
        kind = self.text_config.model_type
        if kind not in ("mistral", "ministral3"):
            raise Unsupported.key(self.text_config, "model_type", "mistral or ministral3")
        return Layer(spec, number) if kind == "mistral" else super().layer(spec, number)
