"""How each family that is written as GGUF differs from the plain `Architecture`."""

import math
from typing import Any

import torch
from torch import Tensor

from lightron_core.api.family import Spec
from lightron_core.api.parallel import LazyTensor
from lightron_plugins.commands.export.gguf.architecture import Architecture, Tensors, swapped


class Llama(Architecture):
    """Mistral and Mixtral too. RoPE pairs neighbours there, and the halves of a head here."""

    name = "llama"
    lacks = r"gate\.bias$"
    has_frequency_factors = True

    def with_rows_in_order(self, name: str, x: Tensor) -> Tensor:
        if ".q_proj." in name or ".k_proj." in name:
            return swapped(x, 0, (-1, 2, self.spec.head_dim // 2, 1))
        return x


class Ministral3(Llama):
    name = "mistral3"

    def __init__(self, config: Any, spec: Spec) -> None:
        super().__init__(config, spec)
        if beta := config.rope_parameters.get("llama_4_scaling_beta"):
            period = config.rope_parameters["original_max_position_embeddings"]
            self.settings["attention.temperature_scale"] = float(beta)
            self.settings["rope.scaling.original_context_length"] = period


class Qwen2(Architecture):
    name = "qwen2"
    lacks = r"(?<![qkv]_proj)\.bias$"

    def __init__(self, config: Any, spec: Spec) -> None:
        super().__init__(config, spec)
        self.require(spec.heads * spec.head_dim == spec.hidden, "a head_dim of its own")


class Qwen2Moe(Qwen2):
    name = "qwen2moe"
    normalises_top_k = False

    def join(self, tensors: Tensors) -> None:
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])  # it ties none


class Qwen3(Architecture):
    name = "qwen3"


class Qwen3Moe(Architecture):
    name = "qwen3moe"


def _period(architecture: Architecture, is_full: list[bool]) -> int:
    """Every so many layers, one attends to all tokens."""
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    is_regular = is_full == [n % period == period - 1 for n in range(len(is_full))]
    architecture.require(is_regular, "these layer_types")
    return period


