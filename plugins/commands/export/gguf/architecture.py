"""What llama.cpp must be told of a llama-like decoder. Its architectures differ from this."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightron_core.api import LightronError
from lightron_core.api.family import Rotary, Spec
from lightron_core.api.parallel import LazyTensor

_MATRICES = "gate", "up", "down"
Tensors = dict[str, LazyTensor]
CONVERTER = (
    "Export it without --format, and try llama.cpp's own converter on that folder: "
    "`python convert_hf_to_gguf.py FOLDER`, or convert_lora_to_gguf.py for an adapter."
)


def changed(tensor: LazyTensor, change: Callable[[Tensor], Tensor]) -> LazyTensor:
    shape = change(torch.empty(tensor.shape, device="meta")).shape
    return LazyTensor(tuple(shape), lambda: change(tensor.load()))


def swapped(x: Tensor, dim: int, sizes: tuple[int, int, int, int]) -> Tensor:
    """Along `dim`, seen as `sizes`, the middle two change places."""
    return x.movedim(dim, 0).unflatten(0, sizes).transpose(1, 2).flatten(0, 3).movedim(0, dim)


class Architecture:
    name: ClassVar[str]
    activation: ClassVar[str] = "silu"
    normalises_top_k: ClassVar[bool] = True
    has_frequency_factors: ClassVar[bool] = False
    lacks: ClassVar[str] = r"\.bias$"
    """Matches those of our tensors that llama.cpp would not load."""
    cannot_adapt: ClassVar[tuple[str, ...]] = ()
    """llama.cpp would load their adapters, and compute without them."""
    outside: ClassVar[Mapping[str, str]] = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
    in_a_layer: ClassVar[Mapping[str, str]] = {
        "input_layernorm": "attn_norm",
        **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
        **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        **{f"mlp.{x}_proj": f"ffn_{x}" for x in _MATRICES},
        "mlp.gate": "ffn_gate_inp",
        **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps.weight" for x in _MATRICES},
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in _MATRICES},
    }
    """llama.cpp's name of each module, or of each parameter that is no `weight` or `bias`."""

    def __init__(self, config: Any, spec: Spec) -> None:
        """`config` is that of the decoder alone."""
        self.config, self.spec = config, spec
        self.warnings: list[str] = []
        self.extra_tensors: Tensors = {}
        self.require(spec.activation == self.activation, f"the activation {spec.activation}")
        self.settings: dict[str, Any] = {
            "vocab_size": spec.vocab,
            "context_length": config.max_position_embeddings,
            "block_count": spec.layers,
            "embedding_length": spec.hidden,
            "feed_forward_length": spec.ffn,
            "attention.head_count": spec.heads,
            "attention.head_count_kv": spec.kv_heads,
            "attention.key_length": spec.head_dim,
            "attention.value_length": spec.head_dim,
            "attention.layer_norm_rms_epsilon": float(spec.norm_eps),
            "rope.dimension_count": int(spec.head_dim * spec.rotary_share),
        }
        self.describe_rope()
        self.describe_windows()
        if spec.sparse_layers:
            self.describe_experts()

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise LightronError(f"--format gguf: llama.cpp's {self.name} cannot have {otherwise}.")

    def describe_rope(self, layer_type: str | None = None) -> None:
        rope = (
            self.config.rope_parameters[layer_type] if layer_type else self.config.rope_parameters
        )
        kind, width = rope["rope_type"], self.settings["rope.dimension_count"]
        self.settings["rope.freq_base"] = float(rope["rope_theta"])
        if kind in ("linear", "yarn"):
            self.settings |= {
                "rope.scaling.type": kind,
                "rope.scaling.factor": float(rope["factor"]),
            }
        if kind == "yarn":
            self.require(rope.get("truncate", True), "YaRN without `truncate`")
            usual_gain = 1 + 0.1 * math.log(rope["factor"])  # llama.cpp applies this by itself
            self.settings |= {
                "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
                "rope.scaling.attn_factor": Rotary(self.config, width, layer_type).gain
                / usual_gain,
                "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
                "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
            }
        elif kind not in ("default", "linear"):
            self.require(self.has_frequency_factors, f"the rope_type {kind}")
            plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
            factors = (plain / Rotary(self.config, width, layer_type).frequencies).clamp(max=1e30)
            self.extra_tensors["rope_freqs.weight"] = LazyTensor((width // 2,), lambda: factors)

    def describe_windows(self) -> None:
        window = min(filter(None, self.spec.windows), default=math.inf)
        if window < self.settings["context_length"]:
            self.settings["context_length"] = window
            self.warnings.append(
                f"llama.cpp's {self.name} has no sliding window, so the file's context is the "
                f"window's {window:,} tokens."
            )

    def describe_experts(self) -> None:
        spec = self.spec
        self.require(len(spec.sparse_layers) == spec.layers, "dense layers among the experts")
        is_normalised = spec.normalises_top_k
        self.require(is_normalised == self.normalises_top_k, f"norm_topk_prob: {is_normalised}")
        self.settings |= {
            "expert_count": spec.experts,
            "expert_used_count": spec.top_k,
            "expert_feed_forward_length": spec.expert_ffn,
        }
        if shared := getattr(self.config, "shared_expert_intermediate_size", None):
            self.settings["expert_shared_feed_forward_length"] = shared

    def name_of(self, ours: str) -> str | None:
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", ours)
        own, table = (layer[2], self.in_a_layer) if layer else (ours, self.outside)
        module, _, kind = own.rpartition(".")
        theirs = table.get(own) or (module in table and f"{table[module]}.{kind}")
        if not theirs or re.search(self.lacks, ours):
            return None
        return f"blk.{layer[1]}.{theirs}" if layer else theirs

    def with_rows_in_order(self, name: str, x: Tensor) -> Tensor:
        """Of the parameter `name`, or of an adapter's B beside it."""
        return x

    def with_columns_in_order(self, name: str, x: Tensor) -> Tensor:
        """The same, with an adapter's A."""
        return x

    def converted(self, name: str, x: Tensor) -> Tensor:
        if "norm" in name and self.spec.norm_offset:
            return x + self.spec.norm_offset
        if name.endswith("shared_expert_gate.weight"):
            return x.flatten()
        return self.with_columns_in_order(name, self.with_rows_in_order(name, x))

    def join(self, tensors: Tensors) -> None:
        """Join or repeat converted tensors, under our names, as llama.cpp has them."""
