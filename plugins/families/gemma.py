"""Gemma 2 and 3: a norm before and after each block, scaled embeddings, and capped logits."""

from typing import Any

from torch import Tensor, nn

from lightron_core.api.family import Family, Layer, Spec, hidden_norm, read_spec
from lightron_core.api.parallel import Batch
from lightron_plugins.families.rotary import rotary_by_layer_type

TEST_WINDOWS = {
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
}


class GemmaLayer(Layer):
    def __init__(self, spec: Spec, number: int, *blocks: nn.Module) -> None:
        super().__init__(spec, number, *blocks)
        self.pre_feedforward_layernorm = hidden_norm(spec)
        self.post_feedforward_layernorm = hidden_norm(spec)

    def compute(self, x: Tensor, batch: Batch, phases: Any) -> tuple[Any, Any]:
        attended = self.self_attn(self.input_layernorm(x), batch, phases)
        x = x + self.post_attention_layernorm(attended)
        fed = self.mlp(self.pre_feedforward_layernorm(x))
        return x + self.post_feedforward_layernorm(fed), None


class Gemma2(Family):
    """Caps on attention's scores and on the logits."""

    test_config = TEST_WINDOWS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}

    def spec(self) -> Spec:
        config = self.text_config
        return read_spec(
            config,
            norm_offset=1.0,
            embedding_scale=config.hidden_size**0.5,
            score_scale=config.query_pre_attn_scalar**-0.5,
            score_cap=config.attn_logit_softcapping,
            logit_cap=config.final_logit_softcapping,
        )

    def layer(self, spec: Spec, number: int) -> nn.Module:
        return GemmaLayer(spec, number)


class Gemma3(Gemma2):
    """Norms on queries and keys, and a RoPE for each kind of layer."""

    test_config = Gemma2.test_config | {"query_pre_attn_scalar": 5}

    def spec(self) -> Spec:
        return super().spec().changed(qk_norm=True, score_cap=None)  # stored, but never applied

    def rotary(self, spec: Spec) -> nn.Module:
        return rotary_by_layer_type(self.text_config, spec.head_dim)
