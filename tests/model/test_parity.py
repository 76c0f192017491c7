"""The model against transformers' own: logits, training, loading and export."""

import json
import os
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    GPT2,
    check_stack,
    load_reference,
    metrics,
    run,
    save_reference,
    stack,
    stored,
    write_jsonl,
)
from safetensors.torch import load_file, save_file

from lightron_core import LightronError, parse_config
from lightron_core.batches import collate
from lightron_core.loading.source import resolve_model
from lightron_core.loading.tokenizer import Tokenizer
from lightron_core.run import exporting as export
from lightron_core.run.exporting import export_run
from lightron_core.testing import (
    assert_equal_to_one_process,
    make_trainer,
    run_ranks,
    tiny_config,
    train,
)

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


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers(tmp_path, name):
    reference = save_reference(values_of(name), tmp_path / "start")
    [logits] = run_ranks(logits_on_rank, 1, config_for(tmp_path))
    torch.testing.assert_close(
        logits, reference(torch.tensor(EXAMPLES[:1])).logits, atol=2e-5, rtol=1e-5
    )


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


@pytest.mark.parametrize("name", [*MODELS, *FOREIGN])
def test_a_step_on_packed_rows_and_its_export_equal_transformers(tmp_path, name):
    reference = save_reference(values_of(name), tmp_path / "start", max_shard_size="20KB")
    assert_step_equals_transformers(
        config_for(tmp_path, "fsdp2" if name in FOREIGN else "tp"), reference
    )


def test_the_balance_loss_is_transformers_own_for_each_row_and_layer(tmp_path):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func as balance

    values = values_of("mixtral") | {"router_aux_loss_coef": 0.5, "output_router_logits": True}
    reference = save_reference(values, tmp_path / "start", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(
        tmp_path / "start/model.safetensors"
    )
    config = config_for(tmp_path, "cp-ring, ep").changed(
        dataset={"packing": "none"}, training={"global_batch_size": 4}
    )
    assert_step_equals_transformers(
        config,
        reference,
        lambda output: 0.5 * sum(balance((each,), 3, 2) for each in output.router_logits) / 2 / 4,
    )
    assert sum(metrics(config)[0]["expert_load"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "plugins"), [("gpt2", "recompute, ddp 2"), ("gemma2", "fsdp2 2, ddp 2")]
)
def test_foreign_models_verify_from_random_weights(tmp_path, name, plugins):
    config = config_for(
        tmp_path, plugins, name=None, config=GPT2 if name == "gpt2" else values_of(name)
    )
    verdict = assert_equal_to_one_process(config)
    assert ("Dropout is off" in str(verdict)) == (name == "gpt2")


def test_a_foreign_model_starts_as_transformers_would_start_it(tmp_path):
    config = config_for(tmp_path, name=None, config=GPT2 | {"n_embd": 96})
    train(config.changed(training={"learning_rate": 0}))
    weights = stored(config.output_dir)
    assert weights["weights/transformer.h.0.ln_1.weight"].eq(1).all()
    assert weights["weights/transformer.h.0.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert weights["weights/transformer.h.0.mlp.c_proj.weight"].std() == pytest.approx(
        0.01, rel=0.05
    )


def test_the_real_gpt2_has_transformers_loss(tmp_path, hub_model):
    folder = hub_model("openai-community/gpt2", weights=True)
    quiet = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = config_for(tmp_path, "fsdp2", name=str(folder), config=quiet).changed(
        checkpoint={"enabled": False}
    )
    train(config, 2)
    reference = load_reference(folder)
    sums = [
        reference(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1)
        for ids in map(torch.tensor, EXAMPLES)
    ]
    assert metrics(config)[0]["loss"] == pytest.approx(sum(sums) / 46, rel=1e-5)


def test_lora_exports_merged_and_for_peft(tmp_path):
    import peft

    base = save_reference(values_of("qwen2"), tmp_path / "start")
    config = config_for(tmp_path, "lora: {rank: 2, alpha: 6, targets: [v_proj, down_proj]}, tp 2")
    train(config.changed(training={"total_steps": 3}))
    assert all(".lora_" in key for key in stored(config.output_dir) if key.startswith("optimizer"))
    export_run(config.output_dir, tmp_path / "merged")
    export_run(config.output_dir, tmp_path / "adapter", adapter_only=True)
    ids = torch.tensor(EXAMPLES[:1])
    before, merged = base(ids).logits, load_reference(tmp_path / "merged")(ids).logits
    assert (merged - before).abs().max() > 0.01
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits,
        merged,
        atol=1e-4,
        rtol=0,
    )
    torch.testing.assert_close(
        run_ranks(
            logits_on_rank,
            1,
            config.changed(
                plugins=config.model_dump()["plugins"][:1], model={"name": str(config.output_dir)}
            ),
        )[0],
        merged,
        atol=1e-4,
        rtol=0,
    )