class Qwen35(Architecture):
    """Its value heads take the key heads in turn there, and are grouped by key head here."""

    name = "qwen35"
    in_a_layer = {
        **Architecture.in_a_layer,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv_qkv": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    _BY_VALUE_HEAD = "proj_v", "proj_z", "proj_a", "proj_b", "conv_v", "A_log", "dt_bias"

    def __init__(self, config: Any, spec: Spec) -> None:
        super().__init__(config, spec)
        width, heads = config.linear_value_head_dim, config.linear_num_value_heads
        self.require(config.linear_key_head_dim == width, "keys and values of different widths")
        is_full = [kind == "full_attention" for kind in config.layer_types]
        self.settings |= {
            "full_attention_interval": _period(self, is_full),
            "rope.dimension_sections": [
                *config.rope_parameters.get("mrope_section", (11, 11, 10)),
                0,
            ],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": width,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * width,
        }

    def _in_turn(self, x: Tensor, dim: int) -> Tensor:
        groups, heads = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        return swapped(x, dim, (1, groups, heads // groups, -1))

    def with_rows_in_order(self, name: str, x: Tensor) -> Tensor:
        is_by_head = "linear_attn" in name and any(word in name for word in self._BY_VALUE_HEAD)
        return self._in_turn(x, 0) if is_by_head else x

    def with_columns_in_order(self, name: str, x: Tensor) -> Tensor:
        return self._in_turn(x, 1) if "linear_attn.out_proj" in name else x

    def converted(self, name: str, x: Tensor) -> Tensor:
        if "linear_attn.norm" in name:  # the one norm without an offset
            return x
        x = super().converted(name, x)
        return -x.exp() if name.endswith("A_log") else x.squeeze(1) if ".conv_" in name else x

    def join(self, tensors: Tensors) -> None:
        for first in [
            name for name in tensors if name.endswith(("_proj_q.weight", "conv_q.weight"))
        ]:
            stem = first.removesuffix("q.weight")
            parts = [tensors.pop(f"{stem}{each}.weight") for each in "qkv"]
            tensors[f"{stem}qkv.weight"] = _stacked_rows(parts)


def _stacked_rows(parts: list[LazyTensor]) -> LazyTensor:
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return LazyTensor(shape, lambda: torch.cat([part.load() for part in parts]))


class Qwen35Moe(Qwen35):
    name = "qwen35moe"


class Gemma2(Architecture):
    name = "gemma2"
    activation = "gelu_pytorch_tanh"
    in_a_layer = {
        **Architecture.in_a_layer,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    layers_of_27b = 46
    """llama.cpp knows that model by its depth, and scales its scores otherwise."""

    def __init__(self, config: Any, spec: Spec) -> None:
        super().__init__(config, spec)
        self.settings["final_logit_softcapping"] = float(spec.logit_cap or 0)
        self.require(spec.tied or self.name != Gemma2.name, "a head of its own")
        self.describe_scores()

    def describe_scores(self) -> None:
        spec = self.spec
        width = spec.hidden // spec.heads if spec.layers == self.layers_of_27b else spec.head_dim
        is_usual = math.isclose(spec.score_scale or 0, width**-0.5)
        self.require(is_usual, f"a query_pre_attn_scalar other than {width}")
        if self.name == Gemma2.name:
            self.require(spec.score_cap and spec.logit_cap, "scores or logits without a cap")
            self.settings["attn_logit_softcapping"] = float(spec.score_cap or 0)

    def describe_windows(self) -> None:
        period = _period(self, [window is None for window in self.spec.windows])
        self.settings["attention.sliding_window"] = self.config.sliding_window
        self.settings["attention.sliding_window_pattern"] = period


class Gemma3(Gemma2):
    name = "gemma3"
    layers_of_27b = 62

    def describe_rope(self, layer_type: str | None = None) -> None:
        super().describe_rope("full_attention")
        local = self.config.rope_parameters["sliding_attention"]
        self.require(local["rope_type"] == "default", "scaled RoPE in its sliding layers")
        self.settings["rope.freq_base_swa"] = float(local["rope_theta"])


class Gemma4(Gemma3):
    name = "gemma4"
    cannot_adapt = ("inputs.per_layer_model_projection.weight",)
    has_frequency_factors = True
    outside = {
        **Architecture.outside,
        "inputs.embed_tokens_per_layer": "per_layer_token_embd",
        "inputs.per_layer_model_projection": "per_layer_model_proj",
        "inputs.per_layer_projection_norm": "per_layer_proj_norm",
    }
    in_a_layer = {
        **Gemma3.in_a_layer,
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
        "moe.gate.proj": "ffn_gate_inp",
        "moe.gate.norm.weight": "ffn_gate_inp.scale",
        **{f"moe.experts.{x}_proj": f"ffn_{x}_exps.weight" for x in ("gate", "up", "down")},
        "moe.experts.per_expert_scale": "ffn_down_exps.scale",
    }

    def describe_rope(self, layer_type: str | None = None) -> None:
        config, by_kind = self.config, self.config.per_layer_config
        for suffix, kind in (("", "full_attention"), ("_swa", "sliding_attention")):
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                self.settings[key + suffix] = by_kind[kind].head_dim
        self.config = by_kind["full_attention"]
        super().describe_rope()
        self.config = config

    def describe_windows(self) -> None:
        config, spec = self.config, self.spec
        layers, shared = range(spec.layers), config.num_kv_shared_layers
        last_two = config.layer_types[: spec.layers - shared][-2:]
        has_usual_order = last_two == ["sliding_attention", "full_attention"]
        self.require(
            has_usual_order or not shared, "these layer_types before those that share keys"
        )
        is_wide = [config.use_double_wide_mlp and n >= spec.layers - shared for n in layers]
        self.settings |= {
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": [window is not None for window in spec.windows],
            "attention.head_count_kv": [
                config.per_layer_config[n].num_key_value_heads for n in layers
            ],
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            "feed_forward_length": [spec.ffn * (2 if wide else 1) for wide in is_wide],
        }

    def describe_scores(self) -> None:
        """They are not scaled."""


ARCHITECTURES: dict[str, type[Architecture]] = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], Llama),
    "ministral3": Ministral3,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    **dict.fromkeys(["qwen3", "qwen3_vl_text"], Qwen3),
    **dict.fromkeys(["qwen3_moe", "qwen3_vl_moe_text"], Qwen3Moe),
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
}
"""By the `model_type` of the decoder, which may stand beside a tower."""
