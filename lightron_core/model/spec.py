"""The decoder's sizes and switches, read from a transformers config of one of its families."""

from dataclasses import dataclass, fields
from typing import Any

from lightron_core.errors import LightronError
from lightron_core.model.parameters import Init
from lightron_core.model.rotary import ROPE_TYPES

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe")


@dataclass(frozen=True)
class Spec:
    vocab: int
    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    norm_eps: float
    windows: tuple[int | None, ...]
    dropout: float
    init: Init
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    sparse_layers: tuple[int, ...] = ()
    normalises_top_k: bool = True
    balance_weight: float = 0.0
    router_bias_rate: float = 0.0

    def layer_weights(self, layer: int) -> int:
        """The weights of a layer that one token is multiplied with."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        sparse = 3 * self.expert_ffn * self.top_k + self.experts
        return self.hidden * (attention + (sparse if layer in self.sparse_layers else 3 * self.ffn))

    def layer_flops(self, layer: int, seq_length: int) -> float:
        """Forward and backward, for one token of a row that is one document."""
        window = min(self.windows[layer] or seq_length, seq_length)
        keys = window * (1 - window / seq_length / 2)
        return 6 * self.layer_weights(layer) + 12 * self.heads * self.head_dim * keys

    @property
    def head_flops(self) -> float:
        return 6 * self.vocab * self.hidden


def read_spec(config: Any, router_bias_rate: float = 0.0) -> Spec:
    _check(config)
    family, layers = config.model_type, range(config.num_hidden_layers)
    bias = family in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
    window = None if family == "llama" else config.sliding_window
    kinds = (
        config.layer_types if family in ("qwen2", "qwen3") else ["sliding_attention"] * len(layers)
    )
    experts = _expert_sizes(config)
    if router_bias_rate and not experts.get("sparse_layers"):
        raise LightronError("model.router_bias_rate: this model has no experts to balance.")
    return Spec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        ffn=config.intermediate_size,
        layers=len(layers),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        tied=config.tie_word_embeddings,
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        norm_eps=config.rms_norm_eps,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        dropout=config.attention_dropout,
        init=Init(scale=config.initializer_range),
        router_bias_rate=router_bias_rate,
        **experts,
    )


def _expert_sizes(config: Any) -> dict[str, Any]:
    if config.model_type not in ("mixtral", "qwen3_moe"):
        return {}
    if not 1 <= config.num_experts_per_tok <= config.num_experts:
        raise _refusal("num_experts_per_tok", config, f"1 to the {config.num_experts} experts")
    layers = range(config.num_hidden_layers)
    sizes = {
        "experts": config.num_experts,
        "top_k": config.num_experts_per_tok,
        "balance_weight": config.router_aux_loss_coef,
    }
    if config.model_type == "mixtral":
        return sizes | {"expert_ffn": config.intermediate_size, "sparse_layers": tuple(layers)}
    every, dense = config.decoder_sparse_step, config.mlp_only_layers
    return sizes | {
        "expert_ffn": config.moe_intermediate_size,
        "sparse_layers": tuple(i for i in layers if (i + 1) % every == 0 and i not in dense),
        "normalises_top_k": config.norm_topk_prob,
    }


def _refusal(key: str, config: Any, expected: str) -> LightronError:
    return LightronError(
        f"model.config.{key}: found {getattr(config, key)!r}, expected {expected}."
    )


def _check(config: Any) -> None:
    own = {field.name: getattr(config, field.name, None) for field in fields(config)}
    for key, value in (own | {"head_dim": config.head_dim}).items():
        is_size = key.endswith(("_size", "_heads", "_dim", "_step")) or key == "num_hidden_layers"
        if (is_size or key == "sliding_window") and isinstance(value, int) and value < 1:
            raise _refusal(key, config, "1 or more")
    heads = config.num_attention_heads
    if heads % config.num_key_value_heads:
        divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise _refusal("num_key_value_heads", config, f"a divisor of the {heads} heads: {divisors}")
    if not -config.vocab_size <= (config.pad_token_id or 0) < config.vocab_size:
        raise _refusal("pad_token_id", config, f"null or an id below {config.vocab_size}")
    if config.head_dim % 2:
        raise _refusal("head_dim", config, "an even number, as RoPE turns pairs")
    if config.hidden_act not in ("silu", "swish"):
        raise _refusal("hidden_act", config, "'silu'")
    if not 0 <= config.attention_dropout < 1:
        raise _refusal("attention_dropout", config, "at least 0 and less than 1")
    if own.get("router_jitter_noise"):
        raise _refusal("router_jitter_noise", config, "0, as routing has no noise here")
    if set(own.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise _refusal("layer_types", config, "full_attention and sliding_attention")
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        raise _refusal("rope_parameters", config, f"a rope_type among {', '.join(ROPE_TYPES)}")
    # transformers' plain RoPE turns whole heads in these families, whatever the factor says.
    if rope.get("partial_rotary_factor", 1) != 1 and rope["rope_type"] != "default":
        raise _refusal("rope_parameters", config, "no partial_rotary_factor")


def check_rope_keys(config: Any, given: dict[str, Any]) -> None:
    """A user's key without effect is a mistake. One in a model's own file is not."""
    known = {*_ROPE_KEYS["default"], *_ROPE_KEYS.get(config.rope_parameters["rope_type"], given)}
    if given.get("partial_rotary_factor", 1) != 1:
        raise _refusal("rope_parameters", config, "no partial_rotary_factor")
    if unknown := set(given) - known:
        raise _refusal("rope_parameters", config, f"no {min(unknown)} with this rope_type")


_ORIGINAL = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": ("rope_type", "type", "rope_theta", "partial_rotary_factor"),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate", _ORIGINAL),
    ),
}
