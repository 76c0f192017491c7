"""Small models in transformers' format, and a config that trains one for a step."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    GPT2,
    load_reference,
    metrics,
    stack,
    write_jsonl,
)

from lightron_core import parse_config
from lightron_core.batches import collate
from lightron_core.testing import make_trainer, train
from lightron_plugins.commands.export.exporting import export_run

SIZES = {
    "vocab_size": 53,
    "hidden_size": 24,
    "intermediate_size": 28,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
}
ORIGINAL = {"original_max_position_embeddings": 16, "factor": 4.0}
MOE = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3},
    "llama linear": {
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "tie_word_embeddings": True,
    },
    "llama llama3": {
        "rope_scaling": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        }
    },
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3 yarn": {"rope_scaling": {"rope_type": "yarn", **ORIGINAL}, "rope_theta": 500.0},
    "mixtral": {"num_local_experts": 3, **MOE},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "decoder_sparse_step": 2, **MOE},
}
FOREIGN = {
    "gpt2": GPT2 | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gemma2": {"model_type": "gemma2", **SIZES, "sliding_window": 5},
}
EXAMPLES = [
    [(7 * n + 3 * i * i) % 53 for i in range(length)] for n, length in enumerate([20, 9, 7, 14])
]


def values_of(name):
    return FOREIGN.get(name) or {"model_type": name.split()[0], **SIZES, **MODELS[name]}


def config_for(folder, plugins="", **model):
    data = write_jsonl(folder / "data.jsonl", [{"input_ids": ids} for ids in EXAMPLES])
    training = {
        "seq_length": 20,
        "global_batch_size": 3,
        "total_steps": 1,
        "learning_rate": 0.5,
        "eps": 1,
        "weight_decay": 0,
        "max_grad_norm": None,
    }
    return parse_config(
        {
            "output_dir": folder / "run",
            "plugins": stack(plugins),
            "model": {"name": str(folder / "start"), **model},
            "dataset": {"name": data, "packing": "whole", "shuffle": False},
            "training": training,
        }
    )


def logits_on_rank(world, config):
    trainer, seen = make_trainer(world, config), []
    model, ids = trainer.model, np.array(EXAMPLES[0])
    model.model.norm.register_forward_hook(lambda *call: seen.append(call[2]))
    batch = collate([{"input_ids": ids, "targets": ids, "positions": np.arange(len(ids))}], 1)
    batch.move_to(trainer.ctx.device)
    model(batch, trainer.ctx.chunks[0], ())
    head = model.model.embed_tokens if model.spec.tied else model.lm_head
    return (seen[0] @ head.weight.T).detach()


def assert_step_equals_transformers(config, reference, extra_loss=lambda output: 0):
    train(config, 2)
    targets, total = sum(len(ids) - 1 for ids in EXAMPLES), 0
    for ids in map(torch.tensor, EXAMPLES):
        output = reference(ids[None], use_cache=False)
        loss = F.cross_entropy(output.logits[0, :-1], ids[1:], reduction="sum") / targets
        (loss + extra_loss(output)).backward()
        total += loss.item()
    torch.optim.AdamW(reference.parameters(), 0.5, (0.9, 0.95), 1, 0).step()
    [line] = metrics(config)
    assert (line["tokens"], line["loss"]) == (targets, pytest.approx(total, rel=1e-5))
    export_run(config.output_dir, folder := config.output_dir / "export")
    torch.testing.assert_close(
        load_reference(folder).state_dict(), reference.state_dict(), atol=1e-5, rtol=0
    )
