"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from typing import Any

import torch
from torch import Tensor, nn

from lightron_core.api.family import (
    ExpertGroups,
    Experts,
    Family,
    Init,
    Join,
    Layer,
    Linear,
    MixtureOfExperts,
    Naming,
    Spec,
    declare,
    read_spec,
)
from lightron_plugins.families.gemma import TEST_WINDOWS
from lightron_plugins.families.llama import TEST_EXPERTS


class ClampedExperts(Experts):
    def __init__(self, spec: Spec, config: Any) -> None:
        super().__init__(spec)
        ffn, hidden = ("ffn", spec.expert_ffn), ("hidden", spec.hidden)
        for name, outputs in (("gate_proj", ffn), ("up_proj", ffn), ("down_proj", hidden)):
            declare(self, f"{name}_bias", [("experts", spec.experts), outputs], Init())
        self._alpha, self._limit = config.swiglu_alpha, config.swiglu_limit

    def apply_all(self, x: Tensor, groups: ExpertGroups) -> Tensor:
        def affine(name: str, inputs: Tensor, adds_bias: bool = True) -> Tensor:
            biases = getattr(self, f"{name}_bias").to(x.dtype)
            if not adds_bias:
                biases = biases * 0  # another rank adds them; here their gradient is 0
            return self.project(name, inputs, groups) + groups.for_each_token(biases, len(x))

        gate = affine("gate_proj", x).clamp(max=self._limit)
        up = affine("up_proj", x).clamp(-self._limit, self._limit)
        inner = (up + 1) * gate * torch.sigmoid(gate * self._alpha)
        return affine("down_proj", inner, self.adds_bias)


class GptOss(Family):
    """OpenAI's open mixtures."""

    naming = Naming(
        joins=(
            Join("gate_up_proj", ("gate_proj", "up_proj"), 1, interleaved=True, transposed=True),
            Join("gate_up_proj_bias", ("gate_proj_bias", "up_proj_bias"), 1, interleaved=True),
            Join("down_proj", ("down_proj",), transposed=True),
        ),
        renames=((r"\.mlp\.gate\.", ".mlp.router."),),
        experts_apart=False,
    )
    test_config = TEST_WINDOWS | TEST_EXPERTS | {"swiglu_limit": 1.0}

    def spec(self) -> Spec:
        config = self.text_config
        return read_spec(
            config,
            sinks=True,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            expert_ffn=config.intermediate_size,
            sparse_layers=tuple(range(config.num_hidden_layers)),
        )

    def layer(self, spec: Spec, number: int) -> nn.Module:
        mixture = MixtureOfExperts(spec)
        mixture.gate = Linear(
            ("hidden", spec.hidden), ("scores", spec.experts), spec.init, bias=True
        )
        mixture.experts = ClampedExperts(spec, self.text_config)
        return Layer(spec, number, mlp=mixture)
