"""Phi-3 and Phi-4: joined projections on disk, a partial RoPE, and LongRoPE."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.api.family import (
    Decoder,
    Family,
    Join,
    Layer,
    Naming,
    Spec,
    at_least_fp32,
    read_spec,
)
from lightron_core.api.parallel import Batch
from lightron_plugins.families.rotary import rotary_share


class LongRotary(nn.Module):
    """Documents longer than the model was first trained on take other frequencies."""

    frequencies: Tensor

    def __init__(self, config: Any) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        super().__init__()
        self.limit = config.rope_parameters["original_max_position_embeddings"]
        compute = ROPE_INIT_FUNCTIONS["longrope"]
        (short, self._gain), (long, _) = (compute(config, seq_len=self.limit + n) for n in (0, 1))
        self.register_buffer("frequencies", torch.stack([short, long]), persistent=False)

    def forward(self, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        rows = zip(batch.places.whole.document + 1, batch.places.document + 1, strict=True)
        is_long = np.stack([np.bincount(whole)[own] > self.limit for whole, own in rows])
        # In sampling, a row has only the newest token of a document.
        is_past = batch["positions"] >= self.limit
        chosen = self.frequencies[(torch.from_numpy(is_long).to(is_past.device) | is_past).long()]
        angles = (batch["positions"].unsqueeze(-1) * chosen.to(at_least_fp32(dtype))).unsqueeze(2)
        return (angles.cos() * self._gain).to(dtype), (angles.sin() * self._gain).to(dtype)


class PhiDecoder(Decoder):
    @property
    def length_borders(self) -> Sequence[int]:
        rotary = self.model.rotary
        return [rotary.limit] if isinstance(rotary, LongRotary) else []

    def phases(self, batch: Batch) -> Any:
        rotary = self.model.rotary
        is_long = isinstance(rotary, LongRotary)
        return rotary(batch, self.compute_dtype) if is_long else super().phases(batch)


class PhiLayer(Layer):
    dropout = 0.0

    def compute(self, x: Tensor, batch: Batch, phases: Any) -> tuple[Tensor, None]:
        how = self.dropout, self.training
        x = x + F.dropout(self.self_attn(self.input_layernorm(x), batch, phases), *how)
        return x + F.dropout(self.mlp(self.post_attention_layernorm(x)), *how), None


class Phi3(Family):
    """Phi-3, Phi-3.5 and Phi-4."""

    decoder_class = PhiDecoder
    naming = Naming(
        joins=(
            Join("qkv_proj", ("q_proj", "k_proj", "v_proj")),
            Join("gate_up_proj", ("gate_proj", "up_proj")),
        )
    )
    test_config = {
        "head_dim": None,
        "hidden_size": 48,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "original_max_position_embeddings": 12,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.5,
            "rope_theta": 16.0,
            "short_factor": [1.0, 2.0],
            "long_factor": [2.0, 8.0],
        },
    }

    def spec(self) -> Spec:
        return read_spec(self.text_config, rotary_share=rotary_share(self.text_config))

    def layer(self, spec: Spec, number: int) -> nn.Module:
        layer = PhiLayer(spec, number)
        layer.dropout = self.text_config.resid_pdrop
        return layer

    def rotary(self, spec: Spec) -> nn.Module | None:
        is_long = self.text_config.rope_parameters["rope_type"] == "longrope"
        return LongRotary(self.text_config) if is_long else None

    def shrunk(self, layers: int) -> Mapping[str, Any]:
        config = self.text_config
        original = {"original_max_position_embeddings": 16}
        pairs = int(16 * rotary_share(config)) // 2
        rope = {
            k: v[:pairs] if isinstance(v, list) else v for k, v in config.rope_parameters.items()
        }
        rope |= original if "long_factor" in rope else {}
        return original | {"hidden_size": 16 * config.num_attention_heads, "rope_parameters": rope}
