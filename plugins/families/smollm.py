"""SmolLM3: a llama in which some layers have no RoPE."""

from torch import nn

from lightron_core.api.family import Family, Rotary, Spec
from lightron_plugins.families.rotary import RotaryByLayer


class SmolLm3(Family):
    """Every few layers, one has no positions."""

    test_config = {
        "no_rope_layer_interval": 2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "use_sliding_window": True,
        "sliding_window": 7,
    }

    def rotary(self, spec: Spec) -> nn.Module:
        # Despite its name, the list has a 1 for each layer that has RoPE.
        kinds = ["rope" if flag else "nope" for flag in self.text_config.no_rope_layers]
        return RotaryByLayer(kinds, {"rope": Rotary(self.text_config, spec.head_dim)})