def test_adapters_are_not_taken_over_at_another_scale(tmp_path):
    save_reference(values_of("qwen2"), tmp_path / "start")
    train(first := config_for(tmp_path, "lora: {alpha: 64}"))
    lent = {"name": str(first.output_dir)}
    with pytest.raises(LightronError, match=r"was trained with `lora: .*'alpha': 64"):
        train(first.changed(output_dir=tmp_path / "second", plugins=["lora"], model=lent))


def test_export_shards_converts_and_overwrites_nothing(tmp_path, monkeypatch):
    save_reference(values_of("qwen3 yarn"), tmp_path / "start")
    train(config := config_for(tmp_path))
    monkeypatch.setattr(export, "_SHARD_BYTES", 8000)
    export_run(config.output_dir, tmp_path / "out", "bfloat16")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    expected = stored(config.output_dir)["weights/lm_head.weight"].bfloat16().float()
    assert torch.equal(load_reference(tmp_path / "out").lm_head.weight, expected)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["rope_theta"] == written["rope_parameters"]["rope_theta"] == 500
    assert written["rope_scaling"]["rope_type"] == "yarn"
    with pytest.raises(LightronError, match="exists already"):
        export_run(config.output_dir, tmp_path / "out")
    with pytest.raises(LightronError, match="not trained with adapters"):
        export_run(config.output_dir, tmp_path / "other", adapter_only=True)


@pytest.mark.parametrize(
    ("tensors", "fields", "message"),
    [
        ({"model.extra.weight": torch.ones(2)}, {}, "no place for, such as model.extra.weight"),
        ({"model.norm.weight": None}, {}, "lack model.norm.weight"),
        ({}, {"intermediate_size": 30}, r"gate_proj.weight is \[28, 24\] in its weights"),
        ({}, {"tie_word_embeddings": True}, "the stored two differ"),
        ({}, {"is_causal": False}, "sets is_causal to False"),
        ({}, {"pad_token_id": 53}, "pad_token_id: found 53"),
        ({}, {"model_type": "novel", "auto_map": {"AutoConfig": "x.Y"}}, "trust_remote_code: true"),
    ],
)
def test_what_is_not_used_is_refused_by_name(tmp_path, tensors, fields, message):
    save_reference(values_of("mistral"), start := tmp_path / "start")
    changed = load_file(start / "model.safetensors") | tensors
    save_file(
        {k: v.clone() for k, v in changed.items() if v is not None}, start / "model.safetensors"
    )
    (start / "config.json").write_text(
        json.dumps(json.loads((start / "config.json").read_text()) | fields)
    )
    with pytest.raises(LightronError, match=message):
        train(config_for(tmp_path))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_act": "mish"}, "the activation 'mish' is not built in"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "a rope_type among"),
    ],
)
def test_a_switch_that_a_family_lacks_leads_to_transformers_module(tmp_path, fields, cause):
    config = tiny_config(tmp_path, [], "mistral", model_config=fields)
    [warning] = check_stack(config, 1).ctx.warnings
    assert cause in warning and "transformers' own module" in warning
    with pytest.raises(LightronError, match=f"tp: does not support this mistral.*{cause}"):
        check_stack(config.changed(plugins=["tp"]), 2)


@pytest.mark.parametrize("name", ["config", "generation_config", "model.safetensors.index"])
def test_broken_json_in_a_models_folder_is_named(tmp_path, name):
    save_reference(values_of("mistral"), tmp_path / "start", max_shard_size="20KB")
    (tmp_path / "start/checkpoints").mkdir()  # which does not make it a run's folder
    (tmp_path / f"start/{name}.json").write_text("{\n,")
    with pytest.raises(LightronError, match=f"/{name}.json:2: Expecting"):
        train(config_for(tmp_path))


def test_a_named_model_can_start_from_random_weights(tmp_path):
    save_reference(values_of("mistral"), tmp_path / "start")
    train(config := config_for(tmp_path, weights="random").changed(training={"learning_rate": 0}))
    assert stored(config.output_dir)["weights/model.norm.weight"].eq(1).all()


def test_an_encoder_is_refused_unless_it_is_made_causal(tmp_path):
    bert = {"model_type": "bert", "hidden_size": 24, "num_hidden_layers": 1, "vocab_size": 53}
    with pytest.raises(LightronError, match="would see its targets"):
        check_stack(config_for(tmp_path, name=None, config=bert), 1)
    check_stack(config_for(tmp_path, name=None, config=bert | {"is_decoder": True}), 1)


