"""Granite: a llama with four constant multipliers."""

from typing import Any

from torch import Tensor, nn

from lightron_core.api.family import Family, Layer, Spec, read_spec
from lightron_core.api.parallel import Batch


class GraniteLayer(Layer):
    gain = 1.0

    def compute(self, x: Tensor, batch: Batch, phases: Any) -> tuple[Tensor, None]:
        x = x.add(self.self_attn(self.input_layernorm(x), batch, phases), alpha=self.gain)
        return x.add(self.mlp(self.post_attention_layernorm(x)), alpha=self.gain), None


class Granite(Family):
    """Multipliers on embeddings, scores, residuals and logits."""

    test_config = {
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "attention_bias": True,
        "mlp_bias": True,
    }

    def spec(self) -> Spec:
        config = self.text_config
        return read_spec(
            config,
            embedding_scale=config.embedding_multiplier,
            score_scale=config.attention_multiplier,
            logit_scale=1 / config.logits_scaling,
        )

    def layer(self, spec: Spec, number: int) -> nn.Module:
        layer = GraniteLayer(spec, number)
        layer.gain = self.text_config.residual_multiplier
        return layer
