"""DeepSeek-V3 and GLM: shared experts and, but for `glm4_moe`, latent attention.

Latent attention makes all heads' keys and values from one narrow vector a token. Only a part of
each query and key is rotated by RoPE, and that part of the key is the same for all heads.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightron_core.api.family import (
    Attention,
    Family,
    Layer,
    Linear,
    Naming,
    RmsNorm,
    Rotary,
    Spec,
    read_spec,
    rotate,
)
from lightron_core.api.parallel import Batch
from lightron_plugins.families.rotary import rotary_share
from lightron_plugins.families.shared_experts import (
    STORED_BIAS,
    TEST_ROUTING,
    WithSharedExperts,
    grouped_routing,
)

_LATENT_EPS = 1e-6  # whatever rms_norm_eps says


class LatentAttention(Attention):
    def __init__(self, spec: Spec, config: Any) -> None:
        super().__init__(spec.changed(qkv_bias=False), None)
        del self.k_proj, self.v_proj
        self._unrotated, self._rotated = config.qk_nope_head_dim, config.qk_rope_head_dim
        self._value, self._latent = config.v_head_dim, config.kv_lora_rank
        self._interleaved = config.rope_interleave
        hidden = "hidden", spec.hidden
        init = spec.init
        bias = config.attention_bias
        if config.q_lora_rank is not None:
            del self.q_proj
            narrow = "latent", config.q_lora_rank
            self.q_a_proj = Linear(hidden, narrow, init, bias=bias)
            self.q_a_layernorm = RmsNorm(narrow, _LATENT_EPS)
            self.q_b_proj = Linear(narrow, ("heads", spec.heads * spec.head_dim), init)
        latent = "latent", self._latent
        both = spec.heads * (self._unrotated + self._value)
        self.kv_a_proj_with_mqa = Linear(
            hidden, ("latent", self._latent + self._rotated), init, bias=bias
        )
        self.kv_a_layernorm = RmsNorm(latent, _LATENT_EPS)
        self.kv_b_proj = Linear(latent, ("heads", both), init)
        self.o_proj = Linear(("heads", spec.heads * self._value), hidden, init, bias=bias)

    def forward(self, x: Tensor, batch: Batch, phases: Any) -> Tensor:
        is_direct = hasattr(self, "q_proj")
        q = self.q_proj(x) if is_direct else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q_plain, q_rope = self.split(q).split([self._unrotated, self._rotated], -1)
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([self._latent, self._rotated], -1)
        latent = self.kv_a_layernorm(latent)
        q_rope, k_rope = self._rotate(q_rope, phases), self._rotate(k_rope.unsqueeze(2), phases)
        if not torch.compiler.is_compiling() and batch.places.sampling:
            compressed = torch.cat([latent.unsqueeze(2), k_rope], -1)
            return self.o_proj(self._on_latents(q_plain, q_rope, compressed, batch).flatten(2))
        kv = self.kv_b_proj(latent).unflatten(-1, (q_plain.shape[2], -1))
        k_plain, v = kv.split([self._unrotated, self._value], -1)
        q = torch.cat([q_plain, q_rope], -1)
        k = torch.cat([k_plain, k_rope.expand_as(q_rope)], -1)
        width = max(self.head_dim, self._value)  # the kernels take one width, so zeros fill up
        q, k, v = (
            F.pad(t, (0, width - t.shape[-1])) if t.shape[-1] < width else t for t in (q, k, v)
        )
        return self.o_proj(self.attend(q, k, v, batch)[..., : self._value].flatten(2))

    def _on_latents(self, q_plain: Tensor, q_rope: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """For sampling, which so stores one narrow vector a token.

        The expansion is linear: its keys' part moves to the queries, its values' to the output.
        """

        def expansion() -> Tensor:  # through the module, so that it has any adapter's change
            identity = torch.eye(self._latent, dtype=kv.dtype, device=kv.device)
            return self.kv_b_proj(identity[None])[0].unflatten(-1, (q_plain.shape[2], -1))

        matrix = batch.places.sampling.states.constant(self, expansion)
        to_keys, to_values = matrix.split([self._unrotated, self._value], -1)
        q = torch.cat([torch.einsum("rthd,lhd->rthl", q_plain, to_keys), q_rope], -1)
        out = self.attend(q, kv, kv, batch)[..., : self._latent]
        return torch.einsum("rthl,lhd->rthd", out, to_values)

    def _rotate(self, x: Tensor, phases: Any) -> Tensor:
        return rotate(
            torch.cat([x[..., ::2], x[..., 1::2]], -1) if self._interleaved else x, phases
        )


class Glm4Moe(Family):
    """GLM-4.5 to 4.7."""

    naming = Naming(renames=STORED_BIAS)
    test_config = TEST_ROUTING | {"head_dim": 8, "use_qk_norm": True, "attention_bias": True}

    def spec(self) -> Spec:
        config = self.text_config
        routing = grouped_routing(
            config, range(config.first_k_dense_replace, config.num_hidden_layers)
        )
        return read_spec(
            config,
            qk_norm=config.use_qk_norm,
            output_bias=False,
            rotary_share=rotary_share(config),
            **routing,
        )

    def layer(self, spec: Spec, number: int) -> nn.Module:
        width = spec.expert_ffn * self.text_config.n_shared_experts
        mlp = WithSharedExperts(spec, width) if number in spec.sparse_layers else None
        return Layer(spec, number, self.attention(spec), mlp)

    def attention(self, spec: Spec) -> nn.Module:
        return Attention(spec, None)

    def shrunk(self, layers: int) -> Mapping[str, Any]:
        return {"first_k_dense_replace": min(1, self.text_config.first_k_dense_replace)}


_SMALL_LATENT = {"kv_lora_rank": 14, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_TEST_HEADS = {"head_dim": None, "num_key_value_heads": 6, "q_lora_rank": 10}
_TEST_LATENT = TEST_ROUTING | _SMALL_LATENT | _TEST_HEADS


class DeepSeekV3(Glm4Moe):
    """DeepSeek-V3 and R1, and Kimi K2."""

    other_types: ClassVar[Collection[str]] = ("kimi_k2",)
    test_config = _TEST_LATENT | {
        "first_k_dense_replace": 1,
        "attention_bias": True,
        "max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
        },
    }

    def sparse_layers(self) -> list[int]:
        return list(
            range(self.text_config.first_k_dense_replace, self.text_config.num_hidden_layers)
        )

    def spec(self) -> Spec:
        from transformers.modeling_rope_utils import yarn_apply_mscale

        config = self.text_config
        width = config.qk_nope_head_dim + config.qk_rope_head_dim
        return read_spec(
            config,
            head_dim=width,
            kv_heads=config.num_attention_heads,
            score_scale=yarn_apply_mscale(config.rope_parameters, width**-0.5),
            **grouped_routing(config, self.sparse_layers()),
        )

    def attention(self, spec: Spec) -> nn.Module:
        return LatentAttention(spec, self.text_config)

    def rotary(self, spec: Spec) -> nn.Module:
        return Rotary(self.text_config, self.text_config.qk_rope_head_dim)

    def shrunk(self, layers: int) -> Mapping[str, Any]:
        config = self.text_config
        sizes = {"head_dim": 8, "q_lora_rank": config.q_lora_rank and 10} | _SMALL_LATENT
        if hasattr(config, "first_k_dense_replace"):
            sizes |= super().shrunk(layers)
        return sizes


class Glm4MoeLite(DeepSeekV3):
    """GLM-4.7-Flash."""

    other_types = ()
    test_config = _TEST_LATENT | {
        "v_head_dim": 20,
        "rope_interleave": False,
    }

    def sparse_layers(self) -> list[int]:
        return [n for n, kind in enumerate(self.text_config.mlp_layer_types) if kind == "sparse"]