REMOTE_CODE = """
import pathlib, transformers
pathlib.Path({ran!r}).touch()
class Config(transformers.GPT2Config):
    model_type = "novel"
class Model(transformers.GPT2LMHeadModel):
    config_class = Config
"""


def test_remote_code_runs_only_when_the_config_asks(lightron, tmp_path):
    save_reference(FOREIGN["gpt2"], start := tmp_path / "start")
    (start / "novel.py").write_text(REMOTE_CODE.format(ran=str(tmp_path / "ran")))
    classes = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    values = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(
        json.dumps(values | {"model_type": "novel", "auto_map": classes})
    )
    with pytest.raises(LightronError, match="trust_remote_code: true"):
        train(config_for(tmp_path))
    assert not (tmp_path / "ran").exists()
    Tokenizer(None).full.save_pretrained(start)
    assert train(config_for(tmp_path, trust_remote_code=True)) == 0
    (tmp_path / "ran").unlink()
    assert "cannot load" in lightron("generate", "run", "0", status=2)
    assert not (tmp_path / "ran").exists()
    lightron("generate", "run", "0", "--max-new-tokens", 1, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


def test_keys_that_transformers_ignores_are_ignored(tmp_path):
    save_reference(values_of("qwen3_moe"), start := tmp_path / "start")
    stored_config = json.loads((start / "config.json").read_text())
    stored_config["rope_parameters"]["finetuned"] = True
    unused = {"max_window_layers": 2, "logit_scale": 0.5, "tower_size": "large", "patch_size": 0}
    (start / "config.json").write_text(json.dumps(stored_config | unused))
    assert_step_equals_transformers(config_for(tmp_path, "tp"), load_reference(start))


def test_an_infinity_as_transformers_stores_it_is_read(tmp_path):
    transformers.AutoConfig.for_model("nemotron_h").save_pretrained(tmp_path / "start")
    assert "__float__" in (tmp_path / "start/config.json").read_text()
    assert resolve_model(config_for(tmp_path).model).config.time_step_limit[1] == float("inf")


def test_a_tie_is_checked_on_every_row(tmp_path):
    values = values_of("llama linear") | {"vocab_size": 9000}
    save_reference(values, start := tmp_path / "start")
    tensors = {k: v.clone() for k, v in load_file(start / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, start / "model.safetensors")
    with pytest.raises(LightronError, match="the stored two differ"):
        train(config_for(tmp_path, "ddp"), 2)


OLD_READER = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
load = transformers.AutoModelForCausalLM.from_pretrained
model, report = load(sys.argv[1], output_loading_info=True)
assert not any(report.values()), report
ids = tokenizer("Cod<eot>").input_ids
print([ids, model(torch.tensor([ids])).logits[0, -1, :5].tolist()])
"""


def export_with_a_tokenizer(folder):
    values = values_of("qwen3_moe") | {"vocab_size": 258, "rope_theta": 500.0}
    save_reference(values, folder / "start")
    tokenizer = Tokenizer(None).full
    tokenizer.add_special_tokens({"additional_special_tokens": ["<eot>"]})
    tokenizer.save_pretrained(folder / "start")
    train(config := config_for(folder))
    export_run(config.output_dir, folder / "out")
    return folder / "out"


def test_an_export_has_the_keys_that_transformers_4_reads(tmp_path):
    out = export_with_a_tokenizer(tmp_path)
    config, tokenizer = (
        json.loads((out / f"{name}.json").read_text()) for name in ("config", "tokenizer_config")
    )
    assert (config["num_experts"], config["rope_theta"]) == (4, 500)
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokenizer["additional_special_tokens"] == ["<eot>"]
    assert "<eot>" in transformers.AutoTokenizer.from_pretrained(out).all_special_tokens


@pytest.mark.slow
def test_an_export_loads_in_the_real_transformers_4(tmp_path):
    out, site = export_with_a_tokenizer(tmp_path), tmp_path / "site"
    old = "transformers==4.57.*", "tokenizers==0.22.*", "huggingface_hub==0.36.*"
    installed = run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *old)
    if installed.returncode:
        pytest.skip("needs a network, to install transformers 4.57")
    result = run(sys.executable, "-c", OLD_READER, out, env=os.environ | {"PYTHONPATH": str(site)})
    assert result.returncode == 0, result.stderr
    ids, logits = json.loads(result.stdout)
    assert ids == [*b"Cod", 257]
    expected = load_reference(out)(torch.tensor([ids])).logits[0, -1, :5]
    assert logits == pytest.approx(expected.tolist(), abs=1e-4)
