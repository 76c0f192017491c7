"""Models' files: what is read, what is refused, and what leads to transformers' module."""

import json

import pytest
import torch
import transformers
from helpers import (
    check_stack,
    load_reference,
    save_reference,
    stored,
)
from safetensors.torch import load_file, save_file
from small_models import (
    FOREIGN,
    assert_step_equals_transformers,
    config_for,
    values_of,
)

from lightron_core import LightronError
from lightron_core.loading.source import resolve_model
from lightron_core.loading.tokenizer import Tokenizer
from lightron_core.testing import (
    tiny_config,
    train,
)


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
    [warning] = check_stack(config, 1).summary.warnings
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
    assert "add --trust-remote-code" in lightron("generate", "run", "0", status=2)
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
