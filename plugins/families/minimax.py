"""MiniMax-M2: experts chosen by sigmoid scores, and norms that span all heads."""

from torch import nn

from lightron_core.api.family import Family, Layer, Naming, Spec, read_spec
from lightron_plugins.families.llama import BLOCK_SPARSE, TEST_EXPERTS
from lightron_plugins.families.olmo import WideNormAttention
from lightron_plugins.families.rotary import rotary_share


class MiniMaxM2(Family):
    """Experts in every layer, chosen with a stored bias."""

    naming = Naming(renames=(("score_bias", "e_score_correction_bias"),), file_renames=BLOCK_SPARSE)
    test_config = TEST_EXPERTS | {
        "head_dim": 8,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5},
    }

    def spec(self) -> Spec:
        config = self.text_config
        return read_spec(
            config,
            rotary_share=rotary_share(config),
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            expert_ffn=config.intermediate_size,
            sparse_layers=tuple(range(config.num_hidden_layers)),
            score_function="sigmoid",
            choice_bias=True,
        )

    def layer(self, spec: Spec, number: int) -> nn.Module:
        return Layer(spec, number, WideNormAttention(spec, None))
