"""EXAONE 4: norms come after attention and the MLP, and global layers have no RoPE."""

from typing import Any

from torch import Tensor

from lightron_core.api.family import Family, Layer, Spec, hidden_norm, read_spec
from lightron_core.api.parallel import Batch


class Exaone4Layer(Layer):
    def __init__(self, spec: Spec, number: int) -> None:
        super().__init__(spec, number)
        del self.input_layernorm
        self.post_feedforward_layernorm = hidden_norm(spec)  # named as in transformers
        self.rotates = spec.windows[number] is not None or not any(spec.windows)

    def compute(self, x: Tensor, batch: Batch, phases: Any) -> tuple[Tensor, None]:
        attended = self.self_attn(x, batch, phases if self.rotates else None)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(x)), None


class Exaone4(Family):
    """LG's EXAONE 4.0."""

    api_version = 1
    test_config = {"sliding_window": 7, "sliding_window_pattern": 2}  # noqa: RUF012

    def spec(self) -> Spec:
        return read_spec(self.text_config, qk_norm=True)

    def layer(self, spec: Spec, number: int) -> Layer:
        return Exaone4Layer(spec, number)
