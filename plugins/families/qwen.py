"""Qwen 2 and 3, dense and with experts."""

from typing import Any

from torch import nn

from lightron_core.api.family import Family, Layer, Spec, read_spec
from lightron_plugins.families.llama import TEST_EXPERTS, Llama
from lightron_plugins.families.shared_experts import WithGatedExpert


def expert_sizes(config: Any) -> dict[str, Any]:
    every = max(1, config.decoder_sparse_step)
    dense = config.mlp_only_layers
    layers = range(config.num_hidden_layers)
    return {
        "experts": config.num_experts,
        "top_k": config.num_experts_per_tok,
        "expert_ffn": config.moe_intermediate_size,
        "sparse_layers": tuple(n for n in layers if (n + 1) % every == 0 and n not in dense),
        "normalises_top_k": getattr(config, "norm_topk_prob", True),
    }


class Qwen2(Llama):
    """Qwen 2 and 2.5: biases on queries, keys and values."""

    def spec(self) -> Spec:
        return read_spec(self.text_config, qkv_bias=True)


class Qwen3(Llama):
    """Each head's queries and keys are normalised."""

    def spec(self) -> Spec:
        return read_spec(self.text_config, qk_norm=True)


class Qwen3Moe(Llama):
    """Qwen 3 with experts."""

    test_config = TEST_EXPERTS | {"moe_intermediate_size": 11, "mlp_only_layers": [1]}

    def spec(self) -> Spec:
        return read_spec(self.text_config, qk_norm=True, **expert_sizes(self.text_config))


class Qwen2Moe(Family):
    """Qwen 1.5 and 2 with experts, one of which all tokens share."""

    test_config = Qwen3Moe.test_config | {"shared_expert_intermediate_size": 13}

    def spec(self) -> Spec:
        config = self.text_config
        return read_spec(config, qkv_bias=config.qkv_bias, **expert_sizes(config))

    def layer(self, spec: Spec, number: int) -> nn.Module:
        width = self.text_config.shared_expert_intermediate_size
        mlp = WithGatedExpert(spec, width) if number in spec.sparse_layers else None
        return Layer(spec, number, mlp=mlp)
