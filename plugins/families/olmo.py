"""Olmo 2 and 3: norms come after each block, and those of queries and keys span all heads."""

from typing import Any

from torch import Tensor, nn

from lightron_core.api.family import Attention, Family, Layer, RmsNorm, Spec, hidden_norm, rotate
from lightron_core.api.parallel import Batch
from lightron_plugins.families.gemma import TEST_WINDOWS
from lightron_plugins.families.rotary import rotary_by_layer_type


class WideNormAttention(Attention):
    def __init__(self, spec: Spec, window: int | None) -> None:
        super().__init__(spec, window)
        self.q_norm = RmsNorm(("heads", spec.heads * spec.head_dim), spec.norm_eps)
        self.k_norm = RmsNorm(("kv_heads", spec.kv_heads * spec.head_dim), spec.norm_eps)

    def forward(self, x: Tensor, batch: Batch, phases: Any) -> Tensor:
        q = rotate(self.split(self.q_norm(self.q_proj(x))), phases)
        k = rotate(self.split(self.k_norm(self.k_proj(x))), phases)
        return self.o_proj(self.attend(q, k, self.split(self.v_proj(x)), batch).flatten(2))


class OlmoLayer(Layer):
    def __init__(self, spec: Spec, number: int) -> None:
        super().__init__(spec, number, WideNormAttention(spec, spec.windows[number]))
        del self.input_layernorm
        self.post_feedforward_layernorm = hidden_norm(spec)

    def compute(self, x: Tensor, batch: Batch, phases: Any) -> tuple[Tensor, None]:
        x = x + self.post_attention_layernorm(self.self_attn(x, batch, phases))
        return x + self.post_feedforward_layernorm(self.mlp(x)), None


class Olmo2(Family):
    """Norms after each block."""

    test_config = {"eos_token_id": 2}

    def layer(self, spec: Spec, number: int) -> nn.Module:
        return OlmoLayer(spec, number)


class Olmo3(Olmo2):
    """An Olmo 2 with sliding windows in most layers."""

    test_config = Olmo2.test_config | TEST_WINDOWS

    def rotary(self, spec: Spec) -> nn.Module:
        return rotary_by_layer_type(self.text_config, spec.head_dim)
