"""The MLP, and the layer that llama-like decoders repeat."""

from typing import Any

from torch import Tensor, nn

from lightron_core.batches import Batch
from lightron_core.model.activations import GATING, activate
from lightron_core.model.attention.module import Attention
from lightron_core.model.declarations import Region
from lightron_core.model.linear import Linear
from lightron_core.model.norm import RmsNorm
from lightron_core.model.rotary import Phases
from lightron_core.model.routing import Load, MixtureOfExperts
from lightron_core.model.spec import Spec


class Mlp(Region):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden, ffn = ("hidden", spec.hidden), ("ffn", spec.ffn)
        self.gate_proj = Linear(hidden, ffn, spec.init, bias=spec.mlp_bias) if spec.gated else None
        self.up_proj = Linear(hidden, ffn, spec.init, bias=spec.mlp_bias)
        self.down_proj = Linear(ffn, hidden, spec.init, bias=spec.mlp_bias)
        self._activation = spec.activation
        self.operations = [(GATING, spec.activation)] if spec.gated else []

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(activate(self._activation, self.up_proj(x)))
        return self.down_proj(activate(self._activation, self.gate_proj(x), self.up_proj(x)))


def hidden_norm(spec: Spec) -> RmsNorm:
    return RmsNorm(("hidden", spec.hidden), spec.norm_eps, spec.norm_offset)


class Layer(nn.Module):
    """A token mixer and then an MLP or experts, each after a norm and added to its input."""

    needs_previous = False
    """It takes tensors from earlier layers that cannot travel between pipeline stages."""

    def __init__(
        self, spec: Spec, number: int, mixer: nn.Module | None = None, mlp: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.input_layernorm = hidden_norm(spec)
        self.self_attn = mixer or Attention(spec, spec.windows[number])
        self.post_attention_layernorm = hidden_norm(spec)
        self.mlp = mlp or (MixtureOfExperts(spec) if number in spec.sparse_layers else Mlp(spec))

    def forward(self, x: Any, batch: Batch, phases: Phases | None) -> tuple[Any, Load | None]:
        """Two seams in one: what wraps `forward` surrounds what wraps `compute`."""
        return self.compute(x, batch, phases)

    def compute(self, x: Any, batch: Batch, phases: Phases | None) -> tuple[Any, Load | None]:
        x = x + self.self_attn(self.input_layernorm(x), batch, phases)
        fed, load = self.feed_forward(self.post_attention_layernorm(x), batch)
        return x + fed, load

    def feed_forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Load | None]:
        """The result of `mlp`, and its router's load if it has one."""
        return (self.mlp(x), None) if isinstance(self.mlp, Mlp) else self.mlp(x, batch)
